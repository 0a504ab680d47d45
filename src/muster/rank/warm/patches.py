"""Detect the script's monkey patches to libraries between its imports, since a later import may depend on one."""

from __future__ import annotations

import sys

from . import source_search
from .namespaces import (
    NamespaceSnapshots,
    NewModules,
    is_class,
    is_in_small_library,
    is_module,
    namespace_of,
    watchable_parts,
)
from .trace import package_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .source_search import Patch

_CHECKED_ELSEWHERE = (("sys", "path"), ("sys", "argv"), ("sys", "stdout"), ("sys", "stderr"))


class PatchDetector:
    """Watches the attributes that the script's source assigns to, the small libraries that it imports, and stubs.

    A stub is an object that the script puts into `sys.modules` itself. Comparing all of torch at each import would be
    slow, and would make each rank copy the memory that it shares with the others.
    """

    def __init__(self) -> None:
        self._patches: dict[Patch, None] = {}
        self._owner_names: set[str] = set()
        self._attribute_names: set[str] = set()
        self._named_packages: set[str] = set()
        self._assigned_to = NamespaceSnapshots()
        self._small_libraries = NamespaceSnapshots()
        self._libraries: dict[str, dict[str, Any]] = {}  # each package's modules
        self._user_modules: set[str] = {"__main__", "__mp_main__"}
        self._new_modules = NewModules()
        self._add_libraries(dict(sys.modules))

    def add_user_module(self, name: str, text: str, imported: set[str]) -> None:
        """Watch what a module of the user's may patch, before that module runs.

        `imported` are the packages it imports.
        """
        self._user_modules.add(name)
        writes = source_search.attribute_writes(text)
        self._attribute_names.update(names[-1] for names in writes)
        if new_owners := {names[-2] for names in writes} - self._owner_names:
            self._owner_names |= new_owners
            for package in self._named_packages:
                self._watch_owners(self._libraries.get(package, {}), new_owners)
        self.add_named_packages(imported)

    def add_named_packages(self, packages: set[str]) -> None:
        """Watch libraries that the script imports itself, and so can reach."""
        for package in packages - self._named_packages:
            self._named_packages.add(package)
            self._watch(self._libraries.get(package, {}))

    def add_standard_module(self, name: str) -> None:
        """Start tracking a module of the standard library that the script has just imported."""
        self._add_libraries({name: sys.modules.get(name)})

    def after_import(self, *, was_trusted: bool) -> None:
        """Watch the modules that an import loaded. Its own changes count as patches only if it cannot be preloaded."""
        if was_trusted:
            self._assigned_to.changes()
            self._small_libraries.changes()
        self._add_libraries(self._new_modules.take())

    def patches(self, *, with_stubs: bool) -> tuple[Patch, ...]:
        """Return every patch made so far.

        Pass `with_stubs=False` in the middle of an import, when a stub cannot be told from a module that is loading.
        """
        for change in self._assigned_to.changes():
            if change.key in self._attribute_names and (change.package, change.key) not in _CHECKED_ELSEWHERE:
                self._patches[change.package, change.key] = None
        for change in self._small_libraries.changes():
            self._patches[change.package, change.package] = None
        new = self._new_modules.take() if with_stubs else {}
        for name, module in new.items():
            is_known = name in self._user_modules or name in self._libraries.get(package_of(name), ())
            if not is_known and getattr(namespace_of(module).get("__spec__"), "name", None) != name:
                self._patches["", name] = None
        self._add_libraries(new)
        default_dtype = namespace_of(sys.modules.get("torch")).get("get_default_dtype")
        if default_dtype and str(default_dtype()) != "torch.float32":
            self._patches["torch", "torch"] = None
        return tuple(self._patches)

    def _add_libraries(self, modules: dict[str, Any]) -> None:
        added = {name: each for name, each in modules.items() if is_module(each) and name not in self._user_modules}
        for name, module in added.items():
            self._libraries.setdefault(package_of(name), {})[name] = module
        self._watch({name: module for name, module in added.items() if package_of(name) in self._named_packages})

    def _watch(self, modules: dict[str, Any]) -> None:
        self._watch_owners(modules, self._owner_names)
        for name, module in modules.items():
            if is_in_small_library(name, module):
                self._small_libraries.watch(package_of(name), watchable_parts(name, module, with_data=True))

    def _watch_owners(self, modules: dict[str, Any], names: set[str]) -> None:
        """Watch the modules and classes in `modules` that have one of these names."""
        for name, module in modules.items() if names else ():
            if name.rpartition(".")[2] in names:
                self._assigned_to.watch(package_of(name), [module])
            namespace = object.__getattribute__(module, "__dict__")
            for each in namespace.keys() & names:
                value = namespace[each]
                if is_class(value):
                    self._assigned_to.watch(package_of(str(namespace_of(value).get("__module__", name))), [value])
                elif (
                    is_module(value) and namespace_of(value).get("__name__") not in self._user_modules
                ):  # as `sys` in `os`
                    self._assigned_to.watch(package_of(str(namespace_of(value).get("__name__"))), [value])
