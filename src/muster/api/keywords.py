"""Turning the keywords of `muster.run` into the options of `muster run`, through that command's own parser."""

import argparse
import re
import sys
from typing import Any

from muster.cli import launching
from muster.cli.commands import run
from muster.cli.flags import add_own_flags
from muster.cli.parser import LaunchParser
from muster.display.console import notice
from muster.errors import MusterError
from muster.job.options import Options
from muster.schedulers import SCHEDULERS

_SUBMITS = "a function and its results cannot wait in a scheduler's queue; submit a script that calls muster.run"
_REFUSED = {
    "detach": "it waits for the ranks' results; call it from a thread, or use `muster run --detach` on a script",
    "max_requeues": "requeueing would end the process that called it",
    **dict.fromkeys(["module", "no_python", "no_setup"], "it runs a function"),
    **dict.fromkeys(["on", "dry_run", "gpus"], _SUBMITS),
    **{flag.option: _SUBMITS for scheduler in SCHEDULERS.values() for flag in scheduler.flags if flag.needs_on},
}
# What other launchers call `n`.
_OTHER_NAMES_FOR_N = ("nprocs", "nproc_per_node", "num_processes", "num_gpus", "world_size", "ranks")


class WrongKeyword(MusterError):
    """`muster.run` has no such keyword, or the keyword takes another type."""


def to_options(keywords: dict[str, Any]) -> Options:
    """Return the options for these keywords, whose values are strings, booleans, or lists or dicts of strings."""
    add_own_flags(parser := LaunchParser("run", "", ""))
    actions = {_keyword(flag): action for flag, action in parser._option_string_actions.items() if "help" not in flag}
    argv = []
    for name, value in keywords.items():
        if name in _REFUSED and value not in (None, False):
            raise MusterError(f"muster.run cannot take {name}=: {_REFUSED[name]}")
        if name not in _REFUSED:
            argv += _flags(name, value, actions)
    options = _parse(argv)
    if options.on:  # It came from [tool.muster]. Naming a host leaves it out, with the defaults that depend on it.
        notice(f"muster.run cannot submit a job, so it runs here, although pyproject.toml has on = {options.on!r}")
        options = _parse([*argv, "--hosts=localhost"])
    # The function's bytecode and the libraries that it uses are those of this interpreter.
    python = options.python if options.image is not None else [sys.executable, *options.python]
    scheduler_flags = {**options.scheduler_flags, "max_requeues": 0}
    typed = options.typed._replace(words=(), program_at=0)  # There is no command that `muster rerun` could repeat.
    return options._replace(python=python, scheduler_flags=scheduler_flags, typed=typed)


def _parse(flags: list[str]) -> Options:
    return launching.to_options(run.parse(LaunchParser("run", "", ""), [*flags, "function"]))


def with_keywords(text: str) -> str:
    """Respell the flags in one of the command's error messages as keywords, except inside a quoted command."""
    pattern = r"`[^`]*`|(?<![\w-])(?:argument )?(--[a-z][a-z-]*|-n\b)"
    return re.sub(pattern, lambda found: _keyword(found[1]) if found[1] else found[0], text)


def _keyword(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")


def _flags(name: str, value: Any, actions: dict[str, argparse.Action]) -> list[str]:
    """Return the command-line flags for one keyword."""
    if name not in actions or name == "h":
        raise WrongKeyword(f"muster.run got an unexpected keyword argument {name!r}", hint=_hint(name, actions))
    action = actions[name]
    flag = action.option_strings[-1]
    if value is None:
        return []
    if action.nargs == 0:
        if not isinstance(value, bool):
            raise WrongKeyword(f"{name} must be True or False")
        return [flag] if value else []
    if isinstance(value, bool):
        raise WrongKeyword(f"{name} takes a value, not {value}")
    if isinstance(value, dict):  # Such as env={"KEY": "VALUE"} or hosts={"a": 8}.
        separator = "=" if name in ("env", "python") else ":"
        value = [key if item is None else f"{key}{separator}{item}" for key, item in value.items()]
    values = value if isinstance(value, list) else [value]
    if any("\0" in each for each in values):
        raise MusterError(f"{name} cannot hold a null character")
    if isinstance(action.default, list):  # The flag may be repeated.
        return [f"{flag}={each}" for each in values]
    separators = {"hosts": ",", "nnodes": ":", "include": "@", "exclude": "@"}
    if isinstance(value, list) and name not in separators:
        raise WrongKeyword(f"{name} takes a single value")
    return [f"{flag}={separators.get(name, '').join(values)}"]


def _hint(name: str, actions: dict[str, argparse.Action]) -> str:
    import difflib

    close = ["n"] if name in _OTHER_NAMES_FOR_N else difflib.get_close_matches(name, actions.keys() - _REFUSED, 1, 0.75)
    return f"did you mean {close[0]!r}?" if close else "the function's own keywords go in kwargs={...}"
