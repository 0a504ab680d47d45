"""Resolving a task file against this shell: its environment variables, its directory and its scripts."""

import os
import re
import string
import subprocess
from typing import NamedTuple

from muster.errors import UsageError
from muster.job.environment import TOKEN
from muster.job.model import Job, Script
from muster.tasks.parse import Task

# Muster makes up values for these, which SkyPilot sets itself when it runs the task.
STAND_INS = ("SKYPILOT_TASK_ID", "SKYPILOT_CLUSTER_INFO", "SKYPILOT_USER", "SKYPILOT_INTERNAL_JOB_ID")


class ResolvedTask(NamedTuple):
    """What a task file contributes to a job. `Job` describes the fields."""

    name: str | None
    folder: str
    env: dict[str, str]
    secrets: tuple[str, ...]
    setup: Script | None
    run: Script


def resolve_task(task: Task, job: Job, *, gpus: int | None, workdir: str | None, with_setup: bool) -> ResolvedTask:
    """Resolve the task that `job` names as its script, and raise `UsageError` if the task cannot run."""
    path = job.program.target
    env = _environment(task, job.env, path)
    setup = Script("setup", task.setup, gpus) if task.setup and with_setup else None
    run = Script("run", task.run or "", gpus)
    for stage in filter(None, [setup, run]):
        _check_syntax(stage, path)
    folder = _local_path(workdir, env, f"{path}: workdir") if workdir else job.folder
    if not os.path.isdir(folder):
        raise UsageError(f"{path}: workdir {folder} is not a directory", hint="name the directory that holds the code")
    return ResolvedTask(task.name, folder, env, (*task.secrets, TOKEN), setup, run)


def file_mounts(task: Task, job: Job) -> list[tuple[str, str]]:
    """Return the local path and the target of each of the task's `file_mounts`."""
    where = f"{job.program.target}: file_mounts"
    return [
        (_local_path(source, job.env, where), _expand(target, job.env)) for target, source in task.file_mounts.items()
    ]


def _check_syntax(script: Script, path: str) -> None:
    """Check the script now, because bash reads as it runs, and would find an unclosed `if` only on reaching it."""
    argv = ["bash", "-O", "extglob", "-n"]
    try:
        result = subprocess.run(argv, input=os.fsencode(script.text), capture_output=True, env={"PATH": os.defpath})
    except FileNotFoundError:  # Only the hosts need bash.
        return
    if found := re.search(r"line (\d+): (.*(?:syntax error|unexpected|end-of-file).*)", os.fsdecode(result.stderr)):
        raise UsageError(f"{path}:{found[1]}: bash cannot read `{script.stage}`: {found[2]}", hint="correct the script")


def _environment(task: Task, given: dict[str, str], path: str) -> dict[str, str]:
    """Return the task's environment variables.

    `--env` wins over the file, and this shell fills what the file leaves empty.
    """
    env = {
        TOKEN: os.environ.get(TOKEN) or os.urandom(16).hex(),
        "SKYPILOT_TASK_ID": f"muster-{os.urandom(6).hex()}_{re.sub(r'[^A-Za-z0-9-]', '-', task.name or 'task')}",
        "SKYPILOT_CLUSTER_INFO": '{"cluster_name": "muster", "cloud": null, "region": null, "zone": null}',
        "SKYPILOT_USER": os.environ.get("USER", ""),
        "SKYPILOT_INTERNAL_JOB_ID": "1",
    }
    for name, default in (task.envs | task.secrets).items():
        value = given.get(name, os.environ.get(name) if default is None else default)
        if value is None:
            raise UsageError(f"{path} gives no value for {name}", hint=f"export {name} in this shell")
        env[name] = value
    return env | given


def _expand(text: str, env: dict[str, str]) -> str:
    return string.Template(text).safe_substitute(env)


def _local_path(text: str, env: dict[str, str], what: str) -> str:
    path = os.path.realpath(os.path.expanduser(_expand(text, env)))
    if not os.path.exists(path):
        raise UsageError(
            f"{what} names {text}, which does not exist", hint="a relative path starts from this directory"
        )
    return path
