"""What the finders and the readers pass to each other."""

from collections.abc import Callable
from typing import NamedTuple

FORMATS = ("jsonl", "json", "csv", "tsv", "parquet", "arrow", "text", "document")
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


class Entry(NamedTuple):
    """A file that may still be remote, so that only the splits in use are downloaded."""

    name: str
    fetch: Callable[[], str]


Splits = dict[str, list[Entry]]
