"""The coordinator's end of one connection: to an agent, or between the leader and a follower of a rendezvous."""

import os
from collections.abc import Callable, Iterator

from muster import formatting
from muster.agent import connection
from muster.engines import Transport
from muster.job.plan import Shipment
from muster.protocol import codec, commands, events
from muster.protocol.channel import CHUNK, Channel
from muster.system.event_loop import Loop

_STDERR_WAIT = 0.2


class HostConnection:
    """Passes on a host's messages, and `HostLost` once if the connection ends unexpectedly.

    `gone` turns true, and `on_gone` is called, once nothing of the job is left behind the connection. Silence for
    `timeout` seconds counts as a loss. A local connection needs no timeout, because it always closes when its peer
    dies. While `is_congested()` is true, output is not acknowledged, so the host stops sending it.
    """

    def __init__(
        self,
        loop: Loop,
        timeout: float | None,
        on_message: Callable[[codec.Message], object],
        on_gone: Callable[[], object],
        is_congested: Callable[[], bool],
    ) -> None:
        self.gone = False
        self.own_pause = 0.0  # If the host left because this process was paused, the length of that pause.
        self.is_shipping = False
        self._loop, self._timeout = loop, timeout
        self._on_message, self._on_gone, self._is_congested = on_message, on_gone, is_congested
        self._transport: Transport | None = None
        self._channel: Channel | None = None
        self._unsent: list[codec.Message] = []
        self._unsent_chunks: Iterator[commands.FileChunk] | None = None
        self._is_closing = False
        self._unacknowledged = self._in_flight = 0  # Of the output that was received, and of that which was sent.
        self._is_holding_back = False
        self._is_ending_ranks = False  # The agent is lost, but its keeper is alive and is ending the ranks.

    def set_transport(self, transport: Transport) -> None:
        """Take note of what carries the connection."""
        self._transport = transport

    def connected(self, reading: int, writing: int) -> None:
        """Start using the stream to the agent, given its file descriptors."""
        self.adopt(Channel(self._loop, reading, writing, self._receive, self._closed))

    def adopt(self, channel: Channel) -> None:
        """Start using an open channel, and send the messages that were waiting for it."""
        self._channel = channel
        channel.on_message, channel.on_close = self._receive, self._closed
        while self._unsent:
            channel.send(self._unsent.pop(0))
        if self._unsent_chunks:
            self.send_chunks(self._unsent_chunks)
        if self._timeout:
            channel.keep_alive()
            channel.expect_keepalives(self._timeout)
        if self._is_closing:
            self.hang_up()

    def ended(self) -> None:
        """Take note that the engine has finished, and report the loss unless the channel is still open."""
        # A local agent can outlive its keeper, and then still reports.
        if self._channel is None or self._channel.closed:
            self._report_loss()
            self._mark_gone()

    @property
    def is_connected(self) -> bool:
        return self._channel is not None

    @property
    def is_awaited(self) -> bool:
        """Whether the engine has yet to connect, or files have yet to be shipped."""
        return not self._is_closing and (self._channel is None or self.is_shipping)

    @property
    def stderr_tail(self) -> str:
        return self._transport.stderr_tail if self._transport else ""

    def send(self, message: codec.Message) -> None:
        """Send a message, or keep it until the host has connected."""
        if self._channel:
            self._channel.send(message)
        else:
            self._unsent.append(message)

    def send_output(self, output: events.Output) -> None:
        """Send a rank's output to the leader, which acknowledges it as it does an agent's."""
        self._in_flight += connection.cost(output)
        self.send(output)

    @property
    def is_window_full(self) -> bool:
        return self._in_flight > connection.WINDOW and not self._is_closing

    def ship(self, shipments: tuple[Shipment, ...], wanted: tuple[int, ...]) -> None:
        """Send the files that the host lacks."""
        self.send_chunks(_file_chunks(shipments, wanted))

    def send_chunks(self, chunks: Iterator[commands.FileChunk]) -> None:
        """Send the chunks as fast as the connection takes them, once the host has connected."""
        channel = self._channel
        if channel is None:
            self._unsent_chunks = chunks
            return

        def send_more() -> None:
            try:
                self.is_shipping = (chunk := next(chunks, None)) is not None
                if chunk is not None:
                    channel.send(chunk)
                    channel.when_drained(send_more)
            except OSError as error:
                self.is_shipping = False
                finding = events.Finding("fatal", f"cannot ship {error.filename}: {error.strerror}")
                self._on_message(events.Checked((finding,)))

        send_more()

    def hang_up(self) -> None:
        """Close the connection on purpose, so that no loss is reported."""
        self._is_closing = True
        if self._channel is None and self._transport and self._transport.status is None:
            self._transport.kill()
            return
        if self._channel and self._transport is None and not self._channel.closed:
            # Closing with something unread would reset the connection, and could destroy the verdict on its way.
            self._channel.finish_writing()
            return
        if self._channel:
            self._channel.close()
        if self._transport is None or self._transport.status is not None:
            self._mark_gone()

    def abandon(self) -> None:
        """Kill the transport process of a remote host that no longer answers."""
        if self._transport and self._timeout:
            self._transport.kill()

    def _receive(self, message: codec.Message) -> None:
        if self._is_closing:
            return
        if isinstance(message, commands.OutputReceived):
            self._in_flight -= message.size
            return
        self._on_message(message)
        if isinstance(message, events.Output):
            self._unacknowledged += connection.cost(message)
            if self._unacknowledged >= connection.WINDOW // 4 and not self._is_holding_back:
                self._acknowledge()

    def _acknowledge(self) -> None:
        self._is_holding_back = self._is_congested()
        if self._is_holding_back:
            self._loop.after(0.005, self._acknowledge)
        else:
            self.send(commands.OutputReceived(self._unacknowledged))
            self._unacknowledged = 0

    def _closed(self) -> None:
        assert self._channel
        if self._channel.fell_silent:
            self._report_loss()
            self.abandon()
        if self._transport is None or self._transport.status is not None:
            self.ended()
        else:  # The reason arrives on the transport's stderr a moment later.
            self._loop.after(_STDERR_WAIT, self._report_loss)

    def _report_loss(self) -> None:
        if self._is_closing:
            return
        self._is_closing = True
        self.own_pause = self._channel.own_pause(self._timeout) if self._channel and self._timeout else 0.0
        if self.own_pause:
            text = f"it left because Muster's own process was paused for {formatting.duration(self.own_pause)}"
        elif self._channel and self._channel.fell_silent:
            text = f"the host did not respond for {formatting.duration(self._timeout or 0)} (--host-timeout)"
        elif self._transport and self._transport.stderr_tail:
            text = self._transport.stderr_tail
        elif self._channel and self._transport and (status := self._transport.status or 0) < 0:
            text = f"the process that carried its connection {formatting.ending(status)}"
        else:
            text = "its connection closed" if self._channel else "the login never finished"
        fell_silent = self._channel is not None and self._channel.fell_silent
        has_transport = self._transport is not None and self._transport.status is None
        self._is_ending_ranks = self._channel is not None and has_transport and not fell_silent
        self._on_message(events.HostLost(text, fell_silent, self._is_ending_ranks))

    def _mark_gone(self) -> None:
        if not self.gone:
            self.gone = True
            if self._is_ending_ranks:
                self._on_message(events.Cleared())
            self._on_gone()


def _file_chunks(shipments: tuple[Shipment, ...], wanted: tuple[int, ...]) -> Iterator[commands.FileChunk]:
    """Yield the wanted files in chunks.

    Each is cut at its listed size, so a log that has grown still matches its digest.
    """
    files = [
        (os.path.join(each.source, file.path) if file.path else each.source, file.size)
        for each in shipments
        for file in each.files or ()
    ]
    for index in wanted:
        path, left = files[index]
        with open(path, "rb") as file:
            while data := file.read(min(left, 4 * CHUNK)):
                left -= len(data)
                yield commands.FileChunk(data)
        yield commands.FileChunk(b"")
