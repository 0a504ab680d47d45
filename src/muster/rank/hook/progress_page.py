"""The progress page: shared memory through which a rank reports its step and metrics, and learns when to stop.

The agent can read the page even while the rank holds the GIL, is stopped or is dead.

`should_stop` must return True at the same call on every rank, although ranks may be many calls apart. Each process that
calls it therefore counts its calls on the page. A job is stopped in three steps:

1. Every agent sets HOLD, and then reads the counts.
2. The coordinator takes the highest count, and adds one.
3. Every agent writes that number to STOP_AT.

A rank writes its count before it reads HOLD. So either its call was counted, or it sees HOLD and waits for STOP_AT.
That is the only time that `should_stop` waits.

`rank/steps/saving.py` follows the same steps for Trainer and Lightning, with the slots whose names begin with TRAINER.
"""

from __future__ import annotations

import atexit
import itertools
import os
import sys
import time

from .metrics import NumberReader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

NAME = "muster-board"
# The page is an array of 8-byte slots. The agent writes HOLD and STOP_AT, and the rank writes the others.
STEP, REPORTS, HOLD, STOP_AT, METRICS_STEP = range(5)
STOPPING_PARENT = 5  # the parent pid of the first process in which should_stop returned True
DUMP_SIGNAL_TAKEN = 6  # set once the script has installed its own handler for ipc.DUMP_SIGNAL
SNAPSHOTS_KEY = 7  # written by the agent; it names the socket that hands out memory for snapshots
SOURCE, TOTAL = 8, 9  # who reports the step, and the step at which training will end, or 0
NOT_FINITE, NOT_FINITE_STEP = 10, 11  # the first loss that was not finite, as an index into LOSSES, and its step
LAST_NOT_FINITE = 12  # the same index for the latest step, so 0 if its loss was finite
TRAINER_STATE, TRAINER_CALLS, TRAINER_RELAYING_PID = 13, 14, 15
TRAINER_STOP_AT, TRAINER_SAVE_AT, TRAINER_EARLIER_SAVE_AT = 16, 17, 18  # written by the agent
TRAINER_SEEN = 19  # set when a trainer begins, before it starts its DataLoader's workers
RANK_PID = 20  # written by the agent: the process that it has started
CALLERS = range(128, 512, 3)  # each process that calls should_stop owns three slots, starting at one of these
PID, CALLS, RELAYS = range(3)  # offsets of those three; RELAYS is set if the process relays SIGTERM to the agent
METRICS = slice(4096, 8192)  # in bytes; lines of name=value, and then a null byte
SIZE = 8192  # faulthandler appends its stack dumps to the file, after the page

# The values of SOURCE. Once one of them has reported a step, those before it are ignored.
FROM_OPTIMIZER, FROM_DEEPSPEED, FROM_TRAINER, FROM_SCRIPT = range(1, 5)
# The values of TRAINER_STATE, which is 0 while no trainer runs: it saves on request, it must be left alone, or it has
# been told to save and stop.
WILL_SAVE, WILL_NOT_SAVE, IS_STOPPING = range(1, 4)
LOSSES = ("", "nan", "inf", "-inf")
_MAX_METRICS, _MAX_NAME_LENGTH = 64, 100
# What `loss_kind` makes of a metric's name, the likeliest to be the training loss first.
PLAIN_LOSS, TRAINING_LOSS, NAMED_LOSS, OTHER_LOSS, NO_LOSS = range(5)
# With one of these words, a metric can be NaN or infinite in a healthy job: an evaluation set may be empty, and the
# best loss so far starts as infinity.
_NOT_OF_TRAINING = frozenset((
    "eval", "evaluate", "evaluation", "val", "vali", "valid", "validate", "validation", "test", "testing", "dev",
    "held", "heldout", "holdout", "best", "min", "max", "lowest", "prev", "previous", "scale", "scaler", "std", "var",
))  # fmt: skip
_SEPARATORS = bytes(byte if 97 <= byte <= 122 else 32 for byte in range(256))  # turns all but a to z into spaces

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


def loss_kind(name: str) -> int:
    """Return how likely a metric of this name is to be the training loss. Lower is likelier."""
    if name == "loss":
        return PLAIN_LOSS
    name = name.lower()
    if "loss" not in name:
        return NO_LOSS
    words = name.replace("loss", " ").encode(errors="replace").translate(_SEPARATORS).decode().split()
    if not _NOT_OF_TRAINING.isdisjoint(words):
        return OTHER_LOSS
    return TRAINING_LOSS if "train" in name else NAMED_LOSS


