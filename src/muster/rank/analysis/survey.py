"""What the user's code might do anywhere, whether or not it would run."""

from __future__ import annotations

import ast
import os
import time

from .modules import Finder, Module, Unreadable, dotted

PATIENCE = 3.0  # seconds of CPU; past this, a very large checkout is taken to be capable of anything
_LONGEST = 15.0  # by the clock, for a slow file server
ANY = "*"


class Survey:
    def __init__(self, finder: Finder, roots: list[Module]) -> None:
        self.libraries: dict[str, Module] = {}
        self.words: set[str] = set()  # every name, attribute and short string
        self.writes: list[tuple[str, str, int]] = []  # each variable that is set, with the file and line
        self._finder = finder
        self.modules = list(roots)
        self._seen = {module.name for module in roots}
        self._edits_path = self._prepends_path = self._missed_module = False
        budget, deadline = time.process_time() + PATIENCE, time.monotonic() + _LONGEST
        for module in self.modules:
            if time.process_time() > budget or time.monotonic() > deadline:
                self.writes.append((ANY, "", 0))
                break
            self._read(module)
        if self._prepends_path or (self._edits_path and self._missed_module):
            self.writes.append((ANY, "", 0))  # what gets imported later is then out of our sight

    def _read(self, module: Module) -> None:
        try:
            tree = module.tree()
        except Unreadable:
            return
        for node in ast.walk(tree):
            if isinstance(node, ast.Name):
                self.words.add(node.id)
            elif isinstance(node, ast.arg):
                self.words.add(node.arg)
            elif isinstance(node, ast.Attribute):
                self.words.add(node.attr)
                self._edits_path |= node.attr == "path" and dotted(node) == "sys.path"
                self._prepends_path |= node.attr == "insert" and dotted(node) == "sys.path.insert"
            elif isinstance(node, ast.Constant) and isinstance(node.value, str) and len(node.value) < 2000:
                self.words.update(node.value.split())
            elif isinstance(node, ast.Import):
                for alias in node.names:
                    self._follow(alias.name, [])
            elif isinstance(node, ast.ImportFrom):
                self._follow(module.absolute(node), [alias.name for alias in node.names])
            elif isinstance(node, (ast.Subscript, ast.Call, ast.AugAssign)):
                if (
                    isinstance(node, ast.Call)
                    and dotted(node.func).endswith("environ.setdefault")
                    and node.args
                    and _constant(node.args[0]) in os.environ
                ):
                    continue
                self.writes += [(name, module.file or "", node.lineno) for name in written_variables(node)]

    def _follow(self, name: str, members: list[str]) -> None:
        self.words.update(name.split("."), members)
        top = self._finder.find(name.partition(".")[0])
        if top is None:
            self._missed_module = True
        elif top.home == "installed":
            self.libraries[top.name] = top
        elif top.home == "user":
            submodules = (self._finder.find(f"{name}.{member}") for member in members)
            for module in [*self._finder.chain(name), *submodules]:
                if module and module.name not in self._seen:
                    self._seen.add(module.name)
                    self.modules.append(module)


def written_variables(node: ast.AST) -> list[str]:
    """The variables that this node sets or removes. `ANY` stands for a name that is only known at run time."""
    if isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load) and _is_environ(node.value):
        return [_constant(node.slice)]
    if isinstance(node, ast.AugAssign) and _is_environ(node.target):
        return _keys(node.value)
    if not isinstance(node, ast.Call):
        return []
    function = node.func.attr if isinstance(node.func, ast.Attribute) else dotted(node.func)
    on_environ = isinstance(node.func, ast.Attribute) and _is_environ(node.func.value)
    if node.args and (function in ("putenv", "unsetenv") or (on_environ and function in ("setdefault", "pop"))):
        return [_constant(node.args[0])]
    if on_environ and function == "update":
        return [name for arg in node.args for name in _keys(arg)] + [word.arg or ANY for word in node.keywords]
    return [ANY] if function == "load_dotenv" else []


def _is_environ(node: ast.AST) -> bool:
    return dotted(node).rpartition(".")[2] == "environ"


def _keys(node: ast.AST) -> list[str]:
    return [_constant(key) for key in node.keys] if isinstance(node, ast.Dict) else [ANY]


def _constant(node: ast.AST | None) -> str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ANY
