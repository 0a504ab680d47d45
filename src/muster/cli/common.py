"""What every launch command does: build the part of a job that Muster's own flags settle, and start it."""

import argparse
import importlib.machinery
import os
import re
import sys
from typing import TYPE_CHECKING

from muster.agent import processes
from muster.cli import hosts
from muster.cli.launch import launch
from muster.cli.parser import notice, notice_unused
from muster.cli.surroundings import Surroundings
from muster.errors import UsageError
from muster.job import plan
from muster.job.model import MAX_NODES, Container, Dialect, Host, Job, Meeting, Mount, Program
from muster.job.variables import MEGATRON_HELPERS, TASK_SECRETS

if TYPE_CHECKING:
    from muster.job.task import Task

_ONLY_WITH = {
    "slurm or sky": "dry_run gpus",
    "slurm": "partition account time sbatch",
    "sky": "cluster cloud spot idle_minutes down",
}


def build_job(dialect: Dialect, options: argparse.Namespace) -> Job:
    if options.module and options.no_python:
        raise UsageError("a module cannot be run without Python", hint="drop either -m (--module) or --no-python")
    if not options.no_python and not os.path.exists(options.script):
        if re.fullmatch(r"python[\d.]*|torchrun|deepspeed", options.script) and not options.module:
            raise UsageError(
                f"{options.script} is not a script", hint="leave that word out: Muster starts Python itself"
            )
    elif options.module and options.script.endswith(".py"):
        raise UsageError(f"-m takes a module, and {options.script} is a file", hint="leave out -m")
    try:
        folder = os.getcwd()
    except OSError:
        raise UsageError("the working folder no longer exists", hint="change to one that does") from None
    if options.host_timeout < 1:
        raise UsageError("--host-timeout must be at least 1 second")
    named = [setting for setting in options.python if not hosts.is_per_host(setting)]
    container = _container(options)
    python = (named and named[-1]) or ("python3" if container else os.environ.get("PYTHON_EXEC") or _default_python())
    around = Surroundings(dialect, options)
    program = Program("script", options.script, tuple(options.args), python)
    if options.module or options.no_python:
        program = program._replace(kind="module" if options.module else "executable")
    job = Job(
        dialect,
        program,
        folder,
        _hosts_to_come(options) if options.on else hosts.listed_hosts(options, around.hosts),
        options.ranks,
        env=_variables(options.env) | ({MEGATRON_HELPERS: "1"} if options.megatron_helpers else {}),
        meeting=Meeting(run_id=new_run_id()),
        name=options.name,
        warm=not options.cold,
        shutdown_timeout=options.shutdown_timeout,
        late_flags=options.late_flags,
        check="never" if options.no_check else "first",
        secrets=tuple(os.environ.get(TASK_SECRETS, "").split()),
        host_timeout=options.host_timeout,
        hang_warn=options.hang_warn,
        hang_timeout=options.hang_timeout or None,
        spares=options.spares,
        container=container,
        notify=options.notify,
        keep_warm=options.keep_warm,
    )
    return _with_recovery(around.place(job), options)


def _container(options: argparse.Namespace) -> Container | None:
    if options.image is None:
        notice_unused(options, "mount container_runtime", "it needs --image")
        return None
    if not options.image or options.image.startswith("-"):
        raise UsageError(f"--image {options.image!r} is not an image's name")
    mounts = []
    for text in options.mount:
        found = re.fullmatch(r"([^:]+)(?::(/[^:]*))?(?::(ro|rw))?", text)
        if not found:
            raise UsageError(f"cannot read --mount {text}", hint="write SOURCE:TARGET[:ro], with an absolute TARGET")
        source = os.path.abspath(os.path.expanduser(found[1]))
        mounts.append(Mount(source, os.path.normpath(found[2] or source), found[3] == "ro"))
    return Container(options.image, options.container_runtime, tuple(mounts))


def _hosts_to_come(options: argparse.Namespace) -> tuple[Host, ...]:
    """A job that is submitted has no hosts yet, only their number."""
    if options.hosts is not None or options.hostfile is not None:
        raise UsageError(f"--on {options.on} chooses the hosts", hint="leave out --hosts and --hostfile; give --nnodes")
    count: int = max((options.nnodes or (1, 1))[1], getattr(options, "num_nodes", 1)) + options.spares
    if count > MAX_NODES:
        raise UsageError(f"{count} hosts are more than the limit of {MAX_NODES:,}")
    return (Host(source=f"--on {options.on}"),) * count


def _with_recovery(job: Job, options: argparse.Namespace) -> Job:
    if job.spares >= len(job.hosts):
        raise UsageError(
            f"--spares {job.spares} leaves no host to run on",
            hint="list the spares last in --hosts or --hostfile; hosts that join by themselves take --nnodes MIN:MAX",
        )
    # Without a list of hosts, torchrun's --nnodes says how many will join.
    if "nnodes" in options.given and not job.join and (job.hosts[0].source or job.dialect != "torchrun"):
        job = hosts.first_hosts(job, options.nnodes[0], options.nnodes[1], "--nnodes")
        job = job._replace(least_hosts=options.nnodes[0])
    least, most = job.host_range
    # Asking for spares or a range is asking for the restarts that use them. torchrun's range asks for none.
    implied = job.spares + (most - least) * (job.dialect != "torchrun")
    return job._replace(max_restarts=implied if options.max_restarts is None else options.max_restarts)


def new_run_id() -> str:
    """A random UUID, without the 10 ms that importing `uuid` takes."""
    digits = os.urandom(16).hex()
    return f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-8{digits[17:20]}-{digits[20:]}"


def _default_python() -> str:
    """Muster may have an environment of its own, as under pipx."""
    path = [entry for entry in sys.path if entry not in ("", os.getcwd())]
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    if any(finder.find_spec("torch", path if finder is importlib.machinery.PathFinder else None) for finder in finders):
        return sys.executable
    return processes.which("python", os.environ) or sys.executable


def _variables(settings: list[str]) -> dict[str, str]:
    env = {}
    for setting in settings:
        name, equals, value = setting.partition("=")
        if not name:
            raise UsageError("--env needs a name before its =", hint="write --env KEY=VALUE")
        if not equals and name not in os.environ:
            raise UsageError(f"--env {name}: this shell has no such variable", hint=f"export it, or write {name}=VALUE")
        if name in (*plan.LATE_VARIABLES, "WORLD_SIZE"):
            notice(f"--env {name} has no effect on ranks: Muster sets it for each")
        env[name] = value if equals else os.environ[name]
    return env


def start(job: Job, options: argparse.Namespace) -> int:
    if (code := submit(job, options)) is not None:
        return code
    job = hosts.locate(job)
    if job.join:
        notice_unused(options, "sync", "each host of a joined job runs its own files")
    elif options.sync:
        from muster.cli.shipping import with_folder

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


def run_here(job: Job, options: argparse.Namespace) -> int:
    if job.allocation:
        from muster.cli.requeued import resume

        notice_unused(options, "detach", "the job would end with its Slurm allocation; submit it with --on slurm")
        return launch(*resume(job, job.allocation)).exit_code or 0
    if options.detach:
        from muster.cli.detach import detached

        return detached(lambda on_start: launch(job, on_start=on_start).exit_code or 0)
    return launch(job).exit_code or 0
