"""The coordinator's end of one agent's stream."""

import os
from collections.abc import Callable

from muster.agent import events, uplink, wire
from muster.agent.loop import Loop
from muster.engines import Link

_LAST_WORDS_WAIT = 0.2


class HostStream:
    """Passes on the agent's messages, and `Lost` if the stream ends unasked. `on_gone` means the host is clean."""

    def __init__(
        self, loop: Loop, link: Link, on_message: Callable[[events.Message], object], on_gone: Callable[[], object]
    ) -> None:
        self.gone = False
        self._loop, self._link = loop, link
        self._on_message, self._on_gone = on_message, on_gone
        self._channel = wire.Channel(loop, link.reading, link.writing, self._receive, self._closed)
        self._errors = b""
        self._unacknowledged = 0
        loop.on_readable(link.errors, self._read_errors)

    def send(self, command: events.Command) -> None:
        self._channel.send(command)

    def hang_up(self) -> None:
        self._channel.close()

    def _receive(self, message: events.Message) -> None:
        self._on_message(message)
        if isinstance(message, events.Output):
            self._unacknowledged += uplink.cost(message)
            if self._unacknowledged >= uplink.WINDOW // 4:
                self.send(events.Received(self._unacknowledged))
                self._unacknowledged = 0

    def _closed(self) -> None:
        # The reason comes on standard error, a moment later.
        self._loop.after(_LAST_WORDS_WAIT, self._report_loss)

    def _report_loss(self) -> None:
        lines = [line for line in self._errors.decode(errors="replace").splitlines() if line.strip()]
        self._on_message(events.Lost("; ".join(lines[-2:]) or "Muster's processes there were killed"))

    def _read_errors(self) -> None:
        data = os.read(self._link.errors, wire.CHUNK)
        self._errors = (self._errors + data)[-4096:]
        if not data:
            self._loop.on_readable(self._link.errors, None)
            os.close(self._link.errors)
            os.waitpid(self._link.pid, 0)
            self.gone = True
            self._on_gone()
