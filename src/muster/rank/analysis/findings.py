"""Preflight's checks of the user's code and Python environment. They run in a short-lived process of the ranks' Python.

Each finding is a dictionary with the fields of `events.Finding`. An uncertain one (`is_doubt`) is shown only by `muster
check`, or in the verdict if the job then fails with one of the errors that the finding `foretells`.
"""

from __future__ import annotations

import gc
import os
import re
import sys
import warnings

from .. import ipc, megatron_helpers
from ..hook.exceptions import pip_install_command
from ..paths import display_path
from ..warm import env_vars, source_search
from . import requirements
from .import_graph import ImportGraph
from .missing_imports import ImportProblem, other_problems, startup_problems
from .modules import Module, ModuleFinder, enter_program
from .startup import IN_TRY

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any, NoReturn

    Finding = dict[str, Any]

# CPU seconds for each of the two passes over the code. A launch on one host waits for them, so it takes the quick
# ones: only the imports near the start of the program can be certain to fail.
_THOROUGH_SECONDS, _QUICK_SECONDS = 3.0, 0.1
_ALWAYS_COMPARED = ("torch", "numpy", "transformers", "deepspeed", "nvidia-nccl")
_MAX_NAMES = 8
# A script that uses one of these has flags that its own source does not name.
_FLAG_LIBRARIES = re.compile(r"\b(HfArgumentParser|TrlParser|add_config_arguments|jsonargparse|tyro|simple_parsing)\b")
_READS_ENV_VAR = re.compile(r"""(?:environ\[|environ\.get\(|getenv\()\s*['"](\w+)['"]|['"]([A-Z][A-Z0-9_]+)['"]""")
# These environment variables differ between hosts or logins, and a script that reads one expects that.
_DIFFERS_BY_HOST = re.compile(
    r"HOME|HOST(NAME)?|USER(NAME)?|LOGNAME|SHELL|TERM|DISPLAY|LANG|LC_.*|PWD|(LD_LIBRARY_|PYTHON)?PATH|TMPDIR|XDG_.*"
    r"|SSH_.*|VIRTUAL_ENV|CONDA_.*|(SLURM|SKYPILOT|OMPI|PMIX?|MUSTER)D?_.*|NODE_RANK|JOB_COMPLETION_INDEX|POD_.*"
    r"|OMP_NUM_THREADS|NVIDIA_.*"
)


def scan_and_exit(request: dict[str, Any]) -> NoReturn:
    """Send the result of `scan` to the agent, and exit."""
    try:
        ipc.send(ipc.CONTROL_FD, scan(request))
    finally:
        os._exit(0)


