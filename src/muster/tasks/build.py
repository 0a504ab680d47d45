"""Makes a job of a task file."""

import os
import re
import string
import subprocess

from muster.engines.rendezvous import TOKEN
from muster.errors import UsageError
from muster.job.model import Job, Program, Script, Takeover
from muster.launch import sync
from muster.tasks.parse import Task


def task_job(job: Job, task: Task, *, gpus: int | None, workdir: str | None, with_setup: bool) -> Job:
    """Turn a job whose script is a task file into one that runs the task's `setup` and `run`."""
    path = job.program.target
    env = _variables(task, job.env, path)
    setup = Script("setup", task.setup, gpus) if task.setup and with_setup else None
    script = Script("run", task.run or "", gpus)
    for stage in filter(None, [setup, script]):
        _check_syntax(stage, path)
    folder = _local_path(workdir, env, f"{path}: workdir") if workdir else job.folder
    if not os.path.isdir(folder):
        raise UsageError(f"{path}: workdir {folder} is not a folder", hint="name the folder that holds the code")
    return job._replace(
        dialect="task",
        program=Program("executable", path, python=job.program.python),
        folder=folder,
        ranks_per_host=1,
        name=job.name or task.name,
        env=env,
        secrets=(*task.secrets, TOKEN),
        script=script,
        setup=setup,
        takeover=_limits(job),
    )


def with_file_mounts(job: Job, task: Task) -> Job:
    """List the files of the task's `file_mounts`, for shipping to each host."""
    shipments = []
    for target, source in task.file_mounts.items():
        path = _local_path(source, job.env, f"{job.program.target}: file_mounts")
        shipments.append(sync.shipment(path, _expand(target, job.env), filtered=False))
    return job._replace(shipments=tuple(shipments))


def _limits(job: Job) -> Takeover:
    """Return the task's time limits as flags for the jobs that it launches."""
    flags = [f"--hang-warn={job.hang_warn}", f"--hang-timeout={job.hang_timeout or 0}"]
    if job.shutdown_timeout is not None:
        flags.append(f"--shutdown-timeout={job.shutdown_timeout}")
    return Takeover(tuple(flags))


def _check_syntax(script: Script, path: str) -> None:
    """bash reads as it runs, so it would find an unclosed `if` only after all that comes before."""
    argv = ["bash", "-O", "extglob", "-n"]
    try:
        result = subprocess.run(argv, input=os.fsencode(script.text), capture_output=True, env={"PATH": os.defpath})
    except FileNotFoundError:  # only the hosts need it
        return
    if found := re.search(r"line (\d+): (.*(?:syntax error|unexpected|end-of-file).*)", os.fsdecode(result.stderr)):
        raise UsageError(f"{path}:{found[1]}: bash cannot read `{script.stage}`: {found[2]}", hint="correct the script")


def _variables(task: Task, given: dict[str, str], path: str) -> dict[str, str]:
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
            raise UsageError(f"{path} leaves {name} for you to give", hint=f"export {name} in this shell")
        env[name] = value
    return env | given


def _expand(text: str, env: dict[str, str]) -> str:
    return string.Template(text).safe_substitute(env)


def _local_path(text: str, env: dict[str, str], what: str) -> str:
    path = os.path.realpath(os.path.expanduser(_expand(text, env)))
    if not os.path.exists(path):
        raise UsageError(f"{what} names {text}, which does not exist", hint="a relative path starts from this folder")
    return path
