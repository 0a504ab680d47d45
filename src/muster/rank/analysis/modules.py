"""Find and parse modules as the import system would, without running any of them."""

from __future__ import annotations

import ast
import importlib.machinery
import os
import site
import sys

from .. import megatron_helpers
from ..paths import first_path_entry, location_of_path

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MAX_SOURCE_BYTES = 8 << 20
# Importing one of these never makes another top-level module importable.
COMMON_LIBRARIES = frozenset(
    """
    PIL accelerate click datasets deepspeed einops filelock fsspec huggingface_hub hydra jinja2 matplotlib
    numpy omegaconf packaging pandas peft psutil pyarrow pydantic regex requests rich safetensors
    scipy sentencepiece sklearn sympy tensorboard tiktoken tokenizers torch torchaudio torchvision tqdm
    transformers trl typer typing_extensions wandb yaml
    """.split()  # noqa: SIM905
)


class Module:
    """A module that was found on disk. Its source is read and parsed on first use."""

    def __init__(self, name: str, file: str | None, folders: list[str] | None, location: str) -> None:
        self.name = name
        self.file = file
        self.folders = folders  # where its submodules are, if it is a package
        self.location = location  # "standard", "installed" or "user"
        self.package = name if folders is not None else name.rpartition(".")[0]
        self.is_main = self.is_outline = False
        self.source: bytes | None = None
        self._tree: ast.Module | None = None

    def replace_source(self, outline: str) -> None:
        """Analyse the outline of a function of `muster.run` in place of the script that calls it."""
        self.is_outline, self.source = True, outline.encode(errors="replace")
        self._tree = ast.parse(outline)

    def tree(self) -> ast.Module:
        """Return the module's syntax tree. Raise `UnreadableModule` if it has no Python source that parses."""
        if self._tree is None:
            try:
                source = b""
                if self.file is not None:
                    if not os.path.isfile(self.file) or os.path.getsize(self.file) > MAX_SOURCE_BYTES:
                        raise ValueError("not a plain file of ordinary size")  # reading a pipe would empty it
                    with open(self.file, "rb") as file:
                        source = self.source = file.read()
                self._tree = ast.parse(source, self.file or self.name)
            except (OSError, SyntaxError, ValueError, RecursionError, MemoryError) as error:
                raise UnreadableModule(self) from error
        return self._tree

    @property
    def text(self) -> str:
        """The source after a leading newline, so that line numbers index its lines.

        It is empty until `tree` is called.
        """
        return "\n" + (self.source or b"").decode(errors="replace")

    def resolve_import(self, node: ast.ImportFrom) -> str:
        """Return the absolute name that a `from` statement in this module imports, or "" if it climbs above the top."""
        if not node.level:
            return node.module or ""
        parts = self.package.split(".") if self.package else []
        if node.level > len(parts):
            return ""
        return ".".join([*parts[: len(parts) - node.level + 1], *filter(None, [node.module])])


class UnreadableModule(Exception):
    """A module has no Python source that can be parsed. `__cause__` says why."""


