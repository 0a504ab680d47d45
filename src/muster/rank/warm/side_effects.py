"""What an import changes outside its own modules: take that back in a new rank, and do it again at the `import`."""

from __future__ import annotations

import atexit
import os
import sys
import warnings

from . import variables
from .namespaces import MISSING, Change, contents, is_lazy, is_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container
    from typing import Any

IMPORTER = "<the importing module>"  # the file name under which the warm parent makes its imports

_signal = sys.modules["_signal"]


def is_reversible(change: Change, hidden: Container[str]) -> bool:
    """Return whether a change to a large library can be taken back alone.

    A library's own bookkeeping cannot: a flag that says "registered" must stay with the registration. A package
    loses a submodule only if that is among the `hidden` modules, since importing one that is loaded binds nothing.
    """
    if change.replaces_function:
        return True
    if not is_module(change.owner):
        return False
    if change.owner is sys:
        return change.key in ("stdout", "stderr")
    if change.old is not MISSING:
        return False
    name = contents(change.new).get("__name__") if is_module(change.new) else None
    if name == f"{contents(change.owner).get('__name__')}.{change.key}":
        return name in hidden
    return is_lazy(change.owner) and not str(change.key).startswith("_")


def _root_logger() -> Any:
    return getattr(sys.modules.get("logging"), "root", None)


def _signal_handlers() -> dict[int, Any]:
    return {number: _signal.getsignal(number) for number in range(1, 32)}


class SideEffects:
    """Make one before an import, and call `finish` after it."""

    def __init__(self) -> None:
        self.changes: list[Change] = []
        self.exit_handlers: list[tuple[Any, tuple[Any, ...], dict[str, Any]]] = []
        self.warnings: list[tuple[Any, str, int]] = []
        self.random_words = 0  # taken from the generator of `random`
        self.variables: dict[str, str | None] = {}
        self.path: Change = Change("sys", sys.path, None, list(sys.path), [])
        self.env_before = variables.environment()
        self._lists = [(each, list(each)) for each in (sys.meta_path, sys.path_hooks, warnings.filters)]
        self._signals = _signal_handlers()
        self._new_signals: dict[int, Any] = {}
        root = _root_logger()
        self._old_logging = (list(root.handlers), root.level) if root else ([], 30)
        self._new_logging = self._old_logging

    def finish(self) -> None:
        self.variables = variables.changes_between(self.env_before, variables.environment())
        self.path.new = list(sys.path)
        self.changes += [Change("sys", live, None, old, list(live)) for live, old in self._lists if live != old]
        self._new_signals = {key: value for key, value in _signal_handlers().items() if value != self._signals[key]}
        if root := _root_logger():
            self._new_logging = list(root.handlers), root.level

    def undo(self) -> None:
        """The warm parent has already put back the environment and `sys.path`."""
        for change in reversed(self.changes):
            change.assign(change.old)
        for number in self._new_signals:
            _signal.signal(number, self._signals[number] or _signal.SIG_DFL)
        if self._new_logging != self._old_logging:
            _configure_root_logger(*self._old_logging)

    def conflict(self) -> Change | None:
        """Return a function that this import replaces, if the script has replaced it first."""
        patches = (change for change in self.changes if change.replaces_function)
        return next((change for change in patches if id(change.current) not in (id(change.old), id(change.new))), None)

    def redo(self) -> None:
        variables.apply(self.variables)
        if self.random_words:  # so that a script which has seeded it gets the same numbers afterwards
            sys.modules["random"].getrandbits(32 * self.random_words)
        self.path.owner = sys.path
        for change in [self.path, *self.changes]:
            if change.owner is self._lists[-1][0]:  # `catch_warnings` puts another list in its place
                change.owner = warnings.filters
            change.assign(change.new)
        warnings._filters_mutated()  # type: ignore[attr-defined]
        for function, args, kwargs in self.exit_handlers:
            atexit.register(function, *args, **kwargs)
        for number, handler in self._new_signals.items():
            try:
                _signal.signal(number, handler)
            except (ValueError, TypeError):  # only the main thread may
                pass
        # `logging.basicConfig` does nothing once the script has given the root logger a handler.
        if self._new_logging != self._old_logging and _root_logger().handlers == self._old_logging[0]:
            _configure_root_logger(*self._new_logging)

    def warn_again(self, modules_by_file: dict[str, str]) -> None:
        """Issue the import's warnings, under the filters that the script has set by now."""
        for message, file, line in self.warnings:
            module = modules_by_file.get(file, file)
            if file == IMPORTER:
                frame = _importing_frame()
                file, line, module = frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__", "")
            warnings.warn_explicit(message, type(message), file, line, module)


def _importing_frame() -> Any:
    """Return the frame whose `import` statement is being carried out."""
    frame: Any = sys._getframe(1)
    own_folder = os.path.dirname(__file__)
    while frame.f_back and (frame.f_code.co_filename.startswith(own_folder) or "importlib" in frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def _configure_root_logger(handlers: list[Any], level: int) -> None:
    _root_logger().handlers[:] = handlers
    _root_logger().setLevel(level)
