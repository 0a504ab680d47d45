"""Sends messages over a byte stream, such as a pipe, a socket or ssh.

A frame is a length, a tag and a body. The body is JSON for most messages, raw bytes for ranks' output and shipped
files, and empty for a keepalive.
"""

import collections
import contextlib
import os
import socket
import struct
import time
from _thread import allocate_lock, start_new_thread
from collections.abc import Callable, Iterator

from muster.protocol import codec
from muster.protocol.codec import Message
from muster.protocol.commands import FileChunk
from muster.protocol.events import Output
from muster.system.event_loop import Loop

MAX_FRAME = 32 << 20
CHUNK = 1 << 16
KEEPALIVE_INTERVAL = 0.5
_CATCH_UP = 2.0  # After a pause, this process takes at most this many seconds to read what arrived meanwhile.

_HEADER = struct.Struct("<IB")
_OUTPUT = struct.Struct("<IB?")
_JSON_TAG, _OUTPUT_TAG, _FILE_CHUNK_TAG, _KEEPALIVE_TAG = 1, 2, 3, 4


def frame(message: Message) -> bytes:
    """Return the bytes that carry a message."""
    if isinstance(message, Output):
        tag, body = _OUTPUT_TAG, _OUTPUT.pack(message.rank, message.stream, message.traceback) + message.data
    elif isinstance(message, FileChunk):
        tag, body = _FILE_CHUNK_TAG, message.data
    else:
        tag, body = _JSON_TAG, codec.encode(message)
    return _HEADER.pack(len(body), tag) + body


def file_chunks(fd: int) -> Iterator[FileChunk]:
    """Yield the whole of an open file in chunks, and then the empty chunk that ends it."""
    offset = 0
    while data := os.pread(fd, 4 * CHUNK, offset):
        offset += len(data)
        yield FileChunk(data)
    yield FileChunk(b"")


class Decoder:
    """Splits a byte stream into messages. It refuses a frame that is longer than `limit`."""

    def __init__(self) -> None:
        self.limit = MAX_FRAME
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[Message]:
        """Yield the messages that `data` completes. Raise `codec.Malformed` at anything that is not a frame."""
        self._buffer += data
        while len(self._buffer) >= _HEADER.size:
            length, tag = _HEADER.unpack_from(self._buffer)
            least = _OUTPUT.size if tag == _OUTPUT_TAG else 0
            if not (least <= length <= self.limit and _JSON_TAG <= tag <= _KEEPALIVE_TAG):
                raise codec.Malformed("not a frame")
            end = _HEADER.size + length
            if len(self._buffer) < end:
                return
            body = bytes(self._buffer[_HEADER.size : end])
            del self._buffer[:end]
            if tag == _JSON_TAG:
                yield codec.decode(body)
            elif tag == _FILE_CHUNK_TAG:
                yield FileChunk(body)
            elif tag == _OUTPUT_TAG:
                rank, stream, traceback = _OUTPUT.unpack_from(body)
                yield Output(rank, stream, body[_OUTPUT.size :], traceback)


