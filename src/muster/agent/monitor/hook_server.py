"""The agent's side of the hook in each rank."""

import contextlib
import os
import socket
import time
from collections.abc import Callable
from typing import Any

from muster.agent.monitor.inbox import Inbox
from muster.system.event_loop import Loop
from muster.system.unix_sockets import accept_own


class Link:
    """The connection to one Python process of a rank."""

    def __init__(self, connection: socket.socket, pid: int) -> None:
        self.pid = pid
        self.thread = 0  # the hook's own
        self.is_worker = False  # the rank's Python started it
        self.in_group = False  # it has joined a process group
        self._connection = connection
        self._asked_at: float | None = None

    @property
    def silence(self) -> float:
        """For how long a question has gone unanswered."""
        return 0 if self._asked_at is None else time.monotonic() - self._asked_at

    def ask(self, question: bytes) -> None:
        self._asked_at = self._asked_at or time.monotonic()
        self.tell(question)

    def tell(self, message: bytes) -> None:
        with contextlib.suppress(OSError):
            self._connection.send(message, socket.MSG_DONTWAIT)

    def heard(self) -> None:
        self._asked_at = None


# The local rank, the reporting process, and what it reported.
OnReport = Callable[[int, Link, tuple[Any, ...]], object]


class Hooks:
    """Hooks connect by name, because a descriptor would not survive every wrapper script."""

    def __init__(self, loop: Loop, on_report: OnReport) -> None:
        self.address = f"muster-hook-{os.urandom(8).hex()}"
        self._loop, self._on_report = loop, on_report
        self._inboxes: dict[Inbox, None] = {}  # in order, so that one program's last report precedes the next's first
        self._links: dict[int, list[Link]] = {}
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"\0{self.address}")
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)
        loop.on_readable(self._listener.fileno(), self._accept)

    def drain(self) -> None:
        """Take in all that has been reported so far."""
        self._accept()
        for inbox in list(self._inboxes):
            inbox.drain()

    def link(self, local_rank: int) -> Link | None:
        """Return the process that stands for the rank.

        Behind a wrapper that runs several Pythons at once, that is the one that started last. A worker takes its place
        only by joining a process group when it has not.
        """
        links = self.links(local_rank)
        own = next((link for link in reversed(links) if not link.is_worker), None)
        if own and own.in_group:
            return own
        return next((link for link in links if link.is_worker and link.in_group), own)

    def links(self, local_rank: int) -> list[Link]:
        return self._links.get(local_rank, [])

    def close(self) -> None:
        self._loop.on_readable(self._listener.fileno(), None)
        self._listener.close()
        for inbox in self._inboxes:
            inbox.close()

    def _accept(self) -> None:
        while accepted := accept_own(self._listener):
            self._serve(*accepted)

    def _serve(self, connection: socket.socket, pid: int) -> None:
        local_rank: int | None = None
        link = Link(connection, pid)

        def on_packet(packet: Any) -> None:
            nonlocal local_rank
            link.heard()
            if packet is None:
                del self._inboxes[inbox]
                if local_rank is not None:
                    self._links[local_rank].remove(link)
            elif local_rank is not None:
                self._on_report(local_rank, link, packet)
            elif packet[0] == "hello":
                _, local_rank, link.thread, link.is_worker = packet
                self._links.setdefault(packet[1], []).append(link)
                self._on_report(packet[1], link, packet)

        inbox = Inbox(self._loop, connection, on_packet)
        self._inboxes[inbox] = None
