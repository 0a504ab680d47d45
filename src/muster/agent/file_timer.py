"""torchrun's file timer (`TORCHELASTIC_ENABLE_FILE_TIMER`), which signals a rank that misses a deadline it has set."""

import contextlib
import json
import os
import time
from collections.abc import Callable

from muster import formatting
from muster.system import processes
from muster.system.event_loop import Loop, Timer


class FileTimerServer:
    """Reads the requests of torch's `FileTimerClient` from a named pipe, one JSON object per line."""

    def __init__(self, loop: Loop, notify: Callable[[str], None]) -> None:
        self._loop, self._notify = loop, notify
        self._timers: dict[tuple[int, str], Timer] = {}  # by pid and scope
        self._partial_line = b""

    def listen(self, path: str) -> None:
        """Create the named pipe at `path`, and serve it from the event loop."""
        try:
            os.makedirs(os.path.dirname(path) or ".", mode=0o700, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            os.mkfifo(path, 0o600)
            fd = os.open(path, os.O_RDWR | os.O_NONBLOCK)  # with a writer of its own, the pipe never reaches its end
        except OSError as error:
            self._notify(f"TORCHELASTIC_ENABLE_FILE_TIMER has no effect: cannot make {path}: {error.strerror}")
        else:
            self._loop.on_readable(fd, lambda: self._read(fd))

    def _read(self, fd: int) -> None:
        *lines, self._partial_line = (self._partial_line + os.read(fd, 1 << 16)).split(b"\n")
        for line in lines:
            with contextlib.suppress(ValueError, KeyError, TypeError):
                self._set_timer(line)

    def _set_timer(self, line: bytes) -> None:
        """Replace a scope's timer. A negative expiration time only cancels it."""
        request = json.loads(line)
        pid, scope, due, number = (request[key] for key in ("pid", "scope_id", "expiration_time", "signal"))
        if earlier := self._timers.pop((pid, scope), None):
            earlier.cancel()
        if due >= 0:
            self._timers[pid, scope] = self._loop.after(
                due - time.time(), lambda: self._expire(pid, scope, int(number))
            )

    def _expire(self, pid: int, scope: str, number: int) -> None:
        if number > 0 and pid in processes.descendants():
            name = formatting.signal_name(number)
            self._notify(f"the timer {scope!r} of process {pid} expired: sending {name} as it asked")
            processes.send([pid], number)
