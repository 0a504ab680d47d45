"""Muster's own flags, which every launch command takes, and the part of a job that they settle."""

import argparse
import importlib.machinery
import os
import re
import sys

from muster.agent import processes
from muster.cli import hosts
from muster.cli.launch import launch
from muster.cli.parser import LaunchParser, host_range, notice, notice_unused, seconds, whole
from muster.errors import UsageError
from muster.job import hostfile, plan
from muster.job.model import HANG_WARN, HOST_TIMEOUT, Dialect, Job, Meeting, Program
from muster.job.variables import MEGATRON_HELPERS


def add_own_flags(parser: LaunchParser) -> None:
    """Those that the dialect has not defined in its own way."""

    def flag(name: str, **options: object) -> None:
        if not parser.has(name):
            parser.flag(name, original=False, **options)

    flag("-n", dest="ranks", type=whole(1, hostfile.MAX_SLOTS), metavar="N", help="ranks per host")
    flag("--hosts", metavar="A,B", help="where to run; each may have a count, as in localhost:4")
    flag("--hostfile", metavar="FILE", help="the same, from a file with lines such as `localhost slots=4`")
    flag("--include", default="", metavar="HOST:0,1", help="use only these hosts and physical devices")
    flag("--exclude", default="", metavar="HOST:0,1", help="leave out these hosts or physical devices")
    flag("--python", action="append", default=[], metavar="[HOST=]PATH", help="the ranks' interpreter")
    flag("--sync", action="store_true", help="ship this folder to hosts that do not share it")
    flag("--env", action="append", default=[], metavar="KEY[=VALUE]", help="set a variable, or carry this shell's")
    flag("--cold", action="store_true", help="no warm start: each rank imports its own libraries")
    flag("--megatron-helpers", action="store_true", help="serve Megatron's dataset helper, with no compiler")
    flag("--max-restarts", type=whole(0), metavar="N", help="start all ranks again after a failure")
    flag("--spares", type=whole(0), default=0, metavar="N", help="keep the last N hosts warm, to replace others")
    flag("--nnodes", type=host_range, metavar="MIN:MAX", help="how many of the hosts to use, and how few will do")
    flag("--hang-warn", type=seconds, default=HANG_WARN, metavar="SECONDS", help="report a stall this long (60)")
    flag("--hang-timeout", type=seconds, metavar="SECONDS", help="end the attempt after a stall this long (never)")
    flag("--shutdown-timeout", type=seconds, metavar="SECONDS", help="the grace between stopping and killing ranks")
    flag("--no-check", action="store_true", help="no preflight")
    flag(
        "--host-timeout",
        type=seconds,
        default=HOST_TIMEOUT,
        metavar="SECONDS",
        help="how long a host may be silent (20)",
    )
    flag("--name", help="name the run")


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
    python = (named and named[-1]) or os.environ.get("PYTHON_EXEC") or _default_python()
    program = Program("script", options.script, tuple(options.args), python)
    if options.module or options.no_python:
        program = program._replace(kind="module" if options.module else "executable")
    job = Job(
        dialect,
        program,
        folder,
        hosts.listed_hosts(options),
        options.ranks,
        env=_variables(options.env) | ({MEGATRON_HELPERS: "1"} if options.megatron_helpers else {}),
        meeting=Meeting(run_id=new_run_id()),
        name=options.name,
        warm=not options.cold,
        shutdown_timeout=options.shutdown_timeout,
        late_flags=options.late_flags,
        check="never" if options.no_check else "first",
        secrets=tuple(os.environ.get("MUSTER_TASK_SECRETS", "").split()),
        host_timeout=options.host_timeout,
        hang_warn=options.hang_warn,
        hang_timeout=options.hang_timeout or None,
        spares=options.spares,
    )
    return _with_recovery(job, options)


def _with_recovery(job: Job, options: argparse.Namespace) -> Job:
    if job.spares >= len(job.hosts):
        raise UsageError(
            f"--spares {job.spares} leaves no host to run on",
            hint="list the spares last in --hosts or --hostfile; hosts that join by themselves take --nnodes MIN:MAX",
        )
    # Without a list of hosts, torchrun's --nnodes says how many will join.
    if "nnodes" in options.given and (job.hosts[0].source or job.dialect != "torchrun"):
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
    job = hosts.locate(job)
    if job.join:
        notice_unused(options, "sync", "each host of a joined job runs its own files")
    elif options.sync:
        from muster.cli.shipping import with_folder

        job = with_folder(job)
    return launch(job).exit_code or 0
