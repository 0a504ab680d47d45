"""Carry out one `muster profile` on this host's ranks. `rank/profiling/` has the ranks' side."""

import binascii
import collections
import random
import time
from collections.abc import Callable, Mapping
from typing import Any

from muster.agent.connection import Uplink
from muster.agent.monitor.activity import RankActivity
from muster.protocol.profiles import EXPORT_WAIT, Activity, AskProfile, RankProfile, SampledStack, TracePiece
from muster.protocol.stacks import Frame
from muster.rank import ipc
from muster.system.event_loop import Loop

_SAMPLE_INTERVAL = 0.02
_MAX_STACKS = 2000  # for each rank; further stacks count only towards their activity
_PIECE_BYTES, _PIECE_INTERVAL = 192 << 10, 0.02  # a trace is paced, so that it does not hold up the job's events

_Frames = tuple[tuple[str, int, str, str], ...]


class _Samples:
    """The samples of one rank. Each stands for the time since the one before, as a busy rank may answer late."""

    def __init__(self, rank: int) -> None:
        self.rank, self.count = rank, 0
        self.asked_pid: int | None = None  # the process that has yet to answer
        self._seconds: dict[tuple[Activity, _Frames], float] = collections.defaultdict(float)
        self._at = time.monotonic()

    def add(self, activity: Activity, frames: _Frames) -> None:
        """Take in the rank's answer."""
        if len(self._seconds) >= _MAX_STACKS and (activity, frames) not in self._seconds:
            frames = ()
        now = time.monotonic()
        self._seconds[activity, frames] += now - self._at
        self._at, self.count, self.asked_pid = now, self.count + 1, None

    def profile(self, number: int, hide: Callable[[str], str]) -> RankProfile:
        """Return the samples as an answer, in which each distinct frame appears once."""
        indices: dict[tuple[str, int, str, str], int] = {}
        stacks = []
        for (activity, frames), seconds in self._seconds.items():
            path = tuple(indices.setdefault(frame, len(indices)) for frame in frames)
            stacks.append(SampledStack(activity, round(seconds, 4), path))
        table = tuple(Frame(hide(file), line, function, hide(source)) for file, line, function, source in indices)
        return RankProfile(number, self.rank, self.count, table, tuple(stacks))


class Profiler:
    """Serves the requests of `muster profile` for a set of ranks, which are known by their local ranks."""

    def __init__(self, loop: Loop, uplink: Uplink, ranks: Mapping[int, RankActivity]) -> None:
        self._loop, self._uplink, self._ranks = loop, uplink, ranks
        self._sampling: dict[int, dict[int, _Samples]] = {}  # by the request's number
        self._tracing: set[int] = set()

    def begin(self, ask: AskProfile) -> None:
        """Start sampling, or ask for the trace if the rank is on this host."""
        if not ask.steps:
            self._sampling[ask.number] = {index: _Samples(each.rank.number) for index, each in self._ranks.items()}
            self._sample(ask.number, time.monotonic() + ask.seconds)
            return
        traced = next((each for each in self._ranks.values() if each.rank.number == ask.rank), None)
        if traced is None:
            return
        self._tracing.add(ask.number)
        if not traced.link:
            self._refuse_trace(ask.number, "it runs no Python that Muster can reach")
        elif traced.rank.page.step is None:
            self._refuse_trace(ask.number, "it has reported no step, so Muster cannot tell when one begins")
        else:
            traced.link.send(ipc.PROFILE + ipc.pack(("trace", ask.number, ask.steps, ask.seconds)))
            step = traced.rank.page.step
            self._loop.after(ask.seconds, lambda: self._on_trace_overdue(ask, traced, step))

    def on_report(self, local_rank: int, report: tuple[Any, ...]) -> None:
        """Take in a hook's answer."""
        match report:
            case ("profile-sample", number, activity, frames) if local_rank in self._sampling.get(number, ()):
                self._sampling[number][local_rank].add(activity, frames)
            case ("profile-trace", number, _, problem) if problem:
                self._refuse_trace(number, problem)
            case ("profile-trace", number, data, _) if number in self._tracing:
                self._tracing.remove(number)
                self._send_trace(number, memoryview(data))

    def close(self) -> None:
        """Send what has been sampled so far, because the ranks have ended."""
        for number in list(self._sampling):
            self._finish(number)
        for number in list(self._tracing):
            self._refuse_trace(number, "it ended first")

    def _sample(self, number: int, deadline: float) -> None:
        if number not in self._sampling:
            return
        if time.monotonic() >= deadline:
            self._finish(number)
            return
        for local_rank, samples in self._sampling[number].items():
            link = self._ranks[local_rank].link if local_rank in self._ranks else None
            if link and samples.asked_pid != link.pid:
                samples.asked_pid = link.pid
                link.send(ipc.PROFILE + ipc.pack(("sample", number)))
        # The interval is random, because regular samples could always hit the same point of the training loop.
        self._loop.after(_SAMPLE_INTERVAL * random.uniform(0.5, 1.5), lambda: self._sample(number, deadline))

    def _finish(self, number: int) -> None:
        for samples in self._sampling.pop(number).values():
            self._uplink.send(samples.profile(number, self._uplink.secrets.hide))
        for link in (link for activity in self._ranks.values() for link in activity.links):
            link.send(ipc.PROFILE + ipc.pack(("end",)))

    def _on_trace_overdue(self, ask: AskProfile, traced: RankActivity, first_step: int | None) -> None:
        if ask.number not in self._tracing:
            return
        problem = "its steps did not end in time; raise --seconds"
        if traced.link and traced.rank.page.step != first_step:
            self._loop.after(EXPORT_WAIT, lambda: self._refuse_trace(ask.number, problem))
        else:
            self._refuse_trace(ask.number, problem)

    def _refuse_trace(self, number: int, problem: str) -> None:
        if number in self._tracing:
            self._tracing.remove(number)
            self._uplink.send(TracePiece(number, problem=self._uplink.secrets.hide(problem)))

    def _send_trace(self, number: int, data: memoryview) -> None:
        self._uplink.send(TracePiece(number, binascii.b2a_base64(data[:_PIECE_BYTES], newline=False).decode()))
        if data:
            self._loop.after(_PIECE_INTERVAL, lambda: self._send_trace(number, data[_PIECE_BYTES:]))
