"""`muster run TASK.yaml`: a task's `setup`, and then its `run`, as two jobs that share one run.

They are two so that the first can end without a sweep, and leave running whatever `setup` started.
"""

import argparse
import os
import re
import string
import subprocess

from muster.cli import hosts, shipping
from muster.cli.launch import launch
from muster.cli.parser import notice
from muster.coordinator.serve import Reopened
from muster.engines.join import TOKEN
from muster.errors import UsageError
from muster.job.model import Job, Program, Script
from muster.job.task import Task, read_task


def run_task(job: Job, options: argparse.Namespace) -> int:
    path = job.program.target
    if job.program.args:
        raise UsageError(
            f"a task file takes no arguments, and {job.program.args[0]} follows it", hint="put flags first"
        )
    task = read_task(path)
    for text in task.notices:
        notice(text)
    if task.num_nodes:
        job = hosts.first_hosts(job, task.num_nodes, task.num_nodes, f"num_nodes in {path}")
    env = _variables(task, job.env, path)
    gpus = options.ranks or task.gpus
    stages = [Script("setup", task.setup, gpus)] if task.setup and not options.no_setup else []
    stages.append(Script("run", task.run or "", gpus))
    for stage in stages:
        _check_syntax(stage, path)
    job = job._replace(
        dialect="task",
        program=Program("executable", path, python=job.program.python),
        folder=_local_path(task.workdir, env, f"{path}: workdir") if task.workdir else job.folder,
        ranks_per_host=1,
        name=job.name or task.name,
        env=env,
        secrets=(*task.secrets, TOKEN),
        script=stages[0],
    )
    if not os.path.isdir(job.folder):
        raise UsageError(f"{path}: workdir {job.folder} is not a folder", hint="name the folder that holds the code")
    mounts = tuple(
        shipping.shipment(_local_path(source, env, f"{path}: file_mounts"), _expand(target, env), filtered=False)
        for target, source in task.file_mounts.items()
    )
    job = hosts.locate(job._replace(shipments=mounts))
    if task.workdir or options.sync:
        job = shipping.with_folder(job)

    if len(stages) == 1 or job.check == "only":
        return launch(job).exit_code or 0
    verdict = launch(job._replace(max_restarts=0, spares=0, least_hosts=None, hang_timeout=None))
    if verdict.cause:
        return verdict.exit_code or 1
    # Shipping again would undo what `setup` did to the files. The bare folder still says where each host keeps it.
    folder = tuple(each._replace(files=None) for each in job.shipments if each.target == job.folder)
    job = job._replace(script=stages[1], shipments=folder, check="never")
    return launch(job, Reopened(verdict.run, 0)).exit_code or 0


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
