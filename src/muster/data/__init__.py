"""Prepare data once, and share it between ranks. It works under any launcher, or none.

Only the names listed here are public. Each is imported on first use, so that none pays for another's libraries.
"""

import importlib
from typing import TYPE_CHECKING, Any

from muster.data.errors import DataError, need

if TYPE_CHECKING:
    from muster.data.corpus import open
    from muster.data.documents import prepare
    from muster.data.dschat import create_prompt_dataset
    from muster.data.gpt import gpt_datasets
    from muster.data.loader import Loader
    from muster.data.packing import pack
    from muster.data.pairs import pair_datasets
    from muster.data.prompts import prompt_datasets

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

_HOMES = {
    "Loader": "loader",
    "create_prompt_dataset": "dschat",
    "gpt_datasets": "gpt",
    "open": "corpus",
    "pack": "packing",
    "pair_datasets": "pairs",
    "prepare": "documents",
    "prompt_datasets": "prompts",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    need("numpy")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
