"""Find the imports that will not resolve, without running any of the program.

Only a certain failure may refuse a job. That is an import which every rank must reach, when all that comes before it is
plain: other imports, definitions, constants, and edits of `sys.path` that are built from `__file__`.
"""

from __future__ import annotations

import ast
import os
import re
import sys

from ..paths import display
from ..warm import sources
from .modules import COMMON_LIBRARIES, Finder, Module, Unreadable, dotted, imports_in
from .start_up import StartUp, Statement, calls_made, stores_made
from .survey import Survey

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PLAIN_CALL = re.compile(
    r"(dataclasses\.)?(dataclass|field)|(typing\.)?(TypeVar|overload)|(abc\.)?(ABCMeta|abstractmethod)|property"
    r"|classmethod|staticmethod|\w+\.setter|dict|frozenset|int|len|list|print|set|str|tuple|re\.compile|torch\.no_grad"
    r"|logging\.(getLogger|basicConfig|get_logger)|get_logger|warnings\.\w+|os\.(getcwd|getenv|environ\.(get|setdefault))"
    r"|os\.path\.\w+|(pathlib\.)?Path|\.(resolve|absolute)"
)
_CHANGES_IMPORTS = re.compile(r"sys\.(path\b|meta_path|path_hooks|modules\[(?!__name__))|from sys import|addsitedir")
_MOST_FILES_SEARCHED = 300


class Problem:
    def __init__(self, module: Module, line: int, doubt: str | None, missing: str = "", error: Any = None) -> None:
        self.module, self.line = module, line
        self.doubt = doubt  # why it may not come to pass
        self.missing, self.error = missing, error  # a module's name, or a SyntaxError


def start_up_problems(finder: Finder, roots: list[Module | None], cpu_seconds: float) -> list[Problem]:
    """Return the problems among the imports that run at the start. This also applies known edits to `sys.path`."""
    problems = []
    libraries = {module.name: module for module in roots if module and module.home == "installed"}
    first_doubt: str | None = None
    for statement in StartUp(finder, roots, cpu_seconds):
        module, node = statement.module, statement.node
        doubt = statement.guard or first_doubt
        if node is None and (error := _syntax_error(module)):
            problems.append(Problem(module, error.lineno or 1, doubt, error=error))
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            for name, _ in imports_in(module, node):
                if missing := _missing_part(finder, name):
                    doubt = doubt or _after_a_library(list(libraries.values()), missing)
                    problems.append(Problem(module, node.lineno, doubt, missing))
                elif (top := finder.find(name.partition(".")[0])) and top.home == "installed":
                    libraries[top.name] = top
        elif not first_doubt and not _is_plain(statement):
            first_doubt = f"after the code at {display(module.file or module.name)}:{getattr(node, 'lineno', 1)}"
    return problems


def other_problems(finder: Finder, survey: Survey) -> list[Problem]:
    """Return the missing imports anywhere else, such as inside functions. None of them is certain."""
    found = ((module, line, guard, _missing_part(finder, name)) for module, line, name, guard in survey.imports)
    return [Problem(module, line, guard, missing) for module, line, guard, missing in found if missing]


def _is_plain(statement: Statement) -> bool:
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
    if any(not dotted(getattr(target, "value", target)).endswith("environ") for target in stores_made(node)):
        return False
    names = [dotted(callee) or f".{getattr(callee, 'attr', '')}" for callee in calls_made(node)]
    openings = (part for part in ast.walk(node) if isinstance(part, ast.Call) and dotted(part.func) == "open")
    if "open" in names and all(map(_names_a_data_file, openings)):
        names = [name for name in names if name not in ("open", ".write", ".close")]
    return all(map(_PLAIN_CALL.fullmatch, names))


def _names_a_data_file(opening: Any) -> bool:
    path = getattr(opening.args[0], "value", None) if opening.args else None
    return isinstance(path, str) and not path.endswith((".py", ".pyc", ".so", ".zip"))


def _syntax_error(module: Module) -> SyntaxError | None:
    try:
        module.tree()
    except Unreadable as unreadable:
        if isinstance(unreadable.__cause__, SyntaxError) and (module.file or "").endswith((".py", ".sh")):
            return unreadable.__cause__
    return None


def _missing_part(finder: Finder, name: str) -> str | None:
    """Return the first package or module along a dotted name that is not there."""
    parent: Module | None = None
    for depth, found in enumerate(finder.chain(name), 1):
        if found is None:
            missing = ".".join(name.split(".")[:depth])
            # A library's own package can make up submodules, as six.moves does. A namespace package has no code to.
            has_code = parent and (parent.home == "standard" or (parent.home == "installed" and parent.file))
            is_compiled = parent and (parent.file or "").endswith(".so")
            return None if has_code or is_compiled or missing in sys.modules else missing
        parent = found
    return None


def _after_a_library(libraries: list[Module], missing: str) -> str | None:
    """Return a doubt if one of the libraries imported so far could supply the missing module."""
    for library in libraries:
        if library.name.partition(".")[0] in COMMON_LIBRARIES and missing not in ("distutils", "pkg_resources"):
            continue
        files = [] if library.folders else [library.file or ""]
        for folder, _, names in (level for top in library.folders or () for level in os.walk(top)):
            files += [os.path.join(folder, name) for name in names if name.endswith(".py")]
        if len(files) > _MOST_FILES_SEARCHED or any(_CHANGES_IMPORTS.search(sources.read(file)) for file in files):
            return f"after {library.name}, which may change where modules are found"
    return None
