"""Read the ranks' stdout and stderr, from pipes or pseudo-terminals."""

import contextlib
import fcntl
import os
import struct
import termios
import time

from muster.agent.connection import Uplink
from muster.agent.output.forward import OutputForwarder
from muster.protocol.channel import CHUNK
from muster.protocol.commands import Terminal
from muster.system import processes
from muster.system.event_loop import Loop

_BURST, _READS_PER_SECOND, _PAUSE_SECONDS, _BULK_BYTES = 50.0, 2, 0.25, 8 << 10


class ReadThrottle:
    """Batches the reads of steady, light output, such as a line for each training step.

    Each read wakes three processes, which costs 4% of a core at one line per 30 ms. Only small amounts are ever left
    waiting, and those fit in the pipe many times over, so no rank blocks.
    """

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._allowance = _BURST
        self._counted_at = time.monotonic()
        self._paused: list[OutputPipe] = []

    def before_read(self) -> None:
        """Drain the paused pipes, whose output was written earlier and so must be forwarded first."""
        for pipe in self._paused:
            pipe.drain()

    def after_read(self, pipe: "OutputPipe", size: int) -> bool:
        """Count a read of `size` bytes, and return whether the pipe should pause."""
        now = time.monotonic()
        self._allowance = min(self._allowance + (now - self._counted_at) * _READS_PER_SECOND, _BURST) - 1
        self._counted_at = now
        self._refill_if_bulk(size)
        if self._allowance > 0:
            return False
        self._allowance = 0
        if not self._paused:
            self._loop.after(_PAUSE_SECONDS, self._resume)
        self._paused.append(pipe)
        return True

    def _refill_if_bulk(self, size: int) -> None:
        if size > _BULK_BYTES:
            self._allowance = _BURST

    def _resume(self) -> None:
        paused, self._paused = self._paused, []
        for pipe in paused:
            if size := pipe.drain():
                self._refill_if_bulk(size)
            if not (size and self.after_read(pipe, size)):
                pipe.listen()


class OutputPipe:
    """A pipe that a process writes its output to.

    If the user's screen is a terminal, this is a pseudo-terminal, because scripts choose colours and widths by that.
    """

    def __init__(
        self, loop: Loop, uplink: Uplink, terminal: Terminal | None, throttle: ReadThrottle | None = None
    ) -> None:
        self._loop, self._uplink, self._throttle = loop, uplink, throttle
        self._forwarder: OutputForwarder | None = None
        self._closed = False
        self._reading, self.writing = (terminal and _open_terminal()) or os.pipe()
        os.set_blocking(self._reading, False)
        if terminal:
            self.resize(terminal)

    @property
    def reading(self) -> int | None:
        return None if self._closed else self._reading

    def forward_to(self, forwarder: OutputForwarder) -> None:
        """Start reading, and pass everything to `forwarder`."""
        self._forwarder = forwarder
        self.listen()

    def resize(self, terminal: Terminal) -> None:
        """Set the size of the pseudo-terminal, if this is one."""
        if not self._closed and os.isatty(self._reading):
            fcntl.ioctl(self._reading, termios.TIOCSWINSZ, struct.pack("HHHH", terminal.rows, terminal.columns, 0, 0))

    def drain(self) -> int:
        """Read what has been written so far, and return its size. The limit keeps a flood from blocking the agent."""
        total = 0
        while total < 1 << 20 and (size := self._read()):
            total += size
        return total

    def abandon(self) -> None:
        """Hand the pipe to a `cat` that discards it.

        Its writers outlive the job, and would otherwise die of SIGPIPE.
        """
        self.drain()
        if not self._closed:
            os.set_blocking(self._reading, True)
            with open(os.devnull, "wb") as null, contextlib.suppress(OSError):
                processes.spawn(["cat"], {"PATH": os.defpath}, {0: self._reading, 1: null.fileno(), 2: null.fileno()})
            self.close()

    def close(self) -> None:
        """Stop reading, and close the reading end."""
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
            self._uplink.when_uncongested(self.listen)
        elif self._throttle:
            self._throttle.before_read()
            if self._throttle.after_read(self, self._read()) and not self._closed:
                self._loop.on_readable(self._reading, None)
        else:
            self._read()

    def _read(self) -> int:
        if self._closed or not self._forwarder:
            return 0
        try:
            data = os.read(self._reading, CHUNK)
        except BlockingIOError:
            return 0
        except OSError:  # a pseudo-terminal raises EIO when its last writer has closed it
            data = b""
        if data:
            self._forwarder.write(data)
        else:
            self.close()
        return len(data)


def _open_terminal() -> tuple[int, int] | None:
    with contextlib.suppress(OSError):  # a container may have no pseudo-terminals
        reading, writing = os.openpty()
        modes = termios.tcgetattr(writing)
        modes[1] &= ~termios.OPOST  # bytes pass unchanged; the real terminal translates them
        termios.tcsetattr(writing, termios.TCSANOW, modes)
        return reading, writing
    return None
