"""What the datasets of ragged rows have in common: indexing, a row within a length, and the shares of a split."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from muster.data.corpus.reader import Corpus
from muster.data.errors import DataError
from muster.data.loading import collation


class Dataset:
    """Map-style. It pickles as paths, so workers map the same files."""

    fingerprint: str
    pad_id: int
    dropped: dict[str, int]

    def __len__(self) -> int:
        raise NotImplementedError

    def _item(self, index: int) -> Any:
        raise NotImplementedError

    def __getitem__(self, index: int) -> Any:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"no row {index}: there are {len(self):,}")
        return self._item(int(index) % len(self))

    def __iter__(self) -> Iterator[Any]:
        return map(self._item, range(len(self)))

    def collate(self, items: Sequence[Any]) -> Any:
        """For a `DataLoader`'s `collate_fn`, or a `Trainer`'s `data_collator`."""
        return collation.collate(items, self.pad_id, masks=True)


def fact(corpus: Corpus, name: str) -> Any:
    return (corpus.manifest or {})[name]


def pad_id_of(corpus: Corpus) -> int:
    facts = corpus.manifest or {}
    return next((int(facts[name]) for name in ("pad_id", "eod_id") if facts.get(name) is not None), 0)


def within(row: NDArray[Any], most: int, suffix: int) -> NDArray[Any]:
    """Cut as a tokenizer cuts: the `suffix` tokens that it adds at the end stay."""
    if len(row) <= most:
        return row
    return np.concatenate([row[: max(most - suffix, 0)], row[len(row) - min(suffix, most) :]])


def shares_of(split: str | Sequence[float], least: int, hint: str) -> tuple[float, ...]:
    """Three shares, of which the user gives `least` or more."""
    try:
        shares = tuple(map(float, split.split(",") if isinstance(split, str) else split))
    except (TypeError, ValueError):
        shares = ()
    if not least <= len(shares) <= 3 or min(shares) < 0 or not 0 < sum(shares) < math.inf:
        raise DataError(f"cannot read the split {split!r}", hint=hint)
    return (*shares, 0.0, 0.0)[:3]
