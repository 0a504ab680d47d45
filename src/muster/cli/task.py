"""`muster run TASK.yaml`"""

import argparse
import os
import re
import string
import subprocess

from muster.cli import common, hosts, shipping
from muster.cli.parser import notice
from muster.cli.surroundings import WORKDIR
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
    if options.on != "sky":
        for text in task.passed_over:
            notice(text)
    if task.num_nodes and not options.on and not (job.allocation and options.nnodes):
        job = hosts.first_hosts(job, task.num_nodes, task.num_nodes, f"num_nodes in {path}")
    env = _variables(task, job.env, path)
    gpus = options.ranks or task.gpus
    setup = Script("setup", task.setup, gpus) if task.setup and not options.no_setup else None
    script = Script("run", task.run or "", gpus)
    for stage in filter(None, [setup, script]):
        _check_syntax(stage, path)
    workdir = os.environ.pop(WORKDIR, task.workdir)
    job = job._replace(
        dialect="task",
        program=Program("executable", path, python=job.program.python),
        folder=_local_path(workdir, env, f"{path}: workdir") if workdir else job.folder,
        ranks_per_host=1,
        name=job.name or task.name,
        env=env,
        secrets=(*task.secrets, TOKEN),
        script=script,
        setup=setup,
    )
    if not os.path.isdir(job.folder):
        raise UsageError(f"{path}: workdir {job.folder} is not a folder", hint="name the folder that holds the code")
    if (code := common.submit(job, options, task)) is not None:
        return code
    mounts = tuple(
        shipping.shipment(_local_path(source, env, f"{path}: file_mounts"), _expand(target, env), filtered=False)
        for target, source in task.file_mounts.items()
    )
    job = hosts.locate(job._replace(shipments=mounts))
    if task.workdir or options.sync:
        job = shipping.with_folder(job)
    return common.run_here(job, options)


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
