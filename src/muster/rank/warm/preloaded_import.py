"""The record of one import that the warm parent made, and the checks of whether a rank may use its modules."""

from __future__ import annotations

import os
import sys

from ..paths import display_path, is_installed
from . import env_vars, source_search
from .side_effects import SideEffects
from .trace import package_of, working_directory

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

    from .source_search import Patch, Signature
    from .trace import TraceEntry

_CYTHON_SUPPORT = ("_cython_", "cython_runtime")  # whichever compiled library comes first registers these


class PreloadedImport:
    """The modules that one import loaded, other than the standard library's, with all that it read and changed."""

    def __init__(self, name: str, patches: tuple[Patch, ...]) -> None:
        self.name = name
        self.modules: dict[str, Any] = {}
        self.packages: set[str] = set()
        self.files: dict[str, str] = {}  # the file of each module that has one
        # Where a top-level module is found, if the file there replaces itself with another module, as a shim does.
        self.shims: dict[str, str] = {}
        self.trace: list[TraceEntry] = []
        self.needs: list[PreloadedImport] = []  # earlier imports whose modules it may hold
        self.effects = SideEffects()
        self.can_reimport = False  # importing it a second time in one process does no harm
        self.env_vars_read: set[str] = set()
        self.scanned_env = False
        self.binaries: list[str] = []
        self.files_read: dict[str, Signature] = {}
        self.arguments_read: list[str] | None = None
        self.not_found: set[str] = set()
        self.folder = working_directory()
        self.unaffected_by = set(patches)  # the warm parent has searched the source for these patches, and found no use

    def hide(self) -> None:
        """Make this process look as if the import had not happened."""
        self.effects.undo()
        for name in self.modules:
            sys.modules.pop(name, None)

    def reveal(self) -> None:
        """Put the modules into `sys.modules`, and repeat the import's side effects."""
        sys.modules.update(self.modules)
        self.effects.redo()
        self.effects.redirect_streams(self.modules.values())

    def reads(self, name: str) -> bool:
        """Return whether the import may have depended on this environment variable."""
        if name in self.env_vars_read or env_vars.native_code_may_read(name, self.binaries):
            return True
        if not self.scanned_env or env_vars.is_set_by_launcher(name):
            return False
        # A library that iterates over the environment is looking for its own prefix, as fsspec does for `FSSPEC_`.
        return self.can_reimport or name.partition("_")[0].lower() in self.packages

    def context_difference(self, patches: Iterable[Patch], origin: tuple[str, str] | None) -> str | None:
        """Return how the script's settings differ from the plan's in a way that could change this import, or None.

        `origin` is the name of one of the import's modules, and the file at which the rank has just found that module.
        """
        for name in env_vars.differing(self.effects.env_before, env_vars.environment()):
            if self.reads(name):
                return f"it reads the environment variable {name}, which now has another value"
        if origin and origin[1] not in (self.files.get(origin[0], origin[1]), self.shims.get(origin[0])):
            return f"{origin[0]} is now found at {display_path(origin[1])}"
        if self.can_reimport and self.folder != working_directory():
            return "the working directory has changed"
        return self._shadowed_module() or self.uses_patch(patches)

    def other_difference(self, first_cpus: set[int]) -> str | None:
        """Return any other difference that could change this import. The next launch cannot plan for one of these."""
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
            return f"replaces {source_search.describe_patch((change.package, change.key))}, as the script does first"
        return self.changed_file()

    def changed_file(self) -> str | None:
        """Return a reason if a file that the import read has changed since."""
        for path, signature in self.files_read.items():
            if source_search.signature(path) != signature:
                return f"reads {display_path(path)}, which has changed"
        return None

    def _shadowed_module(self) -> str | None:
        """Return a reason if a module is now found elsewhere, because `sys.path` or a folder on it has changed."""
        from importlib.machinery import PathFinder

        old_path, new_path = self.effects.path.old, [str(entry) for entry in sys.path]
        top_level_files = {name: file for name, file in self.files.items() if "." not in name}
        top_level_files.update(self.shims)
        changed = [
            entry
            for entry in {*old_path, *new_path}
            if (entry in old_path) != (entry in new_path) or not is_installed(entry + "/")
        ]
        for name in sorted(module_names_in(changed) & {*top_level_files, *self.not_found}):
            spec = PathFinder.find_spec(name, new_path)
            if (spec and spec.origin) != top_level_files.get(name):
                return f"{name} is now {f'found at {display_path(spec.origin or name)}' if spec else 'not found'}"
        return None

    def uses_patch(self, patches: Iterable[Patch]) -> str | None:
        """Return a reason if one of the import's modules uses something that the script has patched."""
        new = [patch for patch in patches if patch not in self.unaffected_by]
        for name, file in self.files.items() if new else ():
            package = package_of(name)
            is_small = self.can_reimport or (
                package == package_of(self.name) and source_search.is_small_library(file, package)
            )
            if patch := source_search.first_patch_used(file, name, new, is_small=is_small):
                return f"the script has changed {source_search.describe_patch(patch)}, which {name} uses"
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
