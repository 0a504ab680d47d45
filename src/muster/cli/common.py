"""Muster's own flags, which every launch command takes, and the part of a job that they settle."""

import argparse
import importlib.machinery
import os
import socket
import sys

from muster import words
from muster.agent import processes
from muster.agent.ports import is_own_address
from muster.cli.parser import LaunchParser, seconds, whole
from muster.errors import UsageError
from muster.job import filters, hostfile
from muster.job.model import Dialect, Host, Job, Meeting, Program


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
    flag("--python", metavar="PATH", help="the ranks' interpreter")
    flag("--env", action="append", default=[], metavar="KEY[=VALUE]", help="set a variable, or carry this shell's")
    flag("--cold", action="store_true", help="no warm start: each rank imports its own libraries")
    flag("--max-restarts", type=whole(0), default=0, metavar="N", help="start all ranks again after a failure")
    flag("--shutdown-timeout", type=seconds, metavar="SECONDS", help="the grace between stopping and killing ranks")
    flag("--name", help="name the run")


def notice(text: str) -> None:
    print(f"muster: {text}", file=sys.stderr, flush=True)


def notice_unused(options: argparse.Namespace, destinations: str, why: str) -> None:
    for destination in destinations.split():
        if destination in options.given:
            notice(f"{options.given[destination]} has no effect: {why}")


def build_job(dialect: Dialect, options: argparse.Namespace) -> Job:
    if options.module and options.no_python:
        raise UsageError("a module cannot be run without Python", hint="drop either -m (--module) or --no-python")
    try:
        folder = os.getcwd()
    except OSError:
        raise UsageError("the working folder no longer exists", hint="change to one that does") from None
    python = options.python or os.environ.get("PYTHON_EXEC") or _default_python()
    program = Program("script", options.script, tuple(options.args), python)
    if options.module or options.no_python:
        program = program._replace(kind="module" if options.module else "executable")
    return Job(
        dialect,
        program,
        folder,
        _hosts(options),
        options.ranks,
        env=_variables(options.env),
        meeting=Meeting(run_id=new_run_id()),
        name=options.name,
        warm=not options.cold,
        max_restarts=options.max_restarts,
        shutdown_timeout=options.shutdown_timeout,
        late_flags=options.late_flags,
    )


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
        env[name] = value if equals else os.environ[name]
    return env


def _hosts(options: argparse.Namespace) -> tuple[Host, ...]:
    if options.hosts is not None and options.hostfile is not None:
        raise UsageError("--hosts and --hostfile cannot be used together", hint="keep one of them")
    hosts: tuple[Host, ...] = (Host(),)
    if options.hosts is not None:
        hosts = hostfile.parse_host_list(options.hosts)
    elif options.hostfile is not None:
        hosts = hostfile.read_hostfile(options.hostfile)
    return filters.select_hosts(hosts, options.include, options.exclude, _own_names())


def _own_names() -> set[str]:
    name = socket.gethostname().lower()
    return {"localhost", "127.0.0.1", name, name.partition(".")[0]}


def require_this_machine(job: Job) -> None:
    names = [host.name.rpartition("@")[2] for host in job.hosts]
    if len(names) > 1 or not (names[0].lower() in _own_names() or is_own_address(names[0])):
        raise UsageError(
            f"{job.hosts[0].source} names {words.listing(names)}, and Muster runs a job on this machine only",
            hint="name only localhost",
        )
