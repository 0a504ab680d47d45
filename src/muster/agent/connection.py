"""The agent's stream to the coordinator, on which events overtake output.

Only a window's worth of output is ever in flight, so an event never waits behind buffers that we cannot see into.
When the link is slower than the ranks, their output is read more slowly, as a slow terminal would.
"""

import collections
import time
from collections.abc import Callable

from muster.agent.output.secrets import Secrets
from muster.protocol.channel import Channel
from muster.protocol.codec import Message
from muster.protocol.commands import OutputReceived
from muster.protocol.events import AgentEvent, Cleared, FilesWanted, Notice, Output, Unkillable
from muster.system.event_loop import Loop

WINDOW = 256 << 10
_QUEUE_LIMIT = 256 << 10
_SLOW_ANSWER = 1.0


def cost(output: Output) -> int:
    return len(output.data) + 16


class Uplink:
    def __init__(
        self,
        loop: Loop,
        reading: int,
        writing: int,
        on_command: Callable[[Message], object],
        on_close: Callable[[], object],
    ) -> None:
        self._on_command, self._on_close = on_command, on_close
        self._channel = Channel(loop, reading, writing, self._receive, self._closed)
        self._queue: collections.deque[Output | Cleared | Unkillable] = collections.deque()
        self._queued = 0
        self._in_flight = 0
        self._acknowledged_at, self._was_held_up = time.monotonic(), False
        self.secrets = Secrets([])
        self._waiting: list[Callable[[], object]] = []
        if reading != writing:  # an engine's pipes: on a slow link, the job itself may take long to arrive
            self._channel.keep_alive()

    @property
    def congested(self) -> bool:
        return self._queued > _QUEUE_LIMIT

    @property
    def fell_silent(self) -> bool:
        return self._channel.fell_silent

    def take_congestion(self) -> bool:
        """Return whether output has had to wait a second or more for the coordinator, now or since the last call."""
        is_held_up = self.congested and time.monotonic() - self._acknowledged_at > _SLOW_ANSWER
        was_held_up, self._was_held_up = self._was_held_up, False
        return is_held_up or was_held_up

    def hold_lease(self, limit: float) -> None:
        """For a stream that can go silent without ending."""
        self._channel.keep_alive()
        self._channel.expect_beats(limit)

    def when_clear(self, callback: Callable[[], object]) -> None:
        self._waiting.append(callback)

    def send(self, event: AgentEvent | FilesWanted) -> None:
        self._channel.send(event)

    def notify(self, text: str) -> None:
        self.send(Notice(text))

    def queue(self, message: Output | Cleared | Unkillable) -> None:
        """Send after all earlier output."""
        self._queue.append(message)
        self._queued += cost(message) if isinstance(message, Output) else 0
        self._pump()

    def _pump(self) -> None:
        # With nobody listening, output is still read and dropped, so that ranks can finish their last words.
        while self._queue and (self._in_flight < WINDOW or self._channel.closed):
            message = self._queue.popleft()
            self._channel.send(message)
            if isinstance(message, Output):
                self._queued -= cost(message)
                self._in_flight += cost(message)
        while self._waiting and not self.congested:
            self._waiting.pop(0)()

    def _receive(self, message: Message) -> None:
        if isinstance(message, OutputReceived):
            self._was_held_up = self.take_congestion()
            self._in_flight, self._acknowledged_at = self._in_flight - message.size, time.monotonic()
            self._pump()
        else:
            self._on_command(message)

    def _closed(self) -> None:
        self._pump()
        self._on_close()
