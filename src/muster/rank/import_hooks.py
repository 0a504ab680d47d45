"""Run callbacks when modules are imported.

This wraps the function in importlib that loads a module. A finder on `sys.meta_path` would be the usual way, but a
script could see that finder, or put its own in front.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    Function = TypeVar("Function", bound=Callable[..., Any])

IMPORTLIB: Any = sys.modules["_frozen_importlib"]

_load_module = IMPORTLIB._load_unlocked
_listeners: list[tuple[Callable[[Any], Any], Callable[[Any, bool], object]]] = []

_pending_patches: dict[str, list[Callable[[Any], object]]] = {}
_remove_listener: list[Callable[[], None]] = []


def as_importlib(function: Function) -> Function:
    """Give a function importlib's file name, so that tracebacks and a warning's `stacklevel` pass over its frame."""
    function.__code__ = function.__code__.replace(co_filename="<frozen importlib._bootstrap>")
    return function


def intercept_loads(before: Callable[[Any], Any], after: Callable[[Any, bool], object]) -> Callable[[], None]:
    """Call `before(spec)` when a module is about to run, and `after(spec, succeeded)` when it has finished.

    If `before` returns a module, the import uses that module and runs nothing. A module that is already in
    `sys.modules` triggers neither callback, so an `import` in a training loop is no slower. Return a function that
    removes both callbacks.
    """
    IMPORTLIB._load_unlocked = _load_unlocked
    _listeners.append((before, after))
    return lambda: _listeners.remove((before, after))


@as_importlib
def _load_unlocked(spec: Any) -> Any:
    module = None
    listeners = list(_listeners)
    for before, _ in listeners:
        if module is None:
            module = before(spec)
    try:
        if module is None:
            module = _load_module(spec)
    finally:
        for _, after in listeners:
            after(spec, module is not None)
    return module


def call_after_import(name: str, patch: Callable[[Any], object]) -> None:
    """Call `patch(module)` as soon as the module `name` is loaded, which may be now.

    The module is not imported here.
    """
    if name in sys.modules:
        patch(sys.modules[name])
        return
    if not _pending_patches:
        _remove_listener.append(intercept_loads(lambda _: None, _run_pending_patches))
    _pending_patches.setdefault(name, []).append(patch)


def _run_pending_patches(*_: object) -> None:
    """Patch every awaited module that has finished loading.

    All names are checked, because in a warm rank one import adds many preloaded modules at once.
    """
    for name in [name for name in list(_pending_patches) if name in sys.modules]:
        module = sys.modules[name]
        if not getattr(getattr(module, "__spec__", None), "_initializing", False):
            for patch in _pending_patches.pop(name, ()):
                patch(module)
    if not _pending_patches and _remove_listener:
        _remove_listener.pop()()
