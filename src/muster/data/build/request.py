"""`BuildRequest`, which describes a build, and `Converter`, which turns one kind of row into tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from muster import formatting
from muster.data.corpus.writer import DocumentBlock
from muster.data.formats import base
from muster.data.tokenizers.encoders import Encoder
from muster.data.tokenizers.spec import Spec


class MalformedRow(Exception):
    """Raised by a converter for a bad row, which is an error unless the user asks to skip malformed rows.

    Skipped rows are counted by `reason`, so the reason must not quote the row. Put that in `evidence`.
    `fix` is the start of the error's hint.
    """

    def __init__(self, reason: str, evidence: str = "", fix: str = "fix the row") -> None:
        self.reason, self.evidence, self.fix = reason, evidence, fix


class Converter(Protocol):
    """Turns rows of one kind, such as documents or chats, into tokens. It is pickled and sent to the workers."""

    @property
    def columns(self) -> tuple[Sequence[str], Sequence[str]]:
        """The names of the required columns, and those of the optional columns."""

    @property
    def outputs(self) -> Sequence[str]:
        """The names of the corpora to build, such as "chosen" and "rejected"."""

    def settings(self) -> dict[str, Any]:
        """Return everything that affects the result, besides the input and the tokenizer, for the cache key."""

    def read(self, row: dict[str, Any]) -> tuple[Any, str]:
        """Return the item to pass to `encode` for a row, and the reason if the row yields no tokens."""

    def encode(self, items: list[Any], encoder: Encoder) -> Sequence[DocumentBlock]:
        """Tokenize items, and return one block of documents for each output."""


class BuildRequest(NamedTuple):
    """The input files, tokenizer and converter that determine a set of corpora."""

    inputs: list[base.Source]
    tokenizer: Spec
    converter: Converter
    skip_malformed: bool
    column_hint: str  # tells the user how to choose other columns
    allow_empty: bool = False  # whether an input may yield no tokens at all
    max_shard_size: int = 1 << 23
    restore_json: bool = False  # as for `Reader`
    allow_pieces: bool = False  # whether the converter takes `TextPieces` in place of a `str`

    def size(self) -> int:
        """Return the size of all input files, in bytes."""
        return sum(source.size for source in self.inputs)

    def name(self) -> str:
        """Return the input files' names, shortened for a message."""
        return formatting.listing([source.name for source in self.inputs], 2)

    def shard_size(self) -> int:
        """Return how many bytes of input go into one shard.

        Shards are small enough to spread a small input over the workers, and to bound a worker's memory on a large one.
        """
        return min(max(self.size() // 32, 1 << 18), self.max_shard_size)


def text_of(row: dict[str, Any], column: str) -> str | None:
    """Return a column's value, which must be a string or None."""
    value = row[column]
    if value is not None and not isinstance(value, str):
        raise not_text_error(column, value)
    return value


def not_text_error(column: str, value: Any) -> MalformedRow:
    """Return the error for a value that should have been a string."""
    return MalformedRow(f"{column} is not text", f"it is {repr(value)[:60]}")
