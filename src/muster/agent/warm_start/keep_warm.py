"""`--keep-warm`: keep this machine's agent, and its warm parent, for the next launch of the same program.

Ranks are forked from the warm parent, and only its ancestors can own them. So the keeper and the agent stay too, and
the next coordinator hands them its stream. Between two jobs the agent replaces itself by `standing_by.py`, so that
nothing of one job is left for the next.
"""

import contextlib
import json
import os
import resource
import signal
import socket
import zlib
from typing import NamedTuple

import muster
from muster.job.model import Job
from muster.paths import home_folder
from muster.protocol import control_socket
from muster.protocol.commands import Terminal
from muster.rank import ipc

KEPT = b"\0kept\0"  # on the agent's standard error: the host is clean, though the keeper has not exited
_ANSWER_WAIT = 5.0


class Kept(NamedTuple):
    """The record of an agent that is waiting for a launch. Only its owner can read it, or connect."""

    identity: str
    endpoint: str
    keeper: int
    agent: int
    machine: str
    folder: str
    program: str
    libraries: list[str]
    until: float


def identity(job: Job, terminal: Terminal) -> str:
    """Describe what a forked rank inherits and cannot be given later. Only an equal launch may take the agent."""
    with open("/proc/self/status") as status, open("/proc/self/cgroup") as cgroup:
        inherited = ("Umask", "Uid", "Gid", "Groups", "Cpus_allowed", "Mems_allowed", "NoNewPrivs", "Seccomp", "CapEff")
        process = [line for line in status if line.partition(":")[0] in inherited] + cgroup.readlines()
    limits = [resource.getrlimit(getattr(resource, name)) for name in dir(resource) if name.startswith("RLIMIT_")]
    namespaces = [os.readlink(entry.path) for entry in os.scandir("/proc/self/ns") if "_for_" not in entry.name]
    ignores_hangup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    installation = muster.__file__, os.stat(muster.__file__).st_ctime_ns
    program = job.program.kind, job.program.target, job.hosts[0].python or job.program.python
    folder = job.folder, os.stat(job.folder).st_ino if os.path.isdir(job.folder) else 0
    facts = process, limits, sorted(namespaces), os.nice(0), ignores_hangup, installation, program, folder
    return repr((*facts, terminal.streams))


def record_path(identity: str) -> str:
    return os.path.join(_folder(), f"{socket.gethostname()}-{zlib.crc32(os.fsencode(identity)):08x}.json")


def any_kept() -> bool:
    """A cheap test, which is all that a launch pays where --keep-warm is not in use."""
    return bool(_record_paths())


def read(path: str) -> Kept | None:
    with contextlib.suppress(OSError, ValueError, TypeError), open(path) as file:
        return Kept(**json.load(file))
    return None


def waiting() -> list[Kept]:
    """Return the agents that are waiting on this machine."""
    found = []
    for kept in filter(None, map(read, _record_paths())):
        if connection := control_socket.connect(kept.endpoint, kept.agent):
            connection.close()
            found.append(kept)
    return found


def take(identity: str, stream: int, errors: int) -> int | None:
    """Hand a job's stream to the agent that waits for it, if one does. Return the pid of its keeper."""
    kept = read(record_path(identity))
    if kept and kept.identity == identity and _ask(kept, dict(os.environ), [0, errors, stream]):
        return kept.keeper
    return None


def end(kept: Kept) -> None:
    """Tell a waiting agent to exit. It ends its warm parent before it hangs up."""
    _ask(kept, False, [])


def _ask(kept: Kept, request: object, fds: list[int]) -> bool:
    with (
        contextlib.suppress(OSError),
        control_socket.connect(kept.endpoint, kept.agent) or socket.socket(socket.AF_UNIX) as agent,
    ):
        agent.settimeout(_ANSWER_WAIT)
        agent.sendall(ipc.pack(request))
        if fds:
            socket.send_fds(agent, [b"."], fds)
        return bool(agent.recv(1))
    return False


def _folder() -> str:
    return os.path.join(home_folder(), "warm")


def _record_paths() -> list[str]:
    with contextlib.suppress(OSError):
        return [entry.path for entry in os.scandir(_folder()) if entry.name.endswith(".json")]
    return []
