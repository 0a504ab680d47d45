"""The outer of a host's two subreapers. It does nothing until the agent ends, and then ends what is left.

The agent watches the keeper in turn, so either one can be killed without leaving a process behind.
"""

import os
import signal
import socket
import sys
import time
from collections.abc import Callable

from muster import words
from muster.agent import processes
from muster.agent.agent import LEAVE_RUNNING, Agent
from muster.agent.files import remove_tree
from muster.job.model import FAILURE_GRACE

# Serves one job, given the two ends of the stream, a socket to the keeper, and a scratch folder.
Server = Callable[[int, int, int, str], object]


def _run_agent(reading: int, writing: int, keeper: int, scratch: str) -> None:
    Agent(reading, writing, keeper, scratch).run()


def keep(reading: int, writing: int, server: Server = _run_agent) -> None:
    """Serve one job over the given stream, and return when nothing of it is left on this host."""
    processes.become_subreaper()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    awaited = {signal.SIGCHLD, *processes.STOP_SIGNALS}
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    scratch = os.path.join(os.environ.get("TMPDIR") or "/tmp", f"muster-{os.urandom(8).hex()}")
    own_end, agent_end = (end.detach() for end in socket.socketpair())
    agent = processes.fork(
        "muster-agent", lambda: server(reading, writing, agent_end, scratch), keep=(reading, writing, agent_end)
    )
    for fd in {reading, writing, agent_end}:
        os.close(fd)
    with open(os.devnull) as null:  # under --keep-warm this process outlives whoever writes to the job's input
        os.dup2(null.fileno(), 0)

    while (status := next((status for pid, status, _ in processes.reap() if pid == agent), None)) is None:
        number = signal.sigwait(awaited)
        if number != signal.SIGCHLD:
            os.kill(agent, number)
    # The agent wrote the job's grace here, if it lived to learn it, and then whether to leave things running.
    told = os.read(own_end, 1 << 20).split()
    try:
        if status:
            print(f"Muster's agent {words.ending(status)}", file=sys.stderr, flush=True)
    finally:
        if LEAVE_RUNNING not in told:
            _end_descendants(grace=float(told[-1]) if told else FAILURE_GRACE)
        remove_tree(scratch)


def keep_standard_streams(server: Server = _run_agent) -> None:
    """The same, for a process that an engine started with the stream as its input and output."""
    reading, writing = os.dup(0), os.dup(1)
    with open(os.devnull, "r+b") as null:
        os.dup2(null.fileno(), 0)
        os.dup2(null.fileno(), 1)
    processes.set_name("muster-keeper")
    keep(reading, writing, server)


def _end_descendants(grace: float) -> None:
    processes.send(processes.descendants(), signal.SIGTERM)
    deadline = time.monotonic() + grace
    while True:
        list(processes.reap())
        left = processes.descendants()
        remaining = deadline - time.monotonic()
        if not left or remaining < -processes.KILL_WAIT:
            return
        if remaining <= 0:
            processes.send(left, signal.SIGKILL)
        signal.sigtimedwait([signal.SIGCHLD], remaining if remaining > 0 else 0.05)
