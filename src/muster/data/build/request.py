"""What a build is asked to do."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from muster import formatting
from muster.data.corpus.writer import Batch
from muster.data.formats import base
from muster.data.tokenizers.encoders import Encoder
from muster.data.tokenizers.spec import Spec


class Malformed(Exception):
    """A row that is an error, unless the user asks to skip those. The reason must not quote the row: it is counted."""

    def __init__(self, reason: str, evidence: str = "") -> None:
        self.reason, self.evidence = reason, evidence


class Converter(Protocol):
    """One kind of data. It is pickled for the workers."""

    @property
    def columns(self) -> tuple[Sequence[str], Sequence[str]]:
        """The required ones, and the optional."""

    @property
    def streams(self) -> Sequence[str]:
        """A corpus is made for each."""

    def settings(self) -> dict[str, Any]:
        """All that decides the result, besides the input and the tokenizer."""

    def read(self, row: dict[str, Any]) -> tuple[Any, str]:
        """An item for `encode`, and the reason if the row gives no tokens."""

    def encode(self, items: list[Any], encoder: Encoder) -> Sequence[Batch]:
        """One batch for each stream."""


class Task(NamedTuple):
    inputs: list[base.Source]
    tokenizer: Spec
    converter: Converter
    skip_malformed: bool
    naming: str  # a hint at how to ask for other columns
    allow_empty: bool = False  # otherwise an input that gives no token at all is an error
    largest_part: int = 1 << 23

    def size(self) -> int:
        return sum(source.size for source in self.inputs)

    def name(self) -> str:
        return formatting.listing([source.name for source in self.inputs], 2)

    def part_size(self) -> int:
        """Small enough to share a small input out, and to bound a worker's memory on a large one."""
        return min(max(self.size() // 32, 1 << 18), self.largest_part)


def text_of(row: dict[str, Any], column: str) -> str | None:
    value = row[column]
    if value is not None and not isinstance(value, str):
        raise not_text(column, value)
    return value


def not_text(column: str, value: Any) -> Malformed:
    return Malformed(f"{column} is not text", f"it is {repr(value)[:60]}")
