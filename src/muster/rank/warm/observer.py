"""Observe one import in the warm parent, and record everything that it reads and changes."""

from __future__ import annotations

import atexit
import builtins
import io
import os
import sys
import warnings
from importlib.machinery import PathFinder

from ..import_hooks import IMPORTLIB, as_importlib
from ..paths import is_installed, is_standard
from .fork_safety import mapped_binaries
from .namespaces import (
    NamespaceSnapshots,
    NewModules,
    is_in_small_library,
    is_lazy,
    is_module,
    namespace_of,
    watchable_parts,
)
from .side_effects import is_reversible
from .trace import package_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    from .preloaded_import import PreloadedImport

_NOT_FILES = ("/proc/", "/sys/", "/dev/")
_ALWAYS_COMPARED = ("builtins", "sys")


class _BuiltinProxy:
    """Replaces a built-in function. Unlike a plain function, it does not become a method when stored in a class."""

    def __init__(self, original: Any, replacement: Callable[..., Any]) -> None:
        self.original, self.replacement = original, replacement

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.replacement(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)


class _TrackedArgv(list):  # type: ignore[type-arg]
    """Replaces `sys.argv`, and records whether anything but the script's name was read."""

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
    """Fills in a `PreloadedImport`. Call `begin`, make the import, and call `end`.

    Comparing every attribute of every library would take longer than the imports themselves. So an import is compared
    only against the packages that it imports, and in full only if it `may_patch` one of them.
    """

    def __init__(self) -> None:
        self.imports: list[PreloadedImport] = []
        self._current: PreloadedImport | None = None
        self._new_modules = NewModules()
        self._imported: set[str] = set()  # the packages that the current import imports, even if already loaded
        self._replaced: list[tuple[Any, str, Any, Any]] = []
        self._originals: dict[int, Any] = {}
        self._small_libraries: set[str] = set()
        self._small_parts = NamespaceSnapshots()
        # For large libraries: the packages, which gain attributes as submodules are imported, and everything else.
        self._packages, self._other_parts = NamespaceSnapshots(), NamespaceSnapshots()
        self._uncopied: dict[str, dict[str, Any]] = {}  # by package, the modules that `_other_parts` still lacks
        self._copies_are_current: set[str] = set()
        self.checks_for_patches = False
        self._binaries = mapped_binaries()
        self._argv = _TrackedArgv()
        self._watch({name: module for name, module in sys.modules.items() if not name.startswith("_muster_rank")})

    def begin(self, preloaded: PreloadedImport, *, may_patch: bool) -> None:
        """Start observing, by wrapping the functions through which an import reads or changes its surroundings."""
        self.checks_for_patches = may_patch
        self._new_modules.take()
        self._current, self._imported = preloaded, set()
        for package in (*_ALWAYS_COMPARED, package_of(preloaded.name)):
            self._snapshot_package(package)
        self._argv = _TrackedArgv(sys.argv)
        self._replace(sys, "argv", self._argv)
        self._replace(builtins, "__import__", self._wrap_import(builtins.__import__))
        self._replace(IMPORTLIB, "_gcd_import", self._wrap_import(IMPORTLIB._gcd_import))
        opener = _BuiltinProxy(open, self._wrap_open(open))
        self._replace(builtins, "open", opener)
        self._replace(io, "open", opener)
        self._replace(atexit, "register", _BuiltinProxy(atexit.register, self._wrap_atexit_register(atexit.register)))
        self._replace(warnings, "_showwarnmsg_impl", self._wrap_show_warning(vars(warnings)["_showwarnmsg_impl"]))
        sys.meta_path.append(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        """Record a module that does not exist. As the last finder on `sys.meta_path`, this is asked about no others."""
        if self._current and path is None:
            self._current.not_found.add(name)

    def end(self) -> None:
        """Stop observing, restore the wrapped functions, and complete the record of the import."""
        preloaded, self._current = self._current, None
        assert preloaded
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
        if self._argv.was_read:
            preloaded.arguments_read = self._argv[1:]
        while self._replaced:
            owner, name, original, replacement = self._replaced.pop()
            # Otherwise a library has wrapped the wrapper, which now only forwards calls.
            if getattr(owner, name) is replacement:
                setattr(owner, name, original)
        loaded = self._new_modules.take()
        preloaded.not_found = {name for name in preloaded.not_found if name not in sys.modules}
        preloaded.effects.finish()
        preloaded.binaries += self.new_binaries()
        self._collect_modules(preloaded, loaded)
        self._collect_changes(preloaded)
        self._watch(loaded)
        preloaded.can_reimport = not preloaded.binaries and preloaded.packages <= self._small_libraries
        if preloaded.modules:
            self.imports.append(preloaded)

    def new_binaries(self) -> list[str]:
        """Return the shared libraries loaded since the last call, other than Python's and the system's."""
        before, self._binaries = self._binaries, mapped_binaries()
        system = ("/lib/", "/lib64/", "/usr/lib/", "/usr/lib64/")
        new = (path for path in self._binaries - before if not is_standard(path))
        return sorted(path for path in new if is_installed(path) or "omp" in path or not path.startswith(system))

    def _collect_modules(self, preloaded: PreloadedImport, loaded: dict[str, Any]) -> None:
        """Record the modules that the import loaded, and restore any wrapped function that they kept a reference to."""
        for name, module in loaded.items():
            namespace = namespace_of(module) if is_module(module) else {}
            if not self._originals.keys().isdisjoint(map(id, namespace.values())):  # as after `from io import open`
                proxy_keys = [key for key, value in namespace.items() if id(value) in self._originals]
                namespace.update({key: self._originals[id(namespace[key])][1] for key in proxy_keys})
            if not _is_standard_module(name):
                preloaded.modules[name] = module
                preloaded.packages.add(package_of(name))
                if isinstance(namespace.get("__file__"), str):
                    preloaded.files[name] = namespace["__file__"]
        name = package_of(preloaded.name)
        spec = PathFinder.find_spec(name, preloaded.effects.path.old) if name in preloaded.files else None
        if spec and spec.origin and spec.origin != preloaded.files[name]:
            preloaded.shims[name] = spec.origin

    def _collect_changes(self, preloaded: PreloadedImport) -> None:
        """Record what the import changed in other libraries, and which earlier imports it depends on."""
        changes = self._packages.changes(self._imported, only_resized=not self.checks_for_patches)
        if self.checks_for_patches:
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
                self._small_parts.watch(package_of(name), watchable_parts(name, module, with_data=True))
            else:
                if "__path__" in namespace_of(module) or is_lazy(module):
                    self._packages.watch(package_of(name), [module])
                self._uncopied.setdefault(package_of(name), {})[name] = module

    def _snapshot_package(self, package: str) -> None:
        """Bring the copies of a package's namespaces up to date, before the import can change that package."""
        self._imported.add(package)
        if not self.checks_for_patches:
            self._copies_are_current.discard(package)
            return
        if package not in self._copies_are_current:
            self._copies_are_current.add(package)
            self._packages.changes([package])
            self._other_parts.changes([package])
        for name, module in self._uncopied.pop(package, {}).items():
            parts = watchable_parts(name, module, with_data=False)
            self._other_parts.watch(package, parts[1:] if self._packages.watches(module) else parts)

    def _replace(self, owner: Any, name: str, replacement: Any) -> None:
        self._replaced.append((owner, name, getattr(owner, name), replacement))
        self._originals[id(replacement)] = replacement, getattr(owner, name)
        setattr(owner, name, replacement)

    def _wrap_import(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @as_importlib
        def wrapper(name: str, *args: Any, **kwargs: Any) -> Any:
            if self._current and name.partition(".")[0] not in self._imported:
                self._snapshot_package(package_of(name))
            return original(name, *args, **kwargs)

        return wrapper

    def _wrap_open(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            if self._current and isinstance(file, (str, os.PathLike)) and "r" in str(mode):
                path = os.fsdecode(file)
                is_code = is_installed(path) and path.endswith((".py", "METADATA", "RECORD", ".txt"))
                if not path.startswith(_NOT_FILES) and not is_code:
                    self._current.files_read[path] = ()
            return original(file, mode, *args, **kwargs)

        return wrapper

    def _wrap_atexit_register(self, register: Callable[..., Any]) -> Callable[..., Any]:
        """Hold back a library's exit handlers, so that they are registered only in ranks that import the library."""

        def wrapper(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not self._current or is_standard(sys._getframe(2).f_code.co_filename):
                return register(function, *args, **kwargs)
            self._current.effects.exit_handlers.append((function, args, kwargs))
            return function

        return wrapper

    def _wrap_show_warning(self, show: Callable[[Any], object]) -> Callable[[Any], None]:
        """Hold back warnings, so that each rank shows them when it imports the library."""

        def wrapper(warning: Any) -> None:
            if self._current:
                self._current.effects.warnings.append((warning.message, warning.filename, warning.lineno))
            else:
                show(warning)

        return wrapper


def _is_standard_module(name: str) -> bool:
    package = package_of(name)
    file = namespace_of(sys.modules.get(package)).get("__file__")
    is_alias = package in ("__mp_main__", "_muster_rank")
    return is_alias or package in sys.builtin_module_names or (isinstance(file, str) and is_standard(file))
