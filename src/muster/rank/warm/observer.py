"""Watch one import in the warm parent, and note all that it reads and changes."""

from __future__ import annotations

import atexit
import builtins
import io
import os
import sys
import warnings

from ..import_hook import IMPORTLIB, as_importlib
from ..paths import is_installed, is_standard
from .fork_safety import mapped_binaries
from .namespaces import Namespaces, NewModules, contents, is_in_small_library, is_lazy, is_module, parts_of
from .side_effects import is_reversible
from .trace import package_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    from .preloaded import PreloadedImport

_NOT_FILES = ("/proc/", "/sys/", "/dev/")
_ALWAYS_COMPARED = ("builtins", "sys")


class _StandIn:
    """Takes a builtin's place. Unlike a function, it does not become a method if a class keeps it."""

    def __init__(self, original: Any, replacement: Callable[..., Any]) -> None:
        self.original, self.replacement = original, replacement

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.replacement(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)


class _Arguments(list):  # type: ignore[type-arg]
    """Takes the place of `sys.argv`, and notes whether more than the script's name was looked at."""

    was_read = False

    def __getitem__(self, index: Any) -> Any:
        self.was_read |= index != 0
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[Any]:
        self.was_read = True
        return super().__iter__()

    def __contains__(self, item: object) -> bool:
        self.was_read = True
        return super().__contains__(item)

    def __len__(self) -> int:
        self.was_read = True
        return super().__len__()

    def __bool__(self) -> bool:
        return True


