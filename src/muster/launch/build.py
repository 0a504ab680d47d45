"""The one place that builds a `Job`: for ranks, for a task file, and for a command."""

import importlib.machinery
import os
import re
import sys
from typing import TYPE_CHECKING

from muster.errors import UsageError
from muster.job import environment
from muster.job.conventions import COMMAND, NO_LAUNCHER, TASK
from muster.job.model import AGENT_STORE, HOST_TIMEOUT, Container, Job, Mount, Program, Script, Takeover
from muster.job.options import Options
from muster.launch.hosts import HostChoice, is_per_host
from muster.launch.launchers import Launcher
from muster.system import processes

if TYPE_CHECKING:
    from muster.tasks.resolve import ResolvedTask

# srun and mpirun number the copies of a command with one of these environment variables.
_COPY_NUMBERS = ("SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")


def build_job(
    options: Options, launcher: Launcher, hosts: HostChoice, *, ranks_per_host: int | str | None, max_restarts: int
) -> Job:
    """Build the job whose processes are ranks. The other functions here derive their jobs from this one."""
    if options.host_timeout < 1:
        raise UsageError("--host-timeout must be at least 1 second")
    try:
        folder = os.getcwd()
    except OSError:
        raise UsageError("the working directory no longer exists", hint="change to one that does") from None
    return Job(
        _program(options),
        folder,
        launcher.conventions,
        name=options.name,
        ranks_per_host=ranks_per_host,
        env=_environment(options, launcher, hosts),
        secrets=tuple(os.environ.get(environment.TASK_SECRETS, "").split()),
        role=options.role,
        local_rank_flag=options.local_rank_flag,
        virtual_local_rank=options.virtual_local_rank,
        binding=options.binding,
        container=_container(options),
        logs=options.logs,
        warm=not options.cold and not options.check_only,
        keep_warm=options.keep_warm,
        check="only" if options.check_only else "never" if options.no_check else "first",
        late_flags=options.late_flags,
        quiet=options.quiet,
        max_restarts=max_restarts,
        shutdown_timeout=options.shutdown_timeout,
        stop_signals=options.stop_signals,
        host_timeout=options.host_timeout,
        hang_warn=options.hang_warn,
        hang_timeout=options.hang_timeout or None,
        fail_on_nan=options.fail_on_nan,
        notify=options.notify,
        parent=options.outer.parent if options.outer else None,
    )


def as_script(job: Job, script: Script) -> Job:
    """Turn a job into one that runs a shell script of a task file once on each host."""
    program = Program("executable", job.program.target, python=job.program.python)
    return job._replace(program=program, conventions=NO_LAUNCHER, supervision=TASK, ranks_per_host=1, script=script)


def as_task(job: Job, task: "ResolvedTask") -> Job:
    """Turn a job whose script is a task file into one that runs the task's `setup` and `run` on each host."""
    limits = [f"--hang-warn={job.hang_warn}", f"--hang-timeout={job.hang_timeout or 0}"]
    if job.shutdown_timeout is not None:
        limits.append(f"--shutdown-timeout={job.shutdown_timeout}")
    if job.fail_on_nan:
        limits.append("--fail-on-nan")
    return as_script(job, task.run)._replace(
        folder=task.folder,
        name=job.name or task.name,
        env=task.env,
        secrets=task.secrets,
        setup=task.setup,
        takeover=Takeover(tuple(limits)),
    )


def as_command(job: Job, takeover: Takeover) -> Job:
    """Turn the job that a command's launches would be into one that runs the command itself, once, on this host."""
    return job._replace(
        program=Program("executable", job.program.target, job.program.args),
        conventions=NO_LAUNCHER,
        supervision=COMMAND,
        ranks_per_host=1,
        container=None,
        warm=False,
        keep_warm=0.0,
        check="never",
        late_flags=(),
        quiet=any(os.environ.get(name, "0") != "0" for name in _COPY_NUMBERS),  # One banner is enough for all copies.
        host_timeout=HOST_TIMEOUT,
        takeover=takeover,
    )


def default_python() -> str:
    """Choose the ranks' interpreter. Muster may have a virtual environment of its own, as under pipx."""
    if chosen := os.environ.get("PYTHON_EXEC"):
        return chosen
    path = [entry for entry in sys.path if entry not in ("", os.getcwd())]
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    if any(finder.find_spec("torch", path if finder is importlib.machinery.PathFinder else None) for finder in finders):
        return sys.executable
    return processes.which("python", os.environ) or sys.executable


def _program(options: Options) -> Program:
    if options.module and options.no_python:
        raise UsageError("a module cannot be run without Python", hint="drop either -m (--module) or --no-python")
    if options.module and options.script.endswith(".py") and os.path.exists(options.script):
        raise UsageError(f"-m takes a module, and {options.script} is a file", hint="leave out -m")
    program = Program("script", options.script, tuple(options.args), _python(options))
    if options.function:
        return program._replace(kind="function", outline=options.function.outline)
    if options.module:
        return program._replace(kind="module")
    return program._replace(kind="executable") if options.no_python else program


def _python(options: Options) -> str:
    named = [setting for setting in options.python if not is_per_host(setting)]
    if named and named[-1]:
        return named[-1]
    if options.image is not None:
        return "python3"
    return (options.outer and options.outer.python) or default_python()


def _environment(options: Options, launcher: Launcher, hosts: HostChoice) -> dict[str, str]:
    env = launcher.environment()
    has_container = options.image is not None
    if options.outer and (hosts.source or has_container):  # These ranks do not inherit what the command exported.
        env |= environment.exported_for_ranks(options.outer.exported, has_container=has_container)
    for setting in options.env:
        name, equals, value = setting.partition("=")
        if not name:
            raise UsageError("--env needs a name before its =", hint="write --env KEY=VALUE")
        if not equals and name not in os.environ:
            text = f"--env {name}: this shell has no such environment variable"
            raise UsageError(text, hint=f"export it, or write {name}=VALUE")
        env[name] = value if equals else os.environ[name]
    if options.megatron_helpers:
        env[environment.MEGATRON_HELPERS] = "1"
    if options.no_auto_progress:
        env[environment.NO_AUTO_PROGRESS] = "1"
    if launcher.heeds_store_opt_out and (os.environ | env).get("TORCH_DISABLE_SHARE_RDZV_TCP_STORE") == "1":
        env.setdefault(AGENT_STORE, "False")
    return env


def _container(options: Options) -> Container | None:
    if options.image is None:
        return None
    if not options.image or options.image.startswith("-"):
        raise UsageError(f"--image {options.image!r} is not an image's name")
    mounts = []
    for text in options.mount:
        if ":" in text and os.path.exists(text):  # The colon is part of the path.
            mounts.append(Mount(path := os.path.abspath(text), path))
            continue
        found = re.fullmatch(r"([^:]+)(?::(/[^:]*))?(?::(ro|rw))?", text)
        if not found:
            raise UsageError(f"cannot read --mount {text}", hint="write SOURCE:TARGET[:ro], with an absolute TARGET")
        source = os.path.abspath(os.path.expanduser(found[1]))
        mounts.append(Mount(source, os.path.normpath(found[2] or source), read_only=found[3] == "ro"))
    return Container(options.image, options.container_runtime, tuple(mounts))
