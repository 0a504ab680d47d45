"""torchrun's file timer: ranks write deadlines to a pipe, and ask for a signal if they miss one."""

import contextlib
import json
import os
import time
from collections.abc import Callable

from muster import formatting
from muster.system import processes
from muster.system.event_loop import Loop, Timer


def serve_file_timers(loop: Loop, path: str, notify: Callable[[str], None]) -> None:
    timers: dict[tuple[int, str], Timer] = {}
    unread = bytearray()

    def expire(pid: int, scope: str, number: int) -> None:
        if number > 0 and pid in processes.descendants():
            notify(
                f"the timer {scope!r} of process {pid} expired: sending {formatting.signal_name(number)} as it asked"
            )
            processes.send([pid], number)

    def take(line: bytes) -> None:
        request = json.loads(line)
        pid, scope, due, number = (request[key] for key in ("pid", "scope_id", "expiration_time", "signal"))
        if earlier := timers.pop((pid, scope), None):
            earlier.cancel()
        if due >= 0:
            timers[pid, scope] = loop.after(due - time.time(), lambda: expire(pid, scope, int(number)))

    def read() -> None:
        *lines, unread[:] = (unread + os.read(fd, 1 << 16)).split(b"\n")
        for line in lines:
            with contextlib.suppress(ValueError, KeyError, TypeError):
                take(bytes(line))

    try:
        os.makedirs(os.path.dirname(path) or ".", mode=0o700, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        os.mkfifo(path, 0o600)
        fd = os.open(path, os.O_RDWR | os.O_NONBLOCK)  # open for writing too, it never reads as ended
    except OSError as error:
        notify(f"TORCHELASTIC_ENABLE_FILE_TIMER has no effect: cannot make {path}: {error.strerror}")
    else:
        loop.on_readable(fd, read)
