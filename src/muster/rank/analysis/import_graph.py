"""Find every module that the user's code may import, whether or not each `import` statement would run."""

from __future__ import annotations

import ast
import time

from .modules import Module, ModuleFinder, UnreadableModule, imports_in, inner_statements, live_branches
from .startup import IN_FUNCTION, IN_TRY, catches_import_errors

_MAX_WALL_SECONDS = 15.0  # a limit beside the one on CPU time, for a slow file server


class ImportGraph:
    """The user's modules that are reachable from a program, and the installed libraries that they import.

    `is_complete` is False if the time ran out before every module was read.
    """

    def __init__(self, finder: ModuleFinder, roots: list[Module | None], cpu_seconds: float) -> None:
        self.modules = [module for module in roots if module and module.location == "user"]
        self.libraries: dict[str, Module] = {}
        self.imports: list[tuple[Module, int, str, str]] = []  # the importer, its line, the module, and its guard
        self.is_complete = True
        self._finder = finder
        self._seen = {module.name for module in self.modules}
        budget, deadline = time.process_time() + cpu_seconds, time.monotonic() + _MAX_WALL_SECONDS
        for module in self.modules:  # the list grows during the loop
            if time.process_time() > budget or time.monotonic() > deadline:
                self.is_complete = False
                break
            try:
                self._read(module, module.tree().body, IN_FUNCTION)
            except UnreadableModule:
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
        if top and top.location == "installed":
            self.libraries[top.name] = top
        elif top and top.location == "user":
            submodules = (self._finder.find(f"{name}.{member}") for member in members)
            for module in [*self._finder.chain(name), *submodules]:
                if module and module.name not in self._seen:
                    self._seen.add(module.name)
                    self.modules.append(module)
