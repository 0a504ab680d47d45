"""Messages over a byte stream.

A frame is a length, a tag and a body: JSON for most messages, and raw bytes for ranks' output.
"""

import collections
import os
import struct
from collections.abc import Callable, Iterator

from muster.agent import codec
from muster.agent.events import Message, Output
from muster.agent.loop import Loop

MAX_FRAME = 16 << 20
CHUNK = 1 << 16

_HEADER = struct.Struct("<IB")
_OUTPUT = struct.Struct("<IB?")
_JSON_TAG, _OUTPUT_TAG = 1, 2


def frame(message: Message) -> bytes:
    if isinstance(message, Output):
        tag, body = _OUTPUT_TAG, _OUTPUT.pack(message.rank, message.stream, message.traceback) + message.data
    else:
        tag, body = _JSON_TAG, codec.encode(message)
    return _HEADER.pack(len(body), tag) + body


class Decoder:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[Message]:
        self._buffer += data
        while len(self._buffer) >= _HEADER.size:
            length, tag = _HEADER.unpack_from(self._buffer)
            if length > MAX_FRAME or not (tag == _JSON_TAG or (tag == _OUTPUT_TAG and length >= _OUTPUT.size)):
                raise codec.Malformed("not a frame")
            end = _HEADER.size + length
            if len(self._buffer) < end:
                return
            body = bytes(self._buffer[_HEADER.size : end])
            del self._buffer[:end]
            if tag == _JSON_TAG:
                yield codec.decode(body)
            else:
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
        self._loop = loop
        self._reading, self._writing = reading, writing
        self._on_message, self._on_close = on_message, on_close
        self._decoder = Decoder()
        self._unsent: collections.deque[memoryview] = collections.deque()
        self.on_drained: Callable[[], object] = lambda: None
        self.closed = False
        os.set_blocking(reading, False)
        os.set_blocking(writing, False)
        loop.on_readable(reading, self._read)

    @property
    def idle(self) -> bool:
        return not self._unsent

    def send(self, message: Message) -> None:
        self.write(frame(message))

    def write(self, data: bytes) -> None:
        if not self.closed:
            self._unsent.append(memoryview(data))
            if len(self._unsent) == 1:
                self._flush()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._unsent.clear()
            self._loop.on_readable(self._reading, None)
            self._loop.on_writable(self._writing, None)
            for fd in {self._reading, self._writing}:
                os.close(fd)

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
        self._loop.on_writable(self._writing, self._resume if self._unsent else None)

    def _resume(self) -> None:
        self._flush()
        if self.idle:
            self.on_drained()

    def _read(self) -> None:
        try:
            data = os.read(self._reading, 4 * CHUNK)
            messages = list(self._decoder.feed(data))
        except BlockingIOError:
            return
        except (OSError, codec.Malformed):
            data, messages = b"", []
        for message in messages:
            if not self.closed:
                self._on_message(message)
        if not data and not self.closed:
            self.close()
            self._on_close()
