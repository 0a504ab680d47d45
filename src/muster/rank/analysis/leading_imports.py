"""The imports that a program would make first anyway.

The walk follows the program as it would run, through the user's own modules, and stops at the first statement that
could change what a later import does. It goes on only past what it knows to be inert.
"""

from __future__ import annotations

import ast

from ..paths import display
from .modules import Finder, Module, Unreadable, dotted

TYPE_CHECKING = False
if TYPE_CHECKING:
    # The statement, the library that it loads (None for the standard one), and the importer's name, file and line.
    Step = tuple[str, str | None, str, str, int]

# Each of these has been imported, forked and then used. `safety` still checks the version that is installed.
# Lightning and torchmetrics are absent because they read the rank as they are imported.
LIBRARIES = frozenset(
    """
    PIL accelerate click datasets deepspeed einops filelock fsspec huggingface_hub hydra jinja2 matplotlib
    numpy omegaconf packaging pandas peft psutil pyarrow pydantic regex requests rich safetensors
    scipy sentencepiece sklearn sympy tensorboard tiktoken tokenizers torch torchaudio torchvision tqdm
    transformers trl typer typing_extensions wandb yaml
    """.split()  # noqa: SIM905
)

# Importing these does something, or binds to the terminal, so each rank does it for itself.
_NOT_REPLAYED = frozenset(["__future__", "__main__", "antigravity", "this", "readline", "rlcompleter", "pdb", "turtle"])

_INERT_CALLS = frozenset(
    """
    abs all any bool bytes classmethod dict enumerate float frozenset hasattr int isinstance len list max min object
    print property range repr round set sorted staticmethod str sum tuple zip
    contextlib.contextmanager logging.getLogger os.cpu_count os.environ.get os.getcwd os.getenv os.getpid re.compile
    pathlib.Path time.monotonic time.perf_counter time.time torch.device torch.inference_mode torch.no_grad
    accelerate.logging.get_logger transformers.logging.get_logger transformers.utils.logging.get_logger
    """.split()  # noqa: SIM905
)
_INERT_MODULES = ("abc.", "collections.", "dataclasses.", "enum.", "functools.", "math.", "os.path.", "typing.")
_INERT_METHODS = frozenset(["absolute", "format", "join", "lower", "resolve", "setter", "split", "strip", "upper"])


def finder_for(kind: str, target: str) -> Finder:
    """A package that is run with -m is the user's wherever it is installed, unless it is a library that we know."""
    package = target.partition(".")[0]
    return Finder(package if kind == "module" and package not in LIBRARIES else "")


class _Stop(Exception):
    pass


def leading_imports(finder: Finder, modules: list[Module | None]) -> tuple[list[Step], str | None]:
    """The steps to replay, and why there are no more."""
    walk = _Walk(finder)
    try:
        for module in modules:
            if module is None:
                raise _Stop("the module was not found")
            if module.home == "user":
                walk.enter(module)
            else:
                library = module.name.partition(".")[0]
                walk.steps.append(
                    (f"import {module.name}", library if library in LIBRARIES else None, "site", "site", 1)
                )
    except _Stop as stop:
        return walk.steps, str(stop)
    return walk.steps, "the script makes its imports inside functions"


class _Walk:
    def __init__(self, finder: Finder) -> None:
        self.finder = finder
        self.steps: list[Step] = []
        self._entered: set[str] = set()

    def enter(self, module: Module) -> None:
        if module.name in self._entered:
            return
        self._entered.add(module.name)
        try:
            body = module.tree().body
        except Unreadable:
            raise _Stop(f"{display(module.file or module.name)} cannot be parsed") from None
        _Reader(self, module).statements(body)


