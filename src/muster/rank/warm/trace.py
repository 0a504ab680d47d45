"""Record which libraries a process imports, in order, and what had been set when each import began."""

from __future__ import annotations

import os
import sys
import time
import zlib

from ..paths import is_installed, is_standard
from . import variables

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

    from .sources import Patch

    # A variable that has changed since the process began: its name, a digest of its first value, and its value now.
    # That is None if it was removed, and `...` if it must not be stored.
    Variable = tuple[str, int, Any]
    # The changed variables, the entries put before and after `sys.path`, the working folder, and the patches.
    Context = tuple[tuple[Variable, ...], tuple[str, ...], tuple[str, ...], str, tuple[Patch, ...]]
    # A module, how many library imports enclose it, and its context. Each entry is followed by those that it encloses.
    Entry = tuple[str, int, Context]

_WORTH_AN_ENTRY = 0.02  # seconds; a quicker module is recorded only if it is the first of its package


def home_of(spec: Any) -> str:
    """Return "standard", "installed" or "user". An editable checkout is the user's."""
    if spec.has_location:
        place = spec.origin
    elif spec.origin in ("built-in", "frozen"):
        return "standard"
    else:  # a namespace package, or a module that a library makes up
        place = next((folder + os.sep for folder in spec.submodule_search_locations or ()), None)
    if place is None:
        parent = getattr(sys.modules.get(spec.name.partition(".")[0]), "__spec__", None)
        return home_of(parent) if parent and parent.name != spec.name else "standard"
    return "standard" if is_standard(place) else "installed" if is_installed(place) else "user"


def package_of(module: str) -> str:
    return module.partition(".")[0]


def digest(text: str | None) -> int:
    return -1 if text is None else zlib.crc32(os.fsencode(text))


def working_folder() -> str:
    try:
        return os.getcwd()
    except OSError:
        return ""


class ImportTrace:
    """The tree of library imports in one process. Contexts are relative to the given environment and `sys.path`."""

    def __init__(self, env: dict[str, str], path: list[str], unrecorded: Iterable[str], secrets: list[str]) -> None:
        self.entries: list[Entry] = []
        self.patches: tuple[Patch, ...] = ()
        self._env, self._path = env, path
        self._unrecorded, self._secrets = set(unrecorded), secrets
        self._open: list[tuple[Any, int, float]] = []  # the spec, entry and start of each import under way
        self._state: object = None
        self._context: Context = ((), (), (), "", ())

    @property
    def stack(self) -> list[Any]:
        """The specs of the library modules that are being imported, outermost first."""
        return [spec for spec, _, _ in self._open]

    @property
    def depth(self) -> int:
        return len(self._open)

    def enter(self, spec: Any) -> None:
        self.entries.append((spec.name, self.depth, self.context()))
        self._open.append((spec, len(self.entries) - 1, time.monotonic()))

    def leave(self, *, succeeded: bool) -> None:
        spec, index, began = self._open.pop()
        is_minor = (
            self._open
            and package_of(self._open[-1][0].name) == package_of(spec.name)
            and index == len(self.entries) - 1
            and time.monotonic() - began < _WORTH_AN_ENTRY
        )
        if is_minor or not succeeded:  # what a failed import had loaded stays loaded
            self.entries[index:] = [(name, depth - 1, context) for name, depth, context in self.entries[index + 1 :]]

    def is_importing(self, spec: Any) -> bool:
        return bool(self._open) and self._open[-1][0] is spec

    def extend(self, entries: list[Entry]) -> None:
        """Add imports that the warm parent made, as if they had been made here and now."""
        now = self.context()
        self.entries += [(name, self.depth + depth, context if depth else now) for name, depth, context in entries]

    def context(self) -> Context:
        folder = working_folder()
        if (variables.raw_environment(), sys.path, folder, self.patches) != self._state:
            self._state = dict(variables.raw_environment()), list(sys.path), folder, self.patches
            front, back = self._path_edits()
            self._context = self._changed_variables(), front, back, folder, self.patches
        return self._context

    def _changed_variables(self) -> tuple[Variable, ...]:
        now = variables.environment()
        changed = []
        for name in variables.differing(self._env, now):
            if name not in self._unrecorded:
                is_secret = name in now and variables.may_be_secret(name, now[name], self._secrets)
                changed.append((name, digest(self._env.get(name)), ... if is_secret else now.get(name)))
        return tuple(changed)

    def _path_edits(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        path = [str(entry) for entry in sys.path]
        libraries = (index for index, entry in enumerate(path) if entry in self._path and is_installed(entry + os.sep))
        split = next(libraries, len(path))
        front = tuple(entry for entry in path[:split] if entry not in self._path)
        return front, tuple(entry for entry in path[split:] if entry not in self._path)
