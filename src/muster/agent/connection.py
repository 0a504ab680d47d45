"""The agent's connections: to the coordinator, and to the processes that the agent starts.

On the stream to the coordinator, events overtake the ranks' output. At most `WINDOW` bytes of output are unacknowledged
at any time, so an event never waits behind full buffers in ssh or the kernel. When the stream is slower than the ranks,
their output is read more slowly, as a slow terminal would read it.
"""

import collections
import socket
import time
from collections.abc import Callable
from typing import Any

from muster.agent.output.secrets import Secrets
from muster.protocol.channel import Channel
from muster.protocol.codec import Message
from muster.protocol.commands import OutputReceived
from muster.protocol.events import AgentEvent, Cleared, FilesWanted, Notice, Output, Unkillable
from muster.rank import ipc
from muster.system.event_loop import Loop

WINDOW = 256 << 10
_QUEUE_LIMIT = 256 << 10
_SLOW_ACK_SECONDS = 1.0


def cost(output: Output) -> int:
    """Return how many bytes of the window a piece of output uses, including its framing."""
    return len(output.data) + 16


class Uplink:
    """The agent's stream to the coordinator. `send` is for events, and `queue` for output and what must follow it."""

    def __init__(
        self,
        loop: Loop,
        reading: int,
        writing: int,
        on_command: Callable[[Message], object],
        on_close: Callable[[], object],
    ) -> None:
        self._on_command, self._on_close = on_command, on_close
        self._channel = Channel(loop, reading, writing, self._receive, self._on_channel_closed)
        self._queue: collections.deque[Output | Cleared | Unkillable] = collections.deque()
        self._queued = 0
        self._in_flight = 0
        self._acknowledged_at, self._was_held_up = time.monotonic(), False
        self.secrets = Secrets([])
        self._uncongested_callbacks: list[Callable[[], object]] = []
        if reading != writing:  # an engine's pipes; on a slow link, even the job's description may take long to arrive
            self._channel.keep_alive()

    @property
    def congested(self) -> bool:
        """Whether so much output is queued that reading the ranks' output should pause."""
        return self._queued > _QUEUE_LIMIT

    @property
    def fell_silent(self) -> bool:
        """Whether the stream was closed because the coordinator's heartbeats stopped."""
        return self._channel.fell_silent

    def take_congestion(self) -> bool:
        """Return whether output has had to wait a second or more for the coordinator, now or since the last call."""
        is_held_up = self.congested and time.monotonic() - self._acknowledged_at > _SLOW_ACK_SECONDS
        was_held_up, self._was_held_up = self._was_held_up, False
        return is_held_up or was_held_up

    def note_congestion(self) -> None:
        """Make the next heartbeat say that ranks have had to wait for this stream."""
        self._was_held_up = True

    def require_heartbeats(self, limit: float) -> None:
        """Close the stream if the coordinator is silent for `limit` seconds.

        A network link can fail without closing.
        """
        self._channel.keep_alive()
        self._channel.expect_keepalives(limit)

    def when_uncongested(self, callback: Callable[[], object]) -> None:
        """Call `callback` once the queue of output has room again."""
        self._uncongested_callbacks.append(callback)

    def send(self, event: AgentEvent | FilesWanted) -> None:
        self._channel.send(event)

    def notify(self, text: str) -> None:
        """Show a notice to the user."""
        self.send(Notice(text))

    def queue(self, message: Output | Cleared | Unkillable) -> None:
        """Send a message after all earlier output."""
        self._queue.append(message)
        self._queued += cost(message) if isinstance(message, Output) else 0
        self._flush()

    def _flush(self) -> None:
        # Once the stream has closed, output is still read and then dropped, so that ranks do not block while they exit.
        while self._queue and (self._in_flight < WINDOW or self._channel.closed):
            message = self._queue.popleft()
            self._channel.send(message)
            if isinstance(message, Output):
                self._queued -= cost(message)
                self._in_flight += cost(message)
        while self._uncongested_callbacks and not self.congested:
            self._uncongested_callbacks.pop(0)()

    def _receive(self, message: Message) -> None:
        if isinstance(message, OutputReceived):
            self._was_held_up = self.take_congestion()
            self._in_flight, self._acknowledged_at = self._in_flight - message.size, time.monotonic()
            self._flush()
        else:
            self._on_command(message)

    def _on_channel_closed(self) -> None:
        self._flush()
        self._on_close()


class PacketReader:
    """Reads `ipc` packets from a socket. It calls `on_packet` with each value, and with None when the socket closes."""

    def __init__(
        self, loop: Loop, connection: socket.socket, on_packet: Callable[[Any], object], unread: bytes = b""
    ) -> None:
        self.socket = connection
        self._loop, self._on_packet = loop, on_packet
        self._buffer = bytearray(unread)
        self.closed = False
        loop.on_readable(connection.fileno(), self.drain)

    def drain(self) -> None:
        """Handle every packet that has arrived so far."""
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
            except (ValueError, EOFError, TypeError):  # the script wrote to a file descriptor that is not its own
                values, self._buffer = [], bytearray()
            for value in values:
                self._on_packet(value)

    def detach(self) -> None:
        """Stop reading, and leave the socket open."""
        self.closed = True
        self._loop.on_readable(self.socket.fileno(), None)

    def close(self) -> None:
        """Close the socket, without calling `on_packet`."""
        if not self.closed:
            self.detach()
            self.socket.close()