def scan(request: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of `events.Checked`, and the environment variables that the code reads.

    This edits `sys.path`, so call it in a process of its own.
    """
    warnings.simplefilter("ignore")  # the ranks will show the compiler's warnings
    gc.disable()  # syntax trees are many objects and no garbage, and collecting would double the time
    target = request["target"]
    finder, modules = enter_program(request["kind"], target, request["outline"])
    script_folder = sys.path[0]
    cpu_seconds = _THOROUGH_SECONDS if request["thorough"] else _QUICK_SECONDS
    # This pass comes first because it applies the program's edits of sys.path, which the import graph needs.
    problems = startup_problems(finder, modules, cpu_seconds)
    graph = ImportGraph(finder, modules, cpu_seconds)
    findings = [*_device_findings(graph), *_flag_findings(graph, request["late_flags"], target)]
    if request["check"]:
        findings += _import_findings(finder, modules, target, problems + other_problems(finder, graph))
        findings += _requirement_findings(script_folder)
    return {
        "findings": findings,
        "facts": _versions_and_hashes(graph) if request["check"] and request["compare"] else {},
        "variables": _env_vars_read(graph) if request["thorough"] else [],
    }


def _import_findings(
    finder: ModuleFinder, modules: list[Module | None], target: str, problems: list[ImportProblem]
) -> Iterator[Finding]:
    """Yield a finding for each missing module and each syntax error, the certain ones first."""
    if None in modules:  # the module given to -m does not exist
        packages_above = list(filter(None, finder.chain(target)))
        uncertainty = (
            "but importing its parent package may create it"
            if any(package.file for package in packages_above)
            else None
        )
        missing = target if packages_above else target.partition(".")[0]
        yield _missing_module_finding(ImportProblem(Module("", None, None, "user"), 0, uncertainty, missing=missing))
    reported = set()
    optional = []
    for problem in sorted(
        problems, key=lambda problem: (problem.uncertainty is not None, problem.uncertainty == IN_TRY)
    ):
        subject = problem.missing or problem.module.name
        if subject in reported:
            continue
        reported.add(subject)
        if problem.error:
            yield _syntax_error_finding(problem)
        elif problem.uncertainty == IN_TRY:
            optional.append(subject)
        else:
            yield _missing_module_finding(problem)
    if optional:
        text = f"no module named {_abbreviate([repr(name) for name in optional])} in {sys.executable}"
        errors = [*map(_error_text, optional), *(f"name '{name.lower()}' is not defined" for name in optional)]
        yield _uncertain_warning(f"{text}, but the import is inside a try block", foretells="\n".join(errors))


def _uncertain_warning(text: str, **fields: str) -> Finding:
    """Return a warning that is shown only by `muster check`, or if the job fails with the predicted error."""
    return {"severity": "warning", "is_doubt": True, "text": text, **fields}


def _abbreviate(names: list[str]) -> str:
    shown = ", ".join(names[:_MAX_NAMES])
    return f"{shown}, and more" if len(names) > _MAX_NAMES else shown


def _error_text(module: str) -> str:
    return f"no module named '{module.lower()}'"


def _missing_module_finding(problem: ImportProblem) -> Finding:
    if problem.module.is_outline:
        where, evidence = "muster.run", "the function or its arguments need it"
    elif problem.module.file:
        where = f"{display_path(problem.module.file)}:{problem.line}"
        evidence = f"imported by {where}"
    else:
        where, evidence = "-m", "it is the module given to -m"
    if problem.uncertainty:
        evidence += f", {problem.uncertainty}"
    hint = f"if it is a library, install it there: {pip_install_command()} {requirements.package_for(problem.missing)}"
    if problem.module.name.startswith(("muster.recipes", "muster.training")):
        hint = f'the recipes need an extra: run `{pip_install_command()} ".[train]"` in a clone of Muster'
    elif problem.module.is_outline:
        hint += "; if it is your own, sync=True copies the working directory"
    elif not problem.module.file and problem.uncertainty:
        hint = "its package exists, so check the rest of the name"
    elif problem.missing in megatron_helpers.COMPILED:
        hint = "Megatron builds it with make and g++; with --megatron-helpers it needs neither"
    return {
        "severity": "warning" if problem.uncertainty else "fatal",
        "is_doubt": bool(problem.uncertainty),
        "text": f"no module named '{problem.missing}' in {sys.executable}",
        "evidence": evidence,
        "hint": hint,
        "where": where,
        "foretells": _error_text(problem.missing),
    }


def _syntax_error_finding(problem: ImportProblem) -> Finding:
    file = display_path(problem.module.file or "")
    where = f"{file}:{problem.line}"
    if file.endswith(".py"):
        hint = f"correct it; {sys.executable} is Python {sys.version.split()[0]}"
    else:
        hint = f"if it is not Python, run it with `muster ./{file}`"
    return {
        "severity": "warning" if problem.uncertainty else "fatal",
        "is_doubt": bool(problem.uncertainty),
        "text": f"{where}: {type(problem.error).__name__}: {problem.error.msg}",
        "evidence": f"    {problem.error.text.strip()[:200]}" if problem.error.text else "",
        "hint": hint,
        "where": where,
        "foretells": str(problem.error.msg).lower(),
    }


def _requirement_findings(script_folder: str) -> Iterator[Finding]:
    """Warn of unmet lines in requirements.txt.

    It is only a warning, since the script may never import those packages.
    """
    paths = [os.path.join(folder, "requirements.txt") for folder in (script_folder, os.getcwd())]
    path = next(filter(os.path.isfile, paths), None)
    unmet = list(requirements.unmet(display_path(path), requirements.installed())) if path else []
    if path and unmet:
        wants = [f"{text} ({f'has {version}' if version else 'not installed'})" for _, text, version in unmet]
        absent = [re.split(r"[^\w.-]", text)[0].replace("-", "_") for _, text, version in unmet if not version]
        yield _uncertain_warning(
            f"{sys.executable} does not meet {display_path(path)}: {_abbreviate(wants)}",
            hint=f"{pip_install_command()} -r {display_path(path)}",
            where=unmet[0][0],
            foretells="\n".join([*map(_error_text, absent), "cannot import name"]),
        )


def _device_findings(graph: ImportGraph) -> list[Finding]:
    """Warn of lines that set CUDA_VISIBLE_DEVICES."""
    errors = "invalid device ordinal\nduplicate gpu\nno cuda gpus\ncuda out of memory"
    found = []
    for module in graph.modules:
        for name, code in source_search.env_writes(module.text):
            if name == "CUDA_VISIBLE_DEVICES" and ".setdefault" not in code:
                line = module.text.split("\n").index(code)
                text = f"{display_path(module.file or '')}:{line} sets CUDA_VISIBLE_DEVICES itself"
                hint = "remove that line, and set CUDA_VISIBLE_DEVICES in front of the muster command"
                found.append(
                    _uncertain_warning(
                        f"{text}, which overrides the GPUs that Muster assigned", hint=hint, foretells=errors
                    )
                )
    return found[:5]


def _flag_findings(graph: ImportGraph, flags: list[str], target: str) -> list[Finding]:
    """Warn of a launcher's flag that follows the script, unless the script may have such a flag itself."""
    text = "".join(module.text for module in graph.modules) if flags else ""
    is_doubt = not graph.is_complete or bool(_FLAG_LIBRARIES.search(text))
    found = []
    for flag in flags:
        # A long flag may be defined by a name, as in a dataclass.
        name = re.sub("[-_]", "[-_]", flag[2:]) if flag.startswith("--") else flag
        is_hydras = flag == "-m" and "hydra.main" in text  # It is short for --multirun.
        if not is_hydras and not re.search(rf"(?<!\w){name}\b", text):
            found.append({**late_flag_finding(flag, target), "is_doubt": is_doubt, "foretells": flag.lower()})
    return found


def late_flag_finding(flag: str, target: str) -> Finding:
    """Return the warning for a launcher's flag that was written after the script."""
    return {
        "severity": "warning",
        "text": f"{flag} comes after {target}, so it goes to the script, which does not mention it",
        "hint": f"if it is meant for the launcher, put it before {target}",
    }


def _env_vars_read(graph: ImportGraph) -> list[str]:
    """Return the environment variables that the user's code may read, and that should be the same on every host."""
    texts = [module.text for module in graph.modules if "environ" in module.text or "getenv" in module.text]
    names = {named or quoted for text in texts for named, quoted in _READS_ENV_VAR.findall(text)}
    return sorted(name for name in names if not (_DIFFERS_BY_HOST.fullmatch(name) or env_vars.is_set_by_launcher(name)))


def _versions_and_hashes(graph: ImportGraph) -> dict[str, str]:
    """Return what should match on every host: versions of Python and libraries, and hashes of the user's files."""
    import hashlib

    imported = {requirements.canonical(requirements.package_for(name)) for name in graph.libraries}
    found = {"Python": sys.version.split()[0]}
    for name, version in sorted(requirements.installed().items()):
        if version and (name in imported or name in _ALWAYS_COMPARED or name.startswith("nvidia-nccl")):
            found[name] = version
    for module in graph.modules:
        if module.file and module.source is not None:
            found[display_path(module.file)] = hashlib.sha256(module.source).hexdigest()[:12]
    return found
