"""Record a few steps with `torch.profiler`.

That profiler sees only the thread that starts it, so it is started and stopped when the training thread reports a step.
"""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time

from ..hook import progress_page

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

MAX_BYTES = 64 << 20  # of the compressed trace


def begin(steps: int, seconds: float, send: Callable[[bytes, str], None]) -> None:
    """Trace the next steps that begin within `seconds`, and then call `send` with the gzipped trace or a problem."""
    page = progress_page.current
    if not page or "torch.profiler" not in sys.modules:
        send(b"", "it has not imported torch")
    elif isinstance(page.on_step, _Trace) and not page.on_step.is_abandoned:
        send(b"", "another trace is being recorded")
    else:
        page.on_step = _Trace(page, steps, time.monotonic() + seconds, send)


class _Trace:
    """One request for a trace. The progress page calls it after each step."""

    def __init__(
        self, page: progress_page.ProgressPage, steps: int, deadline: float, send: Callable[[bytes, str], None]
    ) -> None:
        self._page, self._steps_left, self._deadline, self._send = page, steps, deadline, send
        self._pid = os.getpid()
        self._profiler: Any = None

    @property
    def is_abandoned(self) -> bool:
        """Whether no step came while the user waited for one."""
        return self._profiler is None and time.monotonic() > self._deadline

    def __call__(self) -> None:
        if os.getpid() != self._pid or threading.current_thread() is not threading.main_thread():
            return
        try:
            if self.is_abandoned:
                self._page.on_step = None
            elif self._profiler is None:
                self._start()
            else:
                self._steps_left -= 1
                if not self._steps_left or time.monotonic() > self._deadline:
                    self._finish()
        except Exception as error:  # training must go on, whatever the profiler does
            self._page.on_step = None
            self._send(b"", f"torch.profiler failed: {error}"[:300])

    def _start(self) -> None:
        torch = sys.modules["torch"]
        if torch.autograd._profiler_enabled():
            self._page.on_step = None
            self._send(b"", "the script is running torch.profiler itself")
            return
        activities = [torch.profiler.ProfilerActivity.CPU]
        if torch.cuda.is_initialized():
            activities.append(torch.profiler.ProfilerActivity.CUDA)
        profiler = torch.profiler.profile(activities=activities)
        profiler.start()
        self._profiler = profiler
        atexit.register(self._stop)  # a process that exits with the profiler running may crash

    def _stop(self) -> None:
        if os.getpid() == self._pid:
            atexit.unregister(self._stop)
            self._profiler.stop()

    def _finish(self) -> None:
        import gzip
        import tempfile

        self._page.on_step = None
        self._stop()
        with tempfile.TemporaryDirectory(prefix="muster-trace-") as folder:
            path = os.path.join(folder, "trace.json")
            self._profiler.export_chrome_trace(path)
            with open(path, "rb") as file:
                data = gzip.compress(file.read(), compresslevel=1)
        if len(data) > MAX_BYTES:
            self._send(b"", f"its trace is larger than {MAX_BYTES >> 20} MiB when compressed; ask for fewer --steps")
        else:
            self._send(data, "")
