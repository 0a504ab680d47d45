"""Detect assignments to the attributes of modules and classes, by comparing their namespaces with earlier copies."""

from __future__ import annotations

import itertools
import operator
import sys

from ..paths import is_standard
from .source_search import is_small_library
from .trace import package_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

MISSING = object()
ModuleType = type(sys)


class Change:
    """One assignment to an attribute of `owner`, or to an item if `owner` is a dictionary.

    For a list, `key` is None, and `old` and `new` are copies of the whole list. `MISSING` marks an absent attribute.
    """

    def __init__(self, package: str, owner: Any, key: Any, old: Any, new: Any) -> None:
        self.package, self.owner, self.key, self.old, self.new = package, owner, key, old, new

    @property
    def current(self) -> Any:
        return namespace_of(self.owner).get(self.key, MISSING)

    @property
    def replaces_function(self) -> bool:
        """Whether the change is a monkey patch. A class, a method or a property counts as a function."""
        return all(callable(value) or hasattr(type(value), "__get__") for value in (self.old, self.new))

    def assign(self, value: Any) -> None:
        """Undo the change if `value` is `self.old`, or redo it if `value` is `self.new`."""
        if self.key is None:
            self._assign_items(value)
        elif not is_class(self.owner):
            if value is MISSING:
                namespace_of(self.owner).pop(self.key, None)
            else:
                namespace_of(self.owner)[self.key] = value
        elif value is not MISSING:
            setattr(self.owner, self.key, value)
        elif self.key in vars(self.owner):
            delattr(self.owner, self.key)

    def _assign_items(self, value: list[Any]) -> None:
        """Add or remove the items that the change added. Whatever else has been put in the list stays."""
        known = set(map(_identity, self.old))
        added = [item for item in self.new if _identity(item) not in known]
        if value is self.old:
            self.owner[:] = [item for item in self.owner if _identity(item) not in map(_identity, added)]
            return
        first_known = next((index for index, item in enumerate(self.new) if _identity(item) in known), 0)
        self.owner[:0] = added[:first_known]
        self.owner.extend(added[first_known:])


def _identity(item: Any) -> Any:
    return item if type(item) in (str, int) else id(item)


def namespace_of(owner: Any) -> Any:
    """Return an object's own dictionary, without triggering a lazy module or a proxy."""
    if type(owner) in (dict, list):
        return owner
    if is_class(owner):
        return type.__dict__["__dict__"].__get__(owner) or {}  # a built-in type has none until its first use
    try:
        return object.__getattribute__(owner, "__dict__")
    except AttributeError:
        return {}


def is_module(value: Any) -> bool:
    return issubclass(type(value), ModuleType)


def is_lazy(module: Any) -> bool:
    """Return whether a module may import its attributes on first use, as transformers does."""
    return "__getattr__" in namespace_of(module) or hasattr(type(module), "__getattr__")


def is_class(value: Any) -> bool:
    return issubclass(type(value), type)


def is_in_small_library(name: str, module: Any) -> bool:
    """Return whether a module belongs to an installed library of a few files of pure Python."""
    file = namespace_of(module).get("__file__")
    return isinstance(file, str) and not is_standard(file) and is_small_library(file, package_of(name))


def watchable_parts(name: str, module: Any, *, with_data: bool) -> list[Any]:
    """Return a module and the classes that it defines. `with_data` adds its dictionaries, lists and own objects."""
    parts = [module]
    for key, value in list(namespace_of(module).items()):
        if is_class(value):
            if namespace_of(value).get("__module__") == name:
                parts.append(value)
        elif with_data and not str(key).startswith("__"):
            is_own_object = namespace_of(type(value)).get("__module__") == name
            if is_own_object or (type(value) in (dict, list) and value is not sys.modules and value is not sys.path):
                parts.append(value)
    return parts


class NewModules:
    """Finds the modules that have been added to `sys.modules`, usually without scanning all of it."""

    def __init__(self) -> None:
        self._known = set(sys.modules)

    def take(self) -> dict[str, Any]:
        """Return the modules added since the last call, oldest first."""
        names = list(sys.modules)
        added = len(names) - len(self._known)
        new: list[str] = []
        for name in reversed(names):
            if name not in self._known:
                new.append(name)
            elif len(new) >= added:
                break
        if len(new) != added:  # some were removed
            new = [name for name in reversed(names) if name not in self._known]
            self._known.intersection_update(names)
        self._known.update(new)
        return {name: sys.modules.get(name) for name in reversed(new)}


class NamespaceSnapshots:
    """Modules, classes and containers, each with a copy of its contents. They are grouped by top-level package."""

    def __init__(self) -> None:
        # For each package: the owners, their live namespaces, and the copies.
        self._groups: dict[str, tuple[list[Any], list[Any], list[Any]]] = {}
        self._watched: set[int] = set()

    def watch(self, package: str, owners: Iterable[Any]) -> None:
        """Take a copy of each owner's contents, unless that owner is already watched."""
        known, current, copies = self._groups.setdefault(package, ([], [], []))
        for owner in owners:
            if id(owner) not in self._watched:
                self._watched.add(id(owner))
                known.append(owner)
                current.append(namespace_of(owner))
                copies.append(current[-1].copy())

    def watches(self, owner: Any) -> bool:
        return id(owner) in self._watched

    def changes(self, packages: Iterable[str] | None = None, *, only_resized: bool = False) -> list[Change]:
        """Return what has changed since the last call. `only_resized` is quicker, and misses replacements."""
        found: list[Change] = []
        for package in sorted(self._groups if packages is None else self._groups.keys() & packages):
            owners, current, copies = self._groups[package]
            if only_resized:
                suspects = list(map(operator.ne, map(len, current), map(len, copies)))
            else:
                suspects = list(map(_may_differ, current, copies))
            for index in itertools.compress(itertools.count(), suspects):
                old, copies[index] = copies[index], current[index].copy()
                found += _differences(package, owners[index], old, copies[index])
        return found


def _differences(package: str, owner: Any, old: Any, new: Any) -> list[Change]:
    if type(owner) is list:
        return [Change(package, owner, None, old, new)]
    return [
        Change(package, owner, key, old.get(key, MISSING), new.get(key, MISSING))
        for key in [*new, *(key for key in old if key not in new)]
        if old.get(key, MISSING) is not new.get(key, MISSING) and key not in (None, "__warningregistry__")
    ]


def _may_differ(current: Any, copy: Any) -> bool:
    try:
        return bool(current != copy)
    except Exception:  # arrays and tensors do not compare to one truth value
        return True
