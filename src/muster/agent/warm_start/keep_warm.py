"""`--keep-warm`: keep this machine's agent and its warm parent alive for the next launch of the same program.

Ranks are forked from the warm parent, and only an ancestor of the warm parent can become their parent. So the keeper
and the agent stay alive too, and the next coordinator hands them its stream. Between two jobs the agent replaces itself
with `idle_agent.py`, so that no state of one job is left for the next.

This module is the launcher's side: it finds an idle agent, and hands it a job or stops it.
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
from muster.job.plan import Assignment
from muster.paths import home_folder
from muster.protocol import control_socket
from muster.protocol.commands import Terminal
from muster.rank import ipc

KEPT_MARKER = b"\0kept\0"  # written to the agent's stderr: the job's processes have gone, although the keeper stays
_REPLY_TIMEOUT = 5.0


class IdleAgentRecord(NamedTuple):
    """The file that describes an agent which is waiting for a launch. Only its owner can read it or connect."""

    identity: str
    endpoint: str
    keeper: int
    agent: int
    machine: str
    folder: str
    program: str
    libraries: list[str]
    until: float


def identity(assignment: Assignment, terminal: Terminal) -> str:
    """Describe what a forked rank inherits and cannot be given later.

    A launch may reuse an agent only if this is equal.
    """
    with open("/proc/self/status") as status, open("/proc/self/cgroup") as cgroup:
        inherited = ("Umask", "Uid", "Gid", "Groups", "Cpus_allowed", "Mems_allowed", "NoNewPrivs", "Seccomp", "CapEff")
        process = [line for line in status if line.partition(":")[0] in inherited] + cgroup.readlines()
    limits = [resource.getrlimit(getattr(resource, name)) for name in dir(resource) if name.startswith("RLIMIT_")]
    namespaces = [os.readlink(entry.path) for entry in os.scandir("/proc/self/ns") if "_for_" not in entry.name]
    ignores_hangup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    installation = muster.__file__, os.stat(muster.__file__).st_ctime_ns
    job = assignment.job
    program = job.program.kind, job.program.target, assignment.python
    folder = job.folder, os.stat(job.folder).st_ino if os.path.isdir(job.folder) else 0
    facts = process, limits, sorted(namespaces), os.nice(0), ignores_hangup, installation, program, folder
    return repr((*facts, terminal.streams))


def record_path(identity: str) -> str:
    """Return the path of the record for an idle agent with this identity."""
    return os.path.join(_folder(), f"{socket.gethostname()}-{zlib.crc32(os.fsencode(identity)):08x}.json")


def any_kept() -> bool:
    """Return whether any record exists. This cheap test is all that a launch costs where --keep-warm is not used."""
    return bool(_record_paths())


def read_record(path: str) -> IdleAgentRecord | None:
    """Return the record at `path`, or None if it is missing or damaged."""
    with contextlib.suppress(OSError, ValueError, TypeError), open(path) as file:
        return IdleAgentRecord(**json.load(file))
    return None


def idle_agents() -> list[IdleAgentRecord]:
    """Return the agents that are waiting on this machine."""
    found = []
    for record in filter(None, map(read_record, _record_paths())):
        if connection := control_socket.connect(record.endpoint, record.agent):
            connection.close()
            found.append(record)
    return found


def hand_job_to_agent(identity: str, stream: int, errors: int) -> int | None:
    """Hand a job's stream to the idle agent with this identity. Return its keeper's pid, or None if there is none."""
    record = read_record(record_path(identity))
    if record and record.identity == identity and _send_request(record, dict(os.environ), [0, errors, stream]):
        return record.keeper
    return None


def stop_agent(record: IdleAgentRecord) -> None:
    """Tell an idle agent to exit, and wait until it has killed its warm parent."""
    _send_request(record, False, [])


def _send_request(record: IdleAgentRecord, request: object, fds: list[int]) -> bool:
    with (
        contextlib.suppress(OSError),
        control_socket.connect(record.endpoint, record.agent) or socket.socket(socket.AF_UNIX) as agent,
    ):
        agent.settimeout(_REPLY_TIMEOUT)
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
