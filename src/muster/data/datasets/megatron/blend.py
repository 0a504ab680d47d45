"""Compute Megatron's blend of several datasets exactly, with vectorized NumPy in place of its C++ loop.

Megatron's rule: position i goes to the part (the dataset) that is furthest behind, which is the one with the largest
`weight * max(i, 1) - count`. Ties go to the first. Rounding in float64 decides near-ties, so the order has no period
and no closed form.

But the rule converges: two runs whose counts differ a little soon agree. So a window of positions is cut into
segments, which start from guessed counts and all advance together, each in one *lane* (column) of a NumPy operation. A
segment is correct if the previous one is correct and ends with the counts that this one began with. Segments that fail
this test are run again.

The count of a part with a tiny weight converges slowly, since that part is drawn once in many segments. So each new
guess takes a part's count from the last segment that drew it, which corrects all the segments between at once. Whatever
is still wrong after a few rounds is computed one position at a time. So guesses affect only the speed, never the
result, and the worst case is the plain loop.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_PARTS = 32766

Floats = NDArray[np.float64]  # counts are floats too: they stay exact, and need no conversion at each step
Column = NDArray[Any]

_CELLS = 1 << 16  # values that one operation works on, so that they stay in the processor's cache
_MOST_LANES = 12_000
_FEWEST_LANES = 12  # with fewer, the plain loop is quicker
_FEW_PARTS = 5  # up to here, a pass for each part is quicker than fancy indexing
_MANY_PARTS = 24  # from here, argmax along a lane's own values is quicker than passes over all the lanes
_MOST_PARTS_IN_LANES = 255  # with more, one position alone fills a NumPy operation
_ROUNDS = 10
_TILE = 96  # steps that are gathered before they are written out, since lanes lie far apart in the output


def normalized(weights: Sequence[float]) -> list[float]:
    """Scale weights so that they add up to 1."""
    values = np.array(weights, np.float64)
    return list(map(float, values / values.sum()))


def fill(parts: Column, samples: Column, weights: Sequence[float]) -> NDArray[np.int64]:
    """Write each position's part to `parts`, and its sample in that part to `samples`. Return each part's count."""
    _choose(parts, np.array(weights, np.float64))
    return _number_samples(parts, samples, len(weights))


def fill_exhaustive(parts: Column, samples: Column, sizes: Sequence[int]) -> NDArray[np.int64]:
    """Do as `fill` does, but draw every sample of every part exactly once: a used-up part is not drawn again."""
    total, limits = sum(sizes), np.array(sizes, np.float64)
    shares = limits / total
    # With r positions left, a part that is used up is at least r / total ahead, so it loses anyway. Only close to the
    # end can rounding, which is below total / 2**50, make up for that.
    bulk = max(total - 1024 - (total * total >> 48), 0)
    counts = _choose(parts[:bulk], shares)
    for position in range(bulk, total):
        parts[position] = part = np.where(counts < limits, shares * max(position, 1) - counts, -np.inf).argmax()
        counts[part] += 1
    return _number_samples(parts[:total], samples[:total], len(sizes))


def _choose(parts: Column, shares: Floats) -> Floats:
    """Write each position's part, and return the counts at the end."""
    counts = np.zeros(len(shares))
    length = _TILE * max(11, len(shares) // 2)
    lead, most_lanes, done = length // 16, min(_CELLS // len(shares), _MOST_LANES), 0
    if len(shares) >= _MANY_PARTS:
        # Here the work for each lane outweighs the cache's effect, so use larger operations and fewer guesses.
        most_lanes *= 2
        length *= min(max(len(parts) // (most_lanes * length), 1), 4)
    while len(shares) <= _MOST_PARTS_IN_LANES:
        lanes = min((len(parts) - done) // length, most_lanes)
        if lanes < _FEWEST_LANES:
            break
        counts = _Window(parts[done : done + lanes * length].reshape(lanes, length), shares, done).solve(counts, lead)
        done += lanes * length
    return _walk(parts[done:], shares, counts, done)


def _number_samples(parts: Column, samples: Column, part_count: int) -> NDArray[np.int64]:
    """Write to `samples` how often each position's part was drawn before, and return each part's total."""
    counts = np.zeros(part_count, np.int64)
    for start in range(0, len(parts), _CELLS):
        chunk, numbers = parts[start : start + _CELLS], samples[start : start + _CELLS]
        if part_count <= _FEW_PARTS:
            for part in range(part_count):
                places = np.flatnonzero(chunk == part)
                numbers[places] = np.arange(counts[part], counts[part] + len(places))
                counts[part] += len(places)
        else:
            drawn = np.bincount(chunk, minlength=part_count)
            counts += drawn
            numbers[chunk.argsort(kind="stable")] = np.repeat(counts - drawn.cumsum(), drawn) + np.arange(len(chunk))
    return counts


def _walk(parts: Column, shares: Floats, counts: Floats, first: int) -> Floats:
    """Apply the rule one position at a time from position `first`, and return the counts at the end."""
    counts = counts.copy()
    cells: Any = counts.data  # a single value is quicker to reach without NumPy
    block = _CELLS // len(shares)
    for start in range(0, len(parts), block):
        stop = min(start + block, len(parts))
        chosen = []
        for behind in np.maximum(np.arange(first + start, first + stop), 1.0)[:, None] * shares:
            behind -= counts
            chosen.append(part := behind.argmax())
            cells[part] += 1
        parts[start:stop] = chosen
    return counts


class _Window:
    """Consecutive segments, one in each row of `parts` and in each column of any table of counts."""

    def __init__(self, parts: Column, shares: Floats, first: int) -> None:
        self._parts, self._shares = parts, shares
        self._length = parts.shape[1]
        self._firsts = first + self._length * np.arange(len(parts), dtype=np.float64)

    def solve(self, counts: Floats, lead: int) -> Floats:
        """Fill the window, given the true counts at its start, and return the counts at its end."""
        starts = self._first_guess(lead)
        starts[:, 0] = counts
        ends = self._run(np.arange(len(self._parts)), starts)
        for _ in range(_ROUNDS):
            guess = self._next_guess(starts, ends)
            changed = np.flatnonzero((guess != starts).any(axis=0))
            if not len(changed):
                return ends[:, -1]
            starts = guess
            ends[:, changed] = self._run(changed, starts[:, changed])
        for row in range(1, len(self._parts)):
            if (starts[:, row] != ends[:, row - 1]).any():
                ends[:, row] = self._walk(row, ends[:, row - 1])
        return ends[:, -1]

    def _first_guess(self, lead: int) -> Floats:
        """Guess each segment's starting counts.

        Positions are apportioned by largest remainder `lead` before each segment, and the rule is run from there.
        """
        positions = np.maximum(self._firsts - lead, 0)
        due = self._shares[:, None] * positions
        counts = np.floor(due)
        places = (counts - due).argsort(axis=0).argsort(axis=0)
        counts += places < positions - counts.sum(axis=0)
        lanes = _lanes(self._shares, counts, positions)
        for _ in range(lead):
            lanes.step()
        return lanes.counts

    def _next_guess(self, starts: Floats, ends: Floats) -> Floats:
        """Improve the guess, which becomes correct for one segment past the last correct one.

        So if the new guess equals the old one, all segments are correct.
        """
        drawn = np.where(ends > starts, ends, 0)
        guess = np.maximum.accumulate(np.hstack([starts[:, :1], drawn[:, :-1]]), axis=1)
        guess[self._shares.argmax()] += self._firsts - guess.sum(axis=0)  # the heaviest part converges soonest
        return guess

    def _run(self, rows: NDArray[np.intp], starts: Floats) -> Floats:
        if len(rows) < _FEWEST_LANES:
            return np.column_stack([self._walk(row, counts) for row, counts in zip(rows, starts.T, strict=True)])
        lanes = _lanes(self._shares, starts, self._firsts[rows])
        tile = np.empty((_TILE, len(rows)), self._parts.dtype)
        for column in range(0, self._length, _TILE):
            for step in range(_TILE):
                tile[step] = lanes.step()
            self._parts[slice(None) if len(rows) == len(self._parts) else rows, column : column + _TILE] = tile.T
        return lanes.counts

    def _walk(self, row: int, counts: Floats) -> Floats:
        return _walk(self._parts[row], self._shares, counts, int(self._firsts[row]))


def _lanes(shares: Floats, counts: Floats, positions: Floats) -> "_Lanes | _LanesOfManyParts":
    return (_Lanes if len(shares) < _MANY_PARTS else _LanesOfManyParts)(shares, counts, positions)


class _LanesOfManyParts:
    """The same as `_Lanes`, but with each lane's values next to each other in memory."""

    def __init__(self, shares: Floats, counts: Floats, positions: Floats) -> None:
        self._rows = np.array(counts.T, order="C")
        self.counts = self._rows.T
        self._shares = shares
        self._positions = positions.copy()
        self._behind = np.empty_like(self._rows)
        self._row_starts = np.arange(len(positions)) * len(shares)

    def step(self) -> Column:
        """Advance every lane by one position, and return the part that each lane drew."""
        # This gives the same products as broadcasting, in two thirds of the time.
        behind = np.einsum("i,j->ij", np.maximum(self._positions, 1), self._shares, out=self._behind)
        behind -= self._rows
        parts: Column = behind.argmax(axis=1)
        self._rows.reshape(-1)[self._row_starts + parts] += 1
        self._positions += 1
        return parts


class _Lanes:
    """Many independent runs of the rule, one in each column."""

    def __init__(self, shares: Floats, counts: Floats, positions: Floats) -> None:
        self.counts = np.array(counts, order="C")
        self._shares = shares[:, None]
        self._positions = positions.copy()
        self._factors = np.maximum(positions, 1)
        self._behind = np.empty_like(self.counts)
        self._columns = np.arange(len(positions))
        self._priorities = np.arange(len(shares), 0, -1, dtype=np.uint8)[:, None].repeat(len(positions), axis=1)

    def step(self) -> Column:
        """Advance every lane by one position, and return the part that each lane drew."""
        behind = np.multiply(self._shares, self._factors, out=self._behind)
        behind -= self.counts
        # argmax down a short axis takes several times as long as this.
        leaders = (behind == np.maximum.reduce(behind)).view(np.uint8)
        leaders *= self._priorities
        winners = np.maximum.reduce(leaders)
        parts: Column = len(behind) - winners
        if len(behind) <= _FEW_PARTS:
            self.counts += leaders == winners
        else:
            self.counts.reshape(-1)[parts.astype(np.intp) * len(parts) + self._columns] += 1
        self._positions += 1
        self._factors = self._positions
        return parts
