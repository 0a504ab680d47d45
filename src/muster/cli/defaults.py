"""A project's default flags, from `[tool.muster]` in its pyproject.toml."""

import argparse
import os
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from muster.cli.parser import LaunchParser
from muster.errors import UsageError
from muster.schedulers import SCHEDULERS

_MOST_BYTES = 4 << 20
# These say how a job is treated, wherever it runs, so all launch commands take them.
_POLICY = (
    "env", "name", "cold", "keep-warm", "no-check", "no-record", "megatron-helpers", "max-restarts", "hang-warn",
    "hang-timeout", "shutdown-timeout", "host-timeout", "fail-on-nan", "no-auto-progress",
)  # fmt: skip
# These say where it runs. torchrun, deepspeed and a command say that in their own way, so only `run` and `check` do.
_HOSTS = ("on", "hosts", "hostfile", "nnodes", "include", "exclude", "spares")
_PLACEMENT = (*_HOSTS, "n", "sync")
# A cloned repository must not be able to choose what `muster check` runs.
_NAME_A_PROGRAM = ("notify", "python", "image", "mount", "container-runtime", "sbatch", "pod-template")
_LOADS_CODE = (
    r"PATH|HOME|SHELL|ENV|(BASH|LD|GIT|SSH|MUSTER)_.*|GCONV_PATH|OPENSSL_(CONF|MODULES|ENGINES)"
    r"|PYTHON(PATH|HOME|STARTUP|BREAKPOINT|USERBASE|WARNINGS|PYCACHEPREFIX|PLATLIBDIR|_EXEC)"
)
_ALLOCATION_MARKS = ("SLURM_JOB_ID", "SKYPILOT_TASK_ID", "JOB_COMPLETION_INDEX")


class Defaults(NamedTuple):
    """What a launch took from the file, and what it did not."""

    path: str = ""
    flags: tuple[str, ...] = ()
    unused: tuple[tuple[str, str], ...] = ()  # Each is a key, and why it was not used.

    def describe(self) -> Iterator[str]:
        """Yield a line for each key, for `muster check`. A variable's value is left out, since it may be a secret."""
        for flag in self.flags:
            shown = flag.split("=")[:2] if flag.startswith("--env=") else flag.split("=", 1)
            yield f"{' '.join(shown)} comes from {self.path}"
        for key, why in self.unused:
            yield f"{key} in {self.path} is not used: {why}"


def apply(parser: LaunchParser, parsed: argparse.Namespace, *, is_nested: bool) -> None:
    """Give each flag that was not typed its default from the file, and note that in `parsed.defaults`."""
    parsed.defaults = Defaults()
    if parsed.no_defaults or not (found := _find_table()):
        return
    path, table = found
    typed, used, unused = dict(parsed.given), [], []
    for key, value in sorted(table.items(), key=lambda each: each[0] != "on"):  # Other keys depend on that one.
        name = key.replace("_", "-")
        flags = _as_flags(parser, path, name, value)
        values = _parse(parser, path, key, flags)
        for destination in values.given:
            if why := _why_unused(name, destination, parsed, typed, is_nested=is_nested):
                unused.append((key, why))
                continue
            new = getattr(values, destination)
            setattr(parsed, destination, new + getattr(parsed, destination) if isinstance(new, list) else new)
            parsed.given.setdefault(destination, f"{key} in pyproject.toml")
            used += values.flags
    parsed.defaults = Defaults(path, tuple(flag for _, flag in used), tuple(unused))
    # A scheduler runs these flags again, where the file may be missing or have changed. The launches of any other
    # command read the file themselves, so that their own flags still override it.
    if parsed.on:
        parsed.flags = [*used, *parsed.flags, ("no_defaults", "--no-defaults")]


def env_flags(folder: str) -> list[str]:
    """Return the `--env` flags that the file would give a launch in this directory."""
    path, table = _find_table(folder) or ("", {})
    return [f"--env={setting}" for setting in _variables(path, table.get("env", []))]


def _why_unused(
    name: str, destination: str, parsed: argparse.Namespace, typed: dict[str, str], *, is_nested: bool
) -> str | None:
    if destination in typed and name != "env":
        return f"{typed[destination]} overrides it"
    if schedulers := _schedulers_with(name):
        return None if parsed.on in schedulers else f"it is for --on {' or '.join(schedulers)}"
    if name in _PLACEMENT and parsed.command not in ("run", "check"):
        return "it is only for `muster run` and `muster check`"
    if name in _HOSTS and (is_nested or any(mark in os.environ for mark in _ALLOCATION_MARKS)):
        return "a scheduler or another command has already chosen the hosts"
    if name in _HOSTS and (
        chosen := next((typed[each] for each in ("on", "hosts", "hostfile") if each in typed), None)
    ):
        return None if name == "nnodes" and parsed.on else f"{chosen} says where to run"
    if name == "on" and getattr(parsed, "hardware", False):
        return "--hardware cannot be submitted"
    return None


