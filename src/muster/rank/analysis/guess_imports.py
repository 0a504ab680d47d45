"""Guess from its source which libraries a program imports, for the warm start of its first launch.

A rank checks each preloaded import before it uses it, so a wrong guess is safe. But a wrong guess makes the rank run
the script again from the top. Guessing therefore stops at the first statement that could affect a later import. Later
launches use what the ranks really imported.
"""

from __future__ import annotations

import ast
import gc
import os
import re
import sys
import warnings

from ..warm import env_vars, source_search
from ..warm.trace import ImportTrace
from .import_graph import ImportGraph
from .modules import Module, ModuleFinder, dotted_name, enter_program, imports_in
from .startup import IN_CONDITION, StartupStatements, Statement, calls_made, stores_made

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..warm.trace import TraceEntry

_CPU_SECONDS = 0.3  # for each of the two passes over the code; preloading waits for them
_NEEDS_TORCH = frozenset(
    "torch torchvision accelerate deepspeed lightning pytorch_lightning peft timm transformers trl".split()  # noqa: SIM905
)
# Building any of these imports torch._dynamo, which takes as long as torch itself.
_NEEDS_DYNAMO = re.compile(
    r"\b(DistributedDataParallel|FullyShardedDataParallel|fully_shard|optim|Trainer|Accelerator)\b"
)
_HARMLESS_CALL = re.compile(r"(logging|warnings|re|typing|dataclasses|functools|pathlib|time|os\.path)\..*|os\.get\w+")


def guess_imports(kind: str, target: str, outline: str = "") -> tuple[list[TraceEntry], dict[str, str]]:
    """Return the imports to preload, and the environment variables whose values cannot be predicted.

    Call this in a child process, because it edits `os.environ` and `sys.path`.
    """
    warnings.simplefilter("ignore")  # the ranks will show the compiler's warnings
    gc.disable()  # syntax trees are many objects and no garbage, and collecting would double the time
    finder, roots = enter_program(kind, target, outline)
    guesser = _ImportGuesser(finder)
    for module in roots:
        if module and module.location == "installed" and module.name not in ("sitecustomize", "usercustomize"):
            guesser.add(module.name)
    for statement in StartupStatements(finder, roots, _CPU_SECONDS):
        if not guesser.follow(statement):
            break
    return guesser.entries, _add_torch(guesser, ImportGraph(finder, roots, _CPU_SECONDS))


def _add_torch(guesser: _ImportGuesser, graph: ImportGraph) -> dict[str, str]:
    """Add torch and torch._dynamo if the code needs them. Return the environment variables that it may set first."""
    if _NEEDS_TORCH.isdisjoint(graph.libraries):
        return {}
    texts = [module.text for module in graph.modules]
    written = {
        name for text in texts for name, code in source_search.env_writes(text) if code not in guesser.applied_lines
    }
    reaches_torch = any(re.split("[.:]", name)[0] in _NEEDS_TORCH for name, _, _ in guesser.entries)
    if written and not reaches_torch:
        if "" not in written:
            guesser.add("torch")
        return dict.fromkeys(written - {""}, "the script may set first")
    guesser.add("torch")
    is_patched = any(
        map(_may_affect_dynamo, (names for text in texts for names in source_search.attribute_writes(text)))
    )
    is_set_late = any(not name or name.startswith(("TORCH", "TRITON", "TMP")) for name in written)
    if any(map(_NEEDS_DYNAMO.search, texts)) and not is_patched and not is_set_late:
        guesser.add("torch._dynamo")
    return {}


def _may_affect_dynamo(assigned: list[str]) -> bool:
    """Return whether an assignment to this dotted name patches something that torch._dynamo reads on import."""
    is_setting = not {"backends", "config", "path", "argv"}.isdisjoint(assigned)
    return assigned[0] in ("torch", "nn", "functional", "distributed", "sys", "builtins") and not is_setting


class _ImportGuesser:
    """Steps through a program's first statements, and collects the library imports among them."""

    def __init__(self, finder: ModuleFinder) -> None:
        self.entries: list[TraceEntry] = []
        self.applied_lines: set[str] = set()  # the source lines that set an environment variable to a constant
        self._finder = finder
        self._trace = ImportTrace(env_vars.environment(), list(sys.path), (), [])
        # Maps (module, local name) to the full name that was imported.
        self._imported_names: dict[tuple[str, str], str] = {}

    def add(self, entry: str) -> None:
        self.entries.append((entry, 0, self._trace.context()))

    def follow(self, statement: Statement) -> bool:
        """Process one statement. Return whether the imports after it can still be predicted."""
        module, node = statement.module, statement.node
        if node is None:
            return False
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            self._import(module, node, statement.guard)
            return True
        if statement.edits_path or self._apply_env_write(statement):
            return statement.guard != IN_CONDITION
        if not all(self._qualified_name(module, target).startswith("torch.backends.") for target in stores_made(node)):
            return False
        return all(self._is_harmless_call(module, callee) for callee in calls_made(node))

    def _import(self, module: Module, node: ast.Import | ast.ImportFrom, guard: str | None) -> None:
        for name, members in imports_in(module, node):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                if members:
                    qualified = f"{name}.{alias.name}"
                elif alias.asname:
                    qualified = alias.name
                else:
                    qualified = top
                self._imported_names[module.name, alias.asname or top] = qualified
            found = self._finder.find(name.partition(".")[0])
            if found and found.location == "installed" and guard != IN_CONDITION:
                self.add(f"{name}:{','.join(members)}" if members and members != ["*"] else name)

    def _apply_env_write(self, statement: Statement) -> bool:
        """Apply the statement if it sets an environment variable to a constant, and return whether it does."""
        node = statement.node
        if isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Subscript):
            parts, owner, overrides = [target.slice, node.value], dotted_name(target.value), True
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            parts, owner, overrides = node.value.args, dotted_name(node.value.func).replace(".setdefault", ""), False
        else:
            return False
        constants = [part.value for part in parts if isinstance(part, ast.Constant) and isinstance(part.value, str)]
        if owner not in ("os.environ", "environ") or len(parts) != 2 or len(constants) != 2:
            return False
        if statement.guard != IN_CONDITION:
            if overrides or constants[0] not in os.environ:
                os.environ[constants[0]] = constants[1]
            self.applied_lines.add(statement.module.text.split("\n")[node.lineno])
        return True

    def _qualified_name(self, module: Module, node: ast.AST) -> str:
        """Return an expression's full dotted name with import aliases resolved, or "" if it was not imported."""
        first, dot, rest = dotted_name(node).partition(".")
        qualified = self._imported_names.get((module.name, first))
        return qualified + dot + rest if qualified else ""

    def _is_harmless_call(self, module: Module, callee: ast.expr) -> bool:
        qualified = self._qualified_name(module, callee)
        if qualified:
            is_logger = qualified.endswith(("get_logger", "require_version", "check_min_version"))
            return is_logger or qualified == "os.environ.get" or bool(_HARMLESS_CALL.fullmatch(qualified))
        if isinstance(callee, ast.Name):
            return callee.id in vars(sys.modules["builtins"]) and callee.id not in ("exec", "eval", "setattr", "open")
        return getattr(callee, "attr", "") in ("resolve", "absolute", "format", "join", "lower", "setter", "split")
