"""What every launch command does: build the part of a job that Muster's own flags settle, and start it."""

import argparse
import os
import signal
from typing import TYPE_CHECKING, NoReturn

from muster import paths
from muster.cli import hints, nested
from muster.cli.foreground import exit_code, launch
from muster.cli.parser import notice, notice_unused
from muster.cli.surroundings import Surroundings
from muster.errors import UsageError
from muster.job.model import MAX_NODES, Dialect, Job
from muster.launch import build, hosts
from muster.launch.options import Options

if TYPE_CHECKING:
    from muster.tasks.parse import Task

_ONLY_WITH = {
    "slurm or sky": "dry_run gpus",
    "slurm": "partition account time sbatch",
    "sky": "cluster cloud spot idle_minutes down",
}


def build_job(dialect: Dialect, options: argparse.Namespace) -> Job:
    """Build the part of a job that Muster's own flags, and the scheduler around this command, settle."""
    if options.image is None:
        notice_unused(options, "mount container_runtime", "it needs --image")
    for destination in options.given.keys() & {"log_dir", "enable_each_rank_log"}:
        paths.for_output(getattr(options, destination), options.given[destination])
    if options.module:
        hints.check_module(options.script)
    elif not options.no_python:
        hints.check_script(options.script, is_run=dialect == "run")
    outer = nested.current()
    options.launcher_python = outer and outer.python
    typed = _typed(options)
    around = Surroundings(dialect, options, outer)
    job = build.build_job(dialect, typed, notice, default_hosts=around.hosts)
    if options.slots_on_each:
        job = job._replace(hosts=tuple(host._replace(include=options.slots_on_each) for host in job.hosts))
    job = build.with_recovery(around.place(job), typed)
    return outer.complete(job) if outer else job


def _typed(options: argparse.Namespace) -> Options:
    typed = Options(**{name: getattr(options, name) for name in Options._fields})
    # torchrun's --nnodes has a default, which must not limit a list of hosts.
    nnodes = options.nnodes if "nnodes" in options.given else None
    deepspeed_nodes = getattr(options, "num_nodes", 1)
    if deepspeed_nodes > MAX_NODES:
        raise UsageError(f"--num_nodes is {deepspeed_nodes:,}, and the limit is {MAX_NODES:,} hosts")
    if options.on and deepspeed_nodes > (nnodes or (1, 1))[1]:
        nnodes = (deepspeed_nodes, deepspeed_nodes)
    return typed._replace(nnodes=nnodes)


def start(job: Job, options: argparse.Namespace) -> int:
    if (code := submit(job, options)) is not None:
        return code
    job = hosts.locate(job, notice)
    if job.join:
        notice_unused(options, "sync", "each host of a joined job runs its own files")
    elif options.sync:
        from muster.launch.sync import with_folder

        job = with_folder(job)
    return run_here(job, options)


def submit(job: Job, options: argparse.Namespace, task: "Task | None" = None) -> int | None:
    """The exit code, if the job is for a scheduler."""
    for engine, flags in _ONLY_WITH.items():
        for destination in options.given.keys() & flags.split():
            if options.on not in engine.split(" or "):
                raise UsageError(f"{options.given[destination]} needs --on {engine}", hint="add that, or drop the flag")
    if options.on and not options.dry_run and job.check != "never":
        _check_script(job)
    if options.on == "slurm":
        from muster.cli import sbatch

        return sbatch.submit(job, options, task)
    if options.on == "sky":
        from muster.cli import sky

        return sky.submit(job, options, task)
    return None


def _check_script(job: Job) -> None:
    """Preflight comes only after hours in a queue, or on machines that cost money. An absolute path may be theirs."""
    kind, target = job.program[:2]
    if kind == "script" and not os.path.isabs(target) and not os.path.exists(target):
        hint = "check its name; --no-check submits it all the same"
        raise UsageError(f"there is no script {target} in {job.folder}", hint=hint)


def hand_over(module: str, argv: list[str], python: str | None = None) -> NoReturn:
    """Replace this process with an original launcher."""
    python = python or build.default_python()
    try:
        os.execvp(python, [python, "-m", module, *argv])
    except OSError as error:
        raise UsageError(f"cannot run {python}: {error.strerror}") from None


def run_here(job: Job, options: argparse.Namespace) -> int:
    if job.allocation:
        from muster.cli.requeued import resume

        notice_unused(options, "detach", "the job would end with its Slurm allocation; submit it with --on slurm")
        return exit_code(launch(*resume(job, job.allocation)))
    if options.detach:
        from muster.cli.detach import detached

        return detached(lambda on_start: exit_code(launch(job, on_start=on_start)))
    code = exit_code(launch(job))
    if code == 128 + signal.SIGINT and job.parent and job.parent.is_command:
        # A shell goes on to its next command, such as the next launch of a sweep, unless this one dies of Ctrl-C.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    return code
