"""A page that a rank shares with its agent. It can be read while the rank holds the GIL, is stopped or is dead.

`should_stop` must turn true at the same call on every rank, though ranks may be many calls apart. Each process that
calls it counts its calls here. To stop, every agent first sets HOLD and then reads the counts; the coordinator takes
the highest, and has STOP_AT set to the call after it. A rank writes its count before it looks at HOLD, so it either was
counted or sees HOLD, and then waits for STOP_AT. That is the only time that it ever waits.
"""

from __future__ import annotations

import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

NAME = "muster-board"
# Slots of 8 bytes. The agent writes HOLD and STOP_AT, and the rank the others.
STEP, REPORTS, HOLD, STOP_AT, METRICS_STEP = range(5)
TOLD_PARENT = 5  # the parent of the first process in which should_stop returned true
DUMP_SIGNAL_TAKEN = 6  # the script has set a handler of its own for it
METRICS = slice(64, 1024)
CALLERS = range(128, 512, 3)  # each process that calls should_stop has three slots from one of these
PID, CALLS, RELAYS = range(3)
SIZE = 4096  # what follows in the file is faulthandler's

_signal = sys.modules["_signal"]

own: Board | None = None


def is_board(path: str) -> bool:
    """On another host, or once the agent has gone, the same path may be any process's file."""
    try:
        return os.readlink(path).startswith(f"/memfd:{NAME}")
    except OSError:
        return False


class Board:
    """The rank's side. The Python processes that a rank starts use the same page."""

    def __init__(self, path: str, attempt: int, *, relays_signals: bool = True) -> None:
        self.attempt = attempt
        self._relays_signals = relays_signals
        self._path = path
        self._page: Any = None
        self._slots: Any = None
        self._caller_pid = self._caller = 0
        self._metrics_due = 0.0
        self._must_end = False
        self._relay = self._pass_on  # one object, to know it again

    @property
    def reports(self) -> int:
        return int(self._slots[REPORTS]) if self._slots else 0

    @property
    def relaying_pids(self) -> list[int]:
        return [self._slots[at + PID] for at in CALLERS if self._slots[at + RELAYS]] if self._open() else []

    def report(self, step: Any, metrics: dict[str, Any]) -> None:
        if not self._open():
            return
        self._slots[REPORTS] += 1
        try:
            self._slots[STEP] = int(step)
        except Exception:  # it still counts as progress
            pass
        # Reading a tensor waits for its GPU, so that is not done at every step.
        if metrics and time.monotonic() > self._metrics_due:
            self._metrics_due = time.monotonic() + 1
            room = METRICS.stop - METRICS.start
            text = "".join(f"{name}={number!r}\n" for name, number in _numbers(metrics))
            self._page[METRICS] = text.encode(errors="replace")[:room].ljust(room, b"\0")
            self._slots[METRICS_STEP] = self._slots[STEP]

    def note_dump_signal_taken(self) -> None:
        if self._open():
            self._slots[DUMP_SIGNAL_TAKEN] = 1

    def should_stop(self) -> bool:
        if not self._open():
            return False
        slots, pid = self._slots, os.getpid()
        if pid != self._caller_pid:
            self._caller_pid, self._caller = pid, 0 if _is_loader_worker() else self._claim_slots(pid)
            if self._caller and self._relays_signals:
                self._take_signals()
        if not self._caller:
            return bool(slots[TOLD_PARENT])
        calls = slots[self._caller + CALLS] = slots[self._caller + CALLS] + 1
        slots[self._caller + RELAYS] = _signal.getsignal(_signal.SIGTERM) is self._relay
        while slots[HOLD] and not slots[STOP_AT] and is_board(self._path):
            time.sleep(0.002)
        if not slots[STOP_AT]:
            if self._must_end:
                self._give_signals_back()
                os.kill(pid, _signal.SIGTERM)
            return False
        if calls >= slots[STOP_AT]:
            slots[TOLD_PARENT] = slots[TOLD_PARENT] or os.getppid()
            return True
        # A process that started the training, and calls this only now and then, stops after its child.
        return slots[TOLD_PARENT] not in (0, os.getppid())

    def _claim_slots(self, pid: int) -> int:
        """Return where this process counts its calls. It goes on from those that have ended, as after `exec`."""
        import fcntl

        slots = self._slots
        try:
            with open(self._path, "r+b", buffering=0) as file:
                fcntl.lockf(file, fcntl.LOCK_EX)
                used = [at for at in CALLERS if slots[at]]
                ended = [at for at in used if slots[at] == pid or not os.path.exists(f"/proc/{slots[at]}")]
                free = [at for at in ended if slots[at] == pid] + [at for at in CALLERS if not slots[at]] + ended
                if free:
                    slots[free[0] + CALLS] = max((slots[at + CALLS] for at in ended), default=0)
                    slots[free[0] + PID] = pid
                return free[0] if free else 0
        except OSError:
            return 0

    def _open(self) -> bool:
        if self._slots is None:
            self._slots = ()
            try:
                import mmap

                if is_board(self._path):  # a wrapper may hide the agent
                    with open(self._path, "r+b", buffering=0) as file:
                        self._page = mmap.mmap(file.fileno(), SIZE)
                    self._slots = memoryview(self._page).cast("q")
            except (OSError, ValueError, ImportError):
                pass
        return bool(self._slots)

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
        if is_board(self._path):
            os.kill(int(self._path.split("/")[2]), number)  # the path is one of the agent's descriptors, in /proc
        else:  # the agent is dead, and the next call is the first place that is known not to be in a save
            self._must_end = True


def _is_loader_worker() -> bool:
    return getattr(sys.modules.get("torch.utils.data._utils.worker"), "_worker_info", None) is not None


def _numbers(metrics: dict[str, Any]) -> list[tuple[str, float]]:
    found = []
    for name, value in metrics.items():
        try:
            found.append((name, float(value.item() if hasattr(value, "item") else value)))
        except Exception:
            continue
    return found
