"""Items in, a batch of tensors out."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from muster.data.errors import DataError, need

IGNORED = -100  # the label that torch's cross entropy passes over


def collate(items: Sequence[Any], pad_id: int = 0, *, masks: bool = False) -> Any:
    """Fields of unequal length are padded on the right. Padded `input_ids` get an `attention_mask`."""
    first = items[0]
    if not isinstance(first, Mapping):
        if isinstance(first, tuple) or (arrays := _arrays(items)) is None:
            return need("torch.utils.data").default_collate(list(items))
        return _tensor(arrays, None, "these items")
    batch: dict[Any, Any] = {}
    for name in first:
        values = [item[name] for item in items]
        ids = str(name).endswith("input_ids")
        if (arrays := _arrays(values)) is None:
            batch[name] = collate(values, pad_id) if all(isinstance(each, Mapping) for each in values) else values
            continue
        batch[name] = _tensor(arrays, pad_id if ids else IGNORED if str(name).endswith("labels") else 0, repr(name))
        mask = str(name).removesuffix("input_ids") + "attention_mask"
        # Beside position ids, a mask of ones would let packed documents see each other.
        if ids and batch[name].ndim == 2 and mask not in first and "position_ids" not in first:
            lengths = np.array([len(array) for array in arrays])
            if masks or lengths.min() < lengths.max():
                batch[mask] = need("torch").from_numpy((np.arange(lengths.max()) < lengths[:, None]).astype(np.int64))
    return batch


def uncounted(batch: Any) -> Any:
    """From a batch of one, a batch for a rank that has no sample.

    A sharded model needs every rank in each forward pass, and few models take zero rows. So the row stays if it can be
    kept out of the loss. If it cannot, it goes: an error is better than a sample that counts twice.
    """
    if isinstance(batch, Mapping):
        if "loss_mask" in batch:
            return {**batch, "loss_mask": batch["loss_mask"] * 0}
        labels: Any = batch.get("labels")
        if "input_ids" in batch and getattr(labels, "ndim", 0) == 2 and labels.dtype == need("torch").int64:
            return {**batch, "labels": labels * 0 + IGNORED}
    return _without_rows(batch)


def _without_rows(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return {name: _without_rows(value) for name, value in batch.items()}
    if isinstance(batch, list | tuple):  # the fields of a batch, or else one field's plain values
        return [_without_rows(each) for each in batch if isinstance(each, Mapping | list | tuple) or _has_rows(each)]
    return batch[:0] if _has_rows(batch) else batch


def _has_rows(value: Any) -> bool:
    return bool(getattr(value, "ndim", 0))


def _arrays(values: Sequence[Any]) -> Sequence[Any] | None:
    """Tensors or NumPy arrays, unless the values are not all numbers."""
    tensor = need("torch").Tensor
    if all(isinstance(value, tensor) for value in values):
        return values
    if not all(isinstance(value, np.ndarray | np.generic | list | tuple | int | float) for value in values):
        return None
    try:
        arrays = [np.asarray(value) for value in values]
    except ValueError:  # lists of unequal lists
        return None
    return arrays if all(array.dtype.kind in "biufc" for array in arrays) else None


def _tensor(arrays: Sequence[Any], fill: int | None, what: str) -> Any:
    torch, shapes = need("torch"), {tuple(array.shape) for array in arrays}
    if len(shapes) > 1 and (fill is None or () in shapes or len({shape[1:] for shape in shapes}) > 1):
        raise DataError(
            f"cannot make a batch of {what}: the shapes differ",
            evidence=", ".join(map(str, sorted(shapes)[:4])),
            hint="give the Loader a collate=",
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
