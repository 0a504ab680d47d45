"""Plain text, with a document on each line or in each file, and the line reading that JSON Lines shares."""

import codecs
import io
from collections.abc import Iterator
from typing import IO

from muster.data.formats import streams
from muster.data.formats.base import Chunk, Reader, Row, Source, max_row_bytes, whole_file

_BLOCK = 1 << 18


class LineReader(Reader):
    """The base of formats with one row on each line. A line belongs to the chunk that holds its first byte.

    Lines are numbered from the start of the chunk, since only an error needs the count of the lines before it.
    """

    _before: int | None = None

    @classmethod
    def chunks(cls, source: Source, target: int) -> list[Chunk]:
        """Cut an uncompressed file into byte ranges of equal size."""
        if source.compression:
            return [whole_file(source)]
        count = max(1, -(-source.size // target))
        cuts = [source.size * index // count for index in range(count + 1)]
        return [Chunk(source, cuts[i], cuts[i + 1], True, cuts[i + 1] - cuts[i]) for i in range(count)]

    def where(self, number: int) -> str:
        """Return a line's location in the file, counting the lines before this chunk on first use."""
        if self._before is None:
            start = self.chunk.start
            earlier = type(self)(Chunk(self.source, 0, start, True, start))
            self._before = sum(len(lines) for _, lines in earlier.blocks()) if start else 0
        return super().where(self._before + number)

    def blocks(self) -> Iterator[tuple[int, list[bytes]]]:
        """Yield the chunk's lines in lists, each with the number of its first line."""
        start, stop, number = self.chunk.start, self.chunk.stop, 1
        with streams.open_binary(self.source) as (stream, tell):
            if start:
                stream.seek(start - 1)
                while tell() < stop and stream.readline(_BLOCK)[-1:] not in (b"\n", b""):
                    pass
            while block := stream.read(_BLOCK if self.source.compression else max(0, min(_BLOCK, stop - tell()))):
                if not block.endswith(b"\n"):
                    block = self._through_end_of_line(block, stream, number)
                # readlines is several times faster, but splits only at \n.
                lines = block.splitlines() if b"\r" in block else io.BytesIO(block).readlines()
                del block  # it may be a second copy of a very long line
                self.bytes_read = min(tell() - start, self.chunk.size)
                yield number, lines
                number += len(lines)

    def _through_end_of_line(self, block: bytes, stream: IO[bytes], number: int) -> bytes:
        """Extend a block, whose first line has this number, to the end of its last line."""
        extended, room = io.BytesIO(), max_row_bytes() - (len(block) - block.rfind(b"\n") - 1)
        extended.write(block)
        while rest := stream.readline(_BLOCK):
            if (room := room - extended.write(rest)) < 0:
                raise streams.too_long(self.where(number + block.count(b"\n")))
            if rest.endswith(b"\n"):
                break
        return extended.getvalue()

    def decode(self, number: int, line: bytes) -> str:
        """Decode a line, or return "" if it is skipped. Any line may start with a BOM, if files were concatenated."""
        try:
            return line.removeprefix(codecs.BOM_UTF8).removesuffix(b"\n").decode()
        except UnicodeDecodeError:
            # A bad first line means that the whole file is in another encoding, even if other lines happen to decode.
            if number == 1 and not self.chunk.start:
                raise streams.not_utf8(self.where(number)) from None
            self.malformed(number, "not UTF-8 text", fix="save the file as UTF-8")
            return ""


class TextReader(LineReader):
    """A text file with one document on each line, in the column `text`."""

    def columns(self) -> list[str]:
        return ["text"]

    def rows(self) -> Iterator[Row]:
        """Yield each line that is not blank."""
        positions = self.positions(self.columns()).items()
        for first, lines in self.blocks():
            for number, line in enumerate(lines, first):
                text = self.decode(number, line)
                if text and not text.isspace():
                    yield number, {name: None if position is None else text for name, position in positions}


class DocumentReader(Reader):
    """A text file that is one document, in the column `text`."""

    @classmethod
    def chunks(cls, source: Source, target: int) -> list[Chunk]:
        return [whole_file(source)._replace(bounded=not source.compression and source.size <= target)]

    def columns(self) -> list[str]:
        return ["text"]

    def rows(self) -> Iterator[Row]:
        """Yield the file's text as one row, unless it is blank."""
        positions = self.positions(self.columns()).items()
        text = self._read()
        if text and not text.isspace():
            yield 1, {name: None if position is None else text for name, position in positions}

    def _read(self) -> str:
        blocks, room = [], max_row_bytes()
        with streams.open_text(self.source) as (stream, _):
            while block := stream.read(streams.BLOCK):
                blocks.append(block)
                if (room := room - streams.utf8_size(block)) < 0:
                    raise streams.too_long(self.where(1))
        return "".join(blocks)
