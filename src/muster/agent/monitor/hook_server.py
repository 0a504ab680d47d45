"""The agent's side of `rank/hook/hook.py`: a Unix socket to which every rank's hook connects."""

import contextlib
import os
import socket
import time
from collections.abc import Callable
from typing import Any

from muster.agent.connection import PacketReader
from muster.system.event_loop import Loop
from muster.system.sockets import accept_same_user, listen_unix


class HookConnection:
    """The connection to the hook in one Python process of a rank."""

    def __init__(self, connection: socket.socket, pid: int) -> None:
        self.pid = pid
        self.thread = 0  # the native id of the hook's thread
        self.is_worker = False  # the rank's Python started it
        self.in_group = False  # it has joined a process group
        self._connection = connection
        self._asked_at: float | None = None

    @property
    def unanswered_for(self) -> float:
        """The seconds for which a request has gone unanswered, or 0."""
        return 0 if self._asked_at is None else time.monotonic() - self._asked_at

    def ask(self, request: bytes) -> None:
        """Send a request that expects an answer."""
        self._asked_at = self._asked_at or time.monotonic()
        self.send(request)

    def send(self, message: bytes) -> None:
        with contextlib.suppress(OSError):
            self._connection.send(message, socket.MSG_DONTWAIT)

    def mark_answered(self) -> None:
        self._asked_at = None


# The local rank, the reporting process, and what it reported.
OnReport = Callable[[int, HookConnection, tuple[Any, ...]], object]
# The same for a process that has paused in a debugger, with the new connection that it has made for that, and its pid.
OnPaused = Callable[[int, socket.socket, int, tuple[Any, ...]], object]


class HookServer:
    """Accepts the hooks' connections. They connect by name, since a wrapper script may close inherited descriptors."""

    def __init__(self, loop: Loop, on_report: OnReport, on_paused: OnPaused) -> None:
        self.address = f"muster-hook-{os.urandom(8).hex()}"
        self._loop, self._on_report, self._on_paused = loop, on_report, on_paused
        self._readers: dict[
            PacketReader, None
        ] = {}  # in order, so that one program's last report precedes the next's first
        self._links: dict[int, list[HookConnection]] = {}
        self._listener = listen_unix(self.address)
        loop.on_readable(self._listener.fileno(), self._accept)

    def drain(self) -> None:
        """Handle everything that has been reported so far."""
        self._accept()
        for reader in list(self._readers):
            reader.drain()

    def link(self, local_rank: int) -> HookConnection | None:
        """Return the connection to the process that represents the rank.

        Behind a wrapper that runs several Pythons at once, that is the one that started last. A worker represents the
        rank only if the worker has joined a process group and the rank has not.
        """
        links = self.links(local_rank)
        own = next((link for link in reversed(links) if not link.is_worker), None)
        if own and own.in_group:
            return own
        return next((link for link in links if link.is_worker and link.in_group), own)

    def links(self, local_rank: int) -> list[HookConnection]:
        """Return the connections to all of a rank's Python processes, oldest first."""
        return self._links.get(local_rank, [])

    def close(self) -> None:
        """Close the listening socket and every connection."""
        self._loop.on_readable(self._listener.fileno(), None)
        self._listener.close()
        for reader in self._readers:
            reader.close()

    def _accept(self) -> None:
        while accepted := accept_same_user(self._listener):
            self._serve(*accepted)

    def _serve(self, connection: socket.socket, pid: int) -> None:
        local_rank: int | None = None
        link = HookConnection(connection, pid)

        def on_packet(packet: Any) -> None:
            nonlocal local_rank
            link.mark_answered()
            if packet is None:
                del self._readers[reader]
                if local_rank is not None:
                    self._links[local_rank].remove(link)
            elif local_rank is not None:
                self._on_report(local_rank, link, packet)
            elif packet[0] == "paused":
                del self._readers[reader]
                reader.detach()
                self._on_paused(packet[1], connection, pid, packet[2:])
            elif packet[0] == "hello":
                _, local_rank, link.thread, link.is_worker = packet
                self._links.setdefault(packet[1], []).append(link)
                self._on_report(packet[1], link, packet)

        reader = PacketReader(self._loop, connection, on_packet)
        self._readers[reader] = None
