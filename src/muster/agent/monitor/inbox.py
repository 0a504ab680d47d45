"""The agent's end of a socket to one of its own processes."""

import socket
from collections.abc import Callable
from typing import Any

from muster.rank import ipc
from muster.system.event_loop import Loop


class Inbox:
    """Calls `on_packet` with each value that arrives, and then with None when the other end has gone."""

    def __init__(self, loop: Loop, connection: socket.socket, on_packet: Callable[[Any], object]) -> None:
        self.socket = connection
        self._loop, self._on_packet = loop, on_packet
        self._buffer = bytearray()
        self.closed = False
        loop.on_readable(connection.fileno(), self.drain)

    def drain(self) -> None:
        while not self.closed:
            try:
                data = self.socket.recv(1 << 16, socket.MSG_DONTWAIT)
            except BlockingIOError:
                return
            except OSError:
                data = b""
            if not data:
                self.close()
                self._on_packet(None)
                return
            self._buffer += data
            try:
                values = ipc.unpack(self._buffer)
            except (ValueError, EOFError, TypeError):  # a script wrote to a descriptor that is not its own
                values, self._buffer = [], bytearray()
            for value in values:
                self._on_packet(value)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._loop.on_readable(self.socket.fileno(), None)
            self.socket.close()
