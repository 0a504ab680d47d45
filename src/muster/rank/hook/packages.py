"""Finds the versions of the packages that this process has imported, for the run's record. It imports nothing."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_INSTALLED = ("site-packages", "dist-packages")
_MOST_PER_REPORT = 1000


class ImportedPackages:
    """Reports each package once."""

    def __init__(self) -> None:
        self._module_count = -1
        self._seen: set[str] = set()
        self._directories: dict[str, _Directory] = {}

    def news(self) -> dict[str, Any] | None:
        """Return the fields of an `Imported` event, or None if no package has been imported since the last call."""
        if len(sys.modules) == self._module_count:
            return None
        is_first, self._module_count = self._module_count < 0, len(sys.modules)
        packages = {}
        folders: set[str] = set()
        for name, module in sys.modules.copy().items():
            if "." in name or name.startswith("_") or name in self._seen or not isinstance(module, type(sys)):
                continue
            attributes = object.__getattribute__(module, "__dict__")  # Asking a lazy module would make it load.
            if getattr(attributes.get("__spec__"), "_initializing", False):
                self._module_count = 0  # Its version may not be set yet.
                continue
            self._seen.add(name)
            # A package without an __init__.py has no file, but a list of directories.
            parents = map(os.path.dirname, _namespace_folders(attributes.get("__path__")))
            folders.update(parent for parent in parents if not parent.endswith(_INSTALLED))
            folder = _import_folder(attributes.get("__file__"))
            is_installed = folder.endswith(_INSTALLED)
            if not is_installed and (not folder or folder.startswith(os.path.dirname(os.__file__))):
                continue
            if not is_installed:
                folders.add(folder)
            version = attributes.get("__version__")
            if found := self._distribution(name, folder if is_installed else None):
                packages[found[0]] = found[1]
            elif isinstance(version, str):
                packages[name] = str.__str__(version)[:100]
        if not (is_first or packages or folders):
            return None
        return {
            "python": sys.version.split()[0],
            "executable": sys.executable or "",
            "packages": dict(list(packages.items())[:_MOST_PER_REPORT]),
            "folders": sorted(folders),
        }

    def _distribution(self, module: str, folder: str | None) -> tuple[str, str] | None:
        """Return the name and version under which a module was installed. An editable one lies in no such folder."""
        for each in [folder] if folder else [entry for entry in sys.path if str(entry).endswith(_INSTALLED)]:
            if each not in self._directories:
                self._directories[each] = _Directory(each)
            if found := self._directories[each].find(module, by_contents=folder is not None):
                return found
        return None


class _Directory:
    """The distributions in one site-packages directory, whose versions are in the names of their `.dist-info`."""

    def __init__(self, path: str) -> None:
        self._path = path
        try:
            stems = [name[: -len(".dist-info")] for name in os.listdir(path) if name.endswith(".dist-info")]
        except OSError:
            stems = []
        self._stems = {stem.partition("-")[0].lower(): stem for stem in stems}
        self._by_module: dict[str, str] | None = None

    def find(self, module: str, *, by_contents: bool) -> tuple[str, str] | None:
        """Return the distribution of that name or, with `by_contents`, the one that lists that module."""
        stem = self._stems.get(module.lower()) or (self._listed_modules().get(module) if by_contents else None)
        name, _, version = (stem or "").partition("-")
        return (name.lower().replace("_", "-"), version) if stem else None

    def _listed_modules(self) -> dict[str, str]:
        if self._by_module is None:
            self._by_module = {}
            for stem in self._stems.values():
                try:
                    with open(f"{self._path}/{stem}.dist-info/top_level.txt", "rb", buffering=0) as file:
                        self._by_module.update(dict.fromkeys(os.fsdecode(file.read(1 << 16)).split(), stem))
                except OSError:
                    pass
        return self._by_module


def _namespace_folders(path: Any) -> list[str]:
    """Return a namespace package's directories as they are known now. Iterating over `path` would search again."""
    known = getattr(path, "_path", ()) if type(path).__name__ in ("_NamespacePath", "NamespacePath") else ()
    return [folder for folder in known if isinstance(folder, str) and os.path.isabs(folder)]


def _import_folder(file: object) -> str:
    """Return the entry of `sys.path` in which a top-level module with this file was found."""
    if not isinstance(file, str):
        return ""
    folder, name = os.path.split(file)
    return os.path.dirname(folder) if name.startswith("__init__.") else folder
