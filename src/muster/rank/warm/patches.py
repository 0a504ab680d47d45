"""Notice what a script changes in libraries between its imports, since a later import may pick that up."""

from __future__ import annotations

import sys

from . import sources
from .namespaces import Namespaces, contents, is_class, is_in_small_library, is_module, parts_of
from .trace import package_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .sources import Patch

_CHECKED_ELSEWHERE = (("sys", "path"), ("sys", "argv"))


class PatchWatch:
    """Watches whatever the script's source assigns to, every part of each small library, and `sys.modules`.

    Comparing all of torch at each import would be slow, and would make each rank copy the memory that it shares.
    """

    def __init__(self) -> None:
        self._patches: dict[Patch, None] = {}
        self._owner_names: set[str] = set()
        self._attribute_names: set[str] = set()
        self._assigned_to = Namespaces()
        self._small_libraries = Namespaces()
        self._libraries: dict[str, object] = dict(sys.modules)
        self._known = {*sys.modules}

    def add_user_module(self, name: str, text: str) -> None:
        """Call before the module runs."""
        self._known.add(name)
        writes = sources.attribute_writes(text)
        self._attribute_names.update(names[-1] for names in writes)
        if new := {names[-2] for names in writes} - self._owner_names:
            self._owner_names |= new
            self._watch_owners(self._libraries, new)

    def add_standard_module(self, name: str) -> None:
        """Call after the script has imported it."""
        self._known.add(name)
        self._libraries[name] = sys.modules.get(name)
        self._watch_owners({name: self._libraries[name]}, self._owner_names)

    def after_import(self, *, was_trusted: bool) -> None:
        """Watch the new modules. What the import itself changed is no patch, unless it cannot be preloaded."""
        if was_trusted:
            self._assigned_to.changes()
            self._small_libraries.changes()
        new: dict[str, object] = {name: sys.modules.get(name) for name in sys.modules.keys() - self._known}
        self._known.update(new)
        self._libraries.update(new)
        self._watch_owners(new, self._owner_names)
        for name, module in new.items():
            if is_module(module) and is_in_small_library(name, module):
                self._small_libraries.watch(package_of(name), parts_of(name, module, with_data=True))

    def patches(self, *, with_stubs: bool) -> tuple[Patch, ...]:
        """Return all that have been made so far. In the middle of an import, stubs cannot be told from its modules."""
        for change in self._assigned_to.changes():
            if change.key in self._attribute_names and (change.package, change.key) not in _CHECKED_ELSEWHERE:
                self._patches[change.package, change.key] = None
        for change in self._small_libraries.changes():
            self._patches[change.package, change.package] = None
        for name in sys.modules.keys() - self._known if with_stubs else ():
            if getattr(contents(sys.modules.get(name)).get("__spec__"), "name", None) != name:
                self._patches["", name] = None
        default_dtype = contents(sys.modules.get("torch")).get("get_default_dtype")
        if default_dtype and str(default_dtype()) != "torch.float32":
            self._patches["torch", "torch"] = None
        return tuple(self._patches)

    def _watch_owners(self, modules: dict[str, object], names: set[str]) -> None:
        for name, module in modules.items() if names else ():
            if not is_module(module) or name == "__main__":
                continue
            if name.rpartition(".")[2] in names:
                self._assigned_to.watch(package_of(name), [module])
            namespace = contents(module)
            for value in (namespace[each] for each in names & namespace.keys()):
                if is_class(value):
                    self._assigned_to.watch(package_of(str(contents(value).get("__module__", name))), [value])
