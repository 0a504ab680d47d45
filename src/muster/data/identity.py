"""Telling one dataset from another, when it is not one of ours and has no fingerprint."""

import contextlib
import hashlib
import pickle
import random
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from muster.data.errors import need


class Identity(NamedTuple):
    fingerprint: str  # empty where reading an item twice gives two results
    draws: bool  # whether reading takes numbers from a global generator


def identify(dataset: Any) -> Identity:
    """By three of its items. They are read under fixed seeds, and the script's generators are left as they were."""
    if isinstance(known := getattr(dataset, "fingerprint", None), str):
        return Identity(known, False)
    places = sorted({0, len(dataset) // 2, len(dataset) - 1}) if len(dataset) else []
    found, draws = set(), False
    for _ in range(2):
        with _seeded():
            before = pickle.dumps(_states(comparable=True))
            digest = hashlib.sha256()
            for place in places:
                _feed(digest, dataset[place])
            draws = before != pickle.dumps(_states(comparable=True))
        found.add(digest.hexdigest()[:32])
    return Identity(found.pop() if len(found) == 1 else "", draws)


def _states(comparable: bool = False) -> tuple[Any, Any, Any]:
    state = need("torch").get_rng_state()
    return random.getstate(), np.random.get_state(), state.numpy().tobytes() if comparable else state


@contextlib.contextmanager
def _seeded() -> Iterator[None]:
    torch, saved = need("torch"), _states()
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)
    try:
        yield
    finally:
        random.setstate(saved[0])
        np.random.set_state(saved[1])
        torch.set_rng_state(saved[2])


def _feed(digest: Any, value: Any) -> None:
    """Floats count by their shape alone: another CPU or library may round them differently."""
    if isinstance(value, Mapping):
        _feed(digest, list(value.items()))
    elif isinstance(value, list | tuple):
        for each in value:
            _feed(digest, each)
    elif isinstance(value, str | bytes | int | np.integer):
        digest.update(f"{value!s:.10000},".encode(errors="replace") if not isinstance(value, bytes) else value)
    elif hasattr(value, "shape") and hasattr(value, "dtype"):
        digest.update(repr(tuple(value.shape)).encode())
        if "int" in str(value.dtype) or "bool" in str(value.dtype):
            digest.update(np.asarray(value.cpu() if hasattr(value, "cpu") else value).tobytes())
