"""What the screen has yet to read. A screen that is suspended, or piped into a pager, must never hold up the job."""

import collections
import os
from collections.abc import Callable

from muster.coordinator.disk_process import STALLED_AFTER, DiskProcess, Request
from muster.protocol.channel import CHUNK, Channel, frame
from muster.protocol.events import Entry, Notice, Output
from muster.protocol.verdict import Verdict
from muster.runs.writer import has_room
from muster.system.event_loop import Loop

_COMFORTABLE = 4 << 20
_MOST = 32 << 20
_BATCH = 4 * CHUNK
_OVERHEAD = 200  # what Python spends on holding one item


class _Batch:
    """Frames of output that follow each other."""

    def __init__(self) -> None:
        self.frames: bytearray | None = bytearray()  # None while only the scratch file has them
        self.output = 0  # the bytes that ranks wrote
        self.place: range | None = None  # in the scratch file
        self.is_sent = self.is_asked_for = False


class ScreenQueue:
    """A queue that moves to disk as it grows. Only if the disk is full or stalled does it drop output, and never an
    event."""

    def __init__(self, loop: Loop, channel: Channel, folder: str, on_progress: Callable[[], object]) -> None:
        self._loop, self._channel, self._folder, self._on_progress = loop, channel, folder, on_progress
        self._items: collections.deque[bytes | _Batch] = collections.deque()
        self._in_memory = 0
        self._disk: DiskProcess | None = None
        self._file_size = 0
        self._dropped = self._unread = 0
        self._is_closed = False

    @property
    def empty(self) -> bool:
        return self._channel.closed or (not self._items and self._channel.idle)

    @property
    def is_catching_up(self) -> bool:
        return self._disk is not None and self._disk.is_catching_up

    def push(self, message: Entry | Output | Verdict) -> None:
        if self._channel.closed:
            return
        if isinstance(message, Output) and self._in_memory > _MOST:
            self._dropped += len(message.data)
            return
        if self._dropped:
            self._add_event(_loss(self._dropped, "and no disk could take them"))
            self._dropped = 0
        if isinstance(message, Output):
            self._add_output(message)
        else:
            self._add_event(frame(message))
        self.pump()

    def pump(self) -> None:
        while self._items and self._channel.idle and not self._channel.closed:
            item = self._items[0]
            frames = item if isinstance(item, bytes) else item.frames
            if isinstance(item, _Batch) and frames is None and self._fetch(item):
                return
            self._items.popleft()
            self._in_memory -= len(frames or b"") + _OVERHEAD
            if isinstance(item, _Batch):
                item.is_sent, item.frames = True, None  # a timer may still refer to it
                self._unread += item.output * (frames is None)
            if self._unread and (frames or not self._items):
                self._channel.write(_loss(self._unread, "and the disk that held them did not give them back"))
                self._unread = 0
            if frames:
                self._channel.write(bytes(frames))
        if self._disk and self._file_size and not self._items:
            self._disk.ask(("empty",))
            self._file_size = 0

    def close(self) -> bool:
        """End the process behind the scratch file. Return whether it has gone, or has been waited for long enough."""
        if self._disk and not self._is_closed:
            self._is_closed = True
            self._disk.kill()
            self._loop.after(0.5, self._forget_disk)
        return self._disk is None or self._disk.has_ended

    def _forget_disk(self) -> None:
        self._disk = None
        self._on_progress()

    def _add_event(self, frame: bytes) -> None:
        self._items.append(frame)
        self._in_memory += len(frame) + _OVERHEAD

    def _add_output(self, output: Output) -> None:
        batch = self._items[-1] if self._items else None
        if not isinstance(batch, _Batch) or batch.frames is None or len(batch.frames) >= _BATCH:
            self._items.append(batch := _Batch())
            self._in_memory += _OVERHEAD
        assert batch.frames is not None
        batch.frames += (framed := frame(output))
        batch.output += len(output.data)
        self._in_memory += len(framed)
        if len(batch.frames) >= _BATCH and self._in_memory > _COMFORTABLE:
            self._spill(batch, batch.frames)

    def _spill(self, batch: _Batch, frames: bytearray) -> None:
        self._disk = self._disk or DiskProcess(self._loop, _ScratchFile(self._folder), self._on_progress)
        if self._disk.queued > _MOST // 2:
            return
        place = range(self._file_size, self._file_size + len(frames))
        self._file_size = place.stop

        def on_written(is_written: bool) -> None:
            if is_written and not batch.is_sent:
                batch.frames, batch.place = None, place
                self._in_memory -= len(place)

        self._disk.ask(("write", place.start, frames), on_written)

    def _fetch(self, batch: _Batch) -> bool:
        """Ask for a batch from the scratch file. Return whether it may still come."""
        disk, place = self._disk, batch.place
        if not disk or not place or disk.has_ended or disk.silence > STALLED_AFTER:
            return False

        def on_read(frames: bytes) -> None:
            if len(frames) != len(place):
                batch.place = None
            elif not batch.is_sent:
                batch.frames = bytearray(frames)
                self._in_memory += len(frames)

        def look_again() -> None:
            if not batch.is_sent and not self._channel.closed:
                self._loop.after(1, look_again)
                self._on_progress()

        if not batch.is_asked_for:
            batch.is_asked_for = True
            disk.ask(("read", place.start, len(place)), on_read)
            self._loop.after(1, look_again)
        return True


def _loss(size: int, why: str) -> bytes:
    return frame(Entry(0, None, Notice(f"{size:,} bytes of output are not shown: the screen fell behind, {why}")))


class _ScratchFile:
    """Runs in the disk process. The file has no name, and is on the run's disk if that can be written."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._fd: int | None = None

    def __call__(self, requests: list[Request]) -> list[bool | bytes]:
        return [self._serve(request) for request in requests]

    def _serve(self, request: Request) -> bool | bytes:
        try:
            fd = self._fd = self._open() if self._fd is None else self._fd
            match request:
                case "write", start, data:
                    return has_room(fd) and os.pwrite(fd, data, start) == len(data)
                case "read", start, size:
                    return os.pread(fd, size, start)
            os.ftruncate(fd, 0)
        except OSError:
            pass
        return b""

    def _open(self) -> int:
        import tempfile

        with tempfile.TemporaryFile(dir=self._folder if os.access(self._folder, os.W_OK) else None) as file:
            return os.dup(file.fileno())
