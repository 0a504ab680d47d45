"""Find the imports that will fail, without running any of the program.

Preflight may refuse a job only if the failure is certain. That holds for an import that every rank must reach, when
nothing before it can affect imports. Other imports, definitions, constants, and edits of `sys.path` that are built from
`__file__` are allowed before it. Every other missing import is only a warning.
"""

from __future__ import annotations

import ast
import os
import re
import sys

from ..paths import display_path
from ..warm import source_search
from .import_graph import ImportGraph
from .modules import COMMON_LIBRARIES, Module, ModuleFinder, UnreadableModule, dotted_name, imports_in
from .startup import StartupStatements, Statement, calls_made, stores_made

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HARMLESS_CALL = re.compile(
    r"(dataclasses\.)?(dataclass|field)|(typing\.)?(TypeVar|overload)|(abc\.)?(ABCMeta|abstractmethod)|property"
    r"|classmethod|staticmethod|\w+\.setter|dict|frozenset|int|len|list|print|set|str|tuple|re\.compile|torch\.no_grad"
    r"|logging\.(getLogger|basicConfig|get_logger)|get_logger|warnings\.\w+|os\.(getcwd|getenv|environ\.(get|setdefault))"
    r"|os\.path\.\w+|(pathlib\.)?Path|\.(resolve|absolute)"
)
_CHANGES_IMPORTS = re.compile(r"sys\.(path\b|meta_path|path_hooks|modules\[(?!__name__))|from sys import|addsitedir")
_MAX_FILES_SEARCHED = 300


class ImportProblem:
    """A missing module or a syntax error, and the place where the program runs into it."""

    def __init__(
        self, module: Module, line: int, uncertainty: str | None, missing: str = "", error: Any = None
    ) -> None:
        self.module, self.line = module, line
        self.uncertainty = uncertainty  # why the program may not fail here, or None if it is certain to
        self.missing, self.error = missing, error  # the missing module's name, or the SyntaxError


def startup_problems(finder: ModuleFinder, roots: list[Module | None], cpu_seconds: float) -> list[ImportProblem]:
    """Return the problems in the imports that run at startup. This also applies known edits to `sys.path`."""
    problems = []
    libraries = {module.name: module for module in roots if module and module.location == "installed"}
    first_uncertainty: str | None = None
    for statement in StartupStatements(finder, roots, cpu_seconds):
        module, node = statement.module, statement.node
        uncertainty = statement.guard or first_uncertainty
        if node is None and (error := _syntax_error(module)):
            problems.append(ImportProblem(module, error.lineno or 1, uncertainty, error=error))
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            for name, _ in imports_in(module, node):
                if missing := _missing_part(finder, name):
                    uncertainty = uncertainty or _library_uncertainty(list(libraries.values()), missing)
                    problems.append(ImportProblem(module, node.lineno, uncertainty, missing))
                elif (top := finder.find(name.partition(".")[0])) and top.location == "installed":
                    libraries[top.name] = top
        elif not first_uncertainty and not _cannot_affect_imports(statement):
            first_uncertainty = (
                f"after the code at {display_path(module.file or module.name)}:{getattr(node, 'lineno', 1)}"
            )
    return problems


def other_problems(finder: ModuleFinder, graph: ImportGraph) -> list[ImportProblem]:
    """Return the missing imports anywhere else, such as inside functions. None of them is certain."""
    found = ((module, line, guard, _missing_part(finder, name)) for module, line, name, guard in graph.imports)
    return [ImportProblem(module, line, guard, missing) for module, line, guard, missing in found if missing]


def _cannot_affect_imports(statement: Statement) -> bool:
    """Return whether a statement certainly neither ends the program nor makes a missing module importable."""
    node = statement.node
    if node is None or isinstance(node, (ast.Raise, ast.withitem)):
        return False
    if statement.edits_path:
        return True
    if isinstance(node, (ast.Assign, ast.AnnAssign)) and "__path__" in ast.dump(node):
        return False
    # An operator such as += changes its object in place, and that may be `sys.path` under another name.
    if any(isinstance(part, ast.AugAssign) for part in (node, *(node.body if isinstance(node, ast.ClassDef) else ()))):
        return False
    if any(not dotted_name(getattr(target, "value", target)).endswith("environ") for target in stores_made(node)):
        return False
    names = [dotted_name(callee) or f".{getattr(callee, 'attr', '')}" for callee in calls_made(node)]
    open_calls = (part for part in ast.walk(node) if isinstance(part, ast.Call) and dotted_name(part.func) == "open")
    if "open" in names and all(map(_names_a_data_file, open_calls)):
        names = [name for name in names if name not in ("open", ".write", ".close")]
    return all(map(_HARMLESS_CALL.fullmatch, names))


def _names_a_data_file(call: Any) -> bool:
    path = getattr(call.args[0], "value", None) if call.args else None
    return isinstance(path, str) and not path.endswith((".py", ".pyc", ".so", ".zip"))


def _syntax_error(module: Module) -> SyntaxError | None:
    try:
        module.tree()
    except UnreadableModule as unreadable:
        if isinstance(unreadable.__cause__, SyntaxError) and (module.file or "").endswith((".py", ".sh")):
            return unreadable.__cause__
    return None


def _missing_part(finder: ModuleFinder, name: str) -> str | None:
    """Return the first package or module along a dotted name that does not exist."""
    parent: Module | None = None
    for depth, found in enumerate(finder.chain(name), 1):
        if found is None:
            missing = ".".join(name.split(".")[:depth])
            # A library's package can create submodules at run time, as six.moves does. A namespace package has no code
            # that could.
            has_code = parent and (parent.location == "standard" or (parent.location == "installed" and parent.file))
            is_compiled = parent and (parent.file or "").endswith(".so")
            return None if has_code or is_compiled or missing in sys.modules else missing
        parent = found
    return None


def _library_uncertainty(libraries: list[Module], missing: str) -> str | None:
    """Return why the import may succeed after all, if a library imported before it could supply the module."""
    for library in libraries:
        if library.name.partition(".")[0] in COMMON_LIBRARIES and missing not in ("distutils", "pkg_resources"):
            continue
        files = [] if library.folders else [library.file or ""]
        for folder, _, names in (level for top in library.folders or () for level in os.walk(top)):
            files += [os.path.join(folder, name) for name in names if name.endswith(".py")]
        if len(files) > _MAX_FILES_SEARCHED or any(_CHANGES_IMPORTS.search(source_search.read(file)) for file in files):
            return f"after {library.name}, which may change where modules are found"
    return None
