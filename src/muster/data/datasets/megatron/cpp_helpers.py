"""Replacements for the functions of Megatron's compiled `helpers_cpp`, for `--megatron-helpers`.

They need only NumPy.
"""

import functools
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from muster.data.datasets.megatron import blend, indices
from muster.data.errors import DataError


def helpers(compiled: ModuleSpec | None) -> dict[str, Callable[..., Any]]:
    """Return the module's functions, under the names that any release of Megatron uses.

    `compiled` is Megatron's own extension, if it has been built. The functions for BERT and T5 are passed on to it.
    """
    return {
        "build_sample_idx": functools.partial(_sample_index, None),
        "build_sample_idx_int32": functools.partial(_sample_index, np.int32),
        "build_sample_idx_int64": functools.partial(_sample_index, np.int64),
        "build_blending_indices": _blend,
        "build_exhaustive_blending_indices": _exhaustive_blend,
        **{name: functools.partial(_delegate, compiled, name) for name in ("build_mapping", "build_blocks_mapping")},
    }


def _sample_index(
    dtype: DTypeLike | None,
    lengths: NDArray[np.int32],
    documents: NDArray[np.int32],
    seq_len: int,
    epochs: int,
    tokens_per_epoch: int,
    drop_last: bool = True,
    extra: int = 1,
) -> NDArray[Any]:
    count = indices.sample_count(int(epochs) * int(tokens_per_epoch), int(seq_len), int(extra), drop_last)
    if dtype is None:
        dtype = np.int32 if len(documents) < 1 << 31 else np.int64
    return indices.sample_index(np.asarray(lengths), np.asarray(documents), int(seq_len), int(extra), count, dtype)


def _blend(
    parts: NDArray[Any], samples: NDArray[Any], weights: Sequence[float], count: int, size: int, verbose: bool = False
) -> None:
    blend.fill(parts[:size], samples[:size], weights[:count])


def _exhaustive_blend(parts: NDArray[Any], samples: NDArray[Any], sizes: Sequence[int], count: int) -> None:
    blend.fill_exhaustive(parts, samples, [int(size) for size in sizes[:count]])


def _delegate(compiled: ModuleSpec | None, name: str, *args: Any) -> Any:
    if compiled is None:
        raise DataError(
            f"--megatron-helpers serves GPT and blended datasets, but not {name}, which BERT, T5 and ICT datasets need",
            hint="build Megatron's own helper by running make in its datasets directory; Muster then calls it",
        )
    return getattr(_load(compiled.name, compiled.origin), name)(*args)


@functools.cache
def _load(name: str, file: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    ours = sys.modules.pop(name)  # loading the extension could replace or modify Muster's module of that name
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    finally:
        sys.modules[name] = ours
    return module