class _Reader:
    """Reads one module's top level."""

    def __init__(self, walk: _Walk, module: Module) -> None:
        self._walk, self._module = walk, module
        self._names: dict[str, str] = {}  # what each name stands for; empty if the user defined it
        self._conditional = False

    def statements(self, body: list[ast.stmt]) -> None:
        for node in body:
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                if not self._import(node):
                    raise self._stop(node, "imports a module that was not found")
            elif isinstance(node, ast.If):
                self._if(node)
            elif isinstance(node, ast.Try):
                self._try(node)
            elif not self._is_inert(node):
                sets = any(dotted(part).endswith(("environ", "putenv")) for part in ast.walk(node))
                raise self._stop(node, "sets a variable" if sets else "runs code that could change a later import")

    def _if(self, node: ast.If) -> None:
        test = node.test
        if dotted(test).endswith("TYPE_CHECKING"):
            self.statements(node.orelse)
        elif ast.dump(test) == ast.dump(ast.parse("__name__ == '__main__'", mode="eval").body):
            self.statements(node.body if self._module.is_main else node.orelse)
        elif self._is_inert_value(test):
            previous, self._conditional = self._conditional, True
            self.statements(node.body + node.orelse)
            self._conditional = previous
        else:
            raise self._stop(node, "runs code that could change a later import")

    def _try(self, node: ast.Try) -> None:
        for statement in node.body:
            if not isinstance(statement, (ast.Import, ast.ImportFrom)):
                self.statements([statement])
            elif not self._import(statement):
                self.statements([inner for handler in node.handlers for inner in handler.body])
                break
        else:
            self.statements(node.orelse)
        self.statements(node.finalbody)

    def _import(self, node: ast.Import | ast.ImportFrom) -> bool:
        """Returns whether the module exists."""
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                self._names[alias.asname or top] = alias.name if alias.asname else top
                if not self._load(node, alias.name, []):
                    return False
            return True
        name = self._module.absolute(node)
        self._names.update({alias.asname or alias.name: f"{name}.{alias.name}" for alias in node.names})
        return self._load(node, name, [alias.name for alias in node.names])

    def _load(self, node: ast.stmt, name: str, members: list[str]) -> bool:
        finder = self._walk.finder
        top = finder.find(name.partition(".")[0])
        if top is None:
            return name == "__main__"
        if top.name in _NOT_REPLAYED or (top.name == "muster" and top.home != "user"):
            return True
        if top.home == "standard" and self._conditional:
            return True
        if self._conditional:
            raise self._stop(node, f"imports {top.name} under a condition")
        if top.home == "user":
            chain = finder.chain(name)
            for module in filter(None, [*chain, *(finder.find(f"{name}.{member}") for member in members)]):
                if module.home != "user":
                    raise self._stop(node, f"imports {module.name}, which is not known to survive a fork")
                self._walk.enter(module)
            return all(chain)
        if top.home == "installed" and top.name not in LIBRARIES:
            raise self._stop(node, f"imports {top.name}, which is not known to survive a fork")
        statement = f"from {name} import {', '.join(members)}" if members else f"import {name}"
        library = top.name if top.home == "installed" else None
        importer = "__main__" if self._module.is_main else self._module.name
        self._walk.steps.append((statement, library, importer, self._module.file or "", node.lineno))
        return True

    def _is_inert(self, node: ast.stmt) -> bool:
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
            self._names[node.name] = ""
            defaults = [*node.args.defaults, *filter(None, node.args.kw_defaults)]
            return node.name != "__init_subclass__" and self._is_inert_definition(node.decorator_list, defaults)
        if isinstance(node, ast.ClassDef):
            self._names[node.name] = ""
            # A metaclass is called as a decorator is.
            hooks = [*node.decorator_list, *(word.value for word in node.keywords if word.arg == "metaclass")]
            return self._is_inert_definition(hooks, node.bases) and all(map(self._is_inert, node.body))
        if isinstance(node, (ast.Assign, ast.AnnAssign)):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            parts = [part for target in targets for part in ast.walk(target)]
            self._names.update({part.id: "" for part in parts if isinstance(part, ast.Name)})
            only_names = not any(isinstance(part, (ast.Attribute, ast.Subscript)) for part in parts)
            return only_names and (node.value is None or self._is_inert_value(node.value))
        return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and self._is_inert_value(node.value))

    def _is_inert_definition(self, decorators: list[ast.expr], values: list[ast.expr]) -> bool:
        bare = [decorator for decorator in decorators if not isinstance(decorator, ast.Call)]
        return all(map(self._is_inert_callee, bare)) and all(map(self._is_inert_value, decorators + values))

    def _is_inert_value(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Lambda):
            return True
        if isinstance(node, ast.Call) and not self._is_inert_callee(node.func):
            return False
        return all(map(self._is_inert_value, ast.iter_child_nodes(node)))

    def _is_inert_callee(self, node: ast.expr) -> bool:
        if isinstance(node, ast.Attribute) and node.attr in _INERT_METHODS:
            return node.attr == "setter" or not dotted(node.value) or self._is_inert_name(dotted(node))
        return self._is_inert_name(dotted(node))

    def _is_inert_name(self, name: str) -> bool:
        first, dot, rest = name.partition(".")
        meaning = self._names.get(first, first)
        full = meaning and meaning + dot + rest
        return full in _INERT_CALLS or full.startswith(_INERT_MODULES)

    def _stop(self, node: ast.stmt, why: str) -> _Stop:
        return _Stop(f"{display(self._module.file or '')}:{node.lineno} {why}")
