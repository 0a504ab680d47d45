"""Many ranks' output on two streams, in whole lines."""

import os
import re
import select
import time
from collections.abc import Hashable

from muster.job.model import STDERR, STDOUT

MOST_HELD = 32 << 20
_PROMPT_WAIT = 0.1
_BLANK = re.compile(rb"(.*\r +\r)?(\x1b\[[\d;?]*[A-Za-z])*", re.DOTALL)


def _is_blank(end_of_line: bytes) -> bool:
    """Return whether a line was wiped, as tqdm does, or holds only escape codes, as when rich shows the cursor."""
    return bool(_BLANK.fullmatch(end_of_line[-1024:]))


class _Device:
    """A terminal, pipe or file. Both streams may lead to the same one."""

    def __init__(self) -> None:
        self.open_by: Hashable = None  # who wrote the line that has no end yet
        self.redrawn = False  # that line is a progress bar
        self.is_blank = True  # it shows nothing, and the cursor is at its start


class _Source:
    def __init__(self, fd: int, prefix: bytes) -> None:
        self.fd, self.prefix = fd, prefix
        self.held: list[bytes] = []
        self.size = 0
        self.cut = False  # its unfinished line was ended for it, to make way for another


class Lines:
    """A line is held until it ends. Only prompts and progress bars, which never end, are shown after a short wait:
    on a terminal, on standard error, or where a carriage return gives them away."""

    def __init__(self) -> None:
        out = _Device()
        shared = os.path.samestat(os.fstat(STDOUT), os.fstat(STDERR))
        self._devices = {STDOUT: out, STDERR: out if shared else _Device()}
        self._watched = {STDERR, *filter(os.isatty, [STDOUT])}
        self._broken: set[int] = set()
        self._sources: dict[Hashable, _Source] = {}
        self._due: dict[_Source, float] = {}
        self._held = 0
        self._blocked = 0.0
        self.failure: OSError | None = None
        self.alone = False  # there is one rank, so nothing can break into its lines

    @property
    def wait(self) -> float | None:
        """How long until `release_due` has something to do."""
        due = next(iter(self._due.values()), None)
        return None if due is None else max(due - self._now(), 0)

    def _now(self) -> float:
        """Time spent waiting for a slow reader does not count, or every line cut in two would pass for a prompt."""
        return time.monotonic() - self._blocked

    @property
    def all_closed(self) -> bool:
        return STDOUT in self._broken

    def write(self, key: Hashable, fd: int, prefix: bytes, data: bytes) -> None:
        """No data means that this source has ended."""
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
        if self.alone or self._devices[fd].open_by is source:
            self._release(source)
        elif fd in self._watched or b"\r" in rest:
            self._due.setdefault(source, self._now() + _PROMPT_WAIT)
        if self._held > MOST_HELD:
            self._release(max(self._sources.values(), key=lambda source: source.size))

    def release_due(self) -> None:
        while self.wait == 0:
            self._release(next(iter(self._due)))

    def release_all(self) -> None:
        for source in self._sources.values():
            self._release(source)

    def say(self, text: str, fd: int = STDERR) -> None:
        """Muster's own words."""
        self._release(_Source(fd, b""), f"{text}\n".encode(errors="backslashreplace"))

    def _release(self, source: _Source, more: bytes = b"") -> None:
        self._due.pop(source, None)
        data = b"".join([*source.held, more])
        self._held -= source.size
        source.held, source.size = [], 0
        if source.cut and data:
            data, source.cut = data.removeprefix(b"\n"), False
        if not data:
            return
        device = self._devices[source.fd]
        lead = b""
        if device.open_by is not source:
            # One bar may draw over another, as it would without us.
            draws_over = device.is_blank or (device.redrawn and data.startswith(b"\r"))
            if isinstance(device.open_by, _Source) and not draws_over:
                lead, device.open_by.cut = b"\n", True
            lead += source.prefix
            device.redrawn, device.is_blank = False, True
        last = data.rpartition(b"\n")[2]
        device.redrawn = b"\r" in last or (device.redrawn and len(last) == len(data))
        device.open_by = source if last else None
        starts_anew = len(last) < len(data) or b"\r" in last
        device.is_blank = (device.is_blank or starts_anew) and _is_blank(last)
        if source.prefix:
            data = data[:-1].replace(b"\n", b"\n" + source.prefix) + data[-1:]
        self._put(source.fd, lead + data)

    def _put(self, fd: int, data: bytes) -> None:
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
            except OSError as error:  # a full disk, or a terminal that has gone: the run still has it
                self.failure = error
                return
