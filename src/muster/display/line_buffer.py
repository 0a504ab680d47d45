"""Merges the output of many ranks onto stdout and stderr, without mixing their lines."""

import os
import re
import select
import time
from collections.abc import Hashable

from muster.job.model import STDERR, STDOUT

MOST_HELD = 32 << 20  # Past this many bytes of unfinished lines, the longest is written as it is.
_PROMPT_WAIT = 0.1
_BLANK = re.compile(rb"(.*\r +\r)?(\x1b\[[\d;?]*[A-Za-z])*", re.DOTALL)


def _is_blank(end_of_line: bytes) -> bool:
    """Return whether a line was erased, as tqdm does, or holds only escape codes, as when rich shows the cursor."""
    return bool(_BLANK.fullmatch(end_of_line[-1024:]))


class _Device:
    """A terminal, pipe or file, and the state of its last line. stdout and stderr may share one."""

    def __init__(self) -> None:
        self.unfinished_by: Hashable = None  # The source whose line has no newline yet.
        self.is_progress_bar = False  # That line redraws itself with carriage returns.
        self.is_blank = True  # That line shows nothing, and the cursor is at its start.


class _Source:
    """One stream of one rank, with the part of a line that it has written so far."""

    def __init__(self, fd: int, prefix: bytes) -> None:
        self.fd, self.prefix = fd, prefix
        self.held: list[bytes] = []
        self.size = 0
        self.was_cut = False  # Its unfinished line was given a newline, to make way for another source.


class LineBuffer:
    """Holds each source's line until it is complete.

    Prompts and progress bars never end their line, so an unfinished line is shown after a short wait if it may be one:
    on a terminal, on stderr, or if it has a carriage return.
    """

    def __init__(self) -> None:
        out = _Device()
        shared = os.path.samestat(os.fstat(STDOUT), os.fstat(STDERR))
        self._devices = {STDOUT: out, STDERR: out if shared else _Device()}
        self._interactive = {STDERR, *filter(os.isatty, [STDOUT])}
        self._broken: set[int] = set()
        self._sources: dict[Hashable, _Source] = {}
        self._due: dict[_Source, float] = {}
        self._held = 0
        self._blocked = 0.0
        self.failure: OSError | None = None
        self.alone = False  # There is only one rank, so nothing can break into its lines.

    @property
    def wait(self) -> float | None:
        """The seconds until `release_due` has something to write, or None."""
        due = next(iter(self._due.values()), None)
        return None if due is None else max(due - self._now(), 0)

    def _now(self) -> float:
        """Return the time without what was spent waiting for a slow reader.

        Otherwise every line that arrives in two parts would be taken for a prompt.
        """
        return time.monotonic() - self._blocked

    @property
    def is_stdout_closed(self) -> bool:
        return STDOUT in self._broken

    def write(self, key: Hashable, fd: int, prefix: bytes, data: bytes) -> None:
        """Add output from the source `key`, with `prefix` before each line. Empty `data` ends the source."""
        source = self._sources.get(key) or self._sources.setdefault(key, _Source(fd, prefix))
        if not data:
            self._release(source)
            del self._sources[key]
            return
        lines, newline, rest = data.rpartition(b"\n")
        if newline:
            self._release(source, lines + newline)
        if not rest:
            return
        source.held.append(rest)
        source.size += len(rest) + 50
        self._held += len(rest) + 50
        if self.alone or self._devices[fd].unfinished_by is source:
            self._release(source)
        elif fd in self._interactive or b"\r" in rest:
            self._due.setdefault(source, self._now() + _PROMPT_WAIT)
        if self._held > MOST_HELD:
            self._release(max(self._sources.values(), key=lambda source: source.size))

    def release_due(self) -> None:
        """Write the unfinished lines that have waited long enough."""
        while self.wait == 0:
            self._release(next(iter(self._due)))

    def release_all(self) -> None:
        """Write every unfinished line."""
        for source in self._sources.values():
            self._release(source)

    def say(self, text: str, fd: int = STDERR) -> None:
        """Write a line of Muster's own."""
        self._release(_Source(fd, b""), f"{text}\n".encode(errors="backslashreplace"))

    def _release(self, source: _Source, more: bytes = b"") -> None:
        self._due.pop(source, None)
        data = b"".join([*source.held, more])
        self._held -= source.size
        source.held, source.size = [], 0
        if source.was_cut and data:
            data, source.was_cut = data.removeprefix(b"\n"), False
        if not data:
            return
        device = self._devices[source.fd]
        preamble = b""
        if device.unfinished_by is not source:
            # One progress bar may draw over another, as it would without Muster.
            draws_over = device.is_blank or (device.is_progress_bar and data.startswith(b"\r"))
            if isinstance(device.unfinished_by, _Source) and not draws_over:
                preamble, device.unfinished_by.was_cut = b"\n", True
            preamble += source.prefix
            device.is_progress_bar, device.is_blank = False, True
        last = data.rpartition(b"\n")[2]
        device.is_progress_bar = b"\r" in last or (device.is_progress_bar and len(last) == len(data))
        device.unfinished_by = source if last else None
        starts_a_line = len(last) < len(data) or b"\r" in last
        device.is_blank = (device.is_blank or starts_a_line) and _is_blank(last)
        if source.prefix:
            data = data[:-1].replace(b"\n", b"\n" + source.prefix) + data[-1:]
        self._timed_write(source.fd, preamble + data)

    def _timed_write(self, fd: int, data: bytes) -> None:
        began = time.monotonic()
        self._write(fd, memoryview(data))
        self._blocked += time.monotonic() - began

    def _write(self, fd: int, view: memoryview) -> None:
        while view and fd not in self._broken:
            try:
                view = view[os.write(fd, view) :]
            except BlockingIOError:
                select.select([], [fd], [])
            except BrokenPipeError:
                self._broken.add(fd)
            except OSError as error:  # The disk is full or the terminal has gone. The run's logs still have the output.
                self.failure = error
                return
