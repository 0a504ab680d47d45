"""Intercept the loading of modules, without a finder on `sys.meta_path` that a script could see or displace."""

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


def as_importlib(function: Function) -> Function:
    """Give a function importlib's file name, so that tracebacks and a warning's `stacklevel` pass over its frame."""
    function.__code__ = function.__code__.replace(co_filename="<frozen importlib._bootstrap>")
    return function


def intercept_loads(before: Callable[[Any], Any], after: Callable[[Any, bool], object]) -> Callable[[], None]:
    """Call `before(spec)` when a module has been found and is about to run, and `after(spec, succeeded)` when it has.

    If `before` returns a module, the import gives that one, and nothing is run. The result removes the two callbacks.
    A module that is already in `sys.modules` never gets here, so an `import` in a training loop costs no more.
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
