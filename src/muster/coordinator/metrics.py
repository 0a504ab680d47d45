"""Turns the agents' heartbeats and usage reports into the run's measurements, and warns if memory will run out."""

import collections
import time
from collections.abc import Callable

from muster import formatting
from muster.coordinator.recorder import Recorder
from muster.diagnosis.memory_growth import MemoryGrowthDetector
from muster.protocol import events
from muster.protocol.metrics import merge
from muster.protocol.verdict import Verdict
from muster.runs import metrics

_RATE_WINDOW = 10.0
# The history gets this many points each time its age grows by a factor of e: about 5,000 a week.
_HISTORY_DENSITY = 500


class _StepRate:
    """Measures one rank's steps a second, from the times at which its step was seen to change."""

    def __init__(self) -> None:
        self._changes: collections.deque[tuple[float, int]] = collections.deque()
        self.total: int | None = None
        self.is_counted = False

    @property
    def step(self) -> int | None:
        return self._changes[-1][1] if self._changes else None

    def add(self, report: events.RankStatus | events.Exited, now: float) -> None:
        """Record the rank's current step. One that goes backwards, or has a new source, restarts the measurement."""
        if (step := report.step) is None:
            return
        if self._changes and (step < self._changes[-1][1] or report.is_counted != self.is_counted):
            self._changes.clear()
        self.total, self.is_counted = report.total, report.is_counted
        if step == self.step:
            return
        self._changes.append((now, step))
        while len(self._changes) > 2 and now - self._changes[1][0] > _RATE_WINDOW:
            self._changes.popleft()

    def age(self, now: float) -> float:
        """Return the seconds since the step last changed."""
        return round(now - self._changes[-1][0], 3) if self._changes else 0.0

    def rate(self, now: float) -> float | None:
        """Return the recent steps a second, or None until the step has changed twice."""
        if len(self._changes) < 2:
            return None
        (first_at, first), (last_at, last) = self._changes[0], self._changes[-1]
        # An overdue step lowers the rate, so that a stalled job does not keep showing its last one.
        usual = (last_at - first_at) / (len(self._changes) - 1)
        return float(f"{(last - first) / max(last_at - first_at, now - first_at - 2 * usual, 1e-3):.4g}")


