"""What the datasets of ragged rows have in common: reading a row within a length, and making a batch of several."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from muster.data.corpus import Corpus
from muster.data.errors import DataError, need

IGNORED = -100  # the label that torch's cross entropy passes over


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
        return collate(items, self.pad_id, masks=True)


def fact(corpus: Corpus, name: str) -> Any:
    return (corpus.manifest or {})[name]


def pad_id_of(corpus: Corpus) -> int:
    facts = corpus.manifest or {}
    return next((int(facts[name]) for name in ("pad_id", "eod_id") if facts.get(name) is not None), 0)


def document_lengths(corpus: Corpus) -> NDArray[np.int64]:
    return np.diff(np.concatenate([[0], np.cumsum(corpus.lengths, dtype=np.int64)])[corpus.documents])


def within(row: NDArray[Any], most: int, suffix: int) -> NDArray[Any]:
    """Cut as a tokenizer cuts: the `suffix` tokens that it adds at the end stay."""
    if len(row) <= most:
        return row
    return np.concatenate([row[: max(most - suffix, 0)], row[len(row) - min(suffix, most) :]])


def collate(items: Sequence[Any], pad_id: int = 0, *, masks: bool = False) -> Any:
    """Tensors, with rows of unequal length padded on the right. Padded `input_ids` get an `attention_mask`."""
    torch = need("torch")
    first = items[0]
    if isinstance(first, np.ndarray):
        return torch.from_numpy(_padded(items, pad_id, "the rows"))
    if not isinstance(first, Mapping):
        return need("torch.utils.data").default_collate(list(items))
    batch = {}
    for name in first:
        values = [item[name] for item in items]
        if not _numeric(values):
            batch[name] = values
            continue
        if isinstance(values[0], torch.Tensor) and len({value.shape for value in values}) == 1:
            batch[name] = torch.stack(values)
            continue
        arrays = [np.asarray(value) for value in values]
        ids = str(name).endswith("input_ids")
        fill = pad_id if ids else IGNORED if str(name).endswith("labels") else 0
        batch[name] = torch.from_numpy(padded := _padded(arrays, fill, repr(name)))
        mask = str(name).removesuffix("input_ids") + "attention_mask"
        # Beside position ids, a mask of ones would let packed documents see each other.
        if ids and padded.ndim == 2 and mask not in first and "position_ids" not in first:
            lengths = np.array([len(array) for array in arrays])
            if masks or lengths.min() < padded.shape[1]:
                batch[mask] = torch.from_numpy((np.arange(padded.shape[1]) < lengths[:, None]).astype(np.int64))
    return batch


def _numeric(value: Any) -> bool:
    while isinstance(value, list | tuple):
        if not value:
            return True
        value = next((each for each in value if not isinstance(each, list | tuple) or each), value[0])
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc"
    return isinstance(value, int | float) or hasattr(value, "requires_grad")


def _padded(arrays: Sequence[NDArray[Any]], fill: int, what: str) -> NDArray[Any]:
    shapes = {array.shape for array in arrays}
    # torch has few operations for unsigned types above a byte, and embeddings take none of them.
    dtype = np.result_type(*{array.dtype for array in arrays if array.size} or {arrays[0].dtype})
    dtype = np.dtype(np.int64) if dtype.kind == "u" and dtype.itemsize > 1 else dtype
    if len(shapes) == 1:
        return np.stack(arrays).astype(dtype, copy=False)
    if len({shape[1:] for shape in shapes}) > 1 or () in shapes:
        raise DataError(f"cannot make a batch of {what}, with shapes {sorted(shapes)[:4]}", hint="give a collate=")
    padded = np.full((len(arrays), *max(shapes)), fill, dtype)
    for row, array in zip(padded, arrays, strict=True):
        row[: len(array)] = array
    return padded
