"""Reading what ranks write."""

import contextlib
import fcntl
import os
import re
import struct
import termios

from muster.agent import processes
from muster.agent.events import Output, Terminal
from muster.agent.files import RoutedFiles
from muster.agent.loop import Loop, Timer
from muster.agent.uplink import Uplink
from muster.agent.wire import CHUNK
from muster.job.model import STDERR
from muster.job.plan import Route

_TAIL = 32 << 10
_TRACEBACK = b"Traceback (most recent call last):"
# A syntax error in the script itself has no heading.
_START = rb"(\[rank\d+\]: )?" + re.escape(_TRACEBACK) + rb'|(?m:^  File ".*", line \d+$)'
_TRACEBACK_WAIT = 3.0  # on an overloaded host, the report can be this far behind the text


class Sink:
    """One stream of one rank.

    A traceback is held back for a moment. If the rank then reports that an exception ended it, the text is marked, so
    that the screen can show the same error once.
    """

    def __init__(self, loop: Loop, uplink: Uplink, rank: int, stream: int, route: Route) -> None:
        self._loop, self._uplink = loop, uplink
        self._rank, self._stream = rank, stream
        self._files = RoutedFiles(route, uplink.notify)
        self._tail = b""
        self._held = b""
        self._unsure = b""  # could be the start of a secret
        self._timer: Timer | None = None

    @property
    def tail(self) -> str:
        return self._tail.decode(errors="replace")

    def write(self, data: bytes) -> None:
        data, self._unsure = self._uplink.secrets.hide_in_stream(self._unsure + data)
        self._take(data)

    def _take(self, data: bytes) -> None:
        self._files.write(data)
        if self._stream == STDERR:
            self._tail = (self._tail + data)[-_TAIL:]
            if not self._timer and (b'  File "' in data or _TRACEBACK in data) and (found := re.search(_START, data)):
                self._send(data[: found.start()])
                data = data[found.start() :]
                self._timer = self._loop.after(_TRACEBACK_WAIT, self.release)
        if self._timer:
            self._held += data
            if len(self._held) > 4 * CHUNK:
                self.release()
        else:
            self._send(data)

    def release(self, *, fatal: bool = False) -> None:
        if self._timer:
            self._timer.cancel()
        start = _last_report(self._held) if fatal else 0
        self._send(self._held[:start])
        self._send(self._held[start:], traceback=fatal)
        self._held, self._timer = b"", None

    def close(self) -> None:
        self._take(self._unsure)
        self.release()
        self._files.close()
        self._uplink.queue(Output(self._rank, self._stream, b""))

    def _send(self, data: bytes, *, traceback: bool = False) -> None:
        if data:
            self._uplink.queue(Output(self._rank, self._stream, data, traceback))


def _last_report(text: bytes) -> int:
    """Where the last chain of tracebacks starts."""
    headings = re.finditer(rb"(exception( occurred)?:\n.*\n)?(\[rank\d+\]: )?" + re.escape(_TRACEBACK), text)
    return max((found.start() for found in headings if not found[1]), default=0)


class Tap:
    """A pipe for a process to write to, or a terminal if the screen is one: scripts choose colour and width by it."""

    def __init__(self, loop: Loop, uplink: Uplink, terminal: Terminal | None) -> None:
        self._loop, self._uplink = loop, uplink
        self._sink: Sink | None = None
        self._closed = False
        self._reading, self.writing = (terminal and _open_terminal()) or os.pipe()
        os.set_blocking(self._reading, False)
        if terminal:
            self.resize(terminal)

    def pour_into(self, sink: Sink) -> None:
        self._sink = sink
        self._listen()

    def resize(self, terminal: Terminal) -> None:
        if not self._closed and os.isatty(self._reading):
            fcntl.ioctl(self._reading, termios.TIOCSWINSZ, struct.pack("HHHH", terminal.rows, terminal.columns, 0, 0))

    def drain(self) -> None:
        """Read what has been written so far. The bound keeps a flood from holding the agent here."""
        left = 1 << 20
        while left > 0 and (size := self._read()):
            left -= size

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

    def _listen(self) -> None:
        if not self._closed:
            self._loop.on_readable(self._reading, self._on_readable)

    def _on_readable(self) -> None:
        if self._uplink.congested:
            self._loop.on_readable(self._reading, None)
            self._uplink.when_clear(self._listen)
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
