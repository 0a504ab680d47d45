"""The agent's side of the progress page. `rank/hook/progress_page.py` describes the layout and the stop protocol."""

import contextlib
import os
import re
import struct
import sys
from typing import Any

from muster.protocol.stacks import Frame
from muster.rank.hook import progress_page as layout
from muster.rank.hook.progress_page import HOLD, METRICS, METRICS_STEP, REPORTS, SIZE, STEP, STOP_AT
from muster.system import procfs


class ProgressPage:
    """One rank's page of shared memory. The rank opens it through `path`."""

    def __init__(self, snapshots_key: int) -> None:
        self._fd = os.memfd_create(layout.NAME)
        with contextlib.suppress(OSError):  # this fails under `ulimit -f`, and the rank then runs without a page
            os.ftruncate(self._fd, SIZE)
        self._set(layout.SNAPSHOTS_KEY, snapshots_key)
        self.path = f"/proc/{os.getpid()}/fd/{self._fd}"

    def close(self) -> None:
        os.close(self._fd)

    @property
    def reports(self) -> int:
        return self._get(REPORTS)

    @property
    def step(self) -> int | None:
        return self._get(STEP) if self._get(layout.SOURCE) else None

    @property
    def total(self) -> int | None:
        """The step at which training will end, if a trainer has said so and reports the steps."""
        return (self._get(layout.TOTAL) or None) if self._get(layout.SOURCE) != layout.FROM_SCRIPT else None

    @property
    def is_counted(self) -> bool:
        """Whether the step is only a count of the optimizer's steps, which starts from 0 in every attempt."""
        return self._get(layout.SOURCE) == layout.FROM_OPTIMIZER

    @property
    def metrics(self) -> dict[str, str]:
        """The latest value of each metric. A raw loss that is not finite replaces the logged one."""
        data = self._metrics_text()
        for _ in range(3):  # the rank may be writing just now, and two equal readings are whole
            earlier, data = data, self._metrics_text()
            if data == earlier:
                break
        metrics = dict(re.findall(r"(.+)=([-+.\w]+)\n", data.decode(errors="replace")))
        if loss := self._loss(layout.LAST_NOT_FINITE):
            metrics["loss"] = loss
        return metrics

    def _metrics_text(self) -> bytes:
        return os.pread(self._fd, METRICS.stop - METRICS.start, METRICS.start).partition(b"\0")[0]

    @property
    def first_not_finite_loss(self) -> tuple[int, Any] | None:
        """The step and the value of the rank's first loss that was NaN or infinite."""
        loss = self._loss(layout.NOT_FINITE)
        return (self._get(layout.NOT_FINITE_STEP), loss) if loss else None

    def _loss(self, slot: int) -> str:
        return layout.LOSSES[self._get(slot) % len(layout.LOSSES)]

    @property
    def metrics_step(self) -> int:
        return self._get(METRICS_STEP)

    @property
    def calls(self) -> int:
        """The highest count of `should_stop` calls.

        Processes that have exited are ignored where possible, since the training might never reach such a worker's
        count.
        """
        callers = self._callers()
        live = [caller for caller in callers if procfs.is_alive(caller[layout.PID])] if callers[1:] else []
        return max((calls for _, calls, _ in live or callers), default=0)

    @property
    def should_stop_returned_true(self) -> bool:
        """Whether `should_stop` has returned True in any process of the rank."""
        return self._get(layout.STOPPING_PARENT) != 0

    @property
    def relaying_pids(self) -> list[int]:
        """The processes that survive SIGTERM only because Muster catches it. They may have exited."""
        callers = [pid for pid, _, relays in self._callers() if relays]
        return [pid for pid in (*callers, self._get(layout.TRAINER_RELAYING_PID)) if pid]

    @property
    def trainer_calls(self) -> int:
        """How often a Trainer or Lightning that saves on request has checked for one, or 0 if none is running."""
        is_listening = self._get(layout.TRAINER_STATE) in (layout.WILL_SAVE, layout.IS_STOPPING)
        return self._get(layout.TRAINER_CALLS) if is_listening else 0

    @property
    def has_other_trainer(self) -> bool:
        """Whether the rank runs a trainer that does not save on request."""
        return self._get(layout.TRAINER_STATE) == layout.WILL_NOT_SAVE

    @property
    def is_trainer_stopping(self) -> bool:
        return self._get(layout.TRAINER_STATE) == layout.IS_STOPPING

    @property
    def is_dump_signal_taken(self) -> bool:
        return self._get(layout.DUMP_SIGNAL_TAKEN) != 0

    def _callers(self) -> list[tuple[int, int, int]]:
        data = os.pread(self._fd, 8 * layout.CALLERS.stop, 0)[8 * layout.CALLERS.start :]
        return [caller for caller in struct.iter_unpack("qqq", data) if caller[layout.PID]]

    def note_rank_pid(self, pid: int) -> None:
        """Let the rank's own process tell itself from those that it starts."""
        self._set(layout.RANK_PID, pid)

    def hold(self) -> None:
        """Make the rank wait in its next `should_stop` call, until `stop_at` is called."""
        self._set(HOLD, 1)

    def stop_at(self, call: int) -> None:
        """Set the call at which `should_stop` returns True. The first value stays, since ranks may have acted on it."""
        self._set(STOP_AT, self._get(STOP_AT) or call)
        self._set(HOLD, 0)

    def save_trainer_at(self, call: int, *, stops: bool) -> None:
        """Set the call at which a trainer saves. Call this before `stop_at`, which lets the rank go on."""
        if stops:
            self._set(layout.TRAINER_STOP_AT, self._get(layout.TRAINER_STOP_AT) or call)
        else:  # one rank may be saving for the last request already, and another has yet to come to that call
            self._set(layout.TRAINER_EARLIER_SAVE_AT, self._get(layout.TRAINER_SAVE_AT))
            self._set(layout.TRAINER_SAVE_AT, call)

    def clear_dump(self) -> None:
        """Remove faulthandler's earlier stack dumps from the end of the file."""
        with contextlib.suppress(OSError):
            os.ftruncate(self._fd, SIZE)

    def dumped_stack(self) -> tuple[Frame, ...]:
        """Return the main thread's stack from faulthandler's dump, in which it comes last."""
        main = os.pread(self._fd, 1 << 20, SIZE).decode(errors="replace").rpartition("(most recent call first):")[2]
        found = re.findall(r'File "(.*)", line (\d{1,9}) in (.*)', main)
        return tuple(Frame(file, int(line), function) for file, line, function in reversed(found))

    def _get(self, slot: int) -> int:
        return int.from_bytes(os.pread(self._fd, 8, 8 * slot), sys.byteorder, signed=True)

    def _set(self, slot: int, value: int) -> None:
        with contextlib.suppress(OSError):
            os.pwrite(self._fd, value.to_bytes(8, sys.byteorder), 8 * slot)
