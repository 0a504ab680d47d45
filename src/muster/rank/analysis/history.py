"""Whether anything that a program has run so far could make a missing module importable.

It is asked only once an import is found missing, so a healthy program pays nothing for it. Calls are followed into
the user's code: a plain name through the imports that bind it, and an attribute to every definition of that name.
"""

from __future__ import annotations

import ast
import time
from collections.abc import Sequence

from ..paths import display
from .hazards import is_hazard, is_inert_extension, library_may_provide, library_reaches_out
from .leading_imports import LIBRARIES
from .modules import Finder, Module, Unreadable, dotted, live_branches, statements
from .survey import PATIENCE

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DYNAMIC_IMPORTS = ("import_module", "__import__")
_MAKERS = ("__new__", "__init__", "__post_init__", "__init_subclass__", "__call__", "__enter__")
_BUILT_IN_METHODS = frozenset(name for kind in (str, list, dict, set) for name in dir(kind))
TOO_LARGE = "in a program too large to read in time"


class History:
    def __init__(self, finder: Finder) -> None:
        self._finder = finder
        self._deadline = 0.0
        self._ran: list[tuple[Module, ast.AST | None]] = []
        self._entered: dict[str, Module] = {}
        self._scopes: dict[str, dict[str, list[ast.AST]]] = {}
        self._definitions: dict[str, list[tuple[Module, ast.AST]]] = {}
        self._calls: dict[str, list[ast.Call]] = {}
        self._importers: dict[str, list[tuple[int, str]]] = {}  # each function's parameters that name a module
        self._judged: set[object] = set()
        self._pending: list[tuple[Module, ast.AST]] = []
        self._libraries: dict[str, Module] = {}
        self._stubs: set[str] = set()  # put straight into sys.modules
        self._blind: str | None = None

    def enter(self, module: Module) -> None:
        self._entered[module.name] = module

    def add(self, module: Module, node: ast.AST | None) -> None:
        """None stands for code that cannot be read."""
        self._ran.append((module, node))

    def load(self, library: Module) -> None:
        if library.name.partition(".")[0] not in (*LIBRARIES, "muster"):
            self._libraries[library.name] = library

    def doubt(self, missing: str = "") -> str | None:
        self._deadline = self._deadline or time.process_time() + PATIENCE
        for module in list(self._entered.values()):
            self._scope(module)
        ran, self._ran = self._ran, []
        for module, node in ran:
            if self._blind is None and (culprit := self._culprit(module, node)):
                self._blind = f"after {culprit}, which may change that"
            if time.process_time() > self._deadline:
                self._blind = self._blind or TOO_LARGE
        if self._blind or not missing:
            return self._blind
        if any(f"{missing}.".startswith(f"{stub}.") or stub.startswith(f"{missing}.") for stub in self._stubs):
            return "after an edit of sys.modules"
        reaching = next((name for name, each in self._libraries.items() if library_reaches_out(each, missing)), None)
        return reaching and f"after {reaching}, which may provide it"

    def _culprit(self, module: Module, node: ast.AST | None) -> str | None:
        """The place of the first hazard that running this may reach."""
        self._pending = [(module, node)] if node else []
        while self._pending and time.process_time() <= self._deadline:
            module, node = self._pending.pop()
            if self._is_risky(module, node):
                break
        else:
            if node:
                return None
        return f"{display(module.file or module.name)}:{getattr(node, 'lineno', 1)}"

    def _is_risky(self, module: Module, node: ast.AST) -> bool:
        """By itself. Whatever else it runs is left in `_pending`."""
        children = list(ast.iter_child_nodes(node))
        called: list[ast.expr] = []
        if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            called = [keyword.value for keyword in getattr(node, "keywords", ())]
            for decorator in node.decorator_list:
                if isinstance(decorator, ast.Name):
                    self._call_name(module, decorator.id, wrappers=False)
                else:
                    called.append(decorator)
            if not isinstance(node, ast.ClassDef):
                children = [*node.decorator_list, *node.args.defaults]
        elif isinstance(node, ast.If):
            children = [node.test, *live_branches(module, node)]
        elif isinstance(node, ast.Import):
            return is_hazard(node) or any(self._import(alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            return is_hazard(node) or any(self._import(f"{module.absolute(node)}.{each.name}") for each in node.names)
        elif isinstance(node, ast.Call):
            called = [node.func]
            if dotted(node.func) != "atexit.register":
                self._hand_over(module, [*node.args, *(keyword.value for keyword in node.keywords)])
        elif isinstance(node, (ast.List, ast.Tuple, ast.Dict)):
            self._hand_over(module, children)
        self._pending += [(module, child) for child in children]
        if isinstance(node, ast.Call):
            name = dotted(node.func).rpartition(".")[2]
            if name in _DYNAMIC_IMPORTS and node.args:
                return self._import_dynamically(module, node.args[0])
            self._calls.setdefault(name, []).append(node)
            own = any(isinstance(each, _FUNCTIONS) for each in self._scope(module).get(dotted(node.func), ()))
            sources = self._sources(module, dotted(node.func))
            if own or (sources and all(source and source.home == "user" for source in sources)):
                # It is judged by what it does, not by its name.
                node = ast.Call(ast.Name("own"), node.args, node.keywords)
            if any(self._import_argument(node, *parameter) for parameter in self._importers.get(name, ())):
                return True
        if isinstance(node, ast.Subscript) and dotted(node.value) == "sys.modules":
            stub = module.name if dotted(node.slice) == "__name__" else getattr(node.slice, "value", None)
            if isinstance(stub, str) and not isinstance(node.ctx, ast.Load):
                self._stubs.add(stub)
                return False
        return is_hazard(node) or any(self._call(module, function) for function in called)

    def _hand_over(self, module: Module, values: Sequence[ast.AST]) -> None:
        """A function that is passed or stored may be called at once, as by Thread."""
        for value in values:
            if isinstance(value, ast.Name):
                self._call_name(module, value.id, classes=False)
            elif isinstance(value, ast.Attribute) and isinstance(value.value, ast.Name):
                for source in self._sources(module, value.value.id):
                    if source and source.home == "user":
                        self._call_name(source, value.attr, classes=False)

    def _import_dynamically(self, module: Module, name: ast.expr) -> bool:
        """The name must be a constant, or a parameter that every caller gives as one, as in `is_available("x")`."""
        if not isinstance(name, ast.Name):
            return self._import_constant(name)
        for function in (node for nodes in self._scope(module).values() for node in nodes):
            if isinstance(function, _FUNCTIONS) and function.lineno <= name.lineno <= (function.end_lineno or 0):
                parameters = [arg.arg for arg in function.args.args if arg.arg not in ("self", "cls")]
                stored = {dotted(part) for part in ast.walk(function) if type(vars(part).get("ctx")) is ast.Store}
                if name.id in parameters and name.id not in stored and (calls := self._calls.get(function.name)):
                    self._importers.setdefault(function.name, []).append(given := (parameters.index(name.id), name.id))
                    return any(self._import_argument(call, *given) for call in calls)
        return True

    def _import_argument(self, call: ast.Call, index: int, name: str) -> bool:
        given = [*call.args[index : index + 1], *(keyword.value for keyword in call.keywords if keyword.arg == name)]
        return not given or self._import_constant(given[0])

    def _import_constant(self, node: ast.expr) -> bool:
        name = vars(node).get("value")
        return not isinstance(name, str) or name.startswith(".") or self._import(name)

    def _import(self, name: str) -> bool:
        for found in filter(None, self._finder.chain(name)):
            if found.home == "installed":
                self.load(found)
            elif found.home == "user" and found.name not in self._entered:
                self.enter(found)
                try:
                    self._pending += [(found, statement) for statement in found.tree().body]
                except Unreadable:
                    return not is_inert_extension(found)
                self._scope(found)
        return False

    def _call(self, module: Module, function: ast.expr) -> bool:
        if isinstance(function, ast.Name):
            return self._call_name(module, function.id)
        if not isinstance(function, ast.Attribute):
            return False
        root = dotted(function).partition(".")[0]
        sources = self._sources(module, root)
        if sources and all(source and source.home != "user" for source in sources):
            return any(self._is_foreign_hazard(source, function.attr) for source in sources if source)
        # Most calls of `get` or `copy` are a dict's, and would otherwise lead into every class that has one.
        anywhere = sources or function.attr not in _BUILT_IN_METHODS
        for owner, definition in self._definitions.get(function.attr, ()):
            if anywhere or owner is module:
                self._run(owner, definition)
        return False

    def _call_name(self, module: Module, name: str, *, classes: bool = True, wrappers: bool = True) -> bool:
        if (module.name, name, classes, wrappers) in self._judged:
            return False
        self._judged.add((module.name, name, classes, wrappers))
        risky, scope = False, self._scope(module)
        for node in scope.get(name) or scope.get("*", []):
            if isinstance(node, ast.ImportFrom) and (source := self._finder.find(module.absolute(node))):
                original = next((alias.name for alias in node.names if alias.asname == name), name)
                if source.home == "user":
                    risky |= self._call_name(source, original, classes=classes, wrappers=wrappers)
                elif classes:
                    risky |= self._is_foreign_hazard(source, original)
            elif isinstance(node, ast.Assign) and classes:  # another name for a function
                risky |= is_hazard(ast.Call(node.value, [], [])) if dotted(node.value) else False
                risky |= self._call(module, node.value)
            elif isinstance(node, _FUNCTIONS) or (classes and isinstance(node, ast.ClassDef)):
                self._run(module, node, wrappers=wrappers)
        return risky

    def _run(self, module: Module, definition: ast.AST, *, wrappers: bool = True) -> None:
        """Inner functions are called under other names. A decorator's are not until what it decorates is."""
        if (definition, wrappers) in self._judged:
            return
        self._judged.add((definition, wrappers))
        if isinstance(definition, _FUNCTIONS):
            self._pending += [(module, statement) for statement in definition.body]
            for decorator in definition.decorator_list:
                self._call(module, decorator)
            for inner in statements(definition.body) if wrappers else ():
                if isinstance(inner, _FUNCTIONS) and not inner.name.endswith("__"):
                    self._run(module, inner)
        elif isinstance(definition, ast.ClassDef):
            for method in definition.body:
                if isinstance(method, _FUNCTIONS) and method.name in _MAKERS:
                    self._run(module, method)
            for base in definition.bases:
                self._call(module, base)

    def _sources(self, module: Module, name: str) -> list[Module | None]:
        return [self._source(module, node, name) for node in self._scope(module).get(name, ())]

    def _source(self, module: Module, node: ast.AST, name: str) -> Module | None:
        """The module from which this statement takes that name."""
        if isinstance(node, ast.Import):
            return self._finder.find(next((alias.name for alias in node.names if alias.asname == name), name))
        return self._finder.find(module.absolute(node)) if isinstance(node, ast.ImportFrom) else None

    def _is_foreign_hazard(self, source: Module, function: str) -> bool:
        # An exit is judged by its status, where it is called.
        if function != "exit" and is_hazard(ast.Call(ast.Name(f"{source.name}.{function}"), [], [])):
            return True
        top = source.name.partition(".")[0]
        if source.home != "installed" or top in (*LIBRARIES, "muster"):
            return False
        if function in self._scope(source):
            return self._call_name(source, function)
        if top in self._judged:
            return False
        self._judged.add(top)
        return library_may_provide(self._finder.find(top) or source)

    def _scope(self, module: Module) -> dict[str, list[ast.AST]]:
        """Every statement that binds each name, anywhere in the module."""
        if module.name not in self._scopes:
            scope = self._scopes[module.name] = {}
            try:
                body = module.tree().body
            except Unreadable:
                return scope
            for node in statements(body):
                names = []
                if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
                    names = [node.name]
                    self._definitions.setdefault(node.name, []).append((module, node))
                elif isinstance(node, (ast.Import, ast.ImportFrom)):
                    names = [alias.asname or alias.name.partition(".")[0] for alias in node.names]
                elif isinstance(node, ast.Assign) and dotted(node.value):
                    names = [dotted(target) for target in node.targets]
                for name in names:
                    scope.setdefault(name, []).append(node)
        return self._scopes[module.name]