class ImportObserver:
    """Call `begin`, make the import, and call `end`.

    Comparing every attribute of every library would take longer than the imports. So an import is checked only against
    the packages that it names, and closely only if it `may_patch` one.
    """

    def __init__(self) -> None:
        self.imports: list[PreloadedImport] = []
        self._current: PreloadedImport | None = None
        self._new_modules = NewModules()
        self._imported: set[str] = set()  # the packages that it named, whether or not they were loaded already
        self._replaced: list[tuple[Any, str, Any, Any]] = []
        self._originals: dict[int, Any] = {}
        self._small_libraries: set[str] = set()
        self._small_parts = Namespaces()
        # Of large libraries: the modules that gain attributes as others are imported, and all the rest.
        self._packages, self._other_parts = Namespaces(), Namespaces()
        self._uncopied: dict[str, dict[str, Any]] = {}  # by package, the modules that `_other_parts` still lacks
        self._copies_are_current: set[str] = set()
        self.looked_for_patches = False
        self._binaries = mapped_binaries()
        self._arguments = _Arguments()
        self._watch({name: module for name, module in sys.modules.items() if not name.startswith("_muster_rank")})

    def begin(self, preloaded: PreloadedImport, *, may_patch: bool) -> None:
        self.looked_for_patches = may_patch
        self._new_modules.take()
        self._current, self._imported = preloaded, set()
        for package in (*_ALWAYS_COMPARED, package_of(preloaded.name)):
            self._note_package(package)
        self._arguments = _Arguments(sys.argv)
        self._replace(sys, "argv", self._arguments)
        self._replace(builtins, "__import__", self._noting_imports(builtins.__import__))
        self._replace(IMPORTLIB, "_gcd_import", self._noting_imports(IMPORTLIB._gcd_import))
        opener = _StandIn(open, self._noting_files(open))
        self._replace(builtins, "open", opener)
        self._replace(io, "open", opener)
        self._replace(atexit, "register", _StandIn(atexit.register, self._deferring(atexit.register)))
        self._replace(warnings, "_showwarnmsg_impl", self._keeping_warnings(vars(warnings)["_showwarnmsg_impl"]))
        sys.meta_path.append(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        """As the last finder, this is asked only for modules that do not exist."""
        if self._current and path is None:
            self._current.not_found.add(name)

    def end(self) -> None:
        preloaded, self._current = self._current, None
        assert preloaded
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
        if self._arguments.was_read:
            preloaded.arguments_read = self._arguments[1:]
        while self._replaced:
            owner, name, original, replacement = self._replaced.pop()
            if getattr(owner, name) is replacement:  # else a library has wrapped it, and ours now only passes calls on
                setattr(owner, name, original)
        loaded = self._new_modules.take()
        preloaded.not_found = {name for name in preloaded.not_found if name not in sys.modules}
        preloaded.effects.finish()
        preloaded.binaries += self.new_binaries()
        self._collect_modules(preloaded, loaded)
        self._collect_changes(preloaded)
        self._watch(loaded)
        preloaded.is_repeatable = not preloaded.binaries and preloaded.packages <= self._small_libraries
        if preloaded.modules:
            self.imports.append(preloaded)

    def new_binaries(self) -> list[str]:
        """Return the shared libraries loaded since the last call, other than Python's and the system's."""
        before, self._binaries = self._binaries, mapped_binaries()
        system = ("/lib/", "/lib64/", "/usr/lib/", "/usr/lib64/")
        new = (path for path in self._binaries - before if not is_standard(path))
        return sorted(path for path in new if is_installed(path) or "omp" in path or not path.startswith(system))

    def _collect_modules(self, preloaded: PreloadedImport, loaded: dict[str, Any]) -> None:
        for name, module in loaded.items():
            namespace = contents(module) if is_module(module) else {}
            if not self._originals.keys().isdisjoint(map(id, namespace.values())):  # as after `from io import open`
                stand_ins = [key for key, value in namespace.items() if id(value) in self._originals]
                namespace.update({key: self._originals[id(namespace[key])][1] for key in stand_ins})
            if not _is_standard_module(name):
                preloaded.modules[name] = module
                preloaded.packages.add(package_of(name))
                if isinstance(namespace.get("__file__"), str):
                    preloaded.files[name] = namespace["__file__"]

    def _collect_changes(self, preloaded: PreloadedImport) -> None:
        changes = self._packages.changes(self._imported, only_resized=not self.looked_for_patches)
        if self.looked_for_patches:
            changes += self._other_parts.changes(self._imported)
        changes = [change for change in changes if is_reversible(change, preloaded.modules)]
        changes += self._small_parts.changes(self._imported)
        preloaded.effects.changes += changes
        changed = {(id(change.owner), change.key) for change in changes if change.key}
        packages = self._imported | preloaded.packages
        preloaded.needs = [
            earlier
            for earlier in self.imports
            if not packages.isdisjoint(earlier.packages)
            or (changed and any((id(change.owner), change.key) in changed for change in earlier.effects.changes))
        ]

    def _watch(self, modules: dict[str, Any]) -> None:
        for name, module in modules.items():
            if not is_module(module):
                continue
            if is_in_small_library(name, module):
                self._small_libraries.add(package_of(name))
                self._small_parts.watch(package_of(name), parts_of(name, module, with_data=True))
            else:
                if "__path__" in contents(module) or is_lazy(module):
                    self._packages.watch(package_of(name), [module])
                self._uncopied.setdefault(package_of(name), {})[name] = module

    def _note_package(self, package: str) -> None:
        """Call before the import can have changed this package."""
        self._imported.add(package)
        if not self.looked_for_patches:
            self._copies_are_current.discard(package)
            return
        if package not in self._copies_are_current:
            self._copies_are_current.add(package)
            self._packages.changes([package])
            self._other_parts.changes([package])
        for name, module in self._uncopied.pop(package, {}).items():
            parts = parts_of(name, module, with_data=False)
            self._other_parts.watch(package, parts[1:] if self._packages.watches(module) else parts)

    def _replace(self, owner: Any, name: str, replacement: Any) -> None:
        self._replaced.append((owner, name, getattr(owner, name), replacement))
        self._originals[id(replacement)] = replacement, getattr(owner, name)
        setattr(owner, name, replacement)

    def _noting_imports(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @as_importlib
        def noting(name: str, *args: Any, **kwargs: Any) -> Any:
            if self._current and name.partition(".")[0] not in self._imported:
                self._note_package(package_of(name))
            return original(name, *args, **kwargs)

        return noting

    def _noting_files(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def noting(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            if self._current and isinstance(file, (str, os.PathLike)) and "r" in str(mode):
                path = os.fsdecode(file)
                is_code = is_installed(path) and path.endswith((".py", "METADATA", "RECORD", ".txt"))
                if not path.startswith(_NOT_FILES) and not is_code:
                    self._current.files_read[path] = ()
            return original(file, mode, *args, **kwargs)

        return noting

    def _deferring(self, register: Callable[..., Any]) -> Callable[..., Any]:
        def deferring(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not self._current or is_standard(sys._getframe(2).f_code.co_filename):
                return register(function, *args, **kwargs)
            self._current.effects.exit_handlers.append((function, args, kwargs))
            return function

        return deferring

    def _keeping_warnings(self, show: Callable[[Any], object]) -> Callable[[Any], None]:
        def keeping(warning: Any) -> None:
            if self._current:
                self._current.effects.warnings.append((warning.message, warning.filename, warning.lineno))
            else:
                show(warning)

        return keeping


def _is_standard_module(name: str) -> bool:
    package = package_of(name)
    file = contents(sys.modules.get(package)).get("__file__")
    is_alias = package in ("__mp_main__", "_muster_rank")
    return is_alias or package in sys.builtin_module_names or (isinstance(file, str) and is_standard(file))