def _schedulers_with(name: str) -> list[str]:
    return [
        scheduler_name
        for scheduler_name, scheduler in SCHEDULERS.items()
        if name == "gpus" or any(flag.name == f"--{name}" for flag in scheduler.flags)
    ]


def _find_table(folder: str = ".") -> tuple[str, dict[str, Any]] | None:
    """Return the nearest `[tool.muster]` at or above a directory, up to the top of its repository."""
    try:
        folder = os.path.abspath(folder)
    except OSError:
        return None
    while True:
        path = os.path.join(folder, "pyproject.toml")
        if os.path.isfile(path) and (table := _read_table(path)) is not None:
            return path, table
        if folder == os.path.dirname(folder) or os.path.exists(os.path.join(folder, ".git")):
            return None
        folder = os.path.dirname(folder)


def _read_table(path: str) -> dict[str, Any] | None:
    if not os.access(path, os.R_OK) or os.stat(os.path.dirname(path)).st_mode & 0o1002 == 0o1002:
        return None  # Anyone can put a file in a directory such as /tmp.
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        text = file.read(_MOST_BYTES)
    # Most projects have no such table, and their launches are spared the import of a parser.
    if not re.search(r"""(?im)^[\s\[]*(["']?tool["']?\s*\.\s*)?["']?muster["']?\s*[\].=]""", text):
        return None
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        document = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"cannot read {path}: {error}", hint="correct it, or give --no-defaults") from None
    tools = document.get("tool")
    tables = [table for name, table in tools.items() if name.lower() == "muster"] if isinstance(tools, dict) else []
    if "muster" in document or (tables and not isinstance(tables[0], dict)):
        raise UsageError(f"{path}: Muster's defaults belong in one table, under the line [tool.muster]")
    return {key.lower(): value for key, value in tables[0].items()} if tables else None


def _as_flags(parser: LaunchParser, path: str, name: str, value: Any) -> list[str]:
    """Return a key and its value as they would be typed."""
    _check_key(path, name)
    flag = "-n" if name == "n" else f"--{name}"
    action = parser.action(flag)
    assert action
    if action.nargs == 0:
        if not isinstance(value, bool):
            raise UsageError(f"{path}: {name} must be true or false, without quotes")
        return [flag] if value else []
    if name == "env":
        return [f"{flag}={setting}" for setting in _variables(path, value)]
    if name == "hosts" and isinstance(value, list):
        value = ",".join(map(str, value))
    if isinstance(value, bool | list | dict):
        raise UsageError(f"{path}: {name} must be a number or a string, as it would follow {flag}")
    return [f"{flag}={os.path.join(os.path.dirname(path), str(value)) if name == 'hostfile' else value}"]


def _check_key(path: str, name: str) -> None:
    if name in _NAME_A_PROGRAM:
        hint = f"give --{name} on the command line"
        raise UsageError(f"{path}: [tool.muster] cannot set {name}, which chooses what is run", hint=hint)
    if name not in (*_POLICY, *_PLACEMENT) and not _schedulers_with(name):
        import difflib

        of_schedulers = [flag.name[2:] for scheduler in SCHEDULERS.values() for flag in scheduler.flags]
        known = sorted({*_POLICY, *_PLACEMENT, *of_schedulers, "gpus"}.difference(_NAME_A_PROGRAM))
        near = difflib.get_close_matches(name.lstrip("-"), known, 1, 0.8)
        hint = f"did you mean {near[0]}?" if near else f"the keys are {', '.join(known)}"
        raise UsageError(f"{path}: [tool.muster] has no key {name!r}", hint=hint)


def _variables(path: str, value: Any) -> list[str]:
    if isinstance(value, dict) and not any(isinstance(each, list | dict) for each in value.values()):
        value = [f"{name}={str(each).lower() if isinstance(each, bool) else each}" for name, each in value.items()]
    settings = [value] if isinstance(value, str) else value
    if not isinstance(settings, list) or not all(isinstance(each, str) and "\0" not in each for each in settings):
        raise UsageError(f"{path}: cannot read env", hint='write env = ["KEY=VALUE", "KEY"] or env = { KEY = "VALUE" }')
    for name, equals, _ in (setting.partition("=") for setting in settings):
        if equals and re.fullmatch(_LOADS_CODE, name):
            hint = "give it with --env on the command line"
            raise UsageError(f"{path}: [tool.muster] cannot set {name}, which chooses what is run", hint=hint)
    # A variable that is only to be forwarded need not be set in everyone's shell.
    return [setting for setting in settings if "=" in setting or setting in os.environ]


def _parse(parser: LaunchParser, path: str, key: str, flags: list[str]) -> argparse.Namespace:
    try:
        return parser.parse([*flags, "script"])
    except UsageError as error:
        raise UsageError(f"{path}: {key}: {error.message.partition(': ')[2] or error.message}") from None