class ModuleFinder:
    """Finds modules by name on the current `sys.path`, and caches the results."""

    def __init__(self, own_package: str = "") -> None:
        self._own_package = own_package  # the package that is run with -m, which is the user's wherever it is installed
        self._found: dict[str, Module | None] = {}

    def find(self, name: str) -> Module | None:
        """Return the module with this dotted name, or None if it does not exist."""
        if name not in self._found:
            self._found[name] = self._search(name) if name else None
        return self._found[name]

    def forget_misses(self) -> None:
        """Forget the modules that were not found, and namespace packages. Call this when `sys.path` has changed."""
        self._found = {name: module for name, module in self._found.items() if module and module.file}

    def chain(self, name: str) -> list[Module | None]:
        """Return every module that importing `name` runs: its parent packages, and then the module itself."""
        parts = name.split(".")
        return [self.find(".".join(parts[: depth + 1])) for depth in range(len(parts))]

    def program(self, kind: str, target: str) -> list[Module | None]:
        """Return every module that starting the program runs. The last one is `__main__`."""
        modules: list[Module | None]
        if kind == "script":
            file = os.path.join(target, "__main__.py") if os.path.isdir(target) else target
            modules = [Module("__main__", os.path.abspath(file), None, "user")]
        else:
            modules = self.chain(target)
            if modules[-1] and modules[-1].folders is not None:
                modules.append(self.find(f"{target}.__main__"))
        if modules[-1]:
            modules[-1].is_main, modules[-1].location = True, "user"
        return modules

    def _search(self, name: str) -> Module | None:
        spec = self._find_spec(name)
        if spec is None:
            is_supplied_by_hook = name == "muster" or megatron_helpers.serves(name)
            return Module(name, None, None, "standard") if is_supplied_by_hook else None
        file = spec.origin if spec.has_location else None
        folders = None if spec.submodule_search_locations is None else list(spec.submodule_search_locations)
        path = file or (folders[0] + os.sep if folders else None)
        if path is None:
            location = "standard" if spec.origin in ("built-in", "frozen") else "installed"
        elif name.partition(".")[0] == self._own_package:
            location = "user"
        else:
            location = location_of_path(path)
        return Module(name, file, folders, location)

    def _find_spec(self, name: str) -> importlib.machinery.ModuleSpec | None:
        package, _, _ = name.rpartition(".")
        if package:
            parent = self.find(package)
            spec = _in_folders(name, parent.folders) if parent and parent.folders else None
        else:
            specs = (finder.find_spec(name, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        if spec is None and name == self._own_package == "muster":  # a recipe, from the copy that came with the job
            spec = _in_folders(name, [os.path.abspath(os.path.join(__file__, "..", "..", "..", ".."))])
        return spec


def finder_for(kind: str, target: str) -> ModuleFinder:
    """Return a finder for a program.

    A package that is run with -m counts as the user's, unless it is a common library.
    """
    package = target.partition(".")[0]
    return ModuleFinder(package if kind == "module" and package not in COMMON_LIBRARIES else "")


def enter_program(kind: str, target: str, outline: str = "") -> tuple[ModuleFinder, list[Module | None]]:
    """Set `sys.path` as the program will have it. Return a finder, and the modules that run at the start."""
    finder = finder_for(kind, target)
    customizers = [finder.find("sitecustomize"), finder.find("usercustomize") if site.ENABLE_USER_SITE else None]
    own_path = list(sys.path)
    sys.path.insert(0, first_path_entry(kind, target))
    _import_only_from(own_path)
    program = finder.program(kind, target)
    if outline and program[-1]:
        try:
            program[-1].replace_source(outline)
        except SyntaxError:  # this Python is older than the caller's, which the ranks will report
            program.clear()
    return finder, [*filter(None, customizers), *program]


def _import_only_from(path: list[str]) -> None:
    """Make this process's own imports use `path`.

    `sys.path` is now the program's, and one of the user's files could otherwise run in place of a standard module.
    """
    builtins = sys.modules["builtins"]
    original = builtins.__import__

    def import_from_own_path(*args: Any, **kwargs: Any) -> Any:
        program_path, sys.path = sys.path, path
        try:
            return original(*args, **kwargs)
        finally:
            sys.path = program_path

    vars(builtins)["__import__"] = import_from_own_path


def _in_folders(name: str, folders: list[str]) -> importlib.machinery.ModuleSpec | None:
    """Find a submodule in its package's folders.

    `PathFinder` would need a namespace package's parent to be imported.
    """
    machinery = importlib.machinery
    loaders = (
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )
    portions: list[str] = []
    for folder in folders:
        finder = sys.path_importer_cache.setdefault(folder, machinery.FileFinder(folder, *loaders))
        spec = finder.find_spec(name) if finder else None
        if spec and spec.loader:
            return spec
        portions += (spec and spec.submodule_search_locations) or []
    namespace = machinery.ModuleSpec(name, None)
    namespace.submodule_search_locations = portions
    return namespace if portions else None


def inner_statements(node: ast.stmt) -> list[ast.stmt]:
    """Return the statements directly inside a compound statement, from all of its branches."""
    fields = vars(node)
    clauses = [*fields.get("handlers", ()), *fields.get("cases", ())]
    handled = [statement for clause in clauses for statement in clause.body]
    return [*fields.get("body", ()), *handled, *fields.get("orelse", ()), *fields.get("finalbody", ())]


def live_branches(module: Module, node: ast.If) -> list[ast.stmt]:
    """Return the statements of an `if` that can run.

    That leaves out `if TYPE_CHECKING`, and `if __name__ == "__main__"` in a module that is only imported.
    """
    test = node.test
    for_main = (
        isinstance(test, ast.Compare) and dotted_name(test.left) == "__name__" and isinstance(test.ops[0], ast.Eq)
    )
    if for_main and getattr(vars(test)["comparators"][0], "value", "") == "__main__" and not module.is_main:
        return node.orelse
    return node.orelse if dotted_name(test).endswith("TYPE_CHECKING") else [*node.body, *node.orelse]


def imports_in(module: Module, node: ast.stmt) -> list[tuple[str, list[str]]]:
    """Return each module that a statement imports, with the names that it takes from it."""
    if isinstance(node, ast.Import):
        return [(alias.name, []) for alias in node.names]
    if isinstance(node, ast.ImportFrom) and (name := module.resolve_import(node)):
        return [(name, [alias.name for alias in node.names])]
    return []


def dotted_name(node: ast.AST) -> str:
    """Return "a.b.c" for a name and its attributes, or "" for any other expression."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute) and (base := dotted_name(node.value)):
        return f"{base}.{node.attr}"
    return ""
