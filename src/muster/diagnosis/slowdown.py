"""Finds a lasting drop in a job's steps a second, and what the ranks now spend the extra time on.

Time is cut into windows that each hold several steps. A pause, however long, is therefore only one slow window, and a
drop is reported only after many in a row. Windows in which a rank was seen to evaluate, save or compile are left out.
"""

import collections
import statistics
from typing import NamedTuple

from muster import formatting
from muster.protocol.events import Notice, RankStatus

_WINDOW_SECONDS, _WINDOW_STEPS = 2.0, 5
_FEWEST_WINDOWS = 4  # Both before a drop and after it.
_SLOW = 0.7  # A window is slow below this share of the usual rate.
# A drop must last for a tenth of the time that the job has trained, within these limits.
SHORTEST_DROP, _LONGEST_DROP = 15.0, 300.0
_EXCUSED = ("saving", "evaluating", "compiling")
_EXCUSED_SHARE = 0.2  # Less than this cannot make a window slow.
_MOST_RATES = 256
_WAITS = {
    "data": "waiting for the DataLoader",
    "collectives": "waiting in collectives",
    "device": "waiting for the GPU",
}

_Samples = dict[int, collections.Counter[str]]  # For each rank, how often it was found at each activity.


class _Window(NamedTuple):
    first_step: int
    steps: int
    seconds: float

    @property
    def rate(self) -> float:
        return self.steps / self.seconds


class SlowdownDetector:
    """Follows the steps of one attempt's lowest rank, and the activities of all its ranks."""

    def __init__(self) -> None:
        self._followed: tuple[bool, int] | None = None  # Whether that rank's steps are only counted, and its number.
        self._reset()

    def _reset(self) -> None:
        self._start: tuple[float, int] | None = None  # The time and the step at which the open window began.
        self._step: int | None = None
        self._trained = 0.0
        self._rates: list[float] = []  # Of the usual windows. Only every `_stride`th is kept.
        self._stride, self._usual_windows = 1, 0
        self._last_usual: _Window | None = None
        self._slow: list[_Window] = []
        self._open_samples: _Samples = {}
        self._usual_samples: _Samples = {}
        self._slow_samples: _Samples = {}

    def add(self, status: RankStatus, now: float) -> list[Notice]:
        """Take in one rank's part of a heartbeat, and return the notice of a drop that has now lasted long enough."""
        if not status.activities:  # As for a process that only stands for the ranks that it has started.
            return []
        self._open_samples.setdefault(status.rank, collections.Counter()).update(status.activities)
        candidate = (status.is_counted, status.rank)
        if status.step is None or (self._followed and candidate > self._followed) or status.step == self._step:
            return []
        if candidate != self._followed or (self._step is not None and status.step < self._step):
            self._followed = candidate
            self._reset()
        is_first_sight, self._step = self._step is None, status.step
        if self._start is None:
            # A trainer reports its first step before it has taken any, so timing begins at the first change.
            self._start, self._open_samples = None if is_first_sight else (now, status.step), {}
            return []
        window = _Window(self._start[1], status.step - self._start[1], now - self._start[0])
        if window.seconds < _WINDOW_SECONDS or window.steps < _WINDOW_STEPS:
            return []
        samples, self._open_samples, self._start = self._open_samples, {}, (now, status.step)
        self._trained += window.seconds
        if any(_share(counts, *_EXCUSED) >= _EXCUSED_SHARE for counts in samples.values()):
            return []
        return self._judge(window, samples)

    def _judge(self, window: _Window, samples: _Samples) -> list[Notice]:
        if len(self._rates) < _FEWEST_WINDOWS or window.rate >= _SLOW * statistics.median(self._rates):
            self._add_usual(window, samples)
            return []
        self._slow.append(window)
        _merge(self._slow_samples, samples)
        # The median keeps one long pause from making a short drop look long.
        lasted = len(self._slow) * statistics.median(each.seconds for each in self._slow)
        if len(self._slow) < _FEWEST_WINDOWS or lasted < min(max(self._trained / 10, SHORTEST_DROP), _LONGEST_DROP):
            return []
        notice = Notice(self._describe(), topic="slowdown")
        # The new rate is the usual one from now on, so that only a further drop gets another notice.
        self._rates, self._usual_samples = [each.rate for each in self._slow], self._slow_samples
        self._stride, self._last_usual, self._slow, self._slow_samples = 1, window, [], {}
        return [notice]

    def _add_usual(self, window: _Window, samples: _Samples) -> None:
        self._slow, self._slow_samples, self._last_usual = [], {}, window
        _merge(self._usual_samples, samples)
        self._usual_windows += 1
        if self._usual_windows % self._stride == 0:
            self._rates.append(window.rate)
        if len(self._rates) >= _MOST_RATES:  # The usual rate covers the whole attempt, so a slow decline shows too.
            self._rates, self._stride = self._rates[::2], 2 * self._stride

    def _describe(self) -> str:
        before, after = statistics.median(self._rates), statistics.median(each.rate for each in self._slow)
        rates = f"{_rounded(before)} to {_rounded(after)} steps/s"
        return f"slower since step {self._first_slow_step(before, after)}: {rates}; {self._what_grew(before, after)}"

    def _first_slow_step(self, before: float, after: float) -> int:
        """Estimate where the rate changed, from the steps and the seconds of the two windows around the change."""
        last, first = self._last_usual, self._slow[0]
        if last is None or last.first_step + last.steps != first.first_step:
            return first.first_step
        steps, seconds = last.steps + first.steps, last.seconds + first.seconds
        fast_seconds = (steps - after * seconds) / (before - after)
        return last.first_step + min(max(round(before * fast_seconds), 0), steps)

    def _what_grew(self, before: float, after: float) -> str:
        """Name the wait that accounts for most of a step's extra time, on the ranks that the others do not wait for."""
        ranks = sorted(self._slow_samples.keys() & self._usual_samples.keys())
        grew: dict[str, list[int]] = {}
        for rank in ranks:
            now, earlier = self._slow_samples[rank], self._usual_samples[rank]
            extra = {each: _share(now, each) / after - _share(earlier, each) / before for each in (*_WAITS, "other")}
            grew.setdefault(max(extra, key=extra.__getitem__), []).append(rank)
        # When one rank is slow, the others wait for it in collectives or, under NCCL, for their GPUs.
        activity = next((each for each in ("data", "other", "device", "collectives") if each in grew), "other")
        slow = grew.get(activity, ranks)
        is_everywhere = len(slow) == len(ranks)
        if activity == "other":
            where = "" if is_everywhere else f" on {formatting.ranks(slow)}"
            return f"the code itself takes longer{where}, and `muster profile` shows which lines"
        share = statistics.fmean(_share(self._slow_samples[rank], activity) for rank in slow)
        who = "ranks" if is_everywhere and len(slow) > 1 else formatting.ranks(slow)
        verb, their = ("spends", "its") if len(slow) == 1 else ("spend", "their")
        return f"{who} now {verb} {round(share * 20) * 5}% of {their} time {_WAITS[activity]}"


def _share(counts: collections.Counter[str], *activities: str) -> float:
    return sum(counts[each] for each in activities) / max(counts.total(), 1)


def _merge(total: _Samples, samples: _Samples) -> None:
    for rank, counts in samples.items():
        total.setdefault(rank, collections.Counter()).update(counts)


def _rounded(rate: float) -> str:
    return f"{rate:.0f}" if rate >= 10 else f"{rate:.2g}"
