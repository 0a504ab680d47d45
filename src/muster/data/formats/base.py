"""What the finders and the readers pass to each other."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from muster import formatting
from muster.data.errors import DataError

MAX_ROW_BYTES = 256 << 20


class Source(NamedTuple):
    name: str  # as messages show it
    path: str  # absolute and local
    format: str
    compression: str  # "", "gzip" or "zstd"
    size: int


class Piece(NamedTuple):
    """A stretch of a source that can be read without the rest. The unit of `start` and `stop` is the format's own."""

    source: Source
    start: int
    stop: int
    bounded: bool  # near the size that was asked for, and not a stream of any length
    size: int  # its share of source.size


Row = tuple[int, dict[str, Any]]


class NoColumn(DataError):
    """It may have no hint, since only the caller knows how its users name columns."""


def whole(source: Source) -> Piece:
    return Piece(source, 0, source.size, False, source.size)


def fold(name: str) -> str:
    return name.strip().casefold()


def quoted(columns: Sequence[str]) -> str:
    return formatting.listing([repr(formatting.shorten(column, 40)) for column in columns], 40) or "none"


class Reader(ABC):
    allows_compression = True  # whether the whole file may be compressed with gzip or zstd

    def __init__(
        self,
        piece: Piece,
        required: Sequence[str] = (),
        optional: Sequence[str] = (),
        skip: Callable[[str], None] | None = None,
    ) -> None:
        self.piece, self.source = piece, piece.source
        self.required = tuple(required)
        self.names = tuple(dict.fromkeys([*required, *optional]))
        self.skip = skip
        self.done = 0

    def __iter__(self) -> Iterator[Row]:
        yield from self.rows()
        self.done = self.piece.size

    @classmethod
    def pieces(cls, source: Source, target: int) -> list[Piece]:
        return [whole(source)]

    @abstractmethod
    def columns(self) -> list[str]: ...

    @abstractmethod
    def rows(self) -> Iterator[Row]: ...

    def where(self, mark: int) -> str:
        return f"{self.source.name}:{mark}"

    def malformed(self, mark: int, reason: str, evidence: str = "", mend: str = "mend the row") -> None:
        if self.skip is None:
            raise DataError(
                f"{self.where(mark)}: {reason}",
                evidence=formatting.printable(evidence),
                hint=f"{mend}, or leave out such rows with --skip-malformed (skip_malformed=True)",
            ) from None
        self.skip(reason)

    def position(self, name: str, columns: Sequence[str]) -> int | None:
        found = [index for index, column in enumerate(columns) if column == name]
        found = found or [index for index, column in enumerate(columns) if fold(column) == fold(name)]
        if len(found) > 1:
            raise DataError(
                f"{self.source.name} has more than one column that could be {name!r}",
                evidence=quoted([columns[index] for index in found]),
                hint="rename all but one, or ask for one by its exact name",
            )
        return found[0] if found else None

    def positions(self, columns: Sequence[str]) -> dict[str, int | None]:
        found = {name: self.position(name, columns) for name in self.names}
        for name in self.required:
            if found[name] is None:
                raise self.no_column(name, columns)
        return found

    def no_column(self, name: str, columns: Sequence[str], hint: str = "") -> NoColumn:
        return NoColumn(
            f"{self.source.name} has no column {name!r}",
            evidence=f"its columns: {quoted([column for column in columns if column])}",
            hint=hint,
        )
