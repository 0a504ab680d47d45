"""The environment variables through which a command's processes pass on how to hand a launch to Muster."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, MutableMapping

FOLDER = "MUSTER_TASK"  # the command's private folder
MUSTER_PYTHON, MUSTER_PATH = "MUSTER_TASK_PYTHON", "MUSTER_TASK_PATH"  # how to start Muster
ORIGINAL = "MUSTER_ORIGINAL_LAUNCHER"  # if set, launches are left to torchrun and deepspeed
REQUEST = "MUSTER_TAKEN_OVER"  # JSON that tells a nested Muster job which launcher it replaces
SHIM_TRIED = "MUSTER_SHIM_TRIED"  # set by a launcher's shim on PATH, so that the shim is not run in a loop
OWN_RANKS = "MUSTER_OWN_RANKS"  # where a process that joins a process group reports to the agent
WRAPPER = "MUSTER_WRAPPER"  # the program that `muster run --no-python` runs on each of several ranks
ALL = (FOLDER, MUSTER_PYTHON, MUSTER_PATH, ORIGINAL, REQUEST, SHIM_TRIED, OWN_RANKS)

BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")
# If PYTHONPATH is unset, `PYTHONPATH=lib:$PYTHONPATH` ends in an empty entry. That means the working directory, and
# scripts rely on it. In that case the hook's entry is written with a trailing slash, and represents the empty entry.
BOOT_FOR_EMPTY = BOOT + os.sep


def with_boot(env: Mapping[str, str]) -> dict[str, str]:
    """Return `env` with the hook first on PYTHONPATH."""
    path = env.get("PYTHONPATH")
    return {**env, "PYTHONPATH": BOOT + os.pathsep + path if path else BOOT_FOR_EMPTY}


def path_without_boot(env: Mapping[str, str]) -> str:
    """Return PYTHONPATH as it would have been without the hook."""
    entries = env.get("PYTHONPATH", "").split(os.pathsep)
    return os.pathsep.join("" if entry == BOOT_FOR_EMPTY else entry for entry in entries if entry != BOOT)


def remove_boot(env: MutableMapping[str, str]) -> None:
    """Take the hook off PYTHONPATH in `env`."""
    path = path_without_boot(env)
    if path:
        env["PYTHONPATH"] = path
    else:
        env.pop("PYTHONPATH", None)
