"""The outer of a host's two subreapers. It waits until the agent ends, and then ends what is left.

The agent watches the keeper in turn, so either one can be killed without leaving a process behind.
"""

import _thread
import contextlib
import fcntl
import json
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

from muster import formatting
from muster.agent.agent import Agent
from muster.agent.keeper_link import MOST_FDS
from muster.job.model import FAILURE_GRACE
from muster.paths import remove_tree
from muster.system import open_files, processes, procfs

# Serves one job, given the two ends of the stream, a socket to the keeper, and a scratch folder.
Server = Callable[[int, int, int, str], object]

_WATCH_INTERVAL, _TIME_TO_NOTICE = 0.25, 0.5


def _run_agent(reading: int, writing: int, keeper: int, scratch: str) -> None:
    Agent(reading, writing, keeper, scratch).run()


def keep(reading: int, writing: int, server: Server = _run_agent) -> None:
    """Serve one job over the given stream, and return when nothing of it is left on this host."""
    processes.become_subreaper()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    awaited = {signal.SIGCHLD, signal.SIGIO, *processes.STOP_SIGNALS}
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    scratch = os.path.join(os.environ.get("TMPDIR") or "/tmp", f"muster-{os.urandom(8).hex()}")
    own_end, agent_end = (end.detach() for end in socket.socketpair(type=socket.SOCK_SEQPACKET))
    agent = processes.fork(
        "muster-agent", lambda: server(reading, writing, agent_end, scratch), keep=(reading, writing, agent_end)
    )
    for fd in {reading, writing, agent_end}:
        os.close(fd)
    with open(os.devnull) as null:  # under --keep-warm this process outlives whoever writes to the job's input
        os.dup2(null.fileno(), 0)

    open_files.raise_limit()
    told = _Told(own_end)
    while (status := next((status for pid, status, _ in processes.reap() if pid == agent), None)) is None:
        told.read()
        if _is_paused(agent):
            _continue_after(agent, told.fields["longest_pause"])
        elif told.is_agent_stuck():
            os.kill(agent, signal.SIGKILL)
        elif (number := _next_signal(awaited, _WATCH_INTERVAL if told.stream else None)) in processes.STOP_SIGNALS:
            os.kill(agent, number)
    told.read()
    _close_all(told.stream)
    try:
        if status:
            with contextlib.suppress(OSError):
                print(f"Muster's agent {formatting.ending(status)}", file=sys.stderr, flush=True)
    finally:
        if not told.fields["leave_running"]:
            _thread.start_new_thread(_discard, (told.output,))
            _await_exit(told.fields["spared"], told.fields["spared_until"])
            # Ranks that were spared have had their grace, or have ended.
            has_had_grace = any(map(_is_alive, told.fields["spared"]))
            _end_descendants(grace=0 if has_had_grace else told.fields["grace"])
        remove_tree(scratch)


class _Told:
    """What the agent has said through its `KeeperLink`. Each message raises SIGIO."""

    def __init__(self, fd: int) -> None:
        self.fields: dict[str, Any] = {"grace": FAILURE_GRACE, "longest_pause": 5.0, "leave_running": False}
        self.fields |= {"spared": [], "spared_until": 0.0}
        self.output: list[int] = []
        self.stream: list[int] = []  # the agent's, until its ranks start
        self._hung_up_at: float | None = None
        self._socket = socket.socket(fileno=fd)
        fcntl.fcntl(fd, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(fd, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)

    def read(self) -> None:
        with contextlib.suppress(OSError):
            while (message := socket.recv_fds(self._socket, 1 << 16, MOST_FDS))[0]:
                self.fields |= json.loads(message[0])
                if self.fields.pop("forget_output", False):
                    _close_all(self.output)
                if self.fields.pop("watch_stream", False):
                    _close_all(self.stream)
                    self.stream, self._hung_up_at = message[1], None
                else:
                    self.output += message[1]

    def is_agent_stuck(self) -> bool:
        """Return true, once, if the coordinator has hung up and the agent has not noticed."""
        poll = select.poll()
        for fd in self.stream:
            poll.register(fd, select.POLLRDHUP)
        if not poll.poll(0):
            return False
        self._hung_up_at = self._hung_up_at or time.monotonic()
        if time.monotonic() - self._hung_up_at < _TIME_TO_NOTICE:
            return False
        _close_all(self.stream)
        return True


def _close_all(fds: list[int]) -> None:
    while fds:
        os.close(fds.pop())


def _next_signal(awaited: set[signal.Signals], patience: float | None) -> int:
    if patience is None:
        return signal.sigwait(awaited)
    return found.si_signo if (found := signal.sigtimedwait(awaited, patience)) else 0


def _is_paused(pid: int) -> bool:
    status = procfs.status(pid)
    return status is not None and status.state == "T"


def _is_alive(pid: int) -> bool:
    """Only a descendant counts, since the number may have gone to another process."""
    status = procfs.status(pid)
    return status is not None and status.state != "Z" and (status.parent == os.getpid() or _is_alive(status.parent))


def _continue_after(agent: int, seconds: float) -> None:
    """While the agent alone is stopped, ranks block on their output, and the host would soon count as lost."""
    for _ in range(int(seconds * 10)):  # counted in turns, since this process may be stopped along with the job
        time.sleep(0.1)
        if not _is_paused(agent):
            return
    os.kill(agent, signal.SIGCONT)


def _discard(fds: list[int]) -> None:
    poll = select.poll()
    for fd in fds:
        poll.register(fd, select.POLLIN)
    while True:
        for fd, _ in poll.poll():
            try:
                has_ended = not os.read(fd, 1 << 16)
            except OSError as error:
                has_ended = not isinstance(error, BlockingIOError)
            if has_ended:
                poll.unregister(fd)


def _await_exit(pids: list[int], deadline: float) -> None:
    while any(map(_is_alive, pids)) and (remaining := deadline - time.monotonic()) > 0:
        signal.sigtimedwait([signal.SIGCHLD], min(remaining, 0.1))  # only a child's end raises that
        list(processes.reap())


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
