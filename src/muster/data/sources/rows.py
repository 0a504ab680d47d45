"""One way to read every format."""

from collections.abc import Callable, Iterator, Sequence

from muster.data.sources.delimited import Delimited
from muster.data.sources.document import Document
from muster.data.sources.jsonarray import JsonArray
from muster.data.sources.jsonlines import JsonLines
from muster.data.sources.lines import Text
from muster.data.sources.model import Piece, Source
from muster.data.sources.reader import Reader, Row, whole
from muster.data.sources.tables import Arrow, Parquet

_READERS: dict[str, type[Reader]] = {
    "jsonl": JsonLines,
    "json": JsonArray,
    "csv": Delimited,
    "tsv": Delimited,
    "parquet": Parquet,
    "arrow": Arrow,
    "text": Text,
    "document": Document,
}


def pieces(source: Source, target: int) -> list[Piece]:
    """At least one piece, of about `target` bytes where the format allows. Their sizes add up to the source's."""
    return _READERS[source.format].pieces(source, max(target, 1))


def columns(source: Source) -> list[str]:
    """From the header, the schema or the first row. A file with none of them has no columns."""
    return _READERS[source.format](whole(source)).columns()


class Rows:
    """The rows of a piece, as `(mark, {name: value})` with exactly the names that were asked for.

    A malformed row is an error, unless `skip` is given: that is then called with a short, fixed reason.
    """

    def __init__(
        self,
        piece: Piece,
        required: Sequence[str],
        optional: Sequence[str] = (),
        skip: Callable[[str], None] | None = None,
    ) -> None:
        self._reader = _READERS[piece.source.format](piece, required, optional, skip)

    def __iter__(self) -> Iterator[Row]:
        yield from self._reader.rows()
        self._reader.done = self._reader.piece.size

    def where(self, mark: int) -> str:
        """`web/a.jsonl:1412` or `x.parquet, row 17`. It may read the file up to the piece, so ask only for errors."""
        return self._reader.where(mark)

    def malformed(self, mark: int, reason: str, evidence: str) -> None:
        """For a row that was read, and is of no use to the caller."""
        self._reader.malformed(mark, reason, evidence)

    @property
    def done(self) -> int:
        """Roughly how much of `piece.size` has been read."""
        return self._reader.done
