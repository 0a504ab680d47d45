"""Preflight's checks of the user's code and its environment, as the fields of `events.Finding`."""

from __future__ import annotations

import os
import sys

from .. import megatron_helpers
from ..hook.exceptions import installer
from ..paths import display, is_installed
from . import requirements
from .missing_imports import IN_TRY, ImportCheck, Problem
from .modules import Finder, Module
from .survey import Survey

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    Finding = dict[str, str]

_ALWAYS_COMPARED = ("torch", "numpy", "transformers", "deepspeed", "nvidia-nccl")


def code_findings(finder: Finder, modules: list[Module | None], target: str) -> Iterator[Finding]:
    problems = _problems(finder, modules)
    if None in modules:  # `-m` names a module that is not there
        packages_above = list(filter(None, finder.chain(target)))
        doubt = "unless its package makes it" if any(package.file for package in packages_above) else None
        missing = target if packages_above else target.partition(".")[0]
        yield _missing(Problem(Module("", None, None, "user"), 0, doubt, missing=missing))
    told = set()
    optional = []
    for problem in sorted(problems, key=lambda problem: (problem.doubt is not None, problem.doubt == IN_TRY)):
        subject = problem.missing or problem.module.name
        if subject in told:
            continue
        told.add(subject)
        if problem.error:
            yield _syntax(problem)
        elif problem.doubt == IN_TRY:
            optional.append(subject)
        else:
            yield _missing(problem)
    if optional:
        names = ", ".join(map(repr, optional[:8])) + ", and more" * (len(optional) > 8)
        text = f"no module named {names} in {sys.executable}, but the import is inside try"
        yield {"severity": "warning", "text": text, "foretells": "\n".join(map(_error_text, optional))}


def _problems(finder: Finder, modules: list[Module | None]) -> list[Problem]:
    main = modules[-1]
    if main and main.package and main.file and is_installed(main.file):
        # The rest of an installed package is first trusted as any library is. Read as the user's own code, a large
        # one nearly always holds something that casts doubt on the module's own imports.
        path, plain = list(sys.path), Finder()
        problems = ImportCheck(plain, plain.program("module", main.name)).problems
        if any(not problem.doubt for problem in problems):
            return problems
        sys.path[:] = path
        return problems + ImportCheck(finder, modules).problems
    return ImportCheck(finder, modules).problems


def _error_text(module: str) -> str:
    return f"no module named '{module.lower()}'"


def _missing(problem: Problem) -> Finding:
    where = f"{display(problem.module.file)}:{problem.line}" if problem.module.file else "-m"
    hint = f"if it is a library, install it there: {installer()} {requirements.package_for(problem.missing)}"
    if problem.module.name.startswith(("muster.recipes", "muster.training")):
        hint = f'the recipes need an extra: run `{installer()} ".[train]"` in a clone of Muster'
    elif problem.missing in megatron_helpers.COMPILED:
        hint = "Megatron builds it with make and g++; with --megatron-helpers it needs neither"
    return {
        "severity": "warning" if problem.doubt else "fatal",
        "text": f"no module named '{problem.missing}' in {sys.executable}",
        "evidence": f"imported by {where}" + (f", {problem.doubt}" if problem.doubt else ""),
        "hint": hint,
        "where": where,
        "foretells": _error_text(problem.missing),
    }


def _syntax(problem: Problem) -> Finding:
    where = f"{display(problem.module.file or '')}:{problem.line}"
    return {
        "severity": "warning" if problem.doubt else "fatal",
        "text": f"{where}: {type(problem.error).__name__}: {problem.error.msg}",
        "evidence": f"    {problem.error.text.strip()[:200]}" if problem.error.text else "",
        "hint": f"correct it; {sys.executable} is Python {sys.version.split()[0]}"
        if (problem.module.file or "").endswith(".py")
        else "if it is not Python, run it with --no-python",
        "where": where,
        "foretells": str(problem.error.msg).lower(),
    }


def requirement_findings(script_folder: str) -> Iterator[Finding]:
    """Only warnings: a file of requirements often lists what this script never imports."""
    paths = [os.path.join(folder, "requirements.txt") for folder in (script_folder, os.getcwd())]
    path = next(filter(os.path.isfile, paths), None)
    unmet = list(requirements.unmet(display(path), requirements.installed())) if path else []
    if path and unmet:
        wants = [f"{text} ({f'has {version}' if version else 'not installed'})" for _, text, version in unmet]
        yield {
            "severity": "warning",
            "text": f"{sys.executable} does not meet {display(path)}: {', '.join(wants[:8])}"
            + ", and more" * (len(wants) > 8),
            "hint": f"{installer()} -r {display(path)}",
            "where": unmet[0][0],
        }


def facts(survey: Survey) -> dict[str, str]:
    import hashlib

    imported = {requirements.canonical(requirements.package_for(name)) for name in survey.libraries}
    found = {"Python": sys.version.split()[0]}
    for name, version in sorted(requirements.installed().items()):
        if version and (name in imported or name in _ALWAYS_COMPARED or name.startswith("nvidia-nccl")):
            found[name] = version
    for module in survey.modules:
        if module.file and module.source is not None:
            found[display(module.file)] = hashlib.sha256(module.source).hexdigest()[:12]
    return found
