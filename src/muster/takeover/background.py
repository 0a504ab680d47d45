"""Waits for the processes that a command left running, since a script may end with `nohup torchrun ... &`."""

import time
from collections.abc import Callable

from muster import formatting
from muster.system import processes, procfs
from muster.system.event_loop import Loop

_INTERVAL = 0.1
_NOTICE_AFTER = 0.5  # Helpers such as multiprocessing's resource tracker have exited by then.


class BackgroundWait:
    """Calls `on_done` when no process remains, or when those that remain have not trained for `timeout` seconds."""

    def __init__(
        self,
        loop: Loop,
        remaining: Callable[[], list[int]],
        has_own_ranks: Callable[[], bool],
        timeout: float,
        notify: Callable[[str], None],
        on_done: Callable[[], object],
    ) -> None:
        self._loop, self._remaining, self._has_own_ranks, self._timeout = loop, remaining, has_own_ranks, timeout
        self._notify, self._on_done = notify, on_done
        self._trained_at = time.monotonic()
        self._has_notified = False
        self._timer = loop.after(0.01, self._review)

    def end(self) -> None:
        """Stop waiting, and call `on_done`."""
        self._timer.cancel()
        self._on_done()

    def _review(self) -> None:
        remaining, now = self._remaining(), time.monotonic()
        is_training = self._has_own_ranks() or any(procfs.name(pid) == processes.COORDINATOR for pid in remaining)
        if is_training:
            self._trained_at = now
        idle = now - self._trained_at
        if remaining and not is_training and not self._has_notified and idle >= min(_NOTICE_AFTER, self._timeout):
            self._has_notified = True
            names = formatting.listing([processes.describe(pid) for pid in remaining])
            self._notify(
                f"the command has ended, but left running: {names}. "
                f"Unless that starts ranks, it is ended in {formatting.duration(self._timeout)}; Ctrl-C ends it now"
            )
        if not remaining or (not is_training and idle >= self._timeout):
            self.end()
        else:
            self._timer = self._loop.after(5 * _INTERVAL if is_training else _INTERVAL, self._review)
