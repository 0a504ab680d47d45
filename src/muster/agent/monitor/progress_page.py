"""The agent's side of the progress page. `rank/hook/progress_page.py` describes the layout and the stop protocol."""

import contextlib
import os
import re
import struct
import sys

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
        return self._get(STEP) if self.reports else None

    @property
    def metrics(self) -> dict[str, str]:
        text = os.pread(self._fd, METRICS.stop, 0)[METRICS].partition(b"\0")[0].decode(errors="replace")
        return dict(re.findall(r"(.+)=([-+.\w]+)\n", text))

    @property
    def is_loss_finite(self) -> bool:
        """False if the last loss that the rank reported is NaN or infinite."""
        return self.metrics.get("loss") not in ("nan", "inf", "-inf")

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
        """The processes that survive SIGTERM only because `should_stop` catches it. They may have exited."""
        return [pid for pid, _, relays in self._callers() if relays]

    @property
    def is_dump_signal_taken(self) -> bool:
        return self._get(layout.DUMP_SIGNAL_TAKEN) != 0

    def _callers(self) -> list[tuple[int, int, int]]:
        data = os.pread(self._fd, SIZE, 0)[8 * layout.CALLERS.start :]
        return [caller for caller in struct.iter_unpack("qqq", data) if caller[layout.PID]]

    def hold(self) -> None:
        """Make the rank wait in its next `should_stop` call, until `stop_at` is called."""
        self._set(HOLD, 1)

    def stop_at(self, call: int) -> None:
        """Set the call at which `should_stop` returns True. The first value stays, since ranks may have acted on it."""
        self._set(STOP_AT, self._get(STOP_AT) or call)
        self._set(HOLD, 0)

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
