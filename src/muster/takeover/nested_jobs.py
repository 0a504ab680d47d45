"""Reads the state of the jobs that a command or a task has launched. `nested_report.py` writes it."""

import contextlib
import os

from muster.agent.connection import Uplink
from muster.job.environment import TASK_JOB_FILES
from muster.protocol import codec, commands, control_socket, events
from muster.protocol.channel import Channel
from muster.protocol.debugger import DebuggerInput, DebuggerOutput
from muster.protocol.events import NestedJob
from muster.protocol.profiles import AskProfile, ProfileAnswer
from muster.protocol.stacks import Stack
from muster.system import procfs
from muster.system.event_loop import Loop


class NestedJobMonitor:
    """Runs in the command's agent, and reports the nested job that matters most to the coordinator."""

    def __init__(self, loop: Loop, uplink: Uplink, folder: str) -> None:
        self.job: NestedJob | None = None
        self._loop, self._uplink, self._folder = loop, uplink, folder
        self._reported: NestedJob | None = None
        self._debuggers: dict[str, Channel] = {}  # The connections that carry prompts, by their job's endpoint.

    def review(self) -> None:
        """Read the jobs' files, and report any change.

        Of several jobs, a paused or stalled one is chosen first, then the live one that began last, and then the last
        of all.
        """
        jobs = self._read()
        if not jobs:
            return
        *others, chosen = sorted(jobs, key=lambda path: _urgency(jobs[path]))
        self.job = jobs[chosen]
        for path in others:
            if not jobs[path].live:
                with contextlib.suppress(OSError):
                    os.unlink(path)
        # The step and the metrics change all the time, so they travel in heartbeats instead.
        if (state := self.job._replace(step=None, metrics={})) != self._reported:
            self._reported = state
            self._uplink.send(state)

    def ask(self, ask: commands.AskStacks | AskProfile) -> None:
        """Pass a request for stacks or for a profile on to the nested job, and relay the answers."""
        job = self.job
        if not (job and job.endpoint == ask.inner and (connection := control_socket.connect(job.endpoint, job.pid))):
            return

        def relay(answer: codec.Message) -> None:
            if isinstance(answer, Stack):
                self._uplink.send(events.NestedStack(answer))
            elif isinstance(answer, ProfileAnswer):
                self._uplink.send(answer)

        fd = connection.detach()
        channel = Channel(self._loop, fd, fd, relay, lambda: None)
        channel.send(ask._replace(inner=""))
        self._loop.after(ask.longest_wait if isinstance(ask, AskProfile) else ask.patience + 1, channel.close)

    def debug(self, command: DebuggerInput) -> None:
        """Pass what `muster debug` has sent on to the nested job, and relay its debugger's output from now on."""
        job, channel = self.job, self._debuggers.get(command.inner)
        if not channel:
            if not (job and job.endpoint == command.inner and (found := control_socket.connect(job.endpoint, job.pid))):
                return

            def relay(answer: codec.Message) -> None:
                if isinstance(answer, DebuggerOutput):
                    self._uplink.send(answer)

            fd = found.detach()
            channel = self._debuggers[job.endpoint] = Channel(self._loop, fd, fd, relay, lambda: None)
        channel.send(command._replace(inner=""))

    def _read(self) -> dict[str, NestedJob]:
        jobs = {}
        with contextlib.suppress(OSError):
            for entry in os.scandir(self._folder):
                if entry.name.startswith(TASK_JOB_FILES) and (job := _load(entry.path)):
                    jobs[entry.path] = job
        return jobs


def _urgency(job: NestedJob) -> tuple[bool, bool, bool, float]:
    return job.live, bool(job.paused), bool(job.stall), job.began


def _load(path: str) -> NestedJob | None:
    with contextlib.suppress(OSError, codec.Malformed), open(path, "rb") as file:
        if isinstance(job := codec.decode(file.read()), NestedJob):
            return job if procfs.status(job.pid) else job._replace(live=False, stall=None)
    return None
