"""The progress page: one page of shared memory through which a rank reports its step and learns when to stop.

The agent can read the page even while the rank holds the GIL, is stopped or is dead.

`should_stop` must return True at the same call on every rank, although ranks may be many calls apart. Each process that
calls it therefore counts its calls on the page. A job is stopped in three steps:

1. Every agent sets HOLD, and then reads the counts.
2. The coordinator takes the highest count, and adds one.
3. Every agent writes that number to STOP_AT.

A rank writes its count before it reads HOLD. So either its call was counted, or it sees HOLD and waits for STOP_AT.
That is the only time that `should_stop` waits.
"""

from __future__ import annotations

import atexit
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

NAME = "muster-board"
# The page is an array of 8-byte slots. The agent writes HOLD and STOP_AT, and the rank writes the others.
STEP, REPORTS, HOLD, STOP_AT, METRICS_STEP = range(5)
STOPPING_PARENT = 5  # the parent pid of the first process in which should_stop returned True
DUMP_SIGNAL_TAKEN = 6  # set once the script has installed its own handler for ipc.DUMP_SIGNAL
SNAPSHOTS_KEY = 7  # written by the agent; it names the socket that hands out memory for snapshots
METRICS = slice(64, 1024)  # in bytes; lines of name=value
CALLERS = range(128, 512, 3)  # each process that calls should_stop owns three slots, starting at one of these
PID, CALLS, RELAYS = range(3)  # offsets of those three; RELAYS is set if the process relays SIGTERM to the agent
SIZE = 4096  # faulthandler appends its stack dumps to the file, after the page

_signal = sys.modules["_signal"]

current: ProgressPage | None = None  # `muster.progress` and its siblings look this up by name


def is_progress_page(path: str) -> bool:
    """Return whether `path` still leads to a progress page.

    The path is under /proc. On another host, or once the agent has exited, it may lead to any process's file.
    """
    try:
        return os.readlink(path).startswith(f"/memfd:{NAME}")
    except OSError:
        return False


