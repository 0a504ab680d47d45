"""Record which libraries a process imports, in order, and the context in which each import began."""

from __future__ import annotations

import os
import sys
import time
import zlib

from ..paths import is_installed, location_of_path
from . import env_vars

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any, Final

    from .source_search import Patch

    # An environment variable that has changed since the process began: (name, digest of its first value, current
    # value). The value is None if the variable was removed, and `...` if it may be a secret and must not be stored.
    EnvChange = tuple[str, int, Any]
    # What the script had changed when an import began: (environment variables, entries put before `sys.path`, entries
    # put after it, working directory, patches).
    Context = tuple[tuple[EnvChange, ...], tuple[str, ...], tuple[str, ...], str, tuple[Patch, ...]]
    # One import: (module, how many library imports enclose it, context). The imports nested in it follow it.
    TraceEntry = tuple[str, int, Context]

# Positions in a Context.
ENV_CHANGES: Final = 0
PATCHES: Final = 4

_MIN_SECONDS_FOR_ENTRY = 0.02  # a quicker module is recorded only if it is the first of its package


def location_of(spec: Any) -> str:
    """Return whose module a spec describes: "standard", "installed" or "user". An editable checkout is the user's."""
    if spec.has_location:
        path = spec.origin
    elif spec.origin in ("built-in", "frozen"):
        return "standard"
    else:  # a namespace package, or a module that a library creates at run time
        path = next((folder + os.sep for folder in spec.submodule_search_locations or ()), None)
    if path is None:
        parent = getattr(sys.modules.get(spec.name.partition(".")[0]), "__spec__", None)
        return location_of(parent) if parent and parent.name != spec.name else "standard"
    return location_of_path(path)


def package_of(module: str) -> str:
    return module.partition(".")[0]


def digest(text: str | None) -> int:
    return -1 if text is None else zlib.crc32(os.fsencode(text))


def working_directory() -> str:
    """Return the working directory, or "" if it has been deleted."""
    try:
        return os.getcwd()
    except OSError:
        return ""


class ImportTrace:
    """The tree of library imports in one process. Contexts are relative to the given environment and `sys.path`."""

    def __init__(self, env: dict[str, str], path: list[str], unrecorded: Iterable[str], secrets: list[str]) -> None:
        self.entries: list[TraceEntry] = []
        self.patches: tuple[Patch, ...] = ()
        self._env, self._path = env, path
        self._unrecorded, self._secrets = set(unrecorded), secrets
        # The spec, entry index and start time of each unfinished import.
        self._in_progress: list[tuple[Any, int, float]] = []
        self._state: object = None
        self._context: Context = ((), (), (), "", ())

    @property
    def stack(self) -> list[Any]:
        """The specs of the library modules that are being imported, outermost first."""
        return [spec for spec, _, _ in self._in_progress]

    @property
    def depth(self) -> int:
        return len(self._in_progress)

    def enter(self, spec: Any) -> None:
        """Record that a module starts to load."""
        self.entries.append((spec.name, self.depth, self.context()))
        self._in_progress.append((spec, len(self.entries) - 1, time.monotonic()))

    def leave(self, *, succeeded: bool) -> None:
        """Record that the innermost module has finished loading.

        Drop its entry if it failed or is a quick submodule.
        """
        spec, index, start_time = self._in_progress.pop()
        is_minor = (
            self._in_progress
            and package_of(self._in_progress[-1][0].name) == package_of(spec.name)
            and index == len(self.entries) - 1
            and time.monotonic() - start_time < _MIN_SECONDS_FOR_ENTRY
        )
        if is_minor or not succeeded:  # what a failed import had loaded stays loaded
            self.entries[index:] = [(name, depth - 1, context) for name, depth, context in self.entries[index + 1 :]]

    def is_importing(self, spec: Any) -> bool:
        return bool(self._in_progress) and self._in_progress[-1][0] is spec

    def extend(self, entries: list[TraceEntry]) -> None:
        """Add imports that the warm parent made, as if they had been made here and now."""
        now = self.context()
        self.entries += [(name, self.depth + depth, context if depth else now) for name, depth, context in entries]

    def context(self) -> Context:
        """Return the current context. It is rebuilt only when something has changed."""
        folder = working_directory()
        if (env_vars.raw_environment(), sys.path, folder, self.patches) != self._state:
            self._state = dict(env_vars.raw_environment()), list(sys.path), folder, self.patches
            front, back = self._path_edits()
            self._context = self._env_changes(), front, back, folder, self.patches
        return self._context

    def _env_changes(self) -> tuple[EnvChange, ...]:
        now = env_vars.environment()
        changed = []
        for name in env_vars.differing(self._env, now):
            if name not in self._unrecorded:
                is_secret = name in now and env_vars.may_be_secret(name, now[name], self._secrets)
                changed.append((name, digest(self._env.get(name)), ... if is_secret else now.get(name)))
        return tuple(changed)

    def _path_edits(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Return the entries that the script has added to `sys.path`: those before the libraries, and those after."""
        path = [str(entry) for entry in sys.path]
        libraries = (index for index, entry in enumerate(path) if entry in self._path and is_installed(entry + os.sep))
        split = next(libraries, len(path))
        front = tuple(entry for entry in path[:split] if entry not in self._path)
        return front, tuple(entry for entry in path[split:] if entry not in self._path)
