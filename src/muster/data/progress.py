"""One line for long work, with its rate and the time left. Short work shows nothing."""

import sys
import threading
import time

from muster import formatting

_QUIET = 2.0
_IN_LOGS = 10.0


class Progress:
    def __init__(self, doing: str, total: int) -> None:
        self._doing, self._total = doing, max(total, 1)
        self._done = 0
        self._first: tuple[float, int] | None = None  # the rate counts from here, and leaves out the time to start
        self._due = time.monotonic() + _QUIET
        self._terminal = sys.stderr.isatty()
        self._drawn = self._abandoned = False
        self._lock = threading.Lock()

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._drawn:
            sys.stderr.write("\r\x1b[K")
            sys.stderr.flush()

    def abandon(self) -> None:
        """Interrupt the threads that report here, as Ctrl-C does the main one."""
        self._abandoned = True

    def advance(self, amount: int) -> None:
        if self._abandoned:
            raise KeyboardInterrupt
        with self._lock:
            self.reach(self._done + amount)

    def reach(self, done: int) -> None:
        self._done = done = min(done, self._total)
        now = time.monotonic()
        since, before = self._first = self._first or (now, done)
        if now < max(self._due, since + _QUIET / 4) or done <= before:
            return
        rate = (done - before) / (now - since)
        line = (
            f"muster: {self._doing} {formatting.size(self._total)}: {done / self._total:.0%}, "
            f"{rate / 2**20:.1f} MiB/s, {formatting.duration((self._total - done) / rate)} left"
        )
        self._due = now + (0.2 if self._terminal else _IN_LOGS)
        self._drawn = self._terminal
        sys.stderr.write(f"\r{line}\x1b[K" if self._terminal else f"{line}\n")
        sys.stderr.flush()
