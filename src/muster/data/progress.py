"""A tqdm progress bar on stderr for long work. Work that ends within two seconds shows nothing."""

import functools
import sys
import threading
import time
from typing import Any

_QUIET_SECONDS = 2.0
_LOG_INTERVAL = 10.0  # seconds between lines when stderr is not a terminal


class Progress:
    """The progress of one action through `total` bytes. Several threads may call `advance`."""

    def __init__(self, action: str, total: int) -> None:
        self.total = total
        self._action = action
        self._started = time.monotonic()
        self._done = 0
        self._bar: Any = None
        self._abandoned = False
        self._lock = threading.Lock()

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def abandon(self) -> None:
        """Make the next `advance` raise `KeyboardInterrupt`, since Ctrl-C interrupts only the main thread."""
        self._abandoned = True

    def advance(self, amount: int) -> None:
        """Record that `amount` more bytes are done."""
        if self._abandoned:
            raise KeyboardInterrupt
        with self._lock:
            self.reach(self._done + amount)

    def reach(self, done: int) -> None:
        """Record that `done` bytes in all are done."""
        self._done = min(done, self.total)
        if self._bar is not None:
            self._bar.update(self._done - self._bar.n)
        elif bar_class := _bar_class():
            # The bar is created at the first report, so that its rate leaves out the time to start.
            self._bar = bar_class(
                desc=f"muster: {self._action}",
                total=self.total,
                initial=self._done,
                unit="B",
                unit_scale=True,
                miniters=0,
                leave=False,
                delay=max(self._started + _QUIET_SECONDS - time.monotonic(), _QUIET_SECONDS / 4),
                file=sys.stderr if sys.stderr.isatty() else _LogLines(),
            )


class _LogLines:
    """A file for tqdm that writes a whole line now and then, since redrawing with carriage returns clutters a log."""

    def __init__(self) -> None:
        self._due = 0.0

    def write(self, text: str) -> None:
        """Write a redraw of the bar to stderr, if it has a rate yet and the previous line is old enough."""
        if text.strip() and "?B/s" not in text and time.monotonic() >= self._due:
            self._due = time.monotonic() + _LOG_INTERVAL
            print(text.strip(), file=sys.stderr, flush=True)


@functools.cache
def _bar_class() -> Any:
    """Return a tqdm that is safe in a rank that forks later, or None: reading a corpus needs only NumPy."""
    try:
        from tqdm import tqdm
    except ImportError:
        return None
    # By default tqdm starts a monitor thread, and creates a multiprocessing lock that fixes the start method.
    bar_class: Any = type("Bar", (tqdm,), {"monitor_interval": 0})
    bar_class.set_lock(threading.RLock())
    return bar_class
