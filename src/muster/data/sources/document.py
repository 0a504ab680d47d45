"""A whole file as one document."""

from collections.abc import Iterator

from muster.data.sources import streams
from muster.data.sources.model import MAX_ROW_BYTES, Piece, Source
from muster.data.sources.reader import Reader, Row, whole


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
