"""`--megatron-helpers`: an import hook that replaces Megatron's C++ dataset helpers with Muster's index builders.

The replacement happens while Megatron's modules are imported, so `from ... import compile_helpers` gets it too. The
hook is installed before the warm parent preloads anything, because other libraries import Megatron if they find it.
"""

from __future__ import annotations

import os
import sys

from .import_hooks import call_after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Each module that runs `make`, with the function that does so. Megatron's releases have moved both, and also the
# compiled module.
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
    """Serve Megatron's compiled module from Muster, and stop Megatron from running `make`."""
    sys.meta_path.insert(0, _Finder())
    for name in _COMPILERS:
        call_after_import(name, _skip_compilation)


def serves(name: str) -> bool:
    """Return whether the hook is installed and supplies the module `name`."""
    return name in COMPILED and any(isinstance(finder, _Finder) for finder in sys.meta_path)


class _Finder:
    """The entry on `sys.meta_path` that supplies Megatron's compiled module."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """Return a spec for the replacement if `name` is the compiled module, and otherwise None."""
        if name not in COMPILED:
            return None
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and (spec.origin or "").endswith((".py", ".pyc")):
            return spec  # in newer releases, `helpers` is a Python wrapper around `helpers_cpp`
        from importlib.machinery import ModuleSpec

        return ModuleSpec(name, _Loader(spec), origin="muster --megatron-helpers")  # type: ignore[arg-type]


def _skip_compilation(module: Any) -> None:
    setattr(module, _COMPILERS[module.__name__], _nothing_to_compile)


def _nothing_to_compile() -> None:
    """Do nothing, because Muster supplies the dataset helpers."""


class _Loader:
    """Fills the replacement module with functions. `compiled` is the spec of the real module, if one was built."""

    def __init__(self, compiled: Any) -> None:
        self._compiled = compiled

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        vars(module).update({name: self._function(name) for name in _FUNCTIONS})

    def _function(self, name: str) -> Any:
        # Muster is imported only at the first call. A copy that is not installed counts as user code, so importing it
        # in the warm parent would stop the preloading.
        return lambda *args: _import_builders().helpers(self._compiled)[name](*args)


def _import_builders() -> Any:
    import importlib.util

    if sys.version_info < (3, 10):  # noqa: UP036  (ranks may run Python 3.8)
        raise RuntimeError(f"--megatron-helpers needs Python 3.10 or newer, which {sys.executable} is not")
    if importlib.util.find_spec("muster") is None:  # in a rank, the hook has already added this folder
        sys.path.append(os.path.join(os.path.dirname(__file__), "importable"))
    return importlib.import_module("muster.data.datasets.megatron.cpp_helpers")