class ProgressPage:
    """The rank's side of the progress page. The Python processes that a rank starts use the same page."""

    def __init__(self, path: str, attempt: int, *, relays_signals: bool = True) -> None:
        self.attempt = attempt
        self.relays_signals = relays_signals
        self._path = path
        self._page: Any = None
        self._slots: Any = None
        self._caller_pid = self._caller = 0
        self._reader = NumberReader(self._write_metrics)
        self._lines: dict[str, bytes] = {}  # the latest value of each metric, as it is written to the page
        self._has_new_lines = False
        self._scripts_metrics: set[str] = set()
        self._not_finite_step = 0
        self._watched_kind = NAMED_LOSS  # the best kind of loss so far; the others are only parts of it, or extras
        self._has_raw_loss = False
        self._must_end = self._has_signal_handlers = False
        self.on_step: Callable[[], object] | None = None  # called in the training thread, whenever the step changes
        # A bound method is a new object each time, and this one is compared by identity.
        self.relay = self._relay_to_agent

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
        if not self._open():
            return []
        callers = [self._slots[at + PID] for at in CALLERS if self._slots[at + RELAYS]]
        return [pid for pid in (*callers, self._slots[TRAINER_RELAYING_PID]) if pid]

    @property
    def slots(self) -> Any:
        """The page as an array of integers, which is empty if the page cannot be opened."""
        self._open()
        return self._slots

    @property
    def script_calls_should_stop(self) -> bool:
        return self._caller_pid == os.getpid()

    def report(self, step: Any, metrics: dict[str, Any]) -> None:
        """Write the step and the metrics that the script has passed to `muster.progress`."""
        if not self._open():
            return
        self._slots[REPORTS] += 1
        try:
            number = int(step)
            self.set_step(FROM_SCRIPT, number)
        except Exception:  # a step that is not a number still counts as progress
            self.set_step(FROM_SCRIPT, number := self._slots[STEP])
        self._reader.collect()
        losses = self._training_losses(metrics)
        for name, value in metrics.items():
            if len(self._scripts_metrics) < _MAX_METRICS:
                self._scripts_metrics.add(name)
            if name in losses:
                self._reader.read(name, value, self._on_loss, number, 1, name, may_wait=True, is_urgent=True)
            else:
                self._reader.read(name, value, self._on_metric, name, may_wait=True, is_urgent=False)
        self._write_metrics()

    def _training_losses(self, names: Iterable[str]) -> list[str]:
        """Return the metrics that must be finite."""
        kinds = {name: loss_kind(name) for name in names}
        self._watched_kind = min((self._watched_kind, *kinds.values()))
        return [name for name, kind in kinds.items() if kind == self._watched_kind]

    def set_step(self, source: int, step: int, total: int | None = None) -> None:
        """Write the step and the total, unless a better source reports them."""
        slots = self.slots
        if not slots or source < slots[SOURCE]:
            return
        has_changed = step != slots[STEP]
        slots[STEP], slots[SOURCE] = step, source
        if total is not None:
            slots[TOTAL] = total
        if has_changed and self.on_step:
            self.on_step()

    def add_metrics(self, metrics: dict[str, Any], *, are_last: bool = False, checks_loss: bool = False) -> None:
        """Write the metrics that a trainer has logged, except those that the script reports itself.

        Lightning passes all its metrics after every batch, and may have thousands. Only those that fit are read.
        With `checks_loss`, a logged training loss must be finite, unless the trainer also gives its raw loss.
        """
        if not self._open():
            return
        self._reader.collect()
        metrics = dict(itertools.islice(metrics.items(), _MAX_METRICS))
        losses = self._training_losses(metrics) if checks_loss and not self._has_raw_loss else ()
        for name, value in metrics.items():
            if name in self._scripts_metrics:
                continue
            if name in losses:
                step = self._slots[STEP]
                self._reader.read(name, value, self._on_loss, step, 1, name, may_wait=False, is_urgent=True)
            else:
                self._reader.read(name, value, self._on_metric, name, may_wait=False, is_urgent=are_last)
        self._write_metrics()

    def add_raw_loss(self, loss: Any, step: int | None = None, *, scale: int | None) -> None:
        """Check that a loss is finite, and show it multiplied by `scale`, unless that is None.

        By default the loss belongs to the step that is under way.
        """
        if not self._open():
            return
        step = self._slots[STEP] + 1 if step is None else step
        self._watched_kind, self._has_raw_loss = PLAIN_LOSS, True
        scale = None if "loss" in self._scripts_metrics else scale
        self._reader.collect()
        self._reader.read("loss", loss, self._on_loss, step, scale, may_wait=False, is_urgent=True)
        self._write_metrics()

    def _on_loss(self, loss: float, step: int, scale: int | None, name: str = "loss") -> None:
        slots = self._slots
        if loss - loss != 0:
            slots[LAST_NOT_FINITE], self._not_finite_step = LOSSES.index(repr(loss)), step
            if not slots[NOT_FINITE]:
                slots[NOT_FINITE_STEP] = step
                slots[NOT_FINITE] = slots[LAST_NOT_FINITE]
        elif step != self._not_finite_step:  # under gradient accumulation, one micro-batch spoils its whole step
            slots[LAST_NOT_FINITE] = 0
        if scale is not None:
            self._on_metric(loss * scale, name)

    def _on_metric(self, number: float, name: str) -> None:
        self._lines[name] = f"{name[:_MAX_NAME_LENGTH]}={number!r}\n".encode(errors="replace")
        self._has_new_lines = True

    def _write_metrics(self) -> None:
        """Write the latest value of every metric. Past the limits, the oldest names other than the loss are dropped."""
        if not self._has_new_lines:
            return
        self._has_new_lines = False
        while len(self._lines) > _MAX_METRICS or sum(map(len, self._lines.values())) >= METRICS.stop - METRICS.start:
            del self._lines[next(name for name in self._lines if name != "loss")]
        text = b"".join(self._lines.values())
        self._page[METRICS.start : METRICS.start + len(text) + 1] = text + b"\0"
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
            if self._caller and self.relays_signals:
                self.install_signal_handlers()
        if not self._caller:
            return bool(slots[STOPPING_PARENT])
        calls = slots[self._caller + CALLS] = slots[self._caller + CALLS] + 1
        slots[self._caller + RELAYS] = _signal.getsignal(_signal.SIGTERM) is self.relay
        while slots[HOLD] and not slots[STOP_AT] and is_progress_page(self._path):
            time.sleep(0.002)
        if not slots[STOP_AT]:
            self.end_if_agent_is_dead()
            return False
        if calls >= slots[STOP_AT]:
            slots[STOPPING_PARENT] = slots[STOPPING_PARENT] or os.getppid()
            return True
        # A process that runs the training in a child, and calls this only now and then, stops once its child has.
        return slots[STOPPING_PARENT] not in (0, os.getppid())

    def wait_while_held(self) -> None:
        """Wait until the coordinator has chosen a call, if it is choosing one."""
        while self._slots[HOLD] and is_progress_page(self._path):
            time.sleep(0.002)

    def end_if_agent_is_dead(self) -> None:
        """Die of a SIGTERM that could not be relayed. Call this where no checkpoint is half written."""
        if self._must_end:
            self.remove_signal_handlers()
            os.kill(os.getpid(), _signal.SIGTERM)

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

    def install_signal_handlers(self) -> None:
        """Relay SIGTERM and SIGUSR1 to the agent, unless the script handles them.

        A scheduler may signal every process of the job, and that must not kill a rank that is able to stop cleanly.
        """
        try:
            for number in (_signal.SIGTERM, _signal.SIGUSR1):
                if _signal.getsignal(number) == _signal.SIG_DFL:
                    _signal.signal(number, self.relay)
                    _signal.siginterrupt(number, False)
        except ValueError:  # only the main thread may set signal handlers
            return
        if not self._has_signal_handlers:
            self._has_signal_handlers = True
            os.register_at_fork(after_in_child=self.remove_signal_handlers)
            atexit.register(self._ignore_signals_if_stopping)

    def _ignore_signals_if_stopping(self) -> None:
        """Keep a scheduler's late signal from killing a rank that has saved, and is exiting.

        Python removes its signal handlers before it unloads modules, which takes about a second with torch.
        """
        is_stopping = self._slots[STOPPING_PARENT] or self._slots[TRAINER_STATE] == IS_STOPPING
        for number in (_signal.SIGTERM, _signal.SIGUSR1):
            if is_stopping and _signal.getsignal(number) is self.relay:
                _signal.signal(number, _signal.SIG_IGN)

    def remove_signal_handlers(self) -> None:
        """Undo `install_signal_handlers`."""
        for number in (_signal.SIGTERM, _signal.SIGUSR1):
            if _signal.getsignal(number) is self.relay:
                _signal.signal(number, _signal.SIG_DFL)

    def _relay_to_agent(self, number: int, _: object) -> None:
        if is_progress_page(self._path):
            os.kill(int(self._path.split("/")[2]), number)  # the path is /proc/<the agent's pid>/fd/<number>
        else:  # the agent is dead; exit at the next should_stop call, when no checkpoint is half written
            self._must_end = True


def _is_loader_worker() -> bool:
    return getattr(sys.modules.get("torch.utils.data._utils.worker"), "_worker_info", None) is not None
