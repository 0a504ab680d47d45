"""A rank that is steadily the last to arrive.

The others wait for it, and it waits for nobody. So it is the one that is least often found inside a collective, which
needs no clock to agree with another. Samples are summed over windows in which the job moved, so one long wait, such as
for a checkpoint, is only one window.
"""

import collections
import math
import statistics
from typing import NamedTuple

from muster.protocol.events import RankStatus

_WINDOW = 2.0
_WINDOWS = (6, 40)  # the fewest that can show it, and the most that are kept
_LEAST_COST = 0.15


class Stragglers(NamedTuple):
    ranks: list[int]
    cost: float  # the share of their time that the others spend waiting for these


class Arrivals:
    def __init__(self, size: int, now: float) -> None:
        self._size, self._opened = size, now
        self._samples, self._waits, self._moved = ([0] * size for _ in range(3))
        self._windows: collections.deque[tuple[list[float], float, int]] = collections.deque(maxlen=_WINDOWS[1])
        self._named: set[int] = set()

    def add(self, vitals: RankStatus, *, moved: bool) -> None:
        if not 0 <= vitals.waits <= vitals.samples < 1 << 32:
            return
        self._samples[vitals.rank] += vitals.samples
        self._waits[vitals.rank] += vitals.waits
        self._moved[vitals.rank] += moved

    def review(self, now: float) -> Stragglers | None:
        """Each rank is named once."""
        if self._size < 2 or now - self._opened < _WINDOW or min(self._moved) < 1 or min(self._samples) < 4:
            return None
        shares = [waits / samples for waits, samples in zip(self._waits, self._samples, strict=True)]
        self._windows.append((shares, statistics.median_high(shares), min(self._samples)))
        self._samples, self._waits, self._moved = ([0] * self._size for _ in range(3))
        self._opened = now
        if len(self._windows) < _WINDOWS[0]:
            return None
        suspects = (rank for rank in range(self._size) if shares[rank] < self._windows[-1][1])
        costs = {rank: cost for rank in suspects if (cost := self._cost(rank))}
        if not costs.keys() - self._named or len(costs) > max(self._size // 4, 1):
            return None
        self._named |= costs.keys()
        return Stragglers(sorted(costs), max(costs.values()))

    def _cost(self, rank: int) -> float:
        gaps = [usual - shares[rank] for shares, usual, _ in self._windows]
        if sum(gap > 0 for gap in gaps) < 0.85 * len(gaps) or statistics.median(gaps) < _LEAST_COST:
            return 0
        # The error of a difference of two shares. The more ranks there are, the likelier that one stands out by chance.
        usual = statistics.fmean(usual for _, usual, _ in self._windows)
        middle = min(max(usual - statistics.fmean(gaps) / 2, 0.05), 0.95)
        error = math.sqrt(2 * middle * (1 - middle) / sum(min(samples, 50) for _, _, samples in self._windows))
        return statistics.fmean(gaps) if statistics.fmean(gaps) > (4 + math.log10(self._size) / 2) * error else 0
