"""Detects that a host's ranks are steadily using more memory, and forecasts when they will reach the limit."""

import itertools
from typing import NamedTuple

_SHORTEST_SPAN = 8.0
_MOST_SAMPLES = 240
_LEAST_GROWTH = 32 << 20
# A forecast reaches this far ahead, in multiples of the time observed. The horizon is short before the first step, when
# a job is expected to grow.
_HORIZON, _HORIZON_WHILE_LOADING = 100, 2
# The first steps allocate gradients and optimizer state, so the horizon widens over this many seconds.
_WARM_UP = 600.0


class Forecast(NamedTuple):
    """How fast memory grows, and how long it will take to reach the limit."""

    rate: float  # In bytes a second.
    seconds: float


class MemoryGrowthDetector:
    """Keeps a bounded number of samples of one host's memory, spread over the whole attempt."""

    def __init__(self) -> None:
        self._samples: list[tuple[float, int]] = []
        self._spacing = 0.0
        self._training = False

    def add(self, now: float, used: int, room: int, *, training: bool) -> Forecast | None:
        """Add a sample of the bytes `used` and the `room` left. Return a forecast if the room will soon run out."""
        if training and not self._training:
            self._training, self._samples, self._spacing = True, [], 0
        if self._samples and now - self._samples[-1][0] < self._spacing:
            return None
        self._samples.append((now, used))
        if len(self._samples) > _MOST_SAMPLES:
            self._samples = self._samples[::2]
            self._spacing = (now - self._samples[0][0]) / len(self._samples)
        # The later samples are also tried alone, to find a leak that begins late.
        for samples in (self._samples, self._samples[len(self._samples) // 2 :], self._samples[-16:]):
            span = now - samples[0][0]
            if span >= _SHORTEST_SPAN and (rate := _steady_rate(samples)):
                # What rises over a small part of the run is more often an evaluation or a save than a leak.
                is_long = training and 2 * len(samples) >= len(self._samples)
                horizon = _HORIZON * min(span / _WARM_UP, 1) if is_long else 0
                if room / rate < span * max(horizon, _HORIZON_WHILE_LOADING):
                    return Forecast(rate, room / rate)
        return None


def _steady_rate(samples: list[tuple[float, int]]) -> float | None:
    """Return the growth in bytes a second, or None if the growth is not steady.

    It compares the lowest sample of each quarter, which brief peaks do not move. Growth that slows down is taken for a
    cache that is filling up.
    """
    if len(samples) < 8:
        return None
    size = len(samples) // 4
    recent = samples[len(samples) - 4 * size :]
    lows = [min(recent[start : start + size], key=lambda sample: sample[1]) for start in range(0, 4 * size, size)]
    rates = [(later[1] - earlier[1]) / (later[0] - earlier[0]) for earlier, later in itertools.pairwise(lows)]
    growth = lows[-1][1] - lows[0][1]
    is_noise = growth < max(_LEAST_GROWTH, lows[-1][1] / 50)
    if is_noise or min(rates) < max(rates) / 4 or rates[-1] < rates[0] * 0.8:
        return None
    return growth / (lows[-1][0] - lows[0][0])
