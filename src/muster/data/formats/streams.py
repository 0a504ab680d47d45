"""Open a file as decompressed bytes or text, and build the errors that any format can run into."""

import codecs
import contextlib
import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

from muster.data.errors import DataError, require
from muster.data.formats.base import ROW_LIMIT_VARIABLE, Source, max_row_bytes

BLOCK = 1 << 20
# zstandard cannot cap one call's output, and a byte of input may become 32 KiB.
_ZSTD_STEP = 2048
_ZSTD_WINDOW = 1 << 31


class _Zstd(io.RawIOBase):
    """A zstd stream that reports truncation. zstandard's own reader takes a truncated frame for the end of the file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._library = require("zstandard")
        self._decompressor = self._library.ZstdDecompressor(max_window_size=_ZSTD_WINDOW)
        self._frame: Any = None
        self._unused = b""
        self._ready = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        """Fill the buffer from the current frame, and raise `EOFError` if the file ends inside a frame."""
        while not self._ready:
            data, self._unused = self._unused or self._file.read(_ZSTD_STEP), b""
            if not data:
                if self._frame:
                    raise EOFError("it ends in the middle of a frame")
                return 0
            self._ready = memoryview(self._decompress(data))
        size = min(len(buffer), len(self._ready))
        buffer[:size], self._ready = self._ready[:size], self._ready[size:]
        return size

    def _decompress(self, data: bytes) -> bytes:
        self._frame = self._frame or self._decompressor.decompressobj()
        try:
            plain: bytes = self._frame.decompress(data)
        except self._library.ZstdError as error:
            raise EOFError(str(error)) from None
        if self._frame.eof:
            self._unused, self._frame = self._frame.unused_data, None
        return plain


@contextlib.contextmanager
def open_binary(source: Source) -> Iterator[tuple[IO[bytes], Callable[[], int]]]:
    """Yield a file's decompressed stream, and a function that returns the position in the file on disk."""
    try:
        with open(source.path, "rb") as file:
            stream: Any = file
            if source.compression:
                stream = gzip.GzipFile(fileobj=file) if source.compression == "gzip" else io.BufferedReader(_Zstd(file))
            yield stream, file.tell
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise damaged(source, str(error)) from None
    except OSError as error:
        raise unreadable(source.name, error) from None


@contextlib.contextmanager
def open_text(source: Source) -> Iterator[tuple[IO[str], Callable[[], int]]]:
    """Yield the same as `open_binary`, but decoded as UTF-8, without a BOM, and with all line endings normalized."""
    try:
        with open_binary(source) as (stream, tell), io.TextIOWrapper(stream, encoding="utf-8-sig") as decoded:
            yield decoded, tell
    except UnicodeDecodeError:
        raise not_utf8(f"{source.name}:{_undecodable_line(source)}") from None


def _undecodable_line(source: Source) -> int:
    decoder, line = codecs.getincrementaldecoder("utf-8")(), 1
    with open_binary(source) as (stream, _):
        while block := stream.read(BLOCK):
            try:
                line += decoder.decode(block).count("\n")
            except UnicodeDecodeError as error:
                return line + error.object.count(b"\n", 0, error.start)
    return line


def utf8_size(text: str, start: int = 0, stop: int | None = None) -> int:
    """Return how many bytes `text[start:stop]` takes as UTF-8, without making a copy of it all."""
    stop = len(text) if stop is None else stop
    if text.isascii():
        return stop - start
    return sum(len(text[at : min(at + BLOCK, stop)].encode()) for at in range(start, stop, BLOCK))


def not_utf8(where: str) -> DataError:
    """Return the error for text in another encoding."""
    return DataError(f"{where}: this is not UTF-8 text", hint="save the file as UTF-8, or convert it with iconv")


def too_long(where: str) -> DataError:
    """Return the error for a row that exceeds `max_row_bytes()`."""
    return DataError(
        f"{where}: this row is longer than the limit of {max_row_bytes() >> 20} MiB",
        hint="check the file's format, and look for a quote that is never closed; otherwise split the row, "
        f"or raise the limit with --max-row-mib ({ROW_LIMIT_VARIABLE} in Python)",
    )


def damaged(source: Source, detail: str) -> DataError:
    """Return the error for a file that cannot be decompressed or decoded."""
    return DataError(
        f"{source.name} is truncated, damaged, or not a {source.compression or source.format} file",
        evidence=detail,
        hint="copy or download it again",
    )


def unreadable(name: str, error: OSError) -> DataError:
    """Return the error for a file that the operating system will not open or read."""
    return DataError(f"cannot read {name}: {error.strerror or error}", hint="check the path and its permissions")


def not_a_file(name: str) -> DataError:
    """Return the error for an input that cannot be read twice."""
    return DataError(
        f"{name} is a pipe or a device, but Muster has to read its input more than once",
        hint="save the data to a file, and pass that file",
    )
