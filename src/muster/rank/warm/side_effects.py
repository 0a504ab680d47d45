"""Record what an import changes outside its own modules, undo that in a new rank, and redo it at the `import`."""

from __future__ import annotations

import atexit
import os
import sys
import warnings

from . import env_vars
from .namespaces import MISSING, Change, is_lazy, is_module, namespace_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container, Iterable
    from typing import Any

IMPORTER = "<the importing module>"  # the file name under which the warm parent makes its imports

_WARNING = 30  # the root logger's initial level
_signal = sys.modules["_signal"]


def is_reversible(change: Change, hidden: Container[str]) -> bool:
    """Return whether a change to a large library can be undone on its own.

    A library's own bookkeeping cannot: a flag that says "registered" must stay with the registration. A submodule is
    removed from its package only if it is among the `hidden` modules, because importing a module that is still loaded
    would not bind the attribute again.
    """
    if change.replaces_function:
        return True
    if not is_module(change.owner):
        return False
    if change.owner is sys:
        return change.key in ("stdout", "stderr")
    if change.old is not MISSING:
        return False
    name = namespace_of(change.new).get("__name__") if is_module(change.new) else None
    if name == f"{namespace_of(change.owner).get('__name__')}.{change.key}":
        return name in hidden
    return is_lazy(change.owner) and not str(change.key).startswith("_")


def _logger_states() -> dict[Any, tuple[int, bool, tuple[Any, ...]]]:
    """Return the level, `propagate` and handlers of each logger that has been configured."""
    logging = sys.modules.get("logging")
    if not hasattr(logging, "root"):
        return {}
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]  # type: ignore[union-attr]
    return {
        each: (each.level, each.propagate, tuple(each.handlers))
        for each in loggers
        if getattr(each, "level", 0) or getattr(each, "handlers", None) or not getattr(each, "propagate", True)
    }


def _signal_handlers() -> dict[int, Any]:
    return {number: _signal.getsignal(number) for number in range(1, 32)}


class SideEffects:
    """The side effects of one import. Create this object before the import, and call `finish` after it."""

    def __init__(self) -> None:
        self.changes: list[Change] = []
        self.exit_handlers: list[tuple[Any, tuple[Any, ...], dict[str, Any]]] = []
        self.warnings: list[tuple[Any, str, int]] = []
        self.random_words = 0  # how many 32-bit words the import drew from the generator of `random`
        self.variables: dict[str, str | None] = {}
        self.path: Change = Change("sys", sys.path, None, list(sys.path), [])
        self.env_before = env_vars.environment()
        self._lists = [(each, list(each)) for each in (sys.meta_path, sys.path_hooks, warnings.filters)]
        self._signals = _signal_handlers()
        self._new_signals: dict[int, Any] = {}
        self._old_loggers = _logger_states()
        self._new_loggers: dict[Any, tuple[int, bool, tuple[Any, ...]]] = {}
        self._streams = sys.stdout, sys.stderr

    def finish(self) -> None:
        """Record what has changed since this object was created."""
        self.variables = env_vars.changes_between(self.env_before, env_vars.environment())
        self.path.new = list(sys.path)
        self.changes += [Change("sys", live, None, old, list(live)) for live, old in self._lists if live != old]
        self._new_signals = {key: value for key, value in _signal_handlers().items() if value != self._signals[key]}
        self._new_loggers = {each: now for each, now in _logger_states().items() if now != self._old_state(each)}

    def _old_state(self, logger: Any) -> tuple[int, bool, tuple[Any, ...]]:
        return self._old_loggers.get(logger, (0 if logger.parent else _WARNING, True, ()))

    def undo(self) -> None:
        """Undo the side effects. The warm parent has already restored the environment and `sys.path`."""
        for change in reversed(self.changes):
            change.assign(change.old)
        for number in self._new_signals:
            _signal.signal(number, self._signals[number] or _signal.SIG_DFL)
        for logger in self._new_loggers:
            level, logger.propagate, logger.handlers[:] = self._old_state(logger)
            logger.setLevel(level)

    def conflict(self) -> Change | None:
        """Return a function or standard stream that this import replaces, if the script has replaced it first."""
        patches = (change for change in self.changes if change.replaces_function or change.owner is sys)
        return next((change for change in patches if id(change.current) not in (id(change.old), id(change.new))), None)

    def redo(self) -> None:
        """Apply the side effects again, on top of whatever the script has changed."""
        env_vars.apply(self.variables)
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
            except (ValueError, TypeError):  # only the main thread may set signal handlers
                pass
        for logger, (level, propagates, handlers) in self._new_loggers.items():
            old_level, old_propagates, old_handlers = self._old_state(logger)
            if not logger.parent and tuple(logger.handlers) != old_handlers:
                continue  # `logging.basicConfig` does nothing once the script has given the root logger a handler
            if level != old_level:
                logger.setLevel(level)
            if propagates != old_propagates:
                logger.propagate = propagates
            kept = [each for each in logger.handlers if each in handlers or each not in old_handlers]
            logger.handlers[:] = kept + [each for each in handlers if each not in old_handlers]

    def redirect_streams(self, modules: Iterable[Any]) -> None:
        """Point modules and log handlers at the new `sys.stdout` or `sys.stderr`, if the script has replaced one."""
        handlers = [handler for _, _, handlers in self._new_loggers.values() for handler in handlers]
        for name, old in zip(("stdout", "stderr"), self._streams):  # noqa: B905  (ranks may run Python 3.8)
            new = getattr(sys, name)
            if new is old or any(change.owner is sys and change.key == name for change in self.changes):
                continue
            for namespace in map(namespace_of, [*handlers, *modules]):
                namespace.update({key: new for key, value in list(namespace.items()) if value is old})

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
