"""Formats with a row on each line. A line belongs to the piece in which its first byte lies."""

import codecs
import io
from collections.abc import Iterator

from muster.data.formats import streams
from muster.data.formats.base import MAX_ROW_BYTES, Piece, Reader, Row, Source, whole

_BLOCK = 1 << 18


class Lines(Reader):
    """Marks count lines from the start of the piece, since only an error needs the count of those before it."""

    _before: int | None = None

    @classmethod
    def pieces(cls, source: Source, target: int) -> list[Piece]:
        if source.compression:
            return [whole(source)]
        count = max(1, -(-source.size // target))
        cuts = [source.size * index // count for index in range(count + 1)]
        return [Piece(source, cuts[i], cuts[i + 1], True, cuts[i + 1] - cuts[i]) for i in range(count)]

    def where(self, mark: int) -> str:
        if self._before is None:
            start = self.piece.start
            earlier = type(self)(Piece(self.source, 0, start, True, start))
            self._before = sum(len(lines) for _, lines in earlier.blocks()) if start else 0
        return super().where(self._before + mark)

    def blocks(self) -> Iterator[tuple[int, list[bytes]]]:
        """Runs of lines, each with the mark of its first."""
        start, stop, mark = self.piece.start, self.piece.stop, 1
        with streams.binary(self.source) as (stream, tell):
            if start:
                stream.seek(start - 1)
                while tell() < stop and stream.readline(_BLOCK)[-1:] not in (b"\n", b""):
                    pass
            while block := stream.read(_BLOCK if self.source.compression else max(0, min(_BLOCK, stop - tell()))):
                rest = b"" if block.endswith(b"\n") else stream.readline(MAX_ROW_BYTES + 1)
                if len(rest) + len(block) - block.rfind(b"\n") - 1 > MAX_ROW_BYTES:
                    raise streams.too_long(self.where(mark + block.count(b"\n")))
                block += rest
                # readlines is several times faster, but knows only one ending.
                lines = block.splitlines() if b"\r" in block else io.BytesIO(block).readlines()
                self.done = min(tell() - start, self.piece.size)
                yield mark, lines
                mark += len(lines)

    def decode(self, mark: int, line: bytes) -> str:
        """Blank for a line that is skipped. A BOM may begin any line, where files were joined with cat."""
        try:
            return line.removeprefix(codecs.BOM_UTF8).removesuffix(b"\n").decode()
        except UnicodeDecodeError:
            # On the first line it speaks for the file, whose other lines might pass for text.
            if mark == 1 and not self.piece.start:
                raise streams.not_utf8(self.where(mark)) from None
            self.malformed(mark, "not UTF-8 text", mend="save the file as UTF-8")
            return ""


class Text(Lines):
    def columns(self) -> list[str]:
        return ["text"]

    def rows(self) -> Iterator[Row]:
        positions = self.positions(self.columns()).items()
        for first, lines in self.blocks():
            for mark, line in enumerate(lines, first):
                text = self.decode(mark, line)
                if text and not text.isspace():
                    yield mark, {name: None if position is None else text for name, position in positions}


class Document(Reader):
    @classmethod
    def pieces(cls, source: Source, target: int) -> list[Piece]:
        return [whole(source)._replace(bounded=not source.compression and source.size <= target)]

    def columns(self) -> list[str]:
        return ["text"]

    def rows(self) -> Iterator[Row]:
        positions = self.positions(self.columns()).items()
        text = self._read()
        if text and not text.isspace():
            yield 1, {name: None if position is None else text for name, position in positions}

    def _read(self) -> str:
        blocks = []
        with streams.text(self.source) as (stream, _):
            while block := stream.read(streams.BLOCK):
                blocks.append(block)
                if len(blocks) * streams.BLOCK > MAX_ROW_BYTES:
                    raise streams.too_long(self.where(1))
        return "".join(blocks)
