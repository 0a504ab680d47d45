"""Calls a function on a module as soon as that module has been imported, without importing it."""

from __future__ import annotations

import sys

from .import_hook import intercept_loads

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_pending: dict[str, list[Callable[[Any], object]]] = {}
_stop_listening: list[Callable[[], None]] = []


def call(name: str, patch: Callable[[Any], object]) -> None:
    """Call `patch` with the module now if it is loaded, else once it is."""
    if name in sys.modules:
        patch(sys.modules[name])
        return
    if not _pending:
        _stop_listening.append(intercept_loads(lambda _: None, _patch_loaded))
    _pending.setdefault(name, []).append(patch)


def _patch_loaded(*_: object) -> None:
    """In a warm rank, one import brings in many preloaded modules at once, so every name is looked for."""
    for name in [name for name in list(_pending) if name in sys.modules]:
        module = sys.modules[name]
        if not getattr(getattr(module, "__spec__", None), "_initializing", False):
            for patch in _pending.pop(name, ()):
                patch(module)
    if not _pending and _stop_listening:
        _stop_listening.pop()()
