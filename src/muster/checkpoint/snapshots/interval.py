"""Decide at which steps to take a snapshot."""

import math

# Copies to another host also take some CPU and network from training, which cannot be timed here. So this stays well
# under the 2% that is promised.
_SHARE_OF_TRAINING = 0.015


class Interval:
    """A fixed number of steps, or with None the fewest that keep snapshots cheap.

    It is given the same measurements on every rank, so all ranks choose the same steps.
    """

    def __init__(self, steps: int | None) -> None:
        self._fixed = steps
        self._next_step = 0
        self._cost: float | None = None

    def is_due(self, step: int) -> bool:
        """Return whether a snapshot is to be taken after this step."""
        return step % self._fixed == 0 if self._fixed else step >= self._next_step

    def record(self, step: int, cost: float, seconds_per_step: float) -> None:
        """Take in how long a snapshot held training up, and how long the steps before it took."""
        self._cost = cost if self._cost is None else (self._cost + cost) / 2
        self._next_step = step + max(math.ceil(self._cost / _SHARE_OF_TRAINING / max(seconds_per_step, 1e-6)), 1)
