"""Waits for what a command left running, since a script may end with `nohup torchrun ... &`."""

import time
from collections.abc import Callable

from muster import formatting
from muster.system import processes, procfs
from muster.system.event_loop import Loop

_INTERVAL = 0.1
_NOTICE = 0.5  # helpers such as multiprocessing's resource tracker are gone by then


class BackgroundWait:
    """Calls `on_done` when nothing is left, or when what is left has not been training for `patience` seconds."""

    def __init__(
        self,
        loop: Loop,
        left: Callable[[], list[int]],
        has_own_ranks: Callable[[], bool],
        patience: float,
        notify: Callable[[str], None],
        on_done: Callable[[], object],
    ) -> None:
        self._loop, self._left, self._has_own_ranks, self._patience = loop, left, has_own_ranks, patience
        self._notify, self._on_done = notify, on_done
        self._trained_at = time.monotonic()
        self._has_told = False
        self._timer = loop.after(0.01, self._review)

    def end(self) -> None:
        self._timer.cancel()
        self._on_done()

    def _review(self) -> None:
        left, now = self._left(), time.monotonic()
        is_training = self._has_own_ranks() or any(procfs.name(pid) == processes.COORDINATOR for pid in left)
        if is_training:
            self._trained_at = now
        idle = now - self._trained_at
        if left and not is_training and not self._has_told and idle >= min(_NOTICE, self._patience):
            self._has_told = True
            self._notify(
                f"the command has ended, but left running: {formatting.listing([*map(processes.describe, left)])}. "
                f"Unless that starts ranks, it is ended in {formatting.duration(self._patience)}; Ctrl-C ends it now"
            )
        if not left or (not is_training and idle >= self._patience):
            self.end()
        else:
            self._timer = self._loop.after(5 * _INTERVAL if is_training else _INTERVAL, self._review)
