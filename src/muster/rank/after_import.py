"""Calls a function on a module as soon as that module has been imported, without importing it."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def call(name: str, patch: Callable[[Any], object]) -> None:
    """Call `patch` with the module now if it is loaded, and after each import of it from now on."""
    finder = next((each for each in sys.meta_path if isinstance(each, _Finder)), None)
    if finder is None:
        finder = _Finder()
        sys.meta_path.insert(0, finder)
    finder.patches[name] = patch
    if name in sys.modules:
        patch(sys.modules[name])


def find_with_others(asker: object, name: str, path: Any, target: Any) -> Any:
    """Return the spec that the other finders give for a module."""
    others = (each for each in sys.meta_path if each is not asker and hasattr(each, "find_spec"))
    return next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)


class _Finder:
    def __init__(self) -> None:
        self.patches: dict[str, Callable[[Any], object]] = {}
        self._finding: set[str] = set()  # another finder of this kind may ask this one in turn

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.patches or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = find_with_others(self, name, path, target)
        finally:
            self._finding.discard(name)
        if spec and spec.loader:
            spec.loader = _PatchingLoader(spec.loader, self.patches[name])
        return spec


class _PatchingLoader:
    """Loads a module as its own loader does, and then patches it."""

    def __init__(self, loader: Any, patch: Callable[[Any], object]) -> None:
        self._loader, self._patch = loader, patch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._patch(module)