class Channel:
    """One end of a stream, which never blocks.

    It owns its file descriptors. It calls `on_message` for each message, and `on_close` once if the peer goes away.
    """

    def __init__(
        self,
        loop: Loop,
        reading: int,
        writing: int,
        on_message: Callable[[Message], object],
        on_close: Callable[[], object],
    ) -> None:
        self.on_message, self.on_close = on_message, on_close
        self.on_drained: Callable[[], object] = lambda: None
        self.decoder = Decoder()
        self.closed = False
        self.fell_silent = False  # It was closed because the peer's keepalives stopped.
        self._heard_at = _clock()
        self._loop = loop
        self._reading, self._writing = reading, writing
        self._unsent: collections.deque[memoryview] = collections.deque()
        self._lock = allocate_lock()
        self._silence = 0.0
        os.set_blocking(reading, False)
        os.set_blocking(writing, False)
        loop.on_readable(reading, self.read)

    @property
    def idle(self) -> bool:
        """Whether everything has been sent."""
        return not self._unsent

    def own_pause(self, limit: float) -> float:
        """Return for how long this process was paused, if that made the peer leave, and otherwise 0.

        `limit` is the silence after which the peer gives up.
        """
        _note_awake()
        # What the peer sent during a pause is read just after it. A peer that is heard later outlasted the pause.
        pauses = [seconds for seconds, end in _pauses if seconds > limit and self._heard_at < end + _CATCH_UP]
        return max(pauses, default=0.0)

    def send(self, message: Message) -> None:
        """Queue a message, and send as much as the stream takes now."""
        self.write(frame(message))

    def write(self, data: bytes) -> None:
        """Queue bytes that are already framed, and send as much as the stream takes now."""
        if not self.closed:
            with self._lock:
                self._unsent.append(memoryview(data))
                self._flush()
            self._watch_writable()

    def close(self) -> None:
        """Close the stream and drop what is unsent. `on_close` is not called."""
        with self._lock:
            if not self.closed:
                self.closed = True
                self._unsent.clear()
                self._loop.on_readable(self._reading, None)
                self._loop.on_writable(self._writing, None)
                for fd in {self._reading, self._writing}:
                    os.close(fd)

    def finish_writing(self) -> None:
        """Shut down a socket's sending side once the queue is empty, and leave it to the peer to close."""

        def shut() -> None:
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(self._writing)) as connection:
                connection.shutdown(socket.SHUT_WR)

        self.when_drained(shut)

    def keep_alive(self) -> None:
        """Start sending keepalives.

        A thread sends them, so that an event loop which is held up by a slow disk is not taken for a dead host.
        """
        if not _kept_alive:
            _awake_at[:] = [_clock()]
            start_new_thread(_send_keepalives, ())
        if self not in _kept_alive:
            _kept_alive.append(self)

    def expect_keepalives(self, limit: float) -> None:
        """Close the channel if the peer is silent for `limit` seconds.

        Silence is counted in turns of this process's event loop, so the time for which it was paused does not count.
        """
        if self.closed:
            return
        if self._silence > limit:
            self.fell_silent = True
            self._on_peer_lost()
        else:
            self._silence += KEEPALIVE_INTERVAL
            self._loop.after(KEEPALIVE_INTERVAL, lambda: self.expect_keepalives(limit))

    def send_keepalive(self) -> None:
        """Send a keepalive, or the queued data if there is any. The keepalive thread calls this."""
        with self._lock:
            if not self.closed:
                if not self._unsent:
                    self._unsent.append(memoryview(_HEADER.pack(0, _KEEPALIVE_TAG)))
                self._flush()

    def _flush(self) -> None:
        try:
            while self._unsent:
                sent = os.write(self._writing, self._unsent[0])
                self._unsent[0] = self._unsent[0][sent:]
                if not self._unsent[0]:
                    self._unsent.popleft()
        except BlockingIOError:
            pass
        except OSError:
            # The reading side reports the loss, after whatever the peer sent before it went.
            self._unsent.clear()

    def _watch_writable(self) -> None:
        if self._unsent:
            self._loop.on_writable(self._writing, self._resume)

    def when_drained(self, callback: Callable[[], object]) -> None:
        """Call `callback` from the event loop once everything has been sent, and there is room for more."""
        self.on_drained = callback
        if not self.closed:
            self._loop.on_writable(self._writing, self._resume)

    def _resume(self) -> None:
        with self._lock:
            self._flush()
        if self.idle:
            self._loop.on_writable(self._writing, None)
            self.on_drained()

    def read(self) -> None:
        """Read what has arrived, and deliver the messages that it completes."""
        try:
            data = os.read(self._reading, 4 * CHUNK)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._silence = 0
        self._heard_at = _clock() if data else self._heard_at
        messages, is_intact = [], False
        with contextlib.suppress(codec.Malformed):
            for message in self.decoder.feed(data):
                messages.append(message)  # Messages before a bad frame are still delivered.
            is_intact = bool(data)
        for message in messages:
            if not self.closed:
                self.on_message(message)
        if not is_intact:
            self._on_peer_lost()

    def _on_peer_lost(self) -> None:
        if not self.closed:
            self.close()
            self.on_close()


_kept_alive: list[Channel] = []
_awake_at: list[float] = []  # When this process last ran. It is empty until keepalives start.
_pauses: collections.deque[tuple[float, float]] = collections.deque(maxlen=16)  # The length and the end of each pause.


def _clock() -> float:
    """Return the time on a clock that, unlike `time.monotonic`, keeps running while the machine sleeps."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def _note_awake() -> None:
    if _awake_at:
        last, now = _awake_at[0], _clock()
        _awake_at[0] = now
        if now - last > 2 * KEEPALIVE_INTERVAL:
            _pauses.append((now - last, now))


def _send_keepalives() -> None:
    while True:
        time.sleep(KEEPALIVE_INTERVAL)
        _note_awake()
        for channel in _kept_alive:
            channel.send_keepalive()
