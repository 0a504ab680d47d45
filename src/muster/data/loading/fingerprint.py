"""Check that a dataset is the one that a loader's state was saved with.

Muster's datasets have a fingerprint of their whole content. Any other dataset is compared by a few of its items, and is
rejected only when it certainly differs, since rejecting the right data would stop a healthy job. So floats may differ
by rounding, the directory in a file's path is ignored, and so is an item that cannot be read or that changes from one
read to the next.
"""

import contextlib
import dataclasses
import hashlib
import os
import pickle
import random
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from muster.data.errors import require

_SAMPLED_ITEMS = 8
_FLOATS_PER_ARRAY = 4
_FLOATS_PER_ITEM = 16
_REREADS = 32  # how often a differing item is read again, to rule out randomness


class _Summary(NamedTuple):
    """A summary of one item: a hash of the parts that must match exactly, and a few floats that must be close."""

    digest: str
    values: list[float]
    tolerances: list[float]

    def matches(self, digest: str, *values: float) -> bool:
        """Return whether a saved summary describes the same item."""
        near = (abs(a - b) <= most for a, b, most in zip(values, self.values, self.tolerances, strict=False))
        return digest == self.digest and all(near)


class DatasetIdentity:
    """What a loader records about its dataset: the fingerprint, if it has one, and summaries of a few items."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        known = getattr(dataset, "fingerprint", None)
        self.fingerprint = known if isinstance(known, str) else None
        self._summaries, self.uses_global_rng = self._read()

    def samples(self) -> list[list[Any] | None]:
        """Return the summaries in the form that a loader's state stores."""
        return [summary and [summary.digest, *summary.values] for summary in self._summaries]

    def difference(self, fingerprint: str | None, samples: list[list[Any] | None]) -> str:
        """Describe how a saved dataset of the same length differs from this one, or return "" if none is certain."""
        if fingerprint and self.fingerprint:
            return "" if fingerprint == self.fingerprint else f"data: saved {fingerprint}, now {self.fingerprint}"
        for index, saved, summary in zip(self._sampled_indices(), samples, self._summaries, strict=False):
            if saved and summary and not summary.matches(*saved):
                steady = all(self._read()[0] == self._summaries for _ in range(_REREADS))
                return f"sample {index:,}: saved {saved}, now {[summary.digest, *summary.values]}" if steady else ""
        return ""

    def _sampled_indices(self) -> list[int]:
        size = len(self._dataset)
        return sorted({(size - 1) * number // (_SAMPLED_ITEMS - 1) for number in range(_SAMPLED_ITEMS)}) if size else []

    def _read(self) -> tuple[list[_Summary | None], bool]:
        """Return the summaries of the sampled items, and whether reading them used a global random generator."""
        with _seeded():
            before = _rng_states()
            summaries = [self._try_summarize(index) for index in self._sampled_indices()]
            return summaries, before != _rng_states()

    def _try_summarize(self, index: int) -> _Summary | None:
        try:
            return _summarize(self._dataset[index])
        except Exception:  # the loader raises it again when it reaches this item
            return None


def _rng_states() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), require("torch").get_rng_state().numpy()))


@contextlib.contextmanager
def _seeded() -> Iterator[None]:
    """Seed the global random generators for the block, and restore the script's own states afterwards."""
    torch = require("torch")
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)


def _summarize(item: Any) -> _Summary:
    digest = hashlib.sha256()
    values: list[float] = []
    tolerances: list[float] = []
    for leaf in _leaves(item):
        if isinstance(leaf, bytes):
            digest.update(leaf + b"\0")
            continue
        digest.update(repr(leaf.shape).encode())
        image = leaf.ndim >= 3 and (leaf.dtype.kind == "f" or leaf.itemsize == 1)  # image decoders differ slightly
        if leaf.dtype.kind != "f" and not image:
            digest.update(leaf.astype("<i8").tobytes())
        elif leaf.size:
            flat = np.nan_to_num(leaf.ravel().astype(np.float64), posinf=0, neginf=0)
            chosen = flat[np.linspace(0, flat.size - 1, min(flat.size, _FLOATS_PER_ARRAY), dtype=int)].tolist()
            values += chosen
            relative = 3e-2 if image or leaf.itemsize == 2 else 1e-4
            tolerances += [relative * float(abs(flat).max()) + 1e-7] * len(chosen)
    return _Summary(digest.hexdigest()[:16], values[:_FLOATS_PER_ITEM], tolerances[:_FLOATS_PER_ITEM])


def _leaves(value: Any) -> Iterator[Any]:
    """Yield the strings, as bytes, and the numeric arrays inside an item. Other objects are ignored."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        value = [(str(name), value[name]) for name in sorted(value, key=str)]
    if isinstance(value, str):
        yield (os.path.basename(value) if os.path.isabs(value) else value).encode(errors="replace")
    elif isinstance(value, bytes):
        yield value
    elif isinstance(value, list | tuple) and not all(isinstance(each, int | float) for each in value):
        for each in value:
            yield from _leaves(each)
    elif isinstance(value, require("torch").Tensor):
        yield from _leaves((value.half() if "bfloat" in str(value.dtype) else value).detach().cpu().numpy())
    elif isinstance(value, list | tuple | int | float) or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            yield array
