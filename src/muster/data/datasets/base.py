"""The base class of datasets whose rows vary in length, and helpers that they share."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from muster.data.corpus.reader import Corpus
from muster.data.errors import DataError
from muster.data.loading import collation

CORRECTED_NOTICE = (
    "the saved state is from an earlier version of Muster, which made other tokens from the same data; "
    "training continues from the saved position, on the corrected tokens"
)


class Dataset:
    """A map-style dataset whose rows vary in length. It is pickled as paths, so workers map the same files."""

    fingerprint: str  # a hash of the content and the settings
    pad_id: int
    dropped: dict[str, int]  # how many rows were left out, by reason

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

    def _as_released(self) -> "Dataset | None":
        """Return this dataset as Muster's first release made it, or None if its tokens cannot have been corrected."""
        return None

    def collate(self, items: Sequence[Any]) -> Any:
        """Pad items on the right and stack them.

        Pass this as a `DataLoader`'s `collate_fn` or a `Trainer`'s `data_collator`.

        Args:
            items: Items of this dataset.

        Returns:
            A dict of tensors. `input_ids` is padded with the pad token and `labels` with -100. An `attention_mask` is
            added, unless the rows are packed.

        Example:
            ```python
            loader = torch.utils.data.DataLoader(train, batch_size=8, collate_fn=train.collate)
            ```
        """
        return collation.collate(items, self.pad_id, masks=True)


def as_released(dataset: Any) -> Dataset | None:
    """Return a dataset as Muster's first release made it from the same arguments, which may mean tokenizing again.

    A saved state that matches the result was saved with the same data, before its tokens were corrected.
    """
    try:
        return dataset._as_released() if isinstance(dataset, Dataset) else None
    except DataError:  # that release could not read it, so no state was saved with it
        return None


def manifest_value(corpus: Corpus, name: str) -> Any:
    """Return a value from the manifest of a corpus that Muster built."""
    return (corpus.manifest or {})[name]


def pad_id_of(corpus: Corpus) -> int:
    """Return the id to pad a corpus's rows with: its pad token, or else its EOD token, or else 0."""
    manifest = corpus.manifest or {}
    return next((int(manifest[name]) for name in ("pad_id", "eod_id") if manifest.get(name) is not None), 0)


def truncate(row: NDArray[Any], max_length: int, suffix: int) -> NDArray[Any]:
    """Truncate a row as a tokenizer does, keeping the `suffix` special tokens at its end."""
    if len(row) <= max_length:
        return row
    return np.concatenate([row[: max(max_length - suffix, 0)], row[len(row) - min(suffix, max_length) :]])


def parse_shares(split: str | Sequence[float], least: int, hint: str) -> tuple[float, ...]:
    """Parse a split such as "2,4,4" into three shares. The user must give at least `least` of them."""
    try:
        shares = tuple(map(float, split.split(",") if isinstance(split, str) else split))
    except (TypeError, ValueError):
        shares = ()
    if not least <= len(shares) <= 3 or min(shares) < 0 or not 0 < sum(shares) < math.inf:
        raise DataError(f"cannot parse the split {split!r}", hint=hint)
    return (*shares, 0.0, 0.0)[:3]
