"""What the screen has yet to read. A screen that is suspended, or piped into a pager, must never hold up the job."""

import collections
import os

from muster.agent import wire
from muster.agent.events import Entry, Notice, Output, Verdict
from muster.runs.writer import RunWriter, has_room

_COMFORTABLE = 4 << 20
_MOST = 32 << 20
_OVERHEAD = 100  # what Python spends on holding one frame


class Backlog:
    """A queue that moves to disk as it grows. Only if the disk is full too does it drop output, and never an event."""

    def __init__(self, channel: wire.Channel, run: RunWriter) -> None:
        self._channel, self._run = channel, run
        self._items: collections.deque[bytes | range] = collections.deque()  # frames, or their place in the file
        self._in_memory = 0
        self._file: int | None = None
        self._file_size = 0
        self._dropped = 0

    @property
    def empty(self) -> bool:
        return self._channel.closed or (not self._items and self._channel.idle)

    def push(self, message: Entry | Output | Verdict) -> None:
        if self._channel.closed:
            return
        frame = wire.frame(message)
        if self._in_memory < _COMFORTABLE or not self._spill(frame):
            if isinstance(message, Output) and self._in_memory > _MOST:
                self._dropped += len(message.data)
                return
            if self._dropped:
                text = f"{self._dropped:,} bytes of output are not shown: the screen fell behind, and no disk had room"
                frame, self._dropped = wire.frame(Entry(0, None, Notice(text))) + frame, 0
            self._items.append(frame)
            self._in_memory += len(frame) + _OVERHEAD
        self.pump()

    def pump(self) -> None:
        while self._items and self._channel.idle:
            item = self._items.popleft()
            if isinstance(item, bytes):
                self._in_memory -= len(item) + _OVERHEAD
                self._channel.write(item)
                continue
            assert self._file is not None
            now, later = item[: 4 * wire.CHUNK], item[4 * wire.CHUNK :]
            self._channel.write(os.pread(self._file, len(now), now.start))
            if later:
                self._items.appendleft(later)
            elif item.stop == self._file_size:
                os.ftruncate(self._file, 0)
                self._file_size = 0

    def _spill(self, frame: bytes) -> bool:
        start = self._file_size
        try:
            if self._file is None:
                self._file = self._run.scratch_file()
            if not has_room(self._file) or os.pwrite(self._file, frame, start) < len(frame):
                return False
        except OSError:
            return False
        self._file_size += len(frame)
        if self._items and isinstance(last := self._items[-1], range):
            self._items.pop()
            start = last.start
        self._items.append(range(start, self._file_size))
        return True
