"""Whether a program's imports will resolve, judged without running any of it.

Only a certain failure may refuse a job. An import is certain when every rank must reach it, and nothing that runs
before it could change how modules are found. So the walk follows the program in order, applies the `sys.path` edits
that it can work out, and from the first thing that it cannot see through, it only warns.
"""

from __future__ import annotations

import ast
import sys
import time

from .hazards import edit_path, is_hazard, library_reaches_out
from .leading import LIBRARIES
from .modules import Finder, Module, Unreadable, dotted
from .places import display
from .survey import PATIENCE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_CAUGHT = frozenset(["ImportError", "ModuleNotFoundError", "Exception", "BaseException"])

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
        self._deadline = time.monotonic() + PATIENCE
        self._walked: set[tuple[str, bool]] = set()
        self._functions: list[tuple[Module, list[ast.stmt]]] = []
        self._blind: str | None = None  # why no later import is certain
        self._risky: dict[str, str] = {}  # the user's functions that would make us blind if called, and where they are
        self._foreign: set[str] = set()  # names bound to libraries that we do not know
        self._libraries: list[Module] = []
        for module in filter(None, roots):
            if module.home == "user":
                self._enter(module, None)
        for module, body in self._functions:  # it grows as we go
            self._statements(module, body, IN_FUNCTION, {})

    def _enter(self, module: Module, doubt: str | None) -> None:
        if (module.name, True) in self._walked or (module.name, not doubt) in self._walked:
            return
        self._walked.add((module.name, not doubt))
        try:
            tree = module.tree()
        except Unreadable as unreadable:
            error = unreadable.__cause__
            if isinstance(error, SyntaxError) and (module.file or "").endswith(".py"):
                self.problems.append(Problem(module, error.lineno or 1, doubt or self._blind, error=error))
            self._go_blind(module, 1)
            return
        self._statements(module, tree.body, doubt, {"__file__": module.file or ""})

    def _statements(self, module: Module, body: list[ast.stmt], doubt: str | None, names: dict[str, Any]) -> None:
        for node in body:
            if time.monotonic() > self._deadline:
                self._blind = self._blind or "in a program too large to read in time"
                return
            if isinstance(node, ast.Import):
                for alias in node.names:
                    self._import(module, node, alias.name, [], doubt)
            elif isinstance(node, ast.ImportFrom):
                if name := module.absolute(node):
                    self._import(module, node, name, [alias.name for alias in node.names], doubt)
            elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
                self._define(module, node, doubt)
            elif isinstance(node, ast.If) and dotted(node.test).endswith("TYPE_CHECKING"):
                self._statements(module, node.orelse, doubt, names)
            elif not self._compound(module, node, doubt, names) and doubt != IN_FUNCTION:
                followed = edit_path(node, names)
                if followed:
                    self._finder.forget_misses()
                # A conditional edit is applied too: it can only make more imports resolve.
                if not followed:
                    self._look_at(module, node)

    def _compound(self, module: Module, node: ast.stmt, doubt: str | None, names: dict[str, Any]) -> bool:
        children = list(ast.iter_child_nodes(node))
        blocks = [child for child in children if isinstance(child, ast.stmt)]
        clauses = [child for child in children if not isinstance(child, ast.stmt) and hasattr(child, "body")]
        clauses = [clause for clause in clauses if not isinstance(clause, ast.expr)]
        if not blocks and not clauses:
            return False
        if doubt != IN_FUNCTION:
            for child in children:
                if child not in blocks and child not in clauses:
                    self._look_at(module, child)
        inner = [*blocks, *(statement for clause in clauses for statement in vars(clause)["body"])]
        # A name set in a branch or a loop has no one value. It is known inside, and forgotten after.
        for part in ast.walk(node):
            if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
                names.pop(part.id, None)
        guarded = any(map(_catches_import_errors, clauses)) or any(
            "suppress" in ast.dump(item) for item in getattr(node, "items", ())
        )
        self._statements(module, inner, IN_TRY if guarded else doubt or IN_CONDITION, dict(names))
        return True

    def _define(
        self, module: Module, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef, doubt: str | None
    ) -> None:
        if doubt != IN_TRY:
            self._functions.append((module, node.body))
        if doubt == IN_FUNCTION:
            return
        for decorator in node.decorator_list:
            if dotted(decorator).rpartition(".")[2] in self._risky:
                self._go_blind(module, node.lineno)
            self._look_at(module, decorator)
        if any(self._is_risky(part) or self._imports_own_code(module, part) for part in ast.walk(node)):
            self._risky[node.name] = module.name
            # A method can be called by its own name, too.
            self._risky.update({part.name: module.name for part in node.body if isinstance(part, ast.FunctionDef)})
        if isinstance(node, ast.ClassDef):
            for statement in node.body:
                if not isinstance(statement, (ast.FunctionDef, ast.AsyncFunctionDef)):
                    self._look_at(module, statement)

    def _imports_own_code(self, module: Module, node: ast.AST) -> bool:
        if not isinstance(node, (ast.Import, ast.ImportFrom)):
            return False
        name = node.names[0].name if isinstance(node, ast.Import) else module.absolute(node)
        top = self._finder.find(name.partition(".")[0])
        return top is not None and top.home == "user"

    def _look_at(self, module: Module, node: ast.AST) -> None:
        if self._blind is None:
            for part in ast.walk(node):
                calls_foreign = isinstance(part, ast.Call) and dotted(part.func).partition(".")[0] in self._foreign
                if calls_foreign or self._is_risky(part):
                    self._go_blind(module, getattr(part, "lineno", 1))

    def _is_risky(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Call):
            name = node.func.attr if isinstance(node.func, ast.Attribute) else dotted(node.func)
            if name in self._risky:
                return True
        return is_hazard(node)

    def _go_blind(self, module: Module, line: int) -> None:
        self._blind = self._blind or f"after {display(module.file or module.name)}:{line}, which may change that"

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
                if not opaque and current not in sys.modules:
                    self.problems.append(Problem(module, node.lineno, doubt or self._doubt(current), missing=current))
                return
            if found.home == "user":
                self._enter(found, doubt)
            elif found.home == "installed" and parts[0] not in LIBRARIES and parts[0] != "muster":
                self._libraries.append(found)
                self._foreign.update(alias.asname or alias.name.partition(".")[0] for alias in node.names)
            parent = found
        for alias in node.names:  # under another name, a risky function is the same function
            if alias.asname and alias.name in self._risky:
                self._risky[alias.asname] = module.name
        for member in members if parent and parent.home == "user" else ():
            # The package may define that name itself, and then the file of that name is never run.
            if submodule := self._finder.find(f"{name}.{member}"):
                assert parent
                self._enter(submodule, doubt or (IN_CONDITION if _binds(parent, member) else None))

    def _doubt(self, missing: str) -> str | None:
        if self._blind:
            return self._blind
        reaching = next((library for library in self._libraries if library_reaches_out(library, missing)), None)
        return f"after {reaching.name}, which may provide it" if reaching else None


def _catches_import_errors(clause: ast.AST) -> bool:
    if not isinstance(clause, ast.ExceptHandler):
        return False
    return clause.type is None or any(dotted(part) in _CAUGHT for part in ast.walk(clause.type))


def _binds(package: Module, name: str) -> bool:
    try:
        nodes = list(ast.walk(package.tree()))
    except Unreadable:
        return True
    return any(
        getattr(node, "name", None) in (name, "__getattr__", "*")
        or getattr(node, "asname", None) == name
        or dotted(node) == name
        for node in nodes
    )
