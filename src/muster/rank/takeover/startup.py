"""Decide, when a Python process of a command starts, whether it is a launcher that Muster replaces."""

from __future__ import annotations

import os
import sys

from ..import_hooks import call_after_import
from . import env_vars, launchers


def enter() -> None:
    """Replace this process with a nested Muster job if it is a launcher. Otherwise, watch for launches inside it."""
    os.environ.pop(env_vars.SHIM_TRIED, None)
    _restore_sys_path()
    if os.environ.get("MUSTER_MEGATRON_HELPERS") == "1":
        from .. import megatron_helpers

        megatron_helpers.install()
    if env_vars.OWN_RANKS in os.environ:
        from . import own_ranks

        own_ranks.watch(os.environ[env_vars.OWN_RANKS])
    # The environment variables may have been copied to another host, or to a process that outlived the command.
    if not os.path.isdir(os.environ.get(env_vars.FOLDER, "")) or env_vars.ORIGINAL in os.environ:
        return
    launcher = launchers.current_launcher()
    if launcher and launchers.would_launch(launcher):
        _replace_process(launcher)
    call_after_import("torch.distributed.run", _patch_run)
    call_after_import("torch.distributed.launcher.api", _patch_launch_agent)
    call_after_import("accelerate.commands", _patch_accelerate)


def _restore_sys_path() -> None:
    """Put the working directory on `sys.path` where an empty entry in PYTHONPATH would have put it."""
    path = env_vars.path_without_boot(os.environ)
    entries = path.split(os.pathsep)
    if path and "" in entries and os.getcwd() not in sys.path:
        before = [env_vars.BOOT, *map(os.path.abspath, entries[: entries.index("")])]
        last = max((sys.path.index(entry) for entry in before if entry in sys.path), default=-1)
        sys.path.insert(last + 1, os.getcwd())


def _replace_process(launcher: str) -> None:
    """Replace this process with a nested Muster job, before the launcher has imported torch."""
    argv, env = launchers.muster_command(
        launcher, sys.argv[1:], original=launchers.command_line()[: -len(sys.argv) + 1]
    )
    try:
        os.execve(argv[0], argv, env)
    except OSError as error:
        os.environ[env_vars.ORIGINAL] = "1"
        print(f"muster: leaving this launch to {launcher}: cannot start {argv[0]}: {error.strerror}", file=sys.stderr)


def _patch_run(module: object) -> None:
    from . import in_process

    in_process.patch_run(module)


def _patch_launch_agent(module: object) -> None:
    from . import in_process

    in_process.patch_launch_agent(module)


def _patch_accelerate(_: object) -> None:
    from . import in_process

    in_process.silence_failed_child()
