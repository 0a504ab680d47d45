"""One import that the warm parent has made, and the test of whether a rank may use it."""

from __future__ import annotations

import os
import sys

from ..paths import display, is_installed
from . import sources, variables
from .side_effects import SideEffects
from .trace import package_of, working_folder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

    from .sources import Patch, Signature
    from .trace import Entry

_CYTHON_SUPPORT = ("_cython_", "cython_runtime")  # whichever compiled library comes first registers these


class PreloadedImport:
    """The modules that one import loaded, other than the standard library's, with all that it read and changed."""

    def __init__(self, name: str, patches: tuple[Patch, ...]) -> None:
        self.name = name
        self.modules: dict[str, Any] = {}
        self.packages: set[str] = set()
        self.files: dict[str, str] = {}  # of each module that has one
        self.trace: list[Entry] = []
        self.needs: list[PreloadedImport] = []  # earlier imports whose modules it may hold
        self.effects = SideEffects()
        self.is_repeatable = False  # importing it a second time in one process does no harm
        self.variables_read: set[str] = set()
        self.scanned_variables = False
        self.binaries: list[str] = []
        self.files_read: dict[str, Signature] = {}
        self.arguments_read: list[str] | None = None
        self.not_found: set[str] = set()
        self.folder = working_folder()
        self.unaffected_by = set(patches)  # the warm parent has looked for these in its source

    def hide(self) -> None:
        self.effects.undo()
        for name in self.modules:
            sys.modules.pop(name, None)

    def reveal(self) -> None:
        sys.modules.update(self.modules)
        self.effects.redo()
        self.effects.follow_streams(self.modules.values())

    def reads(self, name: str) -> bool:
        """Return whether the import may have depended on this environment variable."""
        if name in self.variables_read or variables.native_code_may_read(name, self.binaries):
            return True
        if not self.scanned_variables or variables.is_set_by_launcher(name):
            return False
        # A library that goes through all variables looks for its own, as fsspec does for `FSSPEC_`.
        return self.is_repeatable or name.partition("_")[0].lower() in self.packages

    def context_difference(self, patches: Iterable[Patch], origin: tuple[str, str] | None) -> str | None:
        """Return what the script has set otherwise than was planned, if it could change this import.

        `origin` is one of its modules, and the file at which the rank has just found that.
        """
        for name in variables.differing(self.effects.env_before, variables.environment()):
            if self.reads(name):
                return f"it reads {name}, which now has another value"
        if origin and self.files.get(origin[0], origin[1]) != origin[1]:
            return f"{origin[0]} is now found at {display(origin[1])}"
        if self.is_repeatable and self.folder != working_folder():
            return "the working folder has changed"
        return self._shadowed_module() or self.uses_patch(patches)

    def other_difference(self, first_cpus: set[int]) -> str | None:
        """Return what else could change this import. The next launch could not plan for any of these."""
        has_thread_pool = any("omp" in path or "blas" in path for path in map(os.path.basename, self.binaries))
        if has_thread_pool and "OMP_NUM_THREADS" not in os.environ and os.sched_getaffinity(0) != first_cpus:
            return "sizes its thread pool by the CPU affinity, which the script changes first"
        if self.arguments_read not in (None, sys.argv[1:]):
            return "reads the script's arguments"
        for name in [*self.modules, *self.not_found]:
            if name.startswith(_CYTHON_SUPPORT):
                continue
            if name in sys.modules and sys.modules[name] is not self.modules.get(name):
                return f"imports {name}, which has been put into sys.modules by then"
        if change := self.effects.conflict():
            return f"replaces {sources.describe_patch((change.package, change.key))}, as the script does first"
        return self.changed_file()

    def changed_file(self) -> str | None:
        for path, signature in self.files_read.items():
            if sources.signature(path) != signature:
                return f"reads {display(path)}, which has changed"
        return None

    def _shadowed_module(self) -> str | None:
        """Say which module is no longer found where it was, because `sys.path` or a folder on it has changed."""
        from importlib.machinery import PathFinder

        then, now = self.effects.path.old, [str(entry) for entry in sys.path]
        places = {name: file for name, file in self.files.items() if "." not in name}
        changed = [
            entry for entry in {*then, *now} if (entry in then) != (entry in now) or not is_installed(entry + "/")
        ]
        for name in sorted(module_names_in(changed) & {*places, *self.not_found}):
            spec = PathFinder.find_spec(name, now)
            if (spec and spec.origin) != places.get(name):
                return f"{name} is now {f'found at {display(spec.origin or name)}' if spec else 'not found'}"
        return None

    def uses_patch(self, patches: Iterable[Patch]) -> str | None:
        new = [patch for patch in patches if patch not in self.unaffected_by]
        for name, file in self.files.items() if new else ():
            package = package_of(name)
            is_small = self.is_repeatable or (
                package == package_of(self.name) and sources.is_small_library(file, package)
            )
            if patch := sources.first_patch_used(file, name, new, is_small=is_small):
                return f"the script has changed {sources.describe_patch(patch)}, which {name} uses"
        return None


def module_names_in(folders: Iterable[str]) -> set[str]:
    """Return every name under which something in these folders might be imported."""
    names: set[str] = set()
    for folder in folders:
        try:
            names.update(map(package_of, os.listdir(folder or os.curdir)))
        except OSError:
            continue
    return names
