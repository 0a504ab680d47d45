"""What an agent tells its keeper, so that the keeper can end the job as it should if the agent is killed."""

import contextlib
import json
import socket
import struct
from collections.abc import Sequence

MOST_FDS = 250  # in one message, by the kernel's limit


class KeeperLink:
    def __init__(self, fd: int) -> None:
        self.fd = fd

    def set_limits(self, grace: float, longest_pause: float) -> None:
        self._send({"grace": grace, "longest_pause": longest_pause})

    def leave_running(self) -> None:
        self._send({"leave_running": True})

    def watch_stream(self, fd: int | None) -> None:
        """Until it is called with None, a hang-up of this stream ends the agent, which a disk or a driver may block."""
        self._send({"watch_stream": True}, [] if fd is None else [fd])

    def spare(self, pids: Sequence[int], until: float) -> None:
        """These ranks have been asked to save or stop, and must get no signal before that monotonic time."""
        self._send({"spared": pids, "spared_until": until})

    def share_output(self, fds: Sequence[int]) -> None:
        """Give it the reading ends of an attempt's output. With no reader left, a rank's next `print` would fail."""
        self._send({"spared": [], "forget_output": True})
        for start in range(0, len(fds), MOST_FDS):
            self._send({}, fds[start : start + MOST_FDS])

    def _send(self, fields: dict[str, object], fds: Sequence[int] = ()) -> None:
        link = socket.socket(fileno=self.fd)
        with contextlib.suppress(OSError):
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))] if fds else []
            link.sendmsg([json.dumps(fields).encode()], rights, socket.MSG_DONTWAIT)
        link.detach()
