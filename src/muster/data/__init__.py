"""Prepare training data once, and share it between ranks, under any launcher or none.

Only the names in `__all__` are public. Each is imported on first use, so that using one does not load the libraries
that the others need.
"""

import importlib
from typing import TYPE_CHECKING, Any

from muster.data.errors import DataError, require

if TYPE_CHECKING:
    from muster.data.build.documents import prepare
    from muster.data.corpus.reader import open
    from muster.data.datasets.megatron.builder import gpt_datasets
    from muster.data.datasets.packing import pack
    from muster.data.datasets.prompts.dataset import prompt_datasets
    from muster.data.datasets.prompts.deepspeed_chat import create_prompt_dataset
    from muster.data.datasets.seq2seq import pair_datasets
    from muster.data.loading.loader import Loader

__all__ = [
    "DataError",
    "Loader",
    "create_prompt_dataset",
    "gpt_datasets",
    "open",
    "pack",
    "pair_datasets",
    "prepare",
    "prompt_datasets",
]

_MODULES = {
    "Loader": "loading.loader",
    "create_prompt_dataset": "datasets.prompts.deepspeed_chat",
    "gpt_datasets": "datasets.megatron.builder",
    "open": "corpus.reader",
    "pack": "datasets.packing",
    "pair_datasets": "datasets.seq2seq",
    "prepare": "build.documents",
    "prompt_datasets": "datasets.prompts.dataset",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require("numpy")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
