"""Finds stragglers: ranks that are steadily the last to arrive at collectives.

The other ranks wait for a straggler, and it waits for nobody. So it is the rank that samples least often find inside a
collective, and no two clocks need to agree. Samples are summed over windows in which every rank made progress. One long
wait, such as for a checkpoint, is therefore only one window.
"""

import collections
import math
import statistics
from typing import NamedTuple

from muster import formatting
from muster.protocol.events import RankStatus, Straggling

_WINDOW = 2.0
_FEWEST_WINDOWS, _MOST_WINDOWS = 6, 40
_LEAST_COST = 0.15


class Stragglers(NamedTuple):
    """The ranks that slow the job down."""

    ranks: list[int]
    cost: float  # The share of their time that the other ranks spend waiting for these.


def describe(event: Straggling) -> str:
    """Say which ranks slow the job down, and by how much."""
    verb, them = ("is", "it") if len(event.ranks) == 1 else ("are", "them")
    return (
        f"{formatting.ranks(event.ranks)} on {formatting.listing(event.hosts, 3)} {verb} steadily the last to arrive "
        f"at collectives: the others spend about {round(event.cost * 20) * 5}% of their time waiting for {them}"
    )


class _Window(NamedTuple):
    """How much each rank waited during one window."""

    shares: list[float]  # For each rank, the share of its samples that found it waiting.
    median: float
    samples: int  # The fewest that any rank had.


class StragglerDetector:
    """Compares how often the ranks of one attempt are found waiting in a collective."""

    def __init__(self, size: int, now: float) -> None:
        self._size, self._window_start = size, now
        self._samples, self._waits, self._moved = ([0] * size for _ in range(3))
        self._windows: collections.deque[_Window] = collections.deque(maxlen=_MOST_WINDOWS)
        self._reported: set[int] = set()

    def add(self, status: RankStatus, *, moved: bool) -> None:
        """Add one rank's samples from a heartbeat. `moved` says whether the rank made progress."""
        if not 0 <= status.waits <= status.samples < 1 << 32:
            return
        self._samples[status.rank] += status.samples
        self._waits[status.rank] += status.waits
        self._moved[status.rank] += moved

    def review(self, now: float) -> Stragglers | None:
        """Close the current window if it is complete, and return the stragglers if one of them is new."""
        if self._size < 2 or now - self._window_start < _WINDOW or min(self._moved) < 1 or min(self._samples) < 4:
            return None
        shares = [waits / samples for waits, samples in zip(self._waits, self._samples, strict=True)]
        self._windows.append(_Window(shares, statistics.median_high(shares), min(self._samples)))
        self._samples, self._waits, self._moved = ([0] * self._size for _ in range(3))
        self._window_start = now
        if len(self._windows) < _FEWEST_WINDOWS:
            return None
        suspects = (rank for rank in range(self._size) if shares[rank] < self._windows[-1].median)
        costs = {rank: cost for rank in suspects if (cost := self._cost(rank))}
        if not costs.keys() - self._reported or len(costs) > max(self._size // 4, 1):
            return None
        self._reported |= costs.keys()
        return Stragglers(sorted(costs), max(costs.values()))

    def _cost(self, rank: int) -> float:
        """Return the share of time that the others wait for this rank, or 0 if that could be chance."""
        gaps = [window.median - window.shares[rank] for window in self._windows]
        if sum(gap > 0 for gap in gaps) < 0.85 * len(gaps) or statistics.median(gaps) < _LEAST_COST:
            return 0
        # This is the standard error of a difference of two shares. The threshold rises with the number of ranks, since
        # one of many is likelier to stand out by chance.
        usual = statistics.fmean(window.median for window in self._windows)
        middle = min(max(usual - statistics.fmean(gaps) / 2, 0.05), 0.95)
        error = math.sqrt(2 * middle * (1 - middle) / sum(min(window.samples, 50) for window in self._windows))
        return statistics.fmean(gaps) if statistics.fmean(gaps) > (4 + math.log10(self._size) / 2) * error else 0
