"""The agent's part in `muster.run`: it holds the pickled call for its ranks, and passes their outcomes on.

The agent unpickles nothing. The call stays in memory, and so leaves no file behind.
"""

import contextlib
import os
import socket
from collections.abc import Callable, Iterator

from muster.agent.connection import PacketReader, Uplink
from muster.job.model import OUTCOME
from muster.protocol.channel import file_chunks
from muster.protocol.commands import FileChunk
from muster.protocol.events import Output
from muster.rank import ipc
from muster.system.event_loop import Loop
from muster.system.sockets import accept_same_user, listen_unix

_READ_BYTES = 1 << 16


class CallReceiver:
    """Receives the call, whose chunks follow the assignment, and then calls `on_received`."""

    def __init__(self, on_received: Callable[[], object]) -> None:
        self._fd = os.memfd_create("muster-call")
        self._on_received = on_received
        self.path = f"/proc/{os.getpid()}/fd/{self._fd}"

    def add_chunk(self, data: bytes) -> None:
        """Take in the next chunk. An empty one is the last."""
        if not data:
            self._on_received()
        with open(self._fd, "ab", closefd=False) as file:
            file.write(data)

    def chunks(self) -> Iterator[FileChunk]:
        """Yield the call again, for the agent in a container."""
        return file_chunks(self._fd)


class FunctionServer:
    """Serves the ranks of one attempt. A rank sends its number, is told the call's path, and may send its outcome."""

    def __init__(self, loop: Loop, uplink: Uplink, call_path: str) -> None:
        self.address = f"muster-function-{os.urandom(8).hex()}"
        self._loop, self._uplink, self._call_path = loop, uplink, call_path
        self._connections: set[socket.socket] = set()
        self._listener = listen_unix(self.address)
        loop.on_readable(self._listener.fileno(), self._accept)

    def close(self) -> None:
        """Close the listening socket and every connection."""
        for connection in [self._listener, *self._connections]:
            self._drop(connection)

    def _accept(self) -> None:
        while accepted := accept_same_user(self._listener):
            self._serve(accepted[0])

    def _serve(self, connection: socket.socket) -> None:
        def on_rank(rank: int | None) -> None:
            if rank is None:
                self._connections.discard(connection)
                return
            reader.detach()
            with contextlib.suppress(OSError):
                connection.sendall(ipc.pack(self._call_path))
            self._listen(connection, rank)

        self._connections.add(connection)
        reader = PacketReader(self._loop, connection, on_rank)

    def _listen(self, connection: socket.socket, rank: int) -> None:
        if connection in self._connections:
            self._loop.on_readable(connection.fileno(), lambda: self._forward(connection, rank))

    def _forward(self, connection: socket.socket, rank: int) -> None:
        try:
            data = connection.recv(_READ_BYTES)
        except OSError:
            data = b""
        if not data:
            self._drop(connection)
            return
        self._uplink.queue(Output(rank, OUTCOME, data))
        self._uplink.note_congestion()  # the time that a large result takes to travel is no stall
        if self._uplink.congested:
            self._loop.on_readable(connection.fileno(), None)
            self._uplink.when_uncongested(lambda: self._listen(connection, rank))

    def _drop(self, connection: socket.socket) -> None:
        self._connections.discard(connection)
        self._loop.on_readable(connection.fileno(), None)
        connection.close()
