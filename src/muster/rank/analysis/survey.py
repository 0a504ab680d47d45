"""Find every module of the user's that a program may import, whether or not that `import` would run."""

from __future__ import annotations

import ast
import time

from .modules import Finder, Module, Unreadable, imports_in, inner_statements, live_branches
from .start_up import IN_FUNCTION, IN_TRY, catches_import_errors

_LONGEST = 15.0  # seconds by the clock, for a slow file server


class Survey:
    def __init__(self, finder: Finder, roots: list[Module | None], cpu_seconds: float) -> None:
        self.modules = [module for module in roots if module and module.home == "user"]
        self.libraries: dict[str, Module] = {}
        self.imports: list[tuple[Module, int, str, str]] = []  # the importer, its line, the module, and its guard
        self.is_complete = True
        self._finder = finder
        self._seen = {module.name for module in self.modules}
        budget, deadline = time.process_time() + cpu_seconds, time.monotonic() + _LONGEST
        for module in self.modules:  # it grows as we go
            if time.process_time() > budget or time.monotonic() > deadline:
                self.is_complete = False
                break
            try:
                self._read(module, module.tree().body, IN_FUNCTION)
            except Unreadable:
                continue

    def _read(self, module: Module, body: list[ast.stmt], guard: str) -> None:
        for node in body:
            for name, members in imports_in(module, node):
                self.imports.append((module, node.lineno, name, guard))
                self._follow(name, members)
            inner = live_branches(module, node) if isinstance(node, ast.If) else inner_statements(node)
            self._read(module, inner, IN_TRY if inner and catches_import_errors(node) else guard)

    def _follow(self, name: str, members: list[str]) -> None:
        top = self._finder.find(name.partition(".")[0])
        if top and top.home == "installed":
            self.libraries[top.name] = top
        elif top and top.home == "user":
            submodules = (self._finder.find(f"{name}.{member}") for member in members)
            for module in [*self._finder.chain(name), *submodules]:
                if module and module.name not in self._seen:
                    self._seen.add(module.name)
                    self.modules.append(module)
