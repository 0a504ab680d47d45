"""Find out when and how a process exits that is not a child of this one, and so cannot be waited for."""

import contextlib
import fcntl
import os
import struct
from collections.abc import Callable

from muster.system.event_loop import Loop

_POLL_INTERVAL = 0.2
# Linux 6.15 and later keep the status of a reaped process for whoever holds a pidfd.
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT, _INFO = 0xC040FF0B, 1 << 3, struct.Struct("Q52xi")


class ExitWatch:
    """Calls `on_exit` once, with the exit code or the negated signal, or with None if the kernel no longer has it."""

    def __init__(self, loop: Loop, pid: int, on_exit: Callable[[int | None], object]) -> None:
        self._loop, self._pid, self._on_exit = loop, pid, on_exit
        self._closed = False
        self._fd: int | None = None
        try:
            self._fd = os.pidfd_open(pid)
            loop.on_readable(self._fd, self.check)
        except (OSError, AttributeError):  # before Linux 5.3, or in a sandbox
            loop.after(_POLL_INTERVAL, self._poll)

    def check(self) -> None:
        """Call `on_exit` now if the process has ended."""
        if self._closed:
            return
        try:
            with open(f"/proc/{self._pid}/stat", "rb") as stat:
                fields = stat.read().rpartition(b")")[2].split()
            if fields[0] not in (b"Z", b"X"):
                return
            status: int | None = int(fields[49])
        except (OSError, IndexError):
            status = self._status_from_pidfd()
        self.close()
        self._on_exit(None if status is None else os.waitstatus_to_exitcode(status))

    def close(self) -> None:
        """Stop watching, without calling `on_exit`."""
        if not self._closed and self._fd is not None:
            self._loop.on_readable(self._fd, None)
            os.close(self._fd)
        self._closed = True

    def _poll(self) -> None:
        self.check()
        if not self._closed:
            self._loop.after(_POLL_INTERVAL, self._poll)

    def _status_from_pidfd(self) -> int | None:
        if self._fd is not None:
            with contextlib.suppress(OSError):
                mask, status = _INFO.unpack(fcntl.ioctl(self._fd, _PIDFD_GET_INFO, _INFO.pack(_PIDFD_INFO_EXIT, 0)))
                return status if mask & _PIDFD_INFO_EXIT else None
        return None
