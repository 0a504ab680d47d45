"""Reading what ranks write."""

import contextlib
import fcntl
import os
import struct
import termios
import time

from muster.agent.connection import Uplink
from muster.agent.output.forward import Sink
from muster.protocol.channel import CHUNK
from muster.protocol.commands import Terminal
from muster.system import processes
from muster.system.event_loop import Loop

_BURST, _READS_PER_SECOND, _REST, _TRICKLE = 50.0, 2, 0.25, 8 << 10


class Pace:
    """Reads steady chatter in batches. Each read wakes three processes: 4% of a core at a line per 30 ms step.

    Only a small trickle is ever left waiting, which fits in the pipe many times over, so no rank is held up.
    """

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._allowance = _BURST
        self._counted_at = time.monotonic()
        self._resting: list[Tap] = []

    def before_read(self) -> None:
        """What has waited was written first, so it goes first."""
        for tap in self._resting:
            tap.drain()

    def after_read(self, tap: "Tap", size: int) -> bool:
        """Whether the tap is to rest."""
        now = time.monotonic()
        self._allowance = min(self._allowance + (now - self._counted_at) * _READS_PER_SECOND, _BURST) - 1
        self._counted_at = now
        self.note(size)
        if self._allowance > 0:
            return False
        self._allowance = 0
        if not self._resting:
            self._loop.after(_REST, self._wake)
        self._resting.append(tap)
        return True

    def note(self, size: int) -> None:
        if size > _TRICKLE:
            self._allowance = _BURST

    def _wake(self) -> None:
        resting, self._resting = self._resting, []
        for tap in resting:
            if size := tap.drain():
                self.note(size)
            if not (size and self.after_read(tap, size)):
                tap.listen()


class Tap:
    """A pipe for a process to write to, or a terminal if the screen is one: scripts choose colour and width by it."""

    def __init__(self, loop: Loop, uplink: Uplink, terminal: Terminal | None, pace: Pace | None = None) -> None:
        self._loop, self._uplink, self._pace = loop, uplink, pace
        self._sink: Sink | None = None
        self._closed = False
        self._reading, self.writing = (terminal and _open_terminal()) or os.pipe()
        os.set_blocking(self._reading, False)
        if terminal:
            self.resize(terminal)

    @property
    def reading(self) -> int | None:
        return None if self._closed else self._reading

    def pour_into(self, sink: Sink) -> None:
        self._sink = sink
        self.listen()

    def resize(self, terminal: Terminal) -> None:
        if not self._closed and os.isatty(self._reading):
            fcntl.ioctl(self._reading, termios.TIOCSWINSZ, struct.pack("HHHH", terminal.rows, terminal.columns, 0, 0))

    def drain(self) -> int:
        """Read what has been written so far. The bound keeps a flood from holding the agent here."""
        total = 0
        while total < 1 << 20 and (size := self._read()):
            total += size
        return total

    def abandon(self) -> None:
        """Its writers are to outlive the job, and would die of SIGPIPE with nobody reading."""
        self.drain()
        if not self._closed:
            os.set_blocking(self._reading, True)
            with open(os.devnull, "wb") as null, contextlib.suppress(OSError):
                processes.spawn(["cat"], {"PATH": os.defpath}, {0: self._reading, 1: null.fileno(), 2: null.fileno()})
            self.close()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._loop.on_readable(self._reading, None)
            os.close(self._reading)

    def listen(self) -> None:
        if not self._closed:
            self._loop.on_readable(self._reading, self._on_readable)

    def _on_readable(self) -> None:
        if self._uplink.congested:
            self._loop.on_readable(self._reading, None)
            self._uplink.when_clear(self.listen)
        elif self._pace:
            self._pace.before_read()
            if self._pace.after_read(self, self._read()) and not self._closed:
                self._loop.on_readable(self._reading, None)
        else:
            self._read()

    def _read(self) -> int:
        if self._closed or not self._sink:
            return 0
        try:
            data = os.read(self._reading, CHUNK)
        except BlockingIOError:
            return 0
        except OSError:  # a terminal's way of saying that its last writer has gone
            data = b""
        if data:
            self._sink.write(data)
        else:
            self.close()
        return len(data)


def _open_terminal() -> tuple[int, int] | None:
    with contextlib.suppress(OSError):  # a container may have none to give
        reading, writing = os.openpty()
        modes = termios.tcgetattr(writing)
        modes[1] &= ~termios.OPOST  # bytes pass unchanged; the real terminal translates them
        termios.tcsetattr(writing, termios.TCSANOW, modes)
        return reading, writing
    return None
