"""Guess the imports of a program that has not been launched before, from its source.

A rank checks each guess before it uses it, but a wrong one makes it start over. So the guess ends at the first
statement that looks as if it prepares a later import. Later launches go by what the ranks really imported.
"""

from __future__ import annotations

import ast
import gc
import os
import re
import sys
import warnings

from ..warm import sources, variables
from ..warm.trace import ImportTrace
from .modules import Finder, Module, dotted, enter_program, imports_in
from .start_up import IN_CONDITION, StartUp, Statement, calls_made, stores_made
from .survey import Survey

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..warm.trace import Entry

_CPU_SECONDS = 0.3  # for each of two readings; nothing is imported meanwhile
_NEEDS_TORCH = frozenset(
    "torch torchvision accelerate deepspeed lightning pytorch_lightning peft timm transformers trl".split()  # noqa: SIM905
)
# Building any of these imports torch._dynamo, which takes as long as torch itself.
_NEEDS_DYNAMO = re.compile(
    r"\b(DistributedDataParallel|FullyShardedDataParallel|fully_shard|optim|Trainer|Accelerator)\b"
)
_HARMLESS_CALL = re.compile(r"(logging|warnings|re|typing|dataclasses|functools|pathlib|time|os\.path)\..*|os\.get\w+")


def guess_imports(kind: str, target: str) -> tuple[list[Entry], dict[str, str]]:
    """Return the imports to preload, and the variables in doubt. Call it in a child: it edits the environment."""
    warnings.simplefilter("ignore")  # the ranks will show what the compiler has to say
    gc.disable()  # syntax trees are many objects and no garbage: looking for it doubles the time
    finder, roots = enter_program(kind, target)
    guess = _Guess(finder)
    for module in roots:
        if module and module.home == "installed" and module.name not in ("sitecustomize", "usercustomize"):
            guess.add(module.name)
    for statement in StartUp(finder, roots, _CPU_SECONDS):
        if not guess.follow(statement):
            break
    return guess.entries, _add_torch(guess, Survey(finder, roots, _CPU_SECONDS))


def _add_torch(guess: _Guess, survey: Survey) -> dict[str, str]:
    """Add torch and torch._dynamo if the rest of the code needs them. Return the variables that it may set first."""
    if _NEEDS_TORCH.isdisjoint(survey.libraries):
        return {}
    texts = [module.text for module in survey.modules]
    written = {name for text in texts for name, code in sources.variable_writes(text) if code not in guess.followed}
    reaches_torch = any(re.split("[.:]", name)[0] in _NEEDS_TORCH for name, _, _ in guess.entries)
    if written and not reaches_torch:
        if "" not in written:
            guess.add("torch")
        return dict.fromkeys(written - {""}, "the script may set first")
    guess.add("torch")
    is_patched = any(map(_may_affect_dynamo, (names for text in texts for names in sources.attribute_writes(text))))
    is_set_late = any(not name or name.startswith(("TORCH", "TRITON", "TMP")) for name in written)
    if any(map(_NEEDS_DYNAMO.search, texts)) and not is_patched and not is_set_late:
        guess.add("torch._dynamo")
    return {}


def _may_affect_dynamo(assigned: list[str]) -> bool:
    is_setting = not {"backends", "config", "path", "argv"}.isdisjoint(assigned)
    return assigned[0] in ("torch", "nn", "functional", "distributed", "sys", "builtins") and not is_setting


class _Guess:
    def __init__(self, finder: Finder) -> None:
        self.entries: list[Entry] = []
        self.followed: set[str] = set()  # the code of the lines that set a variable to a known value
        self._finder = finder
        self._trace = ImportTrace(variables.environment(), list(sys.path), (), [])
        self._meanings: dict[tuple[str, str], str] = {}  # by module and name, what was imported under that name

    def add(self, entry: str) -> None:
        self.entries.append((entry, 0, self._trace.context()))

    def follow(self, statement: Statement) -> bool:
        """Take in one statement. Return whether the imports after it can still be foreseen."""
        module, node = statement.module, statement.node
        if node is None:
            return False
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            self._import(module, node, statement.guard)
            return True
        if statement.edits_path or self._set_variable(statement):
            return statement.guard != IN_CONDITION
        if not all(self._meaning(module, target).startswith("torch.backends.") for target in stores_made(node)):
            return False
        return all(self._is_harmless_call(module, callee) for callee in calls_made(node))

    def _import(self, module: Module, node: ast.Import | ast.ImportFrom, guard: str | None) -> None:
        for name, members in imports_in(module, node):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                meaning = f"{name}.{alias.name}" if members else alias.name if alias.asname else top
                self._meanings[module.name, alias.asname or top] = meaning
            found = self._finder.find(name.partition(".")[0])
            if found and found.home == "installed" and guard != IN_CONDITION:
                self.add(f"{name}:{','.join(members)}" if members and members != ["*"] else name)

    def _set_variable(self, statement: Statement) -> bool:
        """Carry out the statement if it sets an environment variable to a constant."""
        node = statement.node
        if isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Subscript):
            parts, owner, overrides = [target.slice, node.value], dotted(target.value), True
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            parts, owner, overrides = node.value.args, dotted(node.value.func).replace(".setdefault", ""), False
        else:
            return False
        constants = [part.value for part in parts if isinstance(part, ast.Constant) and isinstance(part.value, str)]
        if owner not in ("os.environ", "environ") or len(parts) != 2 or len(constants) != 2:
            return False
        if statement.guard != IN_CONDITION:
            if overrides or constants[0] not in os.environ:
                os.environ[constants[0]] = constants[1]
            self.followed.add(statement.module.text.split("\n")[node.lineno])
        return True

    def _meaning(self, module: Module, node: ast.AST) -> str:
        """Return the full name of what an expression starts from, or nothing if it was not imported."""
        first, dot, rest = dotted(node).partition(".")
        meaning = self._meanings.get((module.name, first))
        return meaning + dot + rest if meaning else ""

    def _is_harmless_call(self, module: Module, callee: ast.expr) -> bool:
        meaning = self._meaning(module, callee)
        if meaning:
            is_logger = meaning.endswith(("get_logger", "require_version", "check_min_version"))
            return is_logger or meaning == "os.environ.get" or bool(_HARMLESS_CALL.fullmatch(meaning))
        if isinstance(callee, ast.Name):
            return callee.id in vars(sys.modules["builtins"]) and callee.id not in ("exec", "eval", "setattr", "open")
        return getattr(callee, "attr", "") in ("resolve", "absolute", "format", "join", "lower", "setter", "split")
