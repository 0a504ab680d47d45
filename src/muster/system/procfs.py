"""Read the state of processes from /proc, which needs no cooperation from them."""

import collections
import contextlib
import os
import signal
import stat
from collections.abc import Iterable
from typing import NamedTuple

_TICK = 1 / os.sysconf("SC_CLK_TCK")
_PAGE = os.sysconf("SC_PAGE_SIZE")
_NOT_FILES = ("/dev/", "/proc/", "/sys/", "/memfd:")
KEPT_WARM = "muster-warm"  # the name of a keeper that --keep-warm lets outlive its job


class Status(NamedTuple):
    """A process's state, from `/proc/PID/stat`."""

    state: str  # R running, S sleeping, D waiting in the kernel, T stopped, Z zombie
    parent: int
    group: int
    cpu: float  # CPU seconds, including those of the children that it has reaped
    is_kept_warm: bool = False
    wait_status: int = 0  # of a zombie


def status(pid: int | str) -> Status | None:
    """Return a process's status, or None if it does not exist."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            head, _, tail = file.read(1024).rpartition(b")")
        fields, is_kept_warm = tail.split(), head.endswith(f"({KEPT_WARM}".encode())
        cpu, wait_status = sum(map(int, fields[11:15])) * _TICK, int(fields[49]) if fields[49:] else 0
        return Status(fields[0].decode(), int(fields[1]), int(fields[2]), cpu, is_kept_warm, wait_status)
    except (OSError, IndexError):
        return None


def is_alive(pid: int) -> bool:
    return (found := status(pid)) is not None and found.state != "Z"


class ProcessTable:
    """A snapshot of every process on the host."""

    def __init__(self) -> None:
        self.statuses = {
            int(name): found for name in os.listdir("/proc") if name.isdecimal() and (found := status(name))
        }
        self._children = collections.defaultdict(list)
        for pid, each in self.statuses.items():
            if not each.is_kept_warm:  # a kept-warm agent belongs to no job, not even to the one that started it
                self._children[each.parent].append(pid)

    def below(self, root: int, spare: Iterable[int] = ()) -> list[int]:
        """Return the descendants of `root`, except those in `spare` and their descendants."""
        seen, found = {root, *spare}, [root]
        for pid in found:
            children = [child for child in self._children.get(pid, ()) if child not in seen]
            seen.update(children)
            found += children
        return found[1:]


def process_tree(pid: int, *, of_all_threads: bool = False) -> list[int]:
    """Return a process and its descendants, without listing every process on the host.

    By default only the children of main threads are followed, since other threads rarely start any.
    """
    found = [pid]
    for each in found:
        with contextlib.suppress(OSError):
            for thread in os.listdir(f"/proc/{each}/task") if of_all_threads else [str(each)]:
                with contextlib.suppress(OSError), open(f"/proc/{each}/task/{thread}/children") as children:
                    found += map(int, children.read().split())
    return found


def resident(pid: int) -> int:
    """Return a process's resident memory in bytes, or 0 if it has exited."""
    with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/statm") as statm:
        return int(statm.read().split()[1]) * _PAGE
    return 0


def memory_map(pid: int) -> collections.Counter[str]:
    """Return a process's bytes by kind, such as `Shared_Dirty`. The kernel walks every page, at about 10 ms per GiB."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/smaps_rollup") as rollup:
        rows = [line.split() for line in rollup]
        return collections.Counter({row[0].rstrip(":"): int(row[1]) << 10 for row in rows if row[-1] == "kB"})
    return collections.Counter()


def name(pid: int) -> str:
    """Return a process's name, or "" if it has exited."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/comm", errors="replace") as comm:
        return comm.read().strip()
    return ""


def is_python(pid: int) -> bool:
    """Return whether a process is a Python interpreter."""
    with contextlib.suppress(OSError):
        return os.path.basename(os.readlink(f"/proc/{pid}/exe")).startswith("python")
    return False


def open_for_writing(pid: int) -> list[str]:
    """Return the files that a process has open for writing.

    Only the links in /proc are read, because the files themselves may be on a disk that has stalled.
    """
    found = []
    with contextlib.suppress(OSError):
        for link in [f"/proc/{pid}/fd/{fd}" for fd in os.listdir(f"/proc/{pid}/fd") if int(fd) > 2]:
            with contextlib.suppress(OSError):
                found += [os.readlink(link)] if os.lstat(link).st_mode & stat.S_IWUSR else []
    return [path for path in dict.fromkeys(found) if path.startswith("/") and not path.startswith(_NOT_FILES)]


def catches(pid: int, number: int) -> bool:
    """Return whether a process has a handler for a signal, and so would not be killed by it."""
    with contextlib.suppress(OSError, StopIteration), open(f"/proc/{pid}/status", errors="replace") as lines:
        caught = int(next(line for line in lines if line.startswith("SigCgt:")).split()[1], 16)
        # With a trap on EXIT, bash catches every fatal signal, but only to run the trap and then die.
        blanket = caught >> (signal.SIGVTALRM - 1) & 1 and (name(pid) in ("bash", "sh") or _runs_bash(pid))
        return bool(caught >> (number - 1) & 1 and not blanket)
    return False


def _runs_bash(pid: int) -> bool:
    return os.path.basename(os.readlink(f"/proc/{pid}/exe")) == "bash"
