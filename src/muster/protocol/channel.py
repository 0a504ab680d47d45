"""Messages over a byte stream.

A frame is a length, a tag and a body: JSON for most messages, and raw bytes for ranks' output.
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
BEAT = 0.5
_CATCH_UP = 2.0

_HEADER = struct.Struct("<IB")
_OUTPUT = struct.Struct("<IB?")
_JSON_TAG, _OUTPUT_TAG, _PIECE_TAG, _BEAT_TAG = 1, 2, 3, 4


def frame(message: Message) -> bytes:
    if isinstance(message, Output):
        tag, body = _OUTPUT_TAG, _OUTPUT.pack(message.rank, message.stream, message.traceback) + message.data
    elif isinstance(message, FileChunk):
        tag, body = _PIECE_TAG, message.data
    else:
        tag, body = _JSON_TAG, codec.encode(message)
    return _HEADER.pack(len(body), tag) + body


class Decoder:
    def __init__(self) -> None:
        self.limit = MAX_FRAME
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[Message]:
        self._buffer += data
        while len(self._buffer) >= _HEADER.size:
            length, tag = _HEADER.unpack_from(self._buffer)
            least = _OUTPUT.size if tag == _OUTPUT_TAG else 0
            if not (least <= length <= self.limit and _JSON_TAG <= tag <= _BEAT_TAG):
                raise codec.Malformed("not a frame")
            end = _HEADER.size + length
            if len(self._buffer) < end:
                return
            body = bytes(self._buffer[_HEADER.size : end])
            del self._buffer[:end]
            if tag == _JSON_TAG:
                yield codec.decode(body)
            elif tag == _PIECE_TAG:
                yield FileChunk(body)
            elif tag == _OUTPUT_TAG:
                rank, stream, traceback = _OUTPUT.unpack_from(body)
                yield Output(rank, stream, body[_OUTPUT.size :], traceback)


class Channel:
    """One end of a stream, which never blocks. It owns its descriptors, and calls `on_close` once if the peer goes."""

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
        self.fell_silent = False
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
        return not self._unsent

    def own_pause(self, limit: float) -> float:
        """For how long this process was paused, if a peer that bears `limit` of silence has left because of that."""
        _note_awake()
        # What the peer sent during a pause is read just after it. A peer that is heard later has borne it.
        pauses = [seconds for seconds, end in _pauses if seconds > limit and self._heard_at < end + _CATCH_UP]
        return max(pauses, default=0.0)

    def send(self, message: Message) -> None:
        self.write(frame(message))

    def write(self, data: bytes) -> None:
        if not self.closed:
            with self._lock:
                self._unsent.append(memoryview(data))
                self._flush()
            self._watch_writable()

    def close(self) -> None:
        with self._lock:
            if not self.closed:
                self.closed = True
                self._unsent.clear()
                self._loop.on_readable(self._reading, None)
                self._loop.on_writable(self._writing, None)
                for fd in {self._reading, self._writing}:
                    os.close(fd)

    def finish_writing(self) -> None:
        """For a socket: send what is queued, and then nothing more. The peer is left to close."""

        def shut() -> None:
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(self._writing)) as connection:
                connection.shutdown(socket.SHUT_WR)

        self.when_drained(shut)

    def keep_alive(self) -> None:
        """Beats come from a thread, so that a loop held up by a slow disk is not taken for a dead host."""
        if not _beating:
            _awake_at[:] = [_clock()]
            start_new_thread(_beat_for_ever, ())
        if self not in _beating:
            _beating.append(self)

    def expect_beats(self, limit: float) -> None:
        """Silence is counted in turns of our own loop, so time for which this process was paused does not count."""
        if self.closed:
            return
        if self._silence > limit:
            self.fell_silent = True
            self._lose()
        else:
            self._silence += BEAT
            self._loop.after(BEAT, lambda: self.expect_beats(limit))

    def beat(self) -> None:
        with self._lock:
            if not self.closed:
                if not self._unsent:
                    self._unsent.append(memoryview(_HEADER.pack(0, _BEAT_TAG)))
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
        """Call back, from the loop, once all has been sent and there is room for more."""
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
        try:
            data = os.read(self._reading, 4 * CHUNK)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._silence = 0
        self._heard_at = _clock() if data else self._heard_at
        messages, sound = [], False
        with contextlib.suppress(codec.Malformed):
            for message in self.decoder.feed(data):
                messages.append(message)  # what came before a bad frame is still delivered
            sound = bool(data)
        for message in messages:
            if not self.closed:
                self.on_message(message)
        if not sound:
            self._lose()

    def _lose(self) -> None:
        if not self.closed:
            self.close()
            self.on_close()


_beating: list[Channel] = []
_awake_at: list[float] = []  # once there are beats
_pauses: collections.deque[tuple[float, float]] = collections.deque(maxlen=16)  # the length and the end of each


def _clock() -> float:
    """Unlike `time.monotonic`, it runs on while the machine sleeps."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def _note_awake() -> None:
    if _awake_at:
        last, now = _awake_at[0], _clock()
        _awake_at[0] = now
        if now - last > 2 * BEAT:
            _pauses.append((now - last, now))


def _beat_for_ever() -> None:
    while True:
        time.sleep(BEAT)
        _note_awake()
        for channel in _beating:
            channel.beat()