class MetricsRecorder:
    """Keeps `latest.json` and `history.jsonl` of a run up to date."""

    def __init__(self, run: Recorder, warn: Callable[[str], object]) -> None:
        self._run, self._warn = run, warn
        self._began = time.monotonic()
        self._plan = events.Planned(0, ())
        self._reset()

    def _reset(self) -> None:
        self._statuses: dict[int, events.RankStatus] = {}
        self._usage: dict[int, events.RankUsage] = {}
        self._rates: dict[int, _StepRate] = collections.defaultdict(_StepRate)
        self._growth: dict[int, MemoryGrowthDetector] = collections.defaultdict(MemoryGrowthDetector)
        self._first_memory: dict[int, int] = {}
        self._hosts_metrics: dict[int, dict[str, str]] = {}  # By the first rank of each host.
        self._last_metrics: dict[int, dict[str, str]] = {}  # Of the ranks that have exited.
        self.latest = metrics.Point(0, self._plan.attempt)
        self._moved = self._has_warned = False
        self._next_point = self._next_latest = 0.0
        self._size = sum(host.ranks for host in self._plan.hosts)

    def add(self, host: int | None, event: events.Event) -> None:
        """Take in one event, and write the measurements if they are due."""
        now = time.monotonic()
        match event:
            case events.Planned():
                self._plan = event
                self._reset()
            case events.Heartbeat(ranks):
                for status in ranks:
                    if 0 <= status.rank < self._size:
                        self._statuses[status.rank] = status
                        self._rates[status.rank].add(status, now)
                if not self._moved and any(status.moves or status.step for status in ranks):
                    self._moved = True
                    self._write(now, force=True)
            case events.HostUsage(ranks) if ranks and host is not None:
                usages = {usage.rank: usage for usage in ranks if 0 <= usage.rank < self._size}
                self._usage |= usages
                if usages:
                    self._hosts_metrics[self._host_of(min(usages)).first_rank] = event.metrics
                    self._forecast_memory(host, list(usages.values()), event, now)
                self._write(now)
            case events.Exited(rank) if 0 <= rank < self._size:
                self._rates[rank].add(event, now)
                self._last_metrics[rank] = event.metrics
            case events.Retrying() | Verdict() if self._rates or self._usage:
                self._write(now, force=True)

    def _write(self, now: float, *, force: bool = False) -> None:
        if not force and now < self._next_latest:
            return
        self._next_latest = now + 0.9 * (1 + self._size / 400)
        # A script may report its steps on one rank only, and the others' are then counted.
        stepping = (steps for steps in self._rates.values() if steps.step is not None)
        ahead = max(stepping, key=lambda steps: (not steps.is_counted, steps.step), default=_StepRate())
        largest = max(self._usage.values(), key=lambda usage: usage.memory, default=events.RankUsage(0))
        point = self.latest = metrics.Point(
            at=round(time.time(), 3),
            attempt=self._plan.attempt,
            moved=self._moved or bool(ahead.step),
            step=ahead.step,
            rate=ahead.rate(now),
            metrics=self._merged_metrics(),
            memory=largest.memory,
            shared=largest.shared,
            total=ahead.total,
            is_counted=ahead.is_counted,
            step_age=ahead.age(now),
        )
        readings = []
        for rank in sorted(self._usage.keys() | self._last_metrics.keys()):
            usage, last = self._usage.get(rank, events.RankUsage(rank)), self._last_metrics.get(rank, {})
            status, steps = self._statuses.get(rank, events.RankStatus(rank)), self._rates[rank]
            readings.append(metrics.Reading(usage, steps.step, steps.rate(now), status.waiting, status.busy, last))
        self._run.write_latest(metrics.encode(metrics.Latest(point, tuple(readings))))
        if force or now >= self._next_point:
            self._next_point = now + (now - self._began) / _HISTORY_DENSITY
            self._run.write_history(metrics.encode(point))

    def _host_of(self, rank: int) -> events.PlannedHost:
        return [host for host in self._plan.hosts if host.first_rank <= rank][-1]

    def _merged_metrics(self) -> dict[str, str]:
        """Combine all ranks' metrics. What a rank had when it exited is newer than its host's report."""
        by_rank = []
        for host in self._plan.hosts:
            ranks = range(host.first_rank, host.first_rank + host.ranks)
            last = [self._last_metrics[rank] for rank in ranks if rank in self._last_metrics]
            by_rank += last if len(last) == host.ranks else [*last, self._hosts_metrics.get(host.first_rank, {})]
        return merge(by_rank)

    def _forecast_memory(
        self, host: int, usages: list[events.RankUsage], host_usage: events.HostUsage, now: float
    ) -> None:
        # Large ranks are measured in turn, so until each has been measured once, the sum would seem to rise.
        if self._has_warned or not all(usage.own for usage in usages):
            return
        grown = {usage.rank: usage.own - self._first_memory.setdefault(usage.rank, usage.own) for usage in usages}
        used = sum(usage.own for usage in usages)
        if forecast := self._growth[host].add(now, used, host_usage.room, training=self._moved):
            self._has_warned = True
            most = max(grown, key=grown.__getitem__)
            name = self._host_of(most).name
            self._warn(
                formatting.printable(
                    f"warning: memory on {name} is growing by "
                    f"{formatting.size(int(forecast.rate * 60))} a minute, most in "
                    f"rank {most}; at that rate it reaches the limit of {formatting.size(host_usage.limit)} "
                    f"in about {formatting.duration(forecast.seconds)}"
                )
            )
