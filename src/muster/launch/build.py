"""Builds a job from its options."""

import importlib.machinery
import os
import re
import sys
from collections.abc import Sequence

from muster.errors import UsageError
from muster.job.environment import MEGATRON_HELPERS, TASK_SECRETS
from muster.job.model import AGENT_STORE, MAX_NODES, Container, Dialect, Host, Job, Meeting, Mount, Program
from muster.launch import hosts
from muster.launch.options import Notify, Options
from muster.system import processes


def build_job(dialect: Dialect, options: Options, notify: Notify, default_hosts: tuple[Host, ...] = (Host(),)) -> Job:
    """Build a job with no restart policy yet. `with_recovery` adds that, once the hosts are settled."""
    if options.module and options.no_python:
        raise UsageError("a module cannot be run without Python", hint="drop either -m (--module) or --no-python")
    if options.module and options.script.endswith(".py") and os.path.exists(options.script):
        raise UsageError(f"-m takes a module, and {options.script} is a file", hint="leave out -m")
    try:
        folder = os.getcwd()
    except OSError:
        raise UsageError("the working folder no longer exists", hint="change to one that does") from None
    if options.host_timeout < 1:
        raise UsageError("--host-timeout must be at least 1 second")
    named = [setting for setting in options.python if not hosts.is_per_host(setting)]
    container = _container(options)
    python = (named and named[-1]) or ("python3" if container else options.launcher_python or default_python())
    program = Program("script", options.script, tuple(options.args), python)
    if options.module or options.no_python:
        program = program._replace(kind="module" if options.module else "executable")
    env = _variables(options.env)
    if options.megatron_helpers:
        env[MEGATRON_HELPERS] = "1"
    job = Job(
        dialect,
        program,
        folder,
        _hosts_to_come(options) if options.on else hosts.listed_hosts(options, default_hosts),
        options.ranks,
        env=env,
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
    return with_store_opt_out(job) if dialect == "run" else job


def with_store_opt_out(job: Job) -> Job:
    """Let rank 0 serve the TCPStore, if torch's own variable for that is set."""
    if (os.environ | job.env).get("TORCH_DISABLE_SHARE_RDZV_TCP_STORE") != "1":
        return job
    return job._replace(env={AGENT_STORE: "False"} | job.env)


def _container(options: Options) -> Container | None:
    if options.image is None:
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


def _hosts_to_come(options: Options) -> tuple[Host, ...]:
    """A job that is submitted has no hosts yet, only their number."""
    if options.hosts is not None or options.hostfile is not None:
        raise UsageError(f"--on {options.on} chooses the hosts", hint="leave out --hosts and --hostfile; give --nnodes")
    count = (options.nnodes or (1, 1))[1] + options.spares
    if count > MAX_NODES:
        raise UsageError(f"{count} hosts are more than the limit of {MAX_NODES:,}")
    return (Host(source=f"--on {options.on}"),) * count


def with_recovery(job: Job, options: Options) -> Job:
    """Apply --nnodes, --spares and --max-restarts to a job whose hosts are settled."""
    if job.spares >= len(job.hosts):
        raise UsageError(
            f"--spares {job.spares} leaves no host to run on",
            hint="list the spares last in --hosts or --hostfile; hosts that join by themselves take --nnodes MIN:MAX",
        )
    # Without a list of hosts, torchrun's --nnodes says how many will join.
    if options.nnodes and not job.join and (job.hosts[0].source or job.dialect != "torchrun"):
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


def default_python() -> str:
    """Choose the ranks' interpreter. Muster may have an environment of its own, as under pipx."""
    if chosen := os.environ.get("PYTHON_EXEC"):
        return chosen
    path = [entry for entry in sys.path if entry not in ("", os.getcwd())]
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    if any(finder.find_spec("torch", path if finder is importlib.machinery.PathFinder else None) for finder in finders):
        return sys.executable
    return processes.which("python", os.environ) or sys.executable


def _variables(settings: Sequence[str]) -> dict[str, str]:
    env = {}
    for setting in settings:
        name, equals, value = setting.partition("=")
        if not name:
            raise UsageError("--env needs a name before its =", hint="write --env KEY=VALUE")
        if not equals and name not in os.environ:
            raise UsageError(f"--env {name}: this shell has no such variable", hint=f"export it, or write {name}=VALUE")
        env[name] = value if equals else os.environ[name]
    return env
