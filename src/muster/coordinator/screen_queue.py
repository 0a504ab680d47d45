"""Queues what the screen has yet to read, so that a suspended screen or a pager never holds up the job."""

import collections
import os
from collections.abc import Callable

from muster.coordinator.disk_process import STALLED_AFTER, DiskProcess, Request
from muster.protocol.channel import CHUNK, Channel, frame
from muster.protocol.events import Entry, Notice, Output
from muster.protocol.verdict import Verdict
from muster.runs.writer import has_room
from muster.system.event_loop import Loop

_SPILL_AFTER = 4 << 20
_MOST_IN_MEMORY = 32 << 20
_BATCH = 4 * CHUNK
_OVERHEAD = 200  # The bytes that Python needs to hold one item.


class _Batch:
    """Consecutive frames of output, which move to the scratch file together."""

    def __init__(self) -> None:
        self.frames: bytearray | None = bytearray()  # None while only the scratch file has them.
        self.output = 0  # How many of the bytes the ranks wrote.
        self.extent: range | None = None  # Where the frames are in the scratch file.
        self.is_sent = self.is_asked_for = False


class ScreenQueue:
    """A queue that spills to disk as it grows.

    It drops output only if the disk is full or stalled, and never an event.
    """

    def __init__(self, loop: Loop, channel: Channel, folder: str, on_progress: Callable[[], object]) -> None:
        self._loop, self._channel, self._folder, self._on_progress = loop, channel, folder, on_progress
        self._items: collections.deque[bytes | _Batch] = collections.deque()
        self._in_memory = 0
        self._disk: DiskProcess | None = None
        self._file_size = 0
        self._dropped = self._unreadable = 0
        self._is_closed = False

    @property
    def empty(self) -> bool:
        return self._channel.closed or (not self._items and self._channel.idle)

    @property
    def is_catching_up(self) -> bool:
        return self._disk is not None and self._disk.is_catching_up

    def push(self, message: Entry | Output | Verdict) -> None:
        """Queue a message, and send what the screen can take now."""
        if self._channel.closed:
            return
        if isinstance(message, Output) and self._in_memory > _MOST_IN_MEMORY:
            self._dropped += len(message.data)
            return
        if self._dropped:
            self._add_event(_loss_notice(self._dropped, "and the disk was full or stalled"))
            self._dropped = 0
        if isinstance(message, Output):
            self._add_output(message)
        else:
            self._add_event(frame(message))
        self.pump()

    def pump(self) -> None:
        """Send queued items for as long as the screen takes them without blocking."""
        while self._items and self._channel.idle and not self._channel.closed:
            item = self._items[0]
            frames = item if isinstance(item, bytes) else item.frames
            if isinstance(item, _Batch) and frames is None and self._fetch(item):
                return
            self._items.popleft()
            self._in_memory -= len(frames or b"") + _OVERHEAD
            if isinstance(item, _Batch):
                item.is_sent, item.frames = True, None  # A timer may still refer to the batch.
                if frames is None:
                    self._unreadable += item.output
            if self._unreadable and (frames or not self._items):
                self._channel.write(_loss_notice(self._unreadable, "and they could not be read back from disk"))
                self._unreadable = 0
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
        if len(batch.frames) >= _BATCH and self._in_memory > _SPILL_AFTER:
            self._spill(batch, batch.frames)

    def _spill(self, batch: _Batch, frames: bytearray) -> None:
        self._disk = self._disk or DiskProcess(self._loop, _ScratchFile(self._folder), self._on_progress)
        if self._disk.queued > _MOST_IN_MEMORY // 2:
            return
        extent = range(self._file_size, self._file_size + len(frames))
        self._file_size = extent.stop

        def on_written(is_written: bool) -> None:
            if is_written and not batch.is_sent:
                batch.frames, batch.extent = None, extent
                self._in_memory -= len(extent)

        self._disk.ask(("write", extent.start, frames), on_written)

    def _fetch(self, batch: _Batch) -> bool:
        """Ask for a batch from the scratch file. Return whether it may still come."""
        disk, extent = self._disk, batch.extent
        if not disk or not extent or disk.has_ended or disk.silence > STALLED_AFTER:
            return False

        def on_read(frames: bytes) -> None:
            if len(frames) != len(extent):
                batch.extent = None
            elif not batch.is_sent:
                batch.frames = bytearray(frames)
                self._in_memory += len(frames)

        def check_again() -> None:
            if not batch.is_sent and not self._channel.closed:
                self._loop.after(1, check_again)
                self._on_progress()

        if not batch.is_asked_for:
            batch.is_asked_for = True
            disk.ask(("read", extent.start, len(extent)), on_read)
            self._loop.after(1, check_again)
        return True


def _loss_notice(size: int, why: str) -> bytes:
    return frame(Entry(0, None, Notice(f"{size:,} bytes of output are not shown: the screen fell behind, {why}")))


class _ScratchFile:
    """Serves the queue's requests in the disk process. The file has no name, and is on the run's disk if possible."""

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
