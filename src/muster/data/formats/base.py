"""`Reader`, the base class of every file format, and the types that describe a file and a chunk of one."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from muster import formatting
from muster.data.errors import DataError

ROW_LIMIT_VARIABLE = "MUSTER_MAX_ROW_MIB"
_DEFAULT_ROW_MIB = 256


def max_row_bytes() -> int:
    """Return the limit on the size of a row, in any format."""
    text = os.environ.get(ROW_LIMIT_VARIABLE, "").strip() or str(_DEFAULT_ROW_MIB)
    if not (text.isdecimal() and len(text) < 8 and int(text)):
        raise DataError(f"{ROW_LIMIT_VARIABLE}={text} is not a number of MiB", hint="write it as in 512")
    return int(text) << 20


class Source(NamedTuple):
    """One input file on the local disk."""

    name: str  # for messages
    path: str  # absolute and local
    format: str
    compression: str  # "", "gzip" or "zstd"
    size: int


class Chunk(NamedTuple):
    """A range of a file that can be read without the rest. Each format chooses the unit of `start` and `stop`."""

    source: Source
    start: int
    stop: int
    bounded: bool  # whether its size is near the target; otherwise it is a stream of any length
    size: int  # its share of source.size, in bytes
    decoded_size: int = 0  # its size without compression, where the format records that


# A row's line or row number, which `Reader.where` turns into text, and its values by column name.
Row = tuple[int, dict[str, Any]]


class MissingColumn(DataError):
    """A file lacks a required column. The hint may be empty, since only the caller knows which flag chooses columns."""


def whole_file(source: Source) -> Chunk:
    """Return a whole file as one chunk."""
    return Chunk(source, 0, source.size, False, source.size)


def normalize_name(name: str) -> str:
    """Normalize a column name, so that case and surrounding spaces do not matter."""
    return name.strip().casefold()


def format_columns(columns: Sequence[str]) -> str:
    """Format column names for a message."""
    return formatting.listing([repr(formatting.shorten(column, 40)) for column in columns], 40) or "none"


class Reader(ABC):
    """Reads the rows of one chunk. Iterating yields `(number, {column: value})`, with exactly the requested columns.

    A format implements `columns` and `rows`, and also `chunks` if its files can be read in parallel.

    Args:
        chunk: The range of the file to read.
        required: The columns that the file must have.
        optional: The columns that are None where the file lacks them.
        skip: Called with a short, fixed reason for each malformed row. Without it, a malformed row is an error.
        restore_json: Whether a table's nested values are given as the JSON that they were made from.
    """

    allows_compression = True  # whether the whole file may be compressed with gzip or zstd

    def __init__(
        self,
        chunk: Chunk,
        required: Sequence[str] = (),
        optional: Sequence[str] = (),
        skip: Callable[[str], None] | None = None,
        restore_json: bool = False,
    ) -> None:
        self.chunk, self.source = chunk, chunk.source
        self.required = tuple(required)
        self.names = tuple(dict.fromkeys([*required, *optional]))
        self.skip, self.restore_json = skip, restore_json
        self.allow_pieces = False  # a caller that sets this may get a very long text as `TextPieces`
        self.bytes_read = 0  # roughly how much of `chunk.size` has been read

    def __iter__(self) -> Iterator[Row]:
        yield from self.rows()
        self.bytes_read = self.chunk.size

    @classmethod
    def chunks(cls, source: Source, target: int) -> list[Chunk]:
        """Cut a file into chunks of about `target` bytes. By default a file cannot be cut."""
        return [whole_file(source)]

    @abstractmethod
    def columns(self) -> list[str]:
        """Return the names of the file's columns."""

    @abstractmethod
    def rows(self) -> Iterator[Row]:
        """Yield the chunk's rows, and keep `bytes_read` up to date."""

    def where(self, number: int) -> str:
        """Return a row's location, such as `web/a.jsonl:1412`. This may read the file, so use it only for errors."""
        return f"{self.source.name}:{number}"

    def malformed(self, number: int, reason: str, evidence: str = "", fix: str = "fix the row") -> None:
        """Count a malformed row if such rows are being skipped, or else raise a `DataError` that suggests `fix`."""
        if self.skip is None:
            raise DataError(
                f"{self.where(number)}: {reason}",
                evidence=formatting.printable(evidence),
                hint=f"{fix}, or skip such rows with --skip-malformed (skip_malformed=True in Python)",
            ) from None
        self.skip(reason)

    def position(self, name: str, columns: Sequence[str]) -> int | None:
        """Return the index of the column `name`, or None. An exact match wins over one that ignores case."""
        found = [index for index, column in enumerate(columns) if column == name]
        found = found or [
            index for index, column in enumerate(columns) if normalize_name(column) == normalize_name(name)
        ]
        if len(found) > 1:
            raise DataError(
                f"{self.source.name} has more than one column that could be {name!r}",
                evidence=format_columns([columns[index] for index in found]),
                hint="rename all but one, or ask for one by its exact name",
            )
        return found[0] if found else None

    def positions(self, columns: Sequence[str]) -> dict[str, int | None]:
        """Return the index of each requested column, or raise `MissingColumn` for a required one that is absent."""
        found = {name: self.position(name, columns) for name in self.names}
        for name in self.required:
            if found[name] is None:
                raise self.no_column(name, columns)
        return found

    def no_column(self, name: str, columns: Sequence[str], hint: str = "") -> MissingColumn:
        """Return the error for a missing column, listing the columns that the file has."""
        return MissingColumn(
            f"{self.source.name} has no column {name!r}",
            evidence=f"its columns: {format_columns([column for column in columns if column])}",
            hint=hint,
        )
