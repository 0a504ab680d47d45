"""Recognise torchrun or deepspeed from a process's command line, and build the Muster command that replaces it."""

from __future__ import annotations

import os
import sys

from . import env_vars

LEGACY = "torch.distributed.launch"
_BY_MODULE = {"torch.distributed.run": "torchrun", LEGACY: LEGACY, "deepspeed.launcher.runner": "deepspeed"}
_SCRIPTS = ("torchrun", "deepspeed", "deepspeed.pt", "ds")  # the commands that pip installs for the launchers
_START_MUSTER = "import sys; sys.path.insert(0, sys.argv.pop(1)); from muster.cli import main; sys.exit(main())"


def command_line() -> list[str]:
    """Return this process's whole command line, with the interpreter's own options."""
    if hasattr(sys, "orig_argv"):
        return [sys.executable, *sys.orig_argv[1:]]
    with open("/proc/self/cmdline", "rb") as file:
        return [sys.executable, *map(os.fsdecode, file.read().split(b"\0")[1:-1])]


def main_module() -> str:
    """Return the module that `python -m` is about to run, or an empty string."""
    if sys.argv[:1] != ["-m"]:
        return ""
    word = command_line()[-len(sys.argv)]
    return word.partition("m")[2] if word.startswith("-") else word  # as in -mtorch.distributed.run


def current_launcher() -> str | None:
    """Return the name of the launcher that this process runs, or None. Call this before the main module starts."""
    if sys.argv[:1] == ["-m"]:
        return _BY_MODULE.get(main_module())
    if not sys.argv or os.path.basename(sys.argv[0]) not in _SCRIPTS:
        return None
    # Only the short script that pip writes counts, and not a user's own file of that name.
    text = _read(sys.argv[0])
    for module, launcher in _BY_MODULE.items():
        if len(text) < 1000 and f"from {module} import main" in text:
            return launcher
    return None


def would_launch(launcher: str) -> bool:
    """Return False if the launcher would only print its help, or would pass ranks other arguments than Muster does."""
    if len(sys.argv) < 2 or sys.argv[1] in ("-h", "--help"):
        return False
    if launcher != LEGACY:
        return True
    from importlib.machinery import PathFinder

    # Before torch 2.0, ranks got --local_rank and not --local-rank.
    spec = PathFinder.find_spec("torch")
    version = _read(os.path.join(os.path.dirname(spec.origin), "version.py")) if spec and spec.origin else ""
    return "__version__ = '1." not in version


def muster_command(launcher: str, args: list[str], **request: object) -> tuple[list[str], dict[str, str]]:
    """Return the command line and environment of a nested Muster job. The nested job reads `request`."""
    import json

    command = "deepspeed" if launcher == "deepspeed" else "torchrun"
    python, path = os.environ.get(env_vars.MUSTER_PYTHON, ""), os.environ.get(env_vars.MUSTER_PATH, "")
    text = json.dumps({"launcher": launcher, "python": sys.executable, **request})
    return [python, "-I", "-c", _START_MUSTER, path, command, *args], {**os.environ, env_vars.REQUEST: text}


def _read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read(4096)
    except OSError:
        return ""
