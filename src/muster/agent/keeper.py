"""The keeper: the agent's parent, which kills whatever is left on the host when the agent exits.

Both are subreapers, so a process that a rank starts cannot escape them, however it detaches. Each watches the other: if
the keeper is killed the agent cleans up, and if the agent is killed its children fall to the keeper. So killing either
one leaves no process behind, and neither root nor cgroups are needed.

The keeper also covers for an agent that is alive but cannot act. It continues an agent that has been stopped, and kills
one that is blocked during startup when the coordinator disconnects. The agent sends what the keeper needs for all this
through `keeper_link.py`.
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

from muster import formatting
from muster.agent.agent import Agent
from muster.agent.keeper_link import MAX_FDS
from muster.job.model import FAILURE_GRACE
from muster.paths import remove_tree
from muster.rank import ipc
from muster.system import open_files, processes, procfs

# The function that runs in the agent's process. It gets the stream's two ends, a socket to the keeper, and a scratch
# folder.
Server = Callable[[int, int, int, str], object]

_WATCH_INTERVAL, _SECONDS_TO_NOTICE_HANGUP = 0.25, 0.5


def _run_agent(reading: int, writing: int, keeper: int, scratch: str) -> None:
    Agent(reading, writing, keeper, scratch).run()


def run_keeper(reading: int, writing: int, server: Server = _run_agent) -> None:
    """Fork an agent for the job on this stream, and return when nothing of that job is left on this host."""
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
    instructions = _AgentInstructions(own_end)
    status = _supervise(agent, instructions, awaited)
    instructions.read()
    _close_all(instructions.stream)
    try:
        if status:
            with contextlib.suppress(OSError):
                print(f"Muster's agent {formatting.ending(status)}", file=sys.stderr, flush=True)
    finally:
        if not instructions.leave_running:
            _clean_up(instructions)
        remove_tree(scratch)


def _supervise(agent: int, instructions: "_AgentInstructions", awaited: set[signal.Signals]) -> int:
    """Wait for the agent to exit, and return its status. Meanwhile, forward stop signals to it and keep it running."""
    while (status := next((status for pid, status, _ in processes.reap() if pid == agent), None)) is None:
        instructions.read()
        if _is_paused(agent):
            _continue_after(agent, instructions.longest_pause)
        elif instructions.is_agent_stuck():
            os.kill(agent, signal.SIGKILL)
        else:
            number = _next_signal(awaited, _WATCH_INTERVAL if instructions.stream else None)
            if number in processes.STOP_SIGNALS:
                os.kill(agent, number)
    return status


def _clean_up(instructions: "_AgentInstructions") -> None:
    """End every process that the agent left, after waiting for the ranks that were given time to save."""
    _thread.start_new_thread(_discard_output, (instructions.output,))
    _await_exit(instructions.spared, instructions.spared_until)
    # A spared rank that is still alive has already used up its shutdown timeout.
    has_timed_out = any(map(ipc.is_live_descendant, instructions.spared))
    _end_descendants(grace=0 if has_timed_out else instructions.grace)


class _AgentInstructions:
    """What the agent has sent through its `KeeperLink`. Each message raises SIGIO in the keeper."""

    def __init__(self, fd: int) -> None:
        self.grace: float = FAILURE_GRACE  # seconds between SIGTERM and SIGKILL
        self.longest_pause = 5.0  # seconds for which the agent may be stopped
        self.leave_running = False
        self.spared: list[int] = []  # pids that get no signal before `spared_until`
        self.spared_until = 0.0
        self.output: list[int] = []  # the reading ends of the ranks' stdout and stderr
        self.stream: list[int] = []  # the agent's stream to the coordinator, until its ranks start
        self._hung_up_at: float | None = None
        self._socket = socket.socket(fileno=fd)
        fcntl.fcntl(fd, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(fd, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)

    def read(self) -> None:
        """Apply every message that has arrived."""
        with contextlib.suppress(OSError):
            while True:
                data, fds, _, _ = socket.recv_fds(self._socket, 1 << 16, MAX_FDS)
                if not data:
                    return
                fields = json.loads(data)
                if fields.pop("forget_output", False):
                    _close_all(self.output)
                if fields.pop("watch_stream", False):
                    _close_all(self.stream)
                    self.stream, self._hung_up_at = fds, None
                else:
                    self.output += fds
                vars(self).update(fields)  # the other fields are named after the attributes above

    def is_agent_stuck(self) -> bool:
        """Return True, once, if the coordinator has disconnected and the agent has not noticed."""
        poll = select.poll()
        for fd in self.stream:
            poll.register(fd, select.POLLRDHUP)
        if not poll.poll(0):
            return False
        self._hung_up_at = self._hung_up_at or time.monotonic()
        if time.monotonic() - self._hung_up_at < _SECONDS_TO_NOTICE_HANGUP:
            return False
        _close_all(self.stream)
        return True


def _close_all(fds: list[int]) -> None:
    while fds:
        os.close(fds.pop())


def _next_signal(awaited: set[signal.Signals], timeout: float | None) -> int:
    if timeout is None:
        return signal.sigwait(awaited)
    return found.si_signo if (found := signal.sigtimedwait(awaited, timeout)) else 0


def _is_paused(pid: int) -> bool:
    status = procfs.status(pid)
    return status is not None and status.state == "T"


def _continue_after(agent: int, seconds: float) -> None:
    """Send the agent SIGCONT if it stays stopped for `seconds`.

    While only the agent is stopped, the ranks block on their output, and the host would soon count as lost.
    """
    # Count iterations and not time, because the keeper may be stopped along with the job.
    for _ in range(int(seconds * 10)):
        time.sleep(0.1)
        if not _is_paused(agent):
            return
    os.kill(agent, signal.SIGCONT)


def _discard_output(fds: list[int]) -> None:
    """Read and drop the ranks' output for ever. Without a reader, a rank's next `print` would fail."""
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
    while any(map(ipc.is_live_descendant, pids)) and (remaining := deadline - time.monotonic()) > 0:
        # Only a direct child's exit raises SIGCHLD, so poll as well.
        signal.sigtimedwait([signal.SIGCHLD], min(remaining, 0.1))
        list(processes.reap())


def run_keeper_on_stdio(server: Server = _run_agent) -> None:
    """Run the keeper in a process that an engine started, whose stdin and stdout are the stream."""
    reading, writing = os.dup(0), os.dup(1)
    with open(os.devnull, "r+b") as null:
        os.dup2(null.fileno(), 0)
        os.dup2(null.fileno(), 1)
    processes.set_name("muster-keeper")
    run_keeper(reading, writing, server)


def _end_descendants(grace: float) -> None:
    """Send every descendant SIGTERM, and after `grace` seconds SIGKILL."""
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
