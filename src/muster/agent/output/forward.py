"""Forward a rank's output to its log files and to the coordinator, with secrets hidden."""

import os
import re
import time
from collections.abc import Callable

from muster.agent.connection import Uplink
from muster.agent.output.log_files import RoutedFiles
from muster.job.model import STDERR, STDOUT
from muster.job.ranks import Route
from muster.protocol.channel import CHUNK
from muster.protocol.events import Output
from muster.rank.ipc import RERUN_MARKER
from muster.system.event_loop import Loop, Timer

_TAIL_BYTES = 32 << 10
_TRACEBACK = b"Traceback (most recent call last):"
OWN_ERROR = b"muster: error: "  # what a recipe prints in place of a traceback
# A syntax error in the script itself has no heading.
_TRACEBACK_START = rb"(\[rank\d+\]: )?" + re.escape(_TRACEBACK) + rb'|(?m:^  File ".*", line \d+$|^%s)' % OWN_ERROR
_TRACEBACK_WAIT = 3.0  # on an overloaded host, the hook's report can arrive this long after the text


class OutputForwarder:
    """Forwards one stream of one rank.

    A traceback is held back briefly. If the rank then reports that an exception ended it, the text is marked as a
    traceback, so that the screen can show the same error only once.

    With `is_merged`, the forwarder for stderr receives both streams, and forwards all but tracebacks as stdout.
    """

    def __init__(
        self, loop: Loop, uplink: Uplink, rank: int, stream: int, route: Route, *, is_merged: bool = False
    ) -> None:
        self._loop, self._uplink = loop, uplink
        self._rank, self._stream = rank, stream
        self._plain_stream = STDOUT if is_merged else stream
        self._files = RoutedFiles(route, uplink.notify)
        self.written_at = 0.0
        self.holds_tracebacks = True
        self._tail = b""
        self._held = b""
        self._possible_secret = b""  # the end of the last write, if it could be the start of a secret
        self._timer: Timer | None = None
        self._rerun_filter = _RerunFilter(uplink.notify)

    @property
    def tail(self) -> str:
        """The most recent text on stderr."""
        return self._tail.decode(errors="replace")

    def write(self, data: bytes) -> None:
        """Forward bytes that the rank has written."""
        data, self._possible_secret = self._uplink.secrets.hide_in_stream(
            self._possible_secret + self._rerun_filter.remove_from(data)
        )
        self._forward(data)

    def _forward(self, data: bytes) -> None:
        self._files.write(data)
        self.written_at = time.monotonic() if data else self.written_at
        if self._stream == STDERR:
            self._tail = (self._tail + data)[-_TAIL_BYTES:]
            may_hold = self.holds_tracebacks and not self._timer
            may_begin = b'  File "' in data or _TRACEBACK in data or OWN_ERROR in data
            if may_hold and may_begin and (found := re.search(_TRACEBACK_START, data)):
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
        """Send the text that was held back. With `fatal`, mark its last traceback as the one that ended the rank."""
        if self._timer:
            self._timer.cancel()
        start = _last_traceback_start(self._held) if fatal else 0
        self._send(self._held[:start])
        self._send(self._held[start:], traceback=fatal)
        self._held, self._timer = b"", None

    def close(self) -> None:
        """Forward whatever is left, and send the empty `Output` that ends the stream."""
        self._forward(self._possible_secret + self._rerun_filter.held)
        self.release()
        self._files.close()
        self._uplink.queue(Output(self._rank, self._stream, b""))

    def _send(self, data: bytes, *, traceback: bool = False) -> None:
        if data:
            self._uplink.queue(Output(self._rank, self._stream if traceback else self._plain_stream, data, traceback))


class _RerunFilter:
    """Drops the lines that a rank prints a second time when it reruns the script without preloaded libraries."""

    def __init__(self, notify: Callable[[str], None]) -> None:
        self.held = b""  # the start of a line that may be a repeat
        self._notify = notify
        self._beginning = b""
        self._expected = b""

    def remove_from(self, data: bytes) -> bytes:
        """Return `data` without the rerun marker, and without output that repeats what came before that marker."""
        if len(self._beginning) >= CHUNK and not self._expected:
            return data
        data, mark, rest = data.partition(RERUN_MARKER)
        if not mark:
            self._beginning += data
            return self._without_repeat(data) if self._expected else data
        reason, _, rest = rest.partition(b"\n")
        if reason:
            self._notify(f"starting the script again from its first line, since {os.fsdecode(reason)}")
        self._expected = self._beginning + data
        return data + self._without_repeat(rest)

    def _without_repeat(self, data: bytes) -> bytes:
        data, self.held = self.held + data, b""
        differences = (
            index for index, pair in enumerate(zip(data, self._expected, strict=False)) if pair[0] != pair[1]
        )
        same = data[: next(differences, len(self._expected))]
        if same == self._expected:
            self._expected = b""
            return data[len(same) :]
        if same == data:
            self.held = data
            return b""
        self._expected = b""
        return data[same.rfind(b"\n") + 1 :]


def _last_traceback_start(text: bytes) -> int:
    """Return the offset at which the last chain of tracebacks starts."""
    headings = re.finditer(rb"(exception( occurred)?:\n.*\n)?(\[rank\d+\]: )?" + re.escape(_TRACEBACK), text)
    return max((found.start() for found in headings if not found[1]), default=0)
