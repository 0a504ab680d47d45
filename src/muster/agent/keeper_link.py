"""The agent's messages to its keeper, which let the keeper shut the job down properly if the agent is killed."""

import contextlib
import json
import socket
import struct
from collections.abc import Sequence

MAX_FDS = 250  # in one message, by the kernel's limit


class KeeperLink:
    """The agent's end of its socket to the keeper. Sending never blocks or fails."""

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def set_limits(self, grace: float, longest_pause: float) -> None:
        """Set the seconds between SIGTERM and SIGKILL, and the seconds for which the agent may be stopped."""
        self._send({"grace": grace, "longest_pause": longest_pause})

    def leave_running(self) -> None:
        """Tell the keeper not to kill the processes that remain, as after a task's setup."""
        self._send({"leave_running": True})

    def watch_stream(self, fd: int | None) -> None:
        """Have the keeper kill the agent if this stream closes while a disk or driver blocks the agent.

        None ends that.
        """
        self._send({"watch_stream": True}, [] if fd is None else [fd])

    def spare(self, pids: Sequence[int], until: float) -> None:
        """Keep the keeper from signalling these processes, which may be saving, before the monotonic time `until`."""
        self._send({"spared": pids, "spared_until": until})

    def share_output(self, fds: Sequence[int]) -> None:
        """Give the keeper the reading ends of the ranks' output. Without a reader, a rank's next `print` would fail."""
        self._send({"spared": [], "forget_output": True})
        for start in range(0, len(fds), MAX_FDS):
            self._send({}, fds[start : start + MAX_FDS])

    def _send(self, fields: dict[str, object], fds: Sequence[int] = ()) -> None:
        link = socket.socket(fileno=self.fd)
        with contextlib.suppress(OSError):
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))] if fds else []
            link.sendmsg([json.dumps(fields).encode()], rights, socket.MSG_DONTWAIT)
        link.detach()
