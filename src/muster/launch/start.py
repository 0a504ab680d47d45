"""Starting a plan's coordinator, and the handle that the caller gets on the running job."""

import contextlib
import os
import select
import signal
import socket
import time
from collections.abc import Callable, Iterator

from muster.coordinator.scheduler_hooks import SchedulerHooks
from muster.coordinator.server import Coordinator
from muster.job.model import STDERR, STDOUT, Job
from muster.job.plan import Plan
from muster.protocol.channel import CHUNK, Decoder, frame
from muster.protocol.codec import Message
from muster.protocol.commands import Resize, Terminal
from muster.protocol.events import Entry, Interrupted, Planned, RunOpened
from muster.protocol.verdict import FailedAttempt, Verdict
from muster.system import processes

_NO_TERMINAL = Terminal()


def start(
    plan: Plan, hooks: SchedulerHooks | None = None, terminal: Terminal = _NO_TERMINAL, *, keep_stderr: bool = True
) -> "RunningJob":
    """Fork the job's coordinator. With `keep_stderr`, a crash of the coordinator is printed on the caller's stderr."""
    hooks = hooks or SchedulerHooks()
    reopened = hooks.prepare(plan)
    ours, theirs = socket.socketpair()

    def coordinate() -> None:
        # Whoever reads the caller's output waits for every writer to close it.
        for fd in (STDOUT,) if keep_stderr else (STDOUT, STDERR):
            os.dup2(os.open(os.devnull, os.O_WRONLY), fd)
        Coordinator(plan, hooks, reopened, terminal, theirs.fileno()).run()

    files = [plan.function.call, plan.function.outcomes] if plan.function else []
    with theirs:
        pid = processes.fork(processes.COORDINATOR, coordinate, keep=[theirs.fileno(), *files])
    return RunningJob(plan.job, pid, ours)


class RunningJob:
    """A job under way. If this process dies, the job stops."""

    def __init__(self, job: Job, pid: int, connection: socket.socket) -> None:
        self.notify_failure: str | None = None  # Why --notify failed, if it ran here after the coordinator had died.
        self.coordinator_died = False
        self._job, self._pid, self._connection = job, pid, connection
        self._began = time.monotonic()
        self._decoder = Decoder()
        self._run = "unnamed"
        self._attempt = 1
        self._failed_attempts: dict[int, FailedAttempt] = {}
        self._verdict: Verdict | None = None
        self._reaped = False

    def events(self, timeout: Callable[[], float | None] = lambda: None) -> Iterator[list[Message]]:
        """Yield the job's events and output in batches, until the coordinator ends.

        A batch is empty if nothing came within `timeout()` seconds.
        """
        while self._connection.fileno() >= 0:
            if not select.select([self._connection], [], [], timeout())[0]:
                yield []
                continue
            try:
                data = self._connection.recv(4 * CHUNK)
            except ConnectionError:
                data = b""
            if not data:
                self._connection.close()
                return
            messages = list(self._decoder.feed(data))
            for message in messages:
                self._note(message)
            yield messages

    def stop(self, number: int = signal.SIGTERM) -> None:
        """Ask the job to stop, as this signal would. Safe to call from a signal handler."""
        self._send(Interrupted(number))

    def resize(self, terminal: Terminal) -> None:
        """Give the ranks' terminals a new size."""
        self._send(Resize(terminal))

    def wait(self) -> Verdict:
        """Wait for the job to end, dropping the events that were not read, and return its verdict."""
        for _ in self.events():
            pass
        if self._reaped and self._verdict:
            return self._verdict
        status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        self._reaped = True
        self.coordinator_died = status != 0 or self._verdict is None
        if self._verdict and self.coordinator_died:
            from muster.launch import lost_coordinator

            lost_coordinator.keep_verdict(self._verdict)
        elif self._verdict is None:
            from muster.launch import lost_coordinator

            seconds = time.monotonic() - self._began
            earlier = tuple(self._failed_attempts.values())
            self._verdict, self.notify_failure = lost_coordinator.record_loss(
                self._run, self._attempt, earlier, status, seconds, self._job.notify
            )
        return self._verdict

    def _note(self, message: Message) -> None:
        match message.event if isinstance(message, Entry) else message:
            case RunOpened() as opened:
                self._run = opened.run
            case Planned(attempt):
                self._attempt = attempt
            case FailedAttempt(attempt) as failed:
                self._failed_attempts[attempt] = failed
            case Verdict() as verdict:
                self._verdict = verdict

    def _send(self, message: Message) -> None:
        with contextlib.suppress(OSError):
            self._connection.send(frame(message), socket.MSG_DONTWAIT)
