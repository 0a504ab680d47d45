"""A page that a rank shares with its agent. It can be read while the rank holds the GIL, is stopped or is dead.

`should_stop` must turn true at the same call on every rank, though ranks may be many calls apart. Each rank counts its
calls here. To stop, every agent first sets HOLD and then reads the count; the coordinator takes the highest count, and
has STOP_AT set to the call after it. A rank writes its count before it looks at HOLD, so it either was counted or sees
HOLD, and then waits for STOP_AT. That is the only time that it ever waits.
"""

from __future__ import annotations

import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Slots of 8 bytes. The agent writes HOLD and STOP_AT, and the rank the others.
STEP, REPORTS, CALLS, HOLD, STOP_AT, RELAYS, METRICS_STEP = range(7)
METRICS = slice(64, 1024)
SIZE = 4096  # what follows in the file is faulthandler's

_HOLD_PATIENCE = 30.0
_signal = sys.modules["_signal"]

own: Board | None = None


class Board:
    """The rank's side."""

    def __init__(self, path: str, attempt: int, *, relays_signals: bool = True) -> None:
        self.attempt = attempt
        self._relays_signals = relays_signals
        self._path, self._pid = path, os.getpid()
        self._page: Any = None
        self._slots: Any = None
        self._metrics_due = 0.0
        self._relay = self._pass_on  # one object, to know it again

    def report(self, step: Any, metrics: dict[str, Any]) -> None:
        if not self._open():
            return
        self._slots[REPORTS] += 1
        try:
            self._slots[STEP] = int(step)
        except (TypeError, ValueError, OverflowError):
            pass
        # Reading a tensor waits for its GPU, so that is not done at every step.
        if metrics and time.monotonic() > self._metrics_due:
            self._metrics_due = time.monotonic() + 1
            room = METRICS.stop - METRICS.start
            text = "".join(f"{name}={number!r}\n" for name, number in _numbers(metrics))
            self._page[METRICS] = text.encode(errors="replace")[:room].ljust(room, b"\0")
            self._slots[METRICS_STEP] = self._slots[STEP]

    def should_stop(self) -> bool:
        if not self._open():
            return False
        slots = self._slots
        calls = slots[CALLS] = slots[CALLS] + 1
        if calls == 1 and self._relays_signals:
            self._take_signals()
        slots[RELAYS] = self._pid if _signal.getsignal(_signal.SIGTERM) is self._relay else 0
        if slots[HOLD]:
            deadline = time.monotonic() + _HOLD_PATIENCE
            while slots[HOLD] and not slots[STOP_AT] and time.monotonic() < deadline:
                time.sleep(0.002)
        return bool(0 < slots[STOP_AT] <= calls)

    def _open(self) -> bool:
        if self._slots is None:
            import mmap

            try:
                with open(self._path, "r+b", buffering=0) as file:
                    self._page = mmap.mmap(file.fileno(), SIZE)
                self._slots = memoryview(self._page).cast("q")
            except (OSError, ValueError):  # behind a wrapper that hides the agent
                self._slots = ()
        return bool(self._slots) and os.getpid() == self._pid

    def _take_signals(self) -> None:
        """A scheduler may signal every process of the job, and that must not kill a rank that is willing to stop."""
        try:
            for number in (_signal.SIGTERM, _signal.SIGUSR1):
                if _signal.getsignal(number) == _signal.SIG_DFL:
                    _signal.signal(number, self._relay)
                    _signal.siginterrupt(number, False)
        except ValueError:  # not the main thread
            return
        os.register_at_fork(after_in_child=self._give_signals_back)

    def _give_signals_back(self) -> None:
        for number in (_signal.SIGTERM, _signal.SIGUSR1):
            if _signal.getsignal(number) is self._relay:
                _signal.signal(number, _signal.SIG_DFL)

    def _pass_on(self, number: int, _: object) -> None:
        if os.path.exists(self._path):
            os.kill(int(self._path.split("/")[2]), number)  # the path is one of the agent's descriptors, in /proc
        else:
            self._give_signals_back()
            os.kill(os.getpid(), number)


def _numbers(metrics: dict[str, Any]) -> list[tuple[str, float]]:
    found = []
    for name, value in metrics.items():
        try:
            found.append((name, float(value.item() if hasattr(value, "item") else value)))
        except Exception:
            continue
    return found
