"""Leases decide which process does a piece of work, among processes that share only a directory.

A lease only saves effort. Whatever is made under a lease is published by a rename, and is the same whichever process
makes it, so two holders at once do no harm. That is why no file lock is used: on network file systems, locks may fail
or do nothing.

The holder is the process that created the highest of the files `NAME.0`, `NAME.1`, ... Taking over means creating the
next file, which only one process can do. A holder on this host is dead when its process is gone. Any other holder is
dead when its file has not changed for `TIMEOUT_SECONDS` by the waiter's own clock, so hosts need not agree on the time.
"""

import contextlib
import errno
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

HEARTBEAT_SECONDS = 0.5
TIMEOUT_SECONDS = 5.0


class Lease:
    """One named lease. Reuse the object while waiting: it remembers when the holder's file last changed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._last_change = (b"", time.monotonic())

    def is_held(self) -> bool:
        """Return whether a live process holds the lease."""
        return self._next_number() is None

    @contextlib.contextmanager
    def try_acquire(self) -> Iterator[bool]:
        """Hold the lease during the block if it is free, and yield whether it was acquired."""
        number = self._next_number()
        fd = None if number is None else self._create(number)
        if number is None or fd is None:
            yield False
            return
        finished = threading.Event()
        heartbeat = threading.Thread(target=_send_heartbeats, args=(fd, finished), name="muster lease", daemon=True)
        heartbeat.start()
        try:
            yield True
        finally:
            finished.set()
            heartbeat.join()
            os.close(fd)
            if not os.path.exists(self._file(number + 1)):
                for earlier in range(number, -1, -1):
                    with contextlib.suppress(OSError):
                        self._file(earlier).unlink()

    def run_once(self, done: Callable[[], bool], work: Callable[[], None], on_long_wait: Callable[[], None]) -> None:
        """Return once `done()` is true, or after running `work` under the lease.

        `on_long_wait` is called once, after 10 seconds of waiting for another holder.
        """
        started, pause, reported = time.monotonic(), 0.005, False
        while not _unless_stale(done):
            with self.try_acquire() as held:
                if held:
                    return None if _unless_stale(done) else work()
            if not reported and time.monotonic() - started > 10:
                reported = True
                on_long_wait()
            time.sleep(pause := min(pause * 1.5, 0.2))
        return None

    def _file(self, number: int) -> Path:
        return self._path.with_name(f"{self._path.name}.{number}")

    def _create(self, number: int) -> int | None:
        """Create a lease file and return its descriptor, or None if another process got there first."""
        with contextlib.suppress(FileExistsError):  # it was just removed, or is a file, which `open` reports
            self._path.parent.mkdir(parents=True, exist_ok=True)
        try:
            return _create_with(self._file(number), f"{this_holder()} 0\n".encode())
        except FileExistsError:
            return None
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE):
                raise
            if any(directory.is_symlink() and not directory.exists() for directory in self._path.parents):
                raise
            return None  # another process has just finished the work, and removed its directory

    def _next_number(self) -> int | None:
        """Return the number of the lease file to create, or None while the current holder is alive."""
        number, content = 0, b""
        try:
            while True:
                content = self._file(number).read_bytes()
                number += 1
        except OSError as error:
            # On NFS, a file that another host has just removed gives a stale handle.
            if error.errno not in (errno.ENOENT, errno.ESTALE):
                raise
        return None if number and self._holder_is_alive(content, number) else number

    def _holder_is_alive(self, content: bytes, number: int) -> bool:
        if (state := state_of_holder(content)) in ("dead", "running"):
            return state == "running"
        if (observed := b"%d %b" % (number, content)) != self._last_change[0]:
            self._last_change = (observed, time.monotonic())
        # A live holder's name reaches other hosts with its first heartbeat.
        patience = TIMEOUT_SECONDS if content else 2 * HEARTBEAT_SECONDS
        return time.monotonic() - self._last_change[1] < patience


def _create_with(path: Path, content: bytes) -> int:
    """Create a file that must not exist yet, and return its descriptor.

    Where the file system allows, the file gets its name only after its content. A process that is killed in between
    would otherwise leave a lease whose holder cannot be looked up.
    """
    with contextlib.suppress(OSError, AttributeError), contextlib.ExitStack() as on_failure:
        fd = os.open(path.parent, os.O_WRONLY | os.O_TMPFILE, 0o666)
        on_failure.callback(os.close, fd)
        os.write(fd, content)
        # Python follows the link in /proc only if it is given a directory's descriptor, which an absolute path ignores.
        os.link(f"/proc/self/fd/{fd}", path, src_dir_fd=fd)
        on_failure.pop_all()
        return fd
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    with contextlib.suppress(OSError):
        os.write(fd, content)
    return fd


def _unless_stale(test: Callable[[], bool]) -> bool:
    """On NFS, a path that another host has just replaced gives a stale handle once, and is then looked up again."""
    try:
        return test()
    except OSError as error:
        if error.errno != errno.ESTALE:
            raise
        return False


def process_start_time() -> float:
    """Return when this process started, as `time.time` would have given it."""
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - int(_process_status("self")[1]) / os.sysconf("SC_CLK_TCK")
    return time.time() - age


def in_use(file: Path) -> bool:
    """Return whether a lease file has a live holder, at one look.

    This is for callers that cannot wait for a heartbeat, and so have to trust that the hosts' clocks agree.
    """
    try:
        state = state_of_holder(file.read_bytes())
        return time.time() - file.stat().st_mtime < 12 * TIMEOUT_SECONDS if state == "elsewhere" else state != "dead"
    except OSError:
        return False


def this_holder() -> str:
    """Return three words that identify this process: its host, its id and its start time."""
    return f"{_host_id()} {os.getpid()} {_process_status('self')[1]}"


def state_of_holder(content: bytes) -> Literal["dead", "running", "stopped", "elsewhere"]:
    """Look up the process that a line names. The line has the words of `this_holder`, and a count."""
    fields = content.decode(errors="replace").split()
    if len(fields) != 4 or fields[0] != _host_id():
        return "elsewhere"
    state, start_time = _process_status(fields[1])
    if state in "ZX" or start_time != fields[2]:
        return "dead"
    return "stopped" if state in "Tt" else "running"


def _send_heartbeats(fd: int, finished: threading.Event) -> None:
    """Rewrite the lease file regularly until `finished` is set, to show that this process is alive."""
    beats = 0
    while not finished.wait(HEARTBEAT_SECONDS):
        beats += 1
        with contextlib.suppress(OSError):
            os.pwrite(fd, f"{this_holder()} {beats}\n".encode(), 0)
            os.fsync(fd)  # otherwise a network file system may not show the write to other hosts


def _host_id() -> str:
    """Return an id that two processes share only if a process id means the same to both."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/pid').st_ino}/{os.geteuid()}"
    except OSError:
        return os.urandom(8).hex()


def _process_status(pid: str) -> tuple[str, str]:
    """Return a process's state letter and start time from /proc. The state is "X" if the process is gone."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
        return fields[0], fields[19]
    except (OSError, IndexError):
        return "X", "0"
