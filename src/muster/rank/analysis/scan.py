"""Preflight's check of the user's code, in a process of its own under the ranks' Python."""

from __future__ import annotations

import gc
import os
import sys
import warnings

from .. import ipc
from . import findings
from .missing_imports import other_problems, start_up_problems
from .modules import enter_program
from .survey import Survey

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

# Seconds of CPU for each of two readings. A launch on one host waits for them, and needs only what comes early.
_THOROUGH, _QUICK = 3.0, 0.1


def answer(order: dict[str, Any]) -> NoReturn:
    """Send the agent the findings, and exit."""
    try:
        ipc.send(ipc.CONTROL, scan(order))
    finally:
        os._exit(0)


def scan(order: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of `events.Checked`, and the variables that the code reads. This edits `sys.path`."""
    warnings.simplefilter("ignore")  # the ranks will show what the compiler has to say
    gc.disable()  # syntax trees are many objects and no garbage: looking for it doubles the time
    target = order["target"]
    finder, modules = enter_program(order["kind"], target)
    script_folder = sys.path[0]
    cpu_seconds = _THOROUGH if order["thorough"] else _QUICK
    # This comes first, as it follows the program's edits of sys.path, which the survey then has the benefit of.
    problems = start_up_problems(finder, modules, cpu_seconds)
    survey = Survey(finder, modules, cpu_seconds)
    found = [*findings.device_findings(survey), *findings.flag_findings(survey, order["late_flags"], target)]
    if order["check"]:
        found += findings.code_findings(finder, modules, target, problems + other_problems(finder, survey))
        found += findings.requirement_findings(script_folder)
    facts = findings.facts(survey) if order["check"] and order["compare"] else {}
    return {
        "findings": found,
        "facts": facts,
        "variables": findings.variables_read(survey) if order["thorough"] else [],
    }
