"""Turn the values that a rank reports into numbers, without waiting for a GPU.

`.item()` on a CUDA tensor blocks until the GPU has caught up, and the GPU then idles until Python has queued more work.
So such a tensor is copied to pinned memory in the background, and read at a later call, once the copy has finished.
"""

from __future__ import annotations

import atexit
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_INTERVAL = 1.0  # a value that is not on the CPU is read at most this often, except for a loss on a GPU
_MAX_PENDING = 256
_MAX_NAMES = 1000
_EXIT_WAIT = 0.5


class NumberReader:
    """Reads numbers and one-element tensors. Each result goes to `deliver(number, *arguments)`, now or later.

    `after_last` is called when the process exits, once the last results have been delivered.
    """

    def __init__(self, after_last: Callable[[], None]) -> None:
        self._after_last = after_last
        # For each copy from a GPU: its CUDA event, its destination, `deliver`, and the arguments.
        self._pending: list[tuple[Any, Any, Callable[..., None], tuple[Any, ...]]] = []
        self._pid = 0  # of the process that made those copies; a forked child must not touch CUDA
        self._due: dict[str, float] = {}

    def read(
        self, name: str, value: Any, deliver: Callable[..., None], *arguments: Any, may_wait: bool, is_urgent: bool
    ) -> None:
        """Read one value, and ignore it if it is no number.

        `is_urgent` has a CUDA tensor copied even if one of that name was copied less than a second ago. `may_wait`
        allows `.item()` on the objects that cannot be copied in the background, such as a tensor on a TPU.
        """
        try:
            is_tensor = type(value) is getattr(sys.modules.get("torch"), "Tensor", None)
            if isinstance(value, (int, float)) or type(value).__module__ == "numpy":
                deliver(float(value), *arguments)
            elif is_tensor and value.device.type == "cpu":
                deliver(float(value.item()), *arguments)
            elif is_tensor and value.device.type == "cuda":
                if is_urgent or self._is_due(name):
                    self._copy_from_gpu(value, deliver, arguments)
            elif may_wait and self._is_due(name):
                deliver(float(value.item() if hasattr(value, "item") else value), *arguments)
        except Exception:
            pass

    def collect(self) -> None:
        """Deliver the values whose copies have finished, in order."""
        try:
            if not self._pending or self._pid != os.getpid() or _is_capturing():
                return
            while self._pending and self._pending[0][0].query():
                _, copy, deliver, arguments = self._pending.pop(0)
                deliver(float(copy.item()), *arguments)
        except Exception:  # CUDA has failed, and the script's next call will say so
            self._pending.clear()

    def _is_due(self, name: str) -> bool:
        now = time.monotonic()
        if now < self._due.get(name, 0):
            return False
        if len(self._due) >= _MAX_NAMES:
            self._due.clear()
        self._due[name] = now + _INTERVAL
        return True

    def _copy_from_gpu(self, tensor: Any, deliver: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        if tensor.numel() != 1 or len(self._pending) >= _MAX_PENDING or _is_capturing():
            return
        if not self._pid:
            self._pid = os.getpid()
            atexit.register(self._collect_at_exit)
        copy = tensor.detach().to("cpu", non_blocking=True)
        event = sys.modules["torch"].cuda.current_stream(tensor.device).record_event()
        self._pending.append((event, copy, deliver, arguments))

    def _collect_at_exit(self) -> None:
        """Give the last copies a moment to finish. The GPU may be stuck, so this does not synchronize."""
        deadline = time.monotonic() + _EXIT_WAIT
        self.collect()
        while self._pending and self._pid == os.getpid() and time.monotonic() < deadline:
            time.sleep(0.005)
            self.collect()
        self._after_last()


def _is_capturing() -> bool:
    """Return whether a CUDA graph is being captured. A copy would become part of it, and a query would break it."""
    return bool(sys.modules["torch"].cuda.is_current_stream_capturing())
