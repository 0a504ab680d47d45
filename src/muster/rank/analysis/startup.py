"""List the statements that run when a program starts, in order, following imports into the user's own modules."""

from __future__ import annotations

import ast
import time

from .modules import Module, ModuleFinder, UnreadableModule, dotted_name, imports_in, inner_statements, live_branches
from .path_edits import apply_path_edit

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

# Guards: the reasons why a statement may not run, as they appear in findings.
IN_TRY, IN_CONDITION, IN_FUNCTION = "inside a try block", "under a condition", "inside a function"
IN_MAIN = 'under `if __name__ == "__main__"`'

_CAUGHT = frozenset(["ImportError", "ModuleNotFoundError", "Exception", "BaseException"])


class Statement:
    """One statement that runs at startup.

    `node` is None for a module that cannot be parsed. `guard` says why the statement may not run, and is None if it
    certainly does.
    """

    def __init__(self, module: Module, node: ast.AST | None, guard: str | None, *, edits_path: bool = False) -> None:
        self.module, self.node, self.guard = module, node, guard
        self.edits_path = edits_path  # it edits `sys.path` with known values, and that edit has been applied here


class StartupStatements:
    """An iterable of each `Statement` that runs at startup. A block's condition or header is a statement of its own."""

    def __init__(self, finder: ModuleFinder, roots: list[Module | None], cpu_seconds: float) -> None:
        self._finder, self._roots = finder, roots
        self._deadline = time.process_time() + cpu_seconds  # CPU time, so that a busy host finds as much as an idle one
        self._entered: dict[str, str | None] = {}

    def __iter__(self) -> Iterator[Statement]:
        for module in self._roots:
            if module and module.location == "user":
                yield from self._module_statements(module, None)

    def _module_statements(self, module: Module, guard: str | None) -> Iterator[Statement]:
        if module.name in self._entered and (guard or not self._entered[module.name]):
            return
        self._entered[module.name] = guard
        try:
            body = module.tree().body
        except UnreadableModule:
            yield Statement(module, None, guard)
        else:
            yield from self._block_statements(module, body, guard, {"__file__": module.file or ""})

    def _block_statements(
        self, module: Module, body: list[ast.stmt], guard: str | None, names: dict[str, Any]
    ) -> Iterator[Statement]:
        for node in body:
            if time.process_time() > self._deadline:
                return
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                for name, members in imports_in(module, node):
                    yield from self._import_statements(module, node, name, members, guard)
            elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
                yield Statement(module, node, guard)
            elif inner_statements(node):
                yield from self._compound_statements(module, node, guard, names)
            elif apply_path_edit(node, names):
                self._finder.forget_misses()
                yield Statement(module, node, guard, edits_path=True)
            else:
                yield Statement(module, node, guard)

    def _import_statements(
        self, module: Module, node: ast.stmt, name: str, members: list[str], guard: str | None
    ) -> Iterator[Statement]:
        """Yield the statements that importing `name` runs in the user's modules, and the import statement itself."""
        chain = self._finder.chain(name)
        for found in chain:
            if found and found.location == "user":
                yield from self._module_statements(found, guard)
        if isinstance(node, ast.Import):
            node = ast.copy_location(ast.Import([alias for alias in node.names if alias.name == name]), node)
        yield Statement(module, node, guard)
        package = chain[-1]
        if not package or package.location != "user":
            return
        for member in members:
            if submodule := self._finder.find(f"{name}.{member}"):
                # A package with code may define that name itself, and then the file of that name is never run.
                may_be_defined = module is not package and any(
                    text in package.text for text in (member, "*", "__getattr__")
                )
                yield from self._module_statements(submodule, guard or (IN_CONDITION if may_be_defined else None))

    def _compound_statements(
        self, module: Module, node: ast.stmt, guard: str | None, names: dict[str, Any]
    ) -> Iterator[Statement]:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, (ast.expr, ast.withitem)):
                yield Statement(module, child, guard)
        # A name set in a branch or a loop has no one value. It is known inside, and forgotten after.
        for part in ast.walk(node):
            if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
                names.pop(part.id, None)
        inner = live_branches(module, node) if isinstance(node, ast.If) else inner_statements(node)
        if catches_import_errors(node) or guard == IN_TRY:
            guard = IN_TRY
        elif isinstance(node, ast.If) and not node.orelse and "__name__" in ast.dump(node.test):
            guard = guard or IN_MAIN
        else:
            guard = IN_CONDITION
        yield from self._block_statements(module, inner, guard, dict(names))


def catches_import_errors(node: ast.stmt) -> bool:
    """Return whether a `try` or `with` statement may swallow an ImportError."""
    for clause in getattr(node, "handlers", ()):
        if clause.type is None or any(dotted_name(part) in _CAUGHT for part in ast.walk(clause.type)):
            return True
    return any("suppress" in ast.dump(item) for item in getattr(node, "items", ()))


def calls_made(node: ast.AST) -> Iterator[ast.expr]:
    """Yield what running this statement calls, including decorators and metaclasses but not function bodies."""
    if isinstance(node, ast.Call):
        yield node.func
    children: list[ast.AST] = list(ast.iter_child_nodes(node))
    if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
        yield from (each for each in node.decorator_list if not isinstance(each, ast.Call))
        yield from (keyword.value for keyword in getattr(node, "keywords", ()) if keyword.arg == "metaclass")
    if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)):
        children = [node.args, *getattr(node, "decorator_list", ())]
    for child in children:
        yield from calls_made(child)


def stores_made(node: ast.AST) -> list[ast.expr]:
    """Return the attributes and items that this statement assigns to or deletes."""
    if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
        return []
    is_store = isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load)
    found = [node] if is_store and isinstance(node, ast.expr) else []
    return found + [each for child in ast.iter_child_nodes(node) for each in stores_made(child)]
