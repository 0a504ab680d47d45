"""The default collate function: pad a list of items, and stack them into a batch of tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from muster.data.errors import DataError, require

IGNORED = -100  # the label that torch's cross entropy ignores


def collate(items: Sequence[Any], pad_id: int = 0, *, masks: bool = False) -> Any:
    """Stack items into a batch, padding fields of unequal length on the right.

    Padded `input_ids` get an `attention_mask`. With `masks`, they get one even if no padding was needed.
    """
    first = items[0]
    if not isinstance(first, Mapping):
        if isinstance(first, tuple) or (arrays := _arrays(items)) is None:
            return require("torch.utils.data").default_collate(list(items))
        return _tensor(arrays, None, "these items")
    batch: dict[Any, Any] = {}
    for name in first:
        values = [item[name] for item in items]
        ids = str(name).endswith("input_ids")
        if (arrays := _arrays(values)) is None:
            batch[name] = collate(values, pad_id) if all(isinstance(each, Mapping) for each in values) else values
            continue
        fill = IGNORED if str(name).endswith("labels") else 0
        batch[name] = _tensor(arrays, pad_id if ids else fill, repr(name))
        mask = str(name).removesuffix("input_ids") + "attention_mask"
        # Rows with position ids are packed, and a mask of ones would let their documents attend to each other.
        if ids and batch[name].ndim == 2 and mask not in first and "position_ids" not in first:
            lengths = np.array([len(array) for array in arrays])
            if masks or lengths.min() < lengths.max():
                batch[mask] = require("torch").from_numpy(
                    (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
                )
    return batch


def placeholder_batch(batch: Any) -> Any:
    """Turn a batch of one sample into a batch that adds nothing to the loss, for a rank that has no sample.

    A sharded model needs every rank in each forward pass, and few models accept zero rows. So the row stays if it can
    be masked out of the loss. Otherwise it is removed: an error is better than a sample that counts twice.
    """
    if isinstance(batch, Mapping):
        if "loss_mask" in batch:
            return {**batch, "loss_mask": batch["loss_mask"] * 0}
        labels: Any = batch.get("labels")
        if "input_ids" in batch and getattr(labels, "ndim", 0) == 2 and labels.dtype == require("torch").int64:
            return {**batch, "labels": labels * 0 + IGNORED}
    return _without_rows(batch)


def _without_rows(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return {name: _without_rows(value) for name, value in batch.items()}
    if isinstance(batch, list | tuple):  # either the fields of a batch, or the plain values of one field
        return [_without_rows(each) for each in batch if isinstance(each, Mapping | list | tuple) or _has_rows(each)]
    return batch[:0] if _has_rows(batch) else batch


def _has_rows(value: Any) -> bool:
    return bool(getattr(value, "ndim", 0))


def _arrays(values: Sequence[Any]) -> Sequence[Any] | None:
    """Return the values as tensors or NumPy arrays, or None if they are not all numeric."""
    tensor = require("torch").Tensor
    if all(isinstance(value, tensor) for value in values):
        return values
    if not all(isinstance(value, np.ndarray | np.generic | list | tuple | int | float) for value in values):
        return None
    try:
        arrays = [np.asarray(value) for value in values]
    except ValueError:  # the nested lists have unequal lengths
        return None
    return arrays if all(array.dtype.kind in "biufc" for array in arrays) else None


def _tensor(arrays: Sequence[Any], fill: int | None, what: str) -> Any:
    torch, shapes = require("torch"), {tuple(array.shape) for array in arrays}
    if len(shapes) > 1 and (fill is None or () in shapes or len({shape[1:] for shape in shapes}) > 1):
        raise DataError(
            f"cannot stack {what} into a batch: the shapes differ",
            evidence=", ".join(map(str, sorted(shapes)[:4])),
            hint="pass your own collate= function to the Loader",
        )
    if isinstance(arrays[0], np.ndarray):
        return torch.from_numpy(_stacked(arrays, max(shapes), fill))
    if len(shapes) == 1:
        return torch.stack(list(arrays))
    return torch.nn.utils.rnn.pad_sequence(list(arrays), batch_first=True, padding_value=fill)


def _stacked(arrays: Sequence[NDArray[Any]], shape: tuple[int, ...], fill: int | None) -> NDArray[Any]:
    # An empty list has no type of its own.
    dtype = np.result_type(*{array.dtype for array in arrays if array.size} or {arrays[0].dtype})
    # torch has few operations for wide unsigned types, and an unsigned type cannot hold an ignored label.
    if dtype.kind == "u" and (dtype.itemsize > 1 or fill == IGNORED):
        dtype = np.dtype(np.int64)
    if all(array.shape == shape for array in arrays):
        return np.stack(arrays).astype(dtype, copy=False)
    padded = np.full((len(arrays), *shape), fill, dtype)
    for row, array in zip(padded, arrays, strict=True):
        row[: len(array)] = array
    return padded
