"""Preflight's checks of the user's code and its environment, as the fields of `events.Finding`."""

from __future__ import annotations

import os
import re
import sys

from .. import megatron_helpers
from ..hook.exceptions import installer
from ..paths import display
from ..warm import sources, variables
from . import requirements
from .missing_imports import Problem
from .modules import Finder, Module
from .start_up import IN_TRY
from .survey import Survey

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    Finding = dict[str, Any]

_ALWAYS_COMPARED = ("torch", "numpy", "transformers", "deepspeed", "nvidia-nccl")
_MOST_NAMED = 8
# A script that uses one of these has flags that its own source does not name.
_FLAG_LIBRARIES = re.compile(r"\b(HfArgumentParser|TrlParser|add_config_arguments|jsonargparse|tyro|simple_parsing)\b")
_READS_VARIABLE = re.compile(r"""(?:environ\[|environ\.get\(|getenv\()\s*['"](\w+)['"]|['"]([A-Z][A-Z0-9_]+)['"]""")
# Each host or login has its own, and a script that reads one expects that.
_DIFFERS_BY_HOST = re.compile(
    r"HOME|HOST(NAME)?|USER(NAME)?|LOGNAME|SHELL|TERM|DISPLAY|LANG|LC_.*|PWD|(LD_LIBRARY_|PYTHON)?PATH|TMPDIR|XDG_.*"
    r"|SSH_.*|VIRTUAL_ENV|CONDA_.*|(SLURM|SKYPILOT|OMPI|PMIX?|MUSTER)D?_.*|NODE_RANK|JOB_COMPLETION_INDEX|POD_.*"
    r"|OMP_NUM_THREADS|NVIDIA_.*"
)


def code_findings(
    finder: Finder, modules: list[Module | None], target: str, problems: list[Problem]
) -> Iterator[Finding]:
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
        text = f"no module named {_some([repr(name) for name in optional])} in {sys.executable}"
        errors = [*map(_error_text, optional), *(f"name '{name.lower()}' is not defined" for name in optional)]
        yield _doubt(f"{text}, but the import is inside try", foretells="\n".join(errors))


def _doubt(text: str, **fields: str) -> Finding:
    """Return a warning that only `muster check` shows, and the verdict of a job that fails as it foretells."""
    return {"severity": "warning", "is_doubt": True, "text": text, **fields}


def _some(names: list[str]) -> str:
    shown = ", ".join(names[:_MOST_NAMED])
    return f"{shown}, and more" if len(names) > _MOST_NAMED else shown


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
        "is_doubt": bool(problem.doubt),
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
        "is_doubt": bool(problem.doubt),
        "text": f"{where}: {type(problem.error).__name__}: {problem.error.msg}",
        "evidence": f"    {problem.error.text.strip()[:200]}" if problem.error.text else "",
        "hint": f"correct it; {sys.executable} is Python {sys.version.split()[0]}"
        if (problem.module.file or "").endswith(".py")
        else f"if it is not Python, run it with `muster ./{display(problem.module.file or '')}`",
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
        absent = [re.split(r"[^\w.-]", text)[0].replace("-", "_") for _, text, version in unmet if not version]
        yield _doubt(
            f"{sys.executable} does not meet {display(path)}: {_some(wants)}",
            hint=f"{installer()} -r {display(path)}",
            where=unmet[0][0],
            foretells="\n".join([*map(_error_text, absent), "cannot import name"]),
        )


def device_findings(survey: Survey) -> list[Finding]:
    errors = "invalid device ordinal\nduplicate gpu\nno cuda gpus\ncuda out of memory"
    found = []
    for module in survey.modules:
        for name, code in sources.variable_writes(module.text):
            if name == "CUDA_VISIBLE_DEVICES" and ".setdefault" not in code:
                line = module.text.split("\n").index(code)
                text = f"{display(module.file or '')}:{line} sets CUDA_VISIBLE_DEVICES itself"
                hint = "remove that line, and set the variable in front of the command"
                found.append(_doubt(f"{text}, which overrides the devices chosen here", hint=hint, foretells=errors))
    return found[:5]


def flag_findings(survey: Survey, flags: list[str], target: str) -> list[Finding]:
    """Warn of a launcher's flag that follows the script, unless the script may have such a flag itself."""
    text = "".join(module.text for module in survey.modules) if flags else ""
    is_doubt = not survey.is_complete or bool(_FLAG_LIBRARIES.search(text))
    found = []
    for flag in flags:
        # A long flag may be defined by a name, as in a dataclass.
        name = re.sub("[-_]", "[-_]", flag[2:]) if flag.startswith("--") else flag
        if not re.search(rf"(?<!\w){name}\b", text):
            found.append({**late_flag_finding(flag, target), "is_doubt": is_doubt, "foretells": flag.lower()})
    return found


def late_flag_finding(flag: str, target: str) -> Finding:
    return {
        "severity": "warning",
        "text": f"{flag} comes after {target}, so it goes to the script, which does not mention it",
        "hint": f"if it is meant for the launcher, put it before {target}",
    }


def variables_read(survey: Survey) -> list[str]:
    """Return the environment variables that the user's code may read, and that should be the same on every host."""
    texts = [module.text for module in survey.modules if "environ" in module.text or "getenv" in module.text]
    names = {named or quoted for text in texts for named, quoted in _READS_VARIABLE.findall(text)}
    return sorted(
        name for name in names if not (_DIFFERS_BY_HOST.fullmatch(name) or variables.is_set_by_launcher(name))
    )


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
