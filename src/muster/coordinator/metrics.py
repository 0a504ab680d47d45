"""Turns agents' passing reports into the run's measurements, and warns of memory that will run out."""

import collections
import time
from collections.abc import Callable

from muster import formatting
from muster.coordinator.recorder import Recorder
from muster.diagnosis.memory_growth import Growth
from muster.protocol import events
from muster.protocol.verdict import Verdict
from muster.runs import metrics

_RATE_WINDOW = 10.0
_POINTS_TO_DOUBLE = 500  # the history thins as it grows: a week takes some 5,000 points


class _Pace:
    """Steps a second, between the times at which the step was seen to change."""

    def __init__(self) -> None:
        self._changes: collections.deque[tuple[float, int]] = collections.deque()

    @property
    def step(self) -> int | None:
        return self._changes[-1][1] if self._changes else None

    def add(self, step: int | None, now: float) -> None:
        if step is None or step == self.step:
            return
        if self._changes and step < self._changes[-1][1]:
            self._changes.clear()
        self._changes.append((now, step))
        while len(self._changes) > 2 and now - self._changes[1][0] > _RATE_WINDOW:
            self._changes.popleft()

    def rate(self, now: float) -> float | None:
        if len(self._changes) < 2:
            return None
        (first_at, first), (last_at, last) = self._changes[0], self._changes[-1]
        # A step that is overdue counts against the rate, so that a stalled job does not keep its last one.
        usual = (last_at - first_at) / (len(self._changes) - 1)
        return float(f"{(last - first) / max(last_at - first_at, now - first_at - 2 * usual, 1e-3):.4g}")


class MetricsRecorder:
    def __init__(self, run: Recorder, warn: Callable[[str], object]) -> None:
        self._run, self._warn = run, warn
        self._began = time.monotonic()
        self._plan = events.Planned(0, ())
        self._reset()

    def _reset(self) -> None:
        self._vitals: dict[int, events.RankStatus] = {}
        self._gauges: dict[int, events.RankUsage] = {}
        self._paces: dict[int, _Pace] = collections.defaultdict(_Pace)
        self._growth: dict[int, Growth] = collections.defaultdict(Growth)
        self._first_own: dict[int, int] = {}
        self._metrics: dict[str, str] = {}
        self._moved = self._has_warned = False
        self._next_point = self._next_latest = 0.0
        self._size = sum(host.ranks for host in self._plan.hosts)

    def add(self, host: int | None, event: events.Event) -> None:
        now = time.monotonic()
        match event:
            case events.Planned():
                self._plan = event
                self._reset()
            case events.Heartbeat(ranks):
                for vitals in ranks:
                    if 0 <= vitals.rank < self._size:
                        self._vitals[vitals.rank] = vitals
                        self._paces[vitals.rank].add(vitals.step, now)
                if not self._moved and any(vitals.moves for vitals in ranks):
                    self._moved = True
                    self._write(now, force=True)
            case events.HostUsage(ranks) if ranks and host is not None:
                gauges = {gauge.rank: gauge for gauge in ranks if 0 <= gauge.rank < self._size}
                self._gauges |= gauges
                if gauges and min(gauges) == min(self._gauges):
                    self._metrics = event.metrics
                if gauges:
                    self._foresee(host, list(gauges.values()), event, now)
                self._write(now)
            case events.Exited(rank) if 0 <= rank < self._size:
                self._paces[rank].add(event.step, now)
            case events.Retrying() | Verdict() if self._paces or self._gauges:
                self._write(now, force=True)

    def _write(self, now: float, *, force: bool = False) -> None:
        if not force and now < self._next_latest:
            return
        self._next_latest = now + 0.9 * (1 + self._size / 400)
        ahead = max(self._paces.values(), key=lambda pace: pace.step or 0, default=_Pace())
        largest = max(self._gauges.values(), key=lambda gauge: gauge.memory, default=events.RankUsage(0))
        progress = self._moved, ahead.step, ahead.rate(now), self._metrics
        point = metrics.Point(round(time.time(), 3), self._plan.attempt, *progress, largest.memory, largest.shared)
        readings = []
        for rank, gauge in sorted(self._gauges.items()):
            vitals, pace = self._vitals.get(rank, events.RankStatus(rank)), self._paces[rank]
            readings.append(metrics.Reading(gauge, pace.step, pace.rate(now), vitals.waiting, vitals.busy))
        self._run.write_latest(metrics.encode(metrics.Latest(point, tuple(readings))))
        if force or now >= self._next_point:
            self._next_point = now + (now - self._began) / _POINTS_TO_DOUBLE
            self._run.write_history(metrics.encode(point))

    def _foresee(self, host: int, gauges: list[events.RankUsage], gauged: events.HostUsage, now: float) -> None:
        # Large ranks have their pages counted in turns, and the sum would seem to rise as each has its first.
        if self._has_warned or not all(gauge.own for gauge in gauges):
            return
        grown = {gauge.rank: gauge.own - self._first_own.setdefault(gauge.rank, gauge.own) for gauge in gauges}
        used = sum(gauge.own for gauge in gauges)
        if forecast := self._growth[host].add(now, used, gauged.room, training=self._moved):
            self._has_warned = True
            most = max(grown, key=grown.__getitem__)
            name = [each.name for each in self._plan.hosts if each.first_rank <= most][-1]
            self._warn(
                formatting.printable(
                    f"warning: memory on {name} is growing by "
                    f"{formatting.size(int(forecast.rate * 60))} a minute, most in "
                    f"rank {most}; at that rate it reaches the limit of {formatting.size(gauged.limit)} "
                    f"in about {formatting.duration(forecast.seconds)}"
                )
            )