class ProgressPage:
    """The rank's side of the progress page. The Python processes that a rank starts use the same page."""

    def __init__(self, path: str, attempt: int, *, relays_signals: bool = True) -> None:
        self.attempt = attempt
        self._relays_signals = relays_signals
        self._path = path
        self._page: Any = None
        self._slots: Any = None
        self._caller_pid = self._caller = 0
        self._metrics_due = 0.0
        self._must_end = False
        # A bound method is a new object each time, and this one is compared by identity.
        self._relay = self._relay_to_agent

    @property
    def reports(self) -> int:
        """The number of calls of `muster.progress` so far."""
        return int(self._slots[REPORTS]) if self._slots else 0

    @property
    def snapshots_address(self) -> str | None:
        """The name of the agent's socket for `muster.checkpoint`."""
        return f"muster-snapshots-{self._slots[SNAPSHOTS_KEY]:x}" if self._open() else None

    @property
    def relaying_pids(self) -> list[int]:
        """The processes of this rank that relay SIGTERM to the agent, and so do not die of it."""
        return [self._slots[at + PID] for at in CALLERS if self._slots[at + RELAYS]] if self._open() else []

    def report(self, step: Any, metrics: dict[str, Any]) -> None:
        """Write the step to the page, and the metrics at most once a second."""
        if not self._open():
            return
        self._slots[REPORTS] += 1
        try:
            self._slots[STEP] = int(step)
        except Exception:  # a step that is not a number still counts as progress
            pass
        # Reading a tensor synchronises with its GPU, so metrics are not read at every step.
        loss = metrics.get("loss")
        has_diverged = isinstance(loss, float) and loss - loss != 0  # NaN or infinite; the rank may be about to exit
        if metrics and (has_diverged or time.monotonic() > self._metrics_due):
            self._metrics_due = time.monotonic() + 1
            capacity = METRICS.stop - METRICS.start
            text = "".join(f"{name}={number!r}\n" for name, number in _as_floats(metrics))
            self._page[METRICS] = text.encode(errors="replace")[:capacity].ljust(capacity, b"\0")
            self._slots[METRICS_STEP] = self._slots[STEP]

    def note_dump_signal_taken(self) -> None:
        """Tell the agent that the script handles the stack dump signal itself, so the agent must not send it."""
        if self._open():
            self._slots[DUMP_SIGNAL_TAKEN] = 1

    def should_stop(self) -> bool:
        """Count this call, and return whether it is at or past the call at which all ranks stop."""
        if not self._open():
            return False
        slots, pid = self._slots, os.getpid()
        if pid != self._caller_pid:
            self._caller_pid, self._caller = pid, 0 if _is_loader_worker() else self._claim_slots(pid)
            if self._caller and self._relays_signals:
                self._install_signal_handlers()
        if not self._caller:
            return bool(slots[STOPPING_PARENT])
        calls = slots[self._caller + CALLS] = slots[self._caller + CALLS] + 1
        slots[self._caller + RELAYS] = _signal.getsignal(_signal.SIGTERM) is self._relay
        while slots[HOLD] and not slots[STOP_AT] and is_progress_page(self._path):
            time.sleep(0.002)
        if not slots[STOP_AT]:
            if self._must_end:
                self._remove_signal_handlers()
                os.kill(pid, _signal.SIGTERM)
            return False
        if calls >= slots[STOP_AT]:
            slots[STOPPING_PARENT] = slots[STOPPING_PARENT] or os.getppid()
            return True
        # A process that runs the training in a child, and calls this only now and then, stops once its child has.
        return slots[STOPPING_PARENT] not in (0, os.getppid())

    def _claim_slots(self, pid: int) -> int:
        """Return the first of this process's three slots, or 0 if none is free.

        The count continues from that of the processes that have ended, as is needed after an `exec`.
        """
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
        """Map the page on first use, and return whether it is available."""
        if self._slots is None:
            self._slots = ()
            try:
                import mmap

                if is_progress_page(self._path):  # a wrapper script may hide the agent's process from the rank
                    with open(self._path, "r+b", buffering=0) as file:
                        self._page = mmap.mmap(file.fileno(), SIZE)
                    self._slots = memoryview(self._page).cast("q")
            except (OSError, ValueError, ImportError):
                pass
        return bool(self._slots)

    def _install_signal_handlers(self) -> None:
        """Relay SIGTERM and SIGUSR1 to the agent, unless the script handles them.

        A scheduler may signal every process of the job, and that must not kill a rank that is able to stop cleanly.
        """
        try:
            for number in (_signal.SIGTERM, _signal.SIGUSR1):
                if _signal.getsignal(number) == _signal.SIG_DFL:
                    _signal.signal(number, self._relay)
                    _signal.siginterrupt(number, False)
        except ValueError:  # only the main thread may set signal handlers
            return
        os.register_at_fork(after_in_child=self._remove_signal_handlers)
        atexit.register(self._ignore_signals_if_stopping)

    def _ignore_signals_if_stopping(self) -> None:
        """Keep a scheduler's late signal from killing a rank that has saved, and is exiting.

        Python removes its signal handlers before it unloads modules, which takes about a second with torch.
        """
        for number in (_signal.SIGTERM, _signal.SIGUSR1):
            if self._slots[STOPPING_PARENT] and _signal.getsignal(number) is self._relay:
                _signal.signal(number, _signal.SIG_IGN)

    def _remove_signal_handlers(self) -> None:
        for number in (_signal.SIGTERM, _signal.SIGUSR1):
            if _signal.getsignal(number) is self._relay:
                _signal.signal(number, _signal.SIG_DFL)

    def _relay_to_agent(self, number: int, _: object) -> None:
        if is_progress_page(self._path):
            os.kill(int(self._path.split("/")[2]), number)  # the path is /proc/<the agent's pid>/fd/<number>
        else:  # the agent is dead; exit at the next should_stop call, when no checkpoint is half written
            self._must_end = True


def _is_loader_worker() -> bool:
    return getattr(sys.modules.get("torch.utils.data._utils.worker"), "_worker_info", None) is not None


def _as_floats(metrics: dict[str, Any]) -> list[tuple[str, float]]:
    found = []
    for name, value in metrics.items():
        try:
            found.append((name, float(value.item() if hasattr(value, "item") else value)))
        except Exception:
            continue
    return found
