"""`--megatron-helpers`: an import hook that gives Megatron our index builders in place of its C++ module.

It acts as Megatron's modules are imported, so `from ... import compile_helpers` gets the replacement too. It is in
place before the warm parent preloads anything, because other libraries import Megatron where they find it.
"""

from __future__ import annotations

import os
import sys

from . import after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The module that runs make, and the function that does. Releases have moved both, and the module that make builds.
_COMPILERS = {"megatron.core.datasets.utils": "compile_helpers", "megatron.data.dataset_utils": "compile_helper"}
COMPILED = ("megatron.core.datasets.helpers_cpp", "megatron.core.datasets.helpers", "megatron.data.helpers")
_FUNCTIONS = (
    "build_blending_indices",
    "build_blocks_mapping",
    "build_exhaustive_blending_indices",
    "build_mapping",
    "build_sample_idx",
    "build_sample_idx_int32",
    "build_sample_idx_int64",
)


def install() -> None:
    sys.meta_path.insert(0, _Finder())
    for name in _COMPILERS:
        after_import.call(name, _disarm)


def serves(name: str) -> bool:
    return name in COMPILED and any(isinstance(finder, _Finder) for finder in sys.meta_path)


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in COMPILED:
            return None
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and (spec.origin or "").endswith((".py", ".pyc")):
            return spec  # in newer releases `helpers` is Python, around `helpers_cpp`
        from importlib.machinery import ModuleSpec

        return ModuleSpec(name, _Serving(spec), origin="muster --megatron-helpers")  # type: ignore[arg-type]


def _disarm(module: Any) -> None:
    setattr(module, _COMPILERS[module.__name__], _nothing_to_compile)


def _nothing_to_compile() -> None:
    """Muster serves the dataset helpers."""


class _Serving:
    """Fills the compiled module's stand-in. `compiled` is the spec of a real one, if that is there."""

    def __init__(self, compiled: Any) -> None:
        self._compiled = compiled

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        vars(module).update({name: self._function(name) for name in _FUNCTIONS})

    def _function(self, name: str) -> Any:
        # Muster is imported on the first call: in the warm parent, a copy that is not installed would end the preload.
        return lambda *args: _builders().helpers(self._compiled)[name](*args)


def _builders() -> Any:
    import importlib.util

    if sys.version_info < (3, 10):  # noqa: UP036  (ranks may run Python 3.8)
        raise RuntimeError(f"--megatron-helpers needs Python 3.10 or newer, which {sys.executable} is not")
    if importlib.util.find_spec("muster") is None:  # in a rank, the hook has seen to this
        sys.path.append(os.path.join(os.path.dirname(__file__), "importable"))
    return importlib.import_module("muster.data.megatron")
