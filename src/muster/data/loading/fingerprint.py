"""Whether a dataset is the one that a loader's state was saved with.

Ours have a fingerprint of their whole content. Any other is known by a few of its items, and has the benefit of every
doubt: to refuse the right data would stop a healthy job. So floats may differ by rounding, a file's folder does not
count, and an item that cannot be read, or that differs from one reading to the next, proves nothing.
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

from muster.data.errors import need

_PLACES = 8
_VALUES_EACH = 4  # of an array of floats
_VALUES = 16  # of an item
_REREADINGS = 32


class _Mark(NamedTuple):
    digest: str  # of all that must be equal
    values: list[float]
    tolerances: list[float]

    def matches(self, digest: str, *values: float) -> bool:
        near = (abs(a - b) <= most for a, b, most in zip(values, self.values, self.tolerances, strict=False))
        return digest == self.digest and all(near)


class Identity:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        known = getattr(dataset, "fingerprint", None)
        self.fingerprint = known if isinstance(known, str) else None
        self._marks, self.draws = self._read()  # `draws`: reading takes numbers from a global generator

    def samples(self) -> list[list[Any] | None]:
        return [mark and [mark.digest, *mark.values] for mark in self._marks]

    def difference(self, fingerprint: str | None, samples: list[list[Any] | None]) -> str:
        """From a dataset of the same length; empty unless there is proof of one."""
        if fingerprint and self.fingerprint:
            return "" if fingerprint == self.fingerprint else f"data: saved {fingerprint}, now {self.fingerprint}"
        for place, saved, mark in zip(self._places(), samples, self._marks, strict=False):
            if saved and mark and not mark.matches(*saved):
                steady = all(self._read()[0] == self._marks for _ in range(_REREADINGS))
                return f"sample {place:,}: saved {saved}, now {[mark.digest, *mark.values]}" if steady else ""
        return ""

    def _places(self) -> list[int]:
        size = len(self._dataset)
        return sorted({(size - 1) * number // (_PLACES - 1) for number in range(_PLACES)}) if size else []

    def _read(self) -> tuple[list[_Mark | None], bool]:
        with _seeded():
            before = _generators()
            marks = [self._mark(place) for place in self._places()]
            return marks, before != _generators()

    def _mark(self, place: int) -> _Mark | None:
        try:
            return _mark_of(self._dataset[place])
        except Exception:  # it is raised again when its batch is due
            return None


def _generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), need("torch").get_rng_state().numpy()))


@contextlib.contextmanager
def _seeded() -> Iterator[None]:
    """And afterwards the script's generators are as they were."""
    torch = need("torch")
    saved = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)
    try:
        yield
    finally:
        random.setstate(saved[0])
        np.random.set_state(saved[1])
        torch.set_rng_state(saved[2])


def _mark_of(item: Any) -> _Mark:
    digest = hashlib.sha256()
    values: list[float] = []
    tolerances: list[float] = []
    for leaf in _leaves(item):
        if isinstance(leaf, bytes):
            digest.update(leaf + b"\0")
            continue
        digest.update(repr(leaf.shape).encode())
        image = leaf.ndim >= 3 and (leaf.dtype.kind == "f" or leaf.itemsize == 1)  # decoders differ by a shade
        if leaf.dtype.kind != "f" and not image:
            digest.update(leaf.astype("<i8").tobytes())
        elif leaf.size:
            flat = np.nan_to_num(leaf.ravel().astype(np.float64), posinf=0, neginf=0)
            chosen = flat[np.linspace(0, flat.size - 1, min(flat.size, _VALUES_EACH), dtype=int)].tolist()
            values += chosen
            tolerances += [(3e-2 if image or leaf.itemsize == 2 else 1e-4) * float(abs(flat).max()) + 1e-7] * len(
                chosen
            )
    return _Mark(digest.hexdigest()[:16], values[:_VALUES], tolerances[:_VALUES])


def _leaves(value: Any) -> Iterator[Any]:
    """Bytes, and arrays of numbers. Other objects say nothing."""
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
    elif isinstance(value, need("torch").Tensor):
        yield from _leaves((value.half() if "bfloat" in str(value.dtype) else value).detach().cpu().numpy())
    elif isinstance(value, list | tuple | int | float) or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            yield array
