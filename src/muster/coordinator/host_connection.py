"""The coordinator's end of one stream: to an agent, or between the leader and a follower of a joined job."""

import os
from collections.abc import Callable, Iterator

from muster import formatting
from muster.agent import connection
from muster.engines import TransportProcess
from muster.job.plan import Shipment
from muster.protocol import codec, commands, events
from muster.protocol.channel import CHUNK, Channel
from muster.system.event_loop import Loop

_LAST_WORDS_WAIT = 0.2


class HostConnection:
    """Passes on what arrives, and `Lost` once if the stream ends unasked. `gone` then means that the host is clean.

    With a `limit`, silence for that long ends it too. A stream on this machine has none: it always ends audibly.
    """

    def __init__(
        self,
        loop: Loop,
        limit: float | None,
        on_message: Callable[[codec.Message], object],
        on_gone: Callable[[], object],
        is_congested: Callable[[], bool],
    ) -> None:
        """While `is_congested`, the host is not told that there is room for more output."""
        self.gone = False
        self.own_pause = 0.0  # if the host left because this process was paused, for how long that was
        self.is_shipping = False
        self._loop, self._limit = loop, limit
        self._on_message, self._on_gone, self._is_congested = on_message, on_gone, is_congested
        self._carrier: TransportProcess | None = None
        self._channel: Channel | None = None
        self._early: list[codec.Message] = []
        self._over = False
        self._unacknowledged = 0
        self._is_holding_back = False
        self._is_ending_ranks = False  # the agent is lost, but its keeper is not

    def carried_by(self, carrier: TransportProcess) -> None:
        self._carrier = carrier

    def connected(self, reading: int, writing: int) -> None:
        self.adopt(Channel(self._loop, reading, writing, self._receive, self._closed))

    def adopt(self, channel: Channel) -> None:
        self._channel = channel
        channel.on_message, channel.on_close = self._receive, self._closed
        while self._early:
            channel.send(self._early.pop(0))
        if self._limit:
            channel.keep_alive()
            channel.expect_beats(self._limit)
        if self._over:
            self.hang_up()

    def ended(self) -> None:
        # A local agent can outlive its keeper, and then still reports.
        if self._channel is None or self._channel.closed:
            self._report_loss()
            self._go()

    @property
    def is_connected(self) -> bool:
        return self._channel is not None

    @property
    def is_awaited(self) -> bool:
        """Whether its engine has yet to connect, or its files have yet to be sent."""
        return not self._over and (self._channel is None or self.is_shipping)

    @property
    def last_words(self) -> str:
        return self._carrier.last_words if self._carrier else ""

    def send(self, message: codec.Message) -> None:
        if self._channel:
            self._channel.send(message)
        else:
            self._early.append(message)

    def ship(self, shipments: tuple[Shipment, ...], wanted: tuple[int, ...]) -> None:
        pieces, channel = _pieces(shipments, wanted), self._channel
        assert channel

        def send_more() -> None:
            try:
                self.is_shipping = (piece := next(pieces, None)) is not None
                if piece is not None:
                    channel.send(piece)
                    channel.when_drained(send_more)
            except OSError as error:
                self.is_shipping = False
                finding = events.Finding("fatal", f"cannot ship {error.filename}: {error.strerror}")
                self._on_message(events.Checked((finding,)))

        send_more()

    def hang_up(self) -> None:
        self._over = True
        if self._channel is None and self._carrier and self._carrier.status is None:
            self._carrier.kill()
            return
        if self._channel and self._carrier is None and not self._channel.closed:
            # Closing with something unread would reset the connection, and could destroy the verdict on its way.
            self._channel.finish_writing()
            return
        if self._channel:
            self._channel.close()
        if self._carrier is None or self._carrier.status is not None:
            self._go()

    def abandon(self) -> None:
        if self._carrier and self._limit:
            self._carrier.kill()

    def _receive(self, message: codec.Message) -> None:
        if self._over:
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
        if self._carrier is None or self._carrier.status is not None:
            self.ended()
        else:  # the reason comes on standard error, a moment later
            self._loop.after(_LAST_WORDS_WAIT, self._report_loss)

    def _report_loss(self) -> None:
        if self._over:
            return
        self._over = True
        self.own_pause = self._channel.own_pause(self._limit) if self._channel and self._limit else 0.0
        if self.own_pause:
            text = f"it left because Muster's own process was paused for {formatting.duration(self.own_pause)}"
        elif self._channel and self._channel.fell_silent:
            text = f"nothing was heard from it for {formatting.duration(self._limit or 0)}"
        elif self._carrier and self._carrier.last_words:
            text = self._carrier.last_words
        elif self._channel and self._carrier and (status := self._carrier.status or 0) < 0:
            text = f"the process that carried its connection {formatting.ending(status)}"
        else:
            text = "its connection closed" if self._channel else "the login never finished"
        fell_silent = self._channel is not None and self._channel.fell_silent
        has_carrier = self._carrier is not None and self._carrier.status is None
        self._is_ending_ranks = self._channel is not None and has_carrier and not fell_silent
        self._on_message(events.HostLost(text, fell_silent, self._is_ending_ranks))

    def _go(self) -> None:
        if not self.gone:
            self.gone = True
            if self._is_ending_ranks:
                self._on_message(events.Cleared())
            self._on_gone()


def _pieces(shipments: tuple[Shipment, ...], wanted: tuple[int, ...]) -> Iterator[commands.FileChunk]:
    """Only as much of a file as was listed, so that a log which has grown since still has its digest."""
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
