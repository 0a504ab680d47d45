"""Whether a program's imports will resolve, judged without running any of it.

Only a certain failure may refuse a job. An import is certain when every rank must reach it, and nothing that runs
before it could change how modules are found. So the walk follows the program in order, applies the `sys.path` edits
that it can work out, and from the first thing that it cannot see through, it only warns.
"""

from __future__ import annotations

import ast
import sys
import time

from .hazards import edit_path, is_hazard, is_inert_extension
from .history import History
from .modules import Finder, Module, Unreadable, dotted, inner_statements, live_branches
from .survey import PATIENCE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_CAUGHT = frozenset(["ImportError", "ModuleNotFoundError", "Exception", "BaseException"])

PATIENCE_FOR_FUNCTIONS = 0.5  # they can only warn, and reach most of a large package

IN_TRY, IN_CONDITION, IN_FUNCTION = "inside try", "under a condition", "inside a function"


class Problem:
    def __init__(self, module: Module, line: int, doubt: str | None, missing: str = "", error: Any = None) -> None:
        self.module, self.line = module, line
        self.doubt = doubt  # why it may not come to pass
        self.missing, self.error = missing, error  # a module's name, or a SyntaxError


class ImportCheck:
    def __init__(self, finder: Finder, roots: list[Module | None]) -> None:
        self.problems: list[Problem] = []
        self._finder = finder
        self._deadline = time.process_time() + PATIENCE  # not the wall clock: a busy host must find as much
        self._history = History(finder)
        self._walked: set[tuple[str, bool]] = set()
        self._functions: list[tuple[Module, list[ast.stmt]]] = []
        for module in filter(None, roots):
            if module.home == "user":
                self._enter(module, None)
            else:
                self._history.load(module)
        self._deadline = min(self._deadline, time.process_time() + PATIENCE_FOR_FUNCTIONS)
        for module, body in self._functions:  # it grows as we go
            self._statements(module, body, IN_FUNCTION, {})

    def _enter(self, module: Module, doubt: str | None) -> None:
        if (module.name, True) in self._walked or (module.name, not doubt) in self._walked:
            return
        self._walked.add((module.name, not doubt))
        self._history.enter(module)
        try:
            tree = module.tree()
        except Unreadable as unreadable:
            error = unreadable.__cause__
            if isinstance(error, SyntaxError) and (module.file or "").endswith((".py", ".sh")):
                self.problems.append(Problem(module, error.lineno or 1, doubt or self._history.doubt(), error=error))
            elif not is_inert_extension(module):
                self._history.add(module, None)
            return
        self._statements(module, tree.body, doubt, {"__file__": module.file or ""})

    def _statements(self, module: Module, body: list[ast.stmt], doubt: str | None, names: dict[str, Any]) -> None:
        for node in body:
            if time.process_time() > self._deadline:
                return
            if isinstance(node, (ast.Import, ast.ImportFrom)) and doubt != IN_FUNCTION and is_hazard(node):
                self._history.add(module, node)
            if isinstance(node, ast.Import):
                for alias in node.names:
                    self._import(module, node, alias.name, [], doubt)
            elif isinstance(node, ast.ImportFrom):
                if name := module.absolute(node):
                    self._import(module, node, name, [alias.name for alias in node.names], doubt)
            elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
                if doubt != IN_TRY:
                    self._functions.append((module, node.body))
                if doubt != IN_FUNCTION:
                    self._history.add(module, node)
            elif inner := inner_statements(node):
                self._compound(module, node, inner, doubt, names)
            elif doubt == IN_FUNCTION:
                continue
            elif edit_path(node, names):  # even under a condition: it can only make more imports resolve
                self._finder.forget_misses()
            else:
                self._history.add(module, node)

    def _compound(
        self, module: Module, node: ast.stmt, inner: list[ast.stmt], doubt: str | None, names: dict[str, Any]
    ) -> None:
        if doubt != IN_FUNCTION:
            for child in ast.iter_child_nodes(node):
                if isinstance(child, (ast.expr, ast.withitem)):
                    self._history.add(module, child)
            # A name set in a branch or a loop has no one value. It is known inside, and forgotten after.
            for part in ast.walk(node):
                if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
                    names.pop(part.id, None)
        guarded = any(map(_catches_import_errors, getattr(node, "handlers", ()))) or any(
            "suppress" in ast.dump(item) for item in getattr(node, "items", ())
        )
        inner = live_branches(module, node) if isinstance(node, ast.If) else inner
        self._statements(module, inner, IN_TRY if guarded else doubt or IN_CONDITION, dict(names))

    def _import(
        self, module: Module, node: ast.Import | ast.ImportFrom, name: str, members: list[str], doubt: str | None
    ) -> None:
        parent: Module | None = None
        parts = name.split(".")
        for depth, found in enumerate(self._finder.chain(name), 1):
            current = ".".join(parts[:depth])
            if found is None:
                # A library's own package can conjure submodules, as six.moves does. A namespace package has no code to.
                opaque = parent is not None and parent.home != "user" and (parent.file or parent.home == "standard")
                opaque = opaque or (parent is not None and (parent.file or "").endswith(".so"))
                if not opaque and current not in sys.modules:
                    doubt = doubt or self._history.doubt(current)
                    self.problems.append(Problem(module, node.lineno, doubt, missing=current))
                return
            if found.home == "user":
                self._enter(found, doubt)
            elif found.home == "installed":
                self._history.load(found)
            parent = found
        for member in members if parent and parent.home == "user" else ():
            # The package may define that name itself, and then the file of that name is never run.
            if (submodule := self._finder.find(f"{name}.{member}")) and (submodule.name, True) not in self._walked:
                assert parent
                shadowed = doubt or self._binds(parent, member, node.lineno if parent is module else sys.maxsize)
                self._enter(submodule, (doubt or IN_CONDITION) if shadowed else None)

    def _binds(self, module: Module | None, name: str, before: int, depth: int = 0) -> bool:
        if module is None or module.home != "user" or depth > 3:
            return True
        try:
            body = [statement for statement in module.tree().body if statement.lineno < before]
        except Unreadable:
            return True
        # `from . import name` binds the submodule itself.
        body = [each for each in body if not isinstance(each, ast.ImportFrom) or module.absolute(each) != module.name]
        for node in (part for statement in body for part in ast.walk(statement)):
            if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
                if self._binds(self._finder.find(module.absolute(node)), name, sys.maxsize, depth + 1):
                    return True
            elif {getattr(node, field, None) for field in ("name", "asname", "id")} & {name, "__getattr__", "globals"}:
                return True
        return False


def _catches_import_errors(clause: ast.AST) -> bool:
    if not isinstance(clause, ast.ExceptHandler):
        return False
    return clause.type is None or any(dotted(part) in _CAUGHT for part in ast.walk(clause.type))
