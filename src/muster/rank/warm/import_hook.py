"""Intercept the loading of modules, and the reading of environment variables."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any, TypeVar

    Function = TypeVar("Function", bound=Callable[..., Any])

IMPORTLIB: Any = sys.modules["_frozen_importlib"]


def as_importlib(function: Function) -> Function:
    """Give a function importlib's file name, so that tracebacks and a warning's `stacklevel` pass over its frame."""
    function.__code__ = function.__code__.replace(co_filename="<frozen importlib._bootstrap>")
    return function


def intercept_loads(before: Callable[[Any], Any], after: Callable[[Any, bool], object]) -> Callable[[], None]:
    """Call `before(spec)` when a module has been found and is about to run, and `after(spec, succeeded)` when it has.

    If `before` returns a module, the import gives that one, and nothing is run. The result removes the hook.
    A module that is already in `sys.modules` never gets here, so an `import` in a training loop costs no more.
    """
    original = IMPORTLIB._load_unlocked

    @as_importlib
    def _load_unlocked(spec: Any) -> Any:
        module = before(spec)
        if module is not None:
            return module
        try:
            module = original(spec)
        finally:
            after(spec, module is not None)
        return module

    IMPORTLIB._load_unlocked = _load_unlocked
    return lambda: setattr(IMPORTLIB, "_load_unlocked", original)


def importing_frame() -> Any:
    """Return the frame whose `import` statement is being carried out."""
    frame: Any = sys._getframe(1)
    own_folder = os.path.dirname(__file__)
    while frame.f_back and (frame.f_code.co_filename.startswith(own_folder) or "importlib" in frame.f_code.co_filename):
        frame = frame.f_back
    return frame


class EnvironmentSpy:
    """Report each variable that is asked for by name, by standing in for the dictionary behind `os.environ`.

    Going through all variables, as `dict(os.environ)` does, asks for none in particular, and only sets `scanned`.
    """

    def __init__(self, on_read: Callable[[str], object]) -> None:
        self.scanned = False
        self._on_read = on_read
        self._data: dict[bytes, bytes] = vars(os.environ)["_data"]
        self._listed: set[bytes] = set()

    def start(self) -> None:
        self.scanned = False
        self._listed.clear()
        vars(os.environ)["_data"] = vars(os.environb)["_data"] = self

    def stop(self) -> None:
        vars(os.environ)["_data"] = vars(os.environb)["_data"] = self._data

    def __getitem__(self, name: bytes) -> bytes:
        if name in self._listed:
            self._listed.remove(name)
        else:
            self._on_read(os.fsdecode(name))
        return self._data[name]

    def __iter__(self) -> Iterator[bytes]:
        self.scanned = True
        self._listed.update(self._data)
        return iter(self._data)

    def __setitem__(self, name: bytes, value: bytes) -> None:
        self._data[name] = value

    def __delitem__(self, name: bytes) -> None:
        del self._data[name]

    def __len__(self) -> int:
        return len(self._data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._data, name)
