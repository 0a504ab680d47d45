"""Reads the user's code once, for the warm parent's plan and for the agent's findings."""

from __future__ import annotations

import ast
import gc
import site
import sys
import warnings

from .. import ipc
from ..paths import display, first_path_entry
from . import findings as checks
from .leading_imports import LIBRARIES, finder_for, leading_imports
from .modules import Module, Unreadable
from .survey import ANY, Survey, written_variables

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .leading_imports import Step

# Building any of these imports torch._dynamo, which takes as long as torch itself.
_NEEDS_DYNAMO = frozenset(
    ["DistributedDataParallel", "FullyShardedDataParallel", "fully_shard", "optim", "Trainer", "Accelerator"]
)
# Some of these are read in native code, where the preload's own watch cannot see it.
_DYNAMO_VARIABLES = ("TORCHDYNAMO", "TORCHINDUCTOR", "TORCH_COMPILE", "TORCH_DYNAMO", "TORCH_LOGS", "TRITON", "TMP")


def main(order: dict[str, Any], plans: int, findings: int) -> None:
    warnings.simplefilter("ignore")  # the ranks will show what the compiler has to say
    gc.disable()  # syntax trees are many objects and no garbage: looking for it doubles the time
    kind, target = order["kind"], order["target"]
    finder = finder_for(kind, target)
    customizers = [finder.find("sitecustomize"), finder.find("usercustomize") if site.ENABLE_USER_SITE else None]
    own_path = list(sys.path)
    sys.path.insert(0, script_folder := first_path_entry(kind, target))
    _import_only_from(own_path)
    modules = [*filter(None, customizers), *finder.program(kind, target)]

    # The plan goes first: the rest of the reading then overlaps the imports.
    steps, stop = leading_imports(finder, modules) if order["plan"] else ([], None)
    if order["warm"]:
        ipc.send(plans, (steps, stop))
    found: list[dict[str, str]] = []
    if order["check"]:
        # First, as it follows the program's edits of sys.path, which the survey then has the benefit of.
        found += checks.code_findings(finder, modules, target)
    survey = Survey(finder, [module for module in modules if module and module.home == "user"])
    found += [*_mask_findings(survey), *_flag_findings(survey, order["late_flags"], target)]
    facts = {}
    if order["check"]:
        facts = checks.facts(survey) if order["compare"] else {}
        found += checks.requirement_findings(script_folder)
    written = _written(survey) if order["plan"] else []
    extra = _extra_steps(survey, written)
    basis = {
        "files": [module.file for module in survey.modules if module.file],
        "statements": [step[0] for step in steps],
        "written": written,
    }
    ipc.send(findings, {"findings": found, "facts": facts, "basis": basis})
    if order["warm"]:
        ipc.send(plans, (sorted(LIBRARIES & survey.libraries.keys()), extra, written))


def _import_only_from(path: list[str]) -> None:
    """`sys.path` is now the program's, but our own imports must not run a file of the user's with the same name."""
    builtins = sys.modules["builtins"]
    original = builtins.__import__

    def guarded(*args: Any, **kwargs: Any) -> Any:
        theirs, sys.path = sys.path, path
        try:
            return original(*args, **kwargs)
        finally:
            sys.path = theirs

    vars(builtins)["__import__"] = guarded


def _written(survey: Survey) -> list[str]:
    """What the user's code may set, and what a library that we do not know sets as it is imported."""
    names = {name for name, _, _ in survey.writes}
    for library in survey.libraries.values():
        if library.name not in LIBRARIES:
            names.update(_set_on_import(library))
    return sorted(names)


def _set_on_import(library: Module) -> list[str]:
    try:
        body = [node for node in library.tree().body if not isinstance(node, (ast.FunctionDef, ast.ClassDef))]
    except Unreadable:
        return []
    return [name for statement in body for node in ast.walk(statement) for name in written_variables(node)]


def _extra_steps(survey: Survey, written: list[str]) -> list[Step]:
    if _NEEDS_DYNAMO.isdisjoint(survey.words) or any(name.startswith((ANY, *_DYNAMO_VARIABLES)) for name in written):
        return []
    return [("import torch._dynamo", "torch._dynamo", "torch.optim", "torch", 1)]


def _mask_findings(survey: Survey) -> list[dict[str, str]]:
    return [
        {
            "severity": "warning",
            "text": f"{display(file)}:{line} sets CUDA_VISIBLE_DEVICES itself, which overrides the devices chosen here",
            "hint": "remove that line, and set the variable in front of the command",
        }
        for name, file, line in survey.writes
        if name == "CUDA_VISIBLE_DEVICES"
    ][:5]


def _flag_findings(survey: Survey, flags: list[str], target: str) -> list[dict[str, str]]:
    def stem(word: str) -> str:  # a long flag may be defined by a name, as in a dataclass
        return word.partition("=")[0].strip(",.'`[]").replace("--", "").replace("-", "_")

    mentioned = set(map(stem, survey.words)) if flags else set()
    return [late_flag_finding(flag, target) for flag in flags if stem(flag) not in mentioned]


def late_flag_finding(flag: str, target: str) -> dict[str, str]:
    return {
        "severity": "warning",
        "text": f"{flag} comes after {target}, so it goes to the script, which does not mention it",
        "hint": f"if it is meant for the launcher, put it before {target}",
    }
