"""`muster deepspeed`: the deepspeed launcher's flags and their defaults."""

import argparse
import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

from muster.cli import launching, nested
from muster.cli.flags import add_own_flags
from muster.cli.parser import LaunchParser, whole
from muster.display.console import notice
from muster.errors import UsageError
from muster.job.hostfile import MAX_SLOTS
from muster.job.model import MAX_NODES, Binding, Logs
from muster.job.options import Notices, Options
from muster.launch.deepspeed import Deepspeed, DeepspeedOptions
from muster.launch.request import Request, resolve

_EXAMPLES = """\
  muster deepspeed --num_gpus 2 train.py --deepspeed
  muster deepspeed --include localhost:2,3 train.py"""
_DEFAULT_HOSTFILE = "/job/hostfile"


def main(argv: list[str]) -> int:
    try:
        parsed = nested.parse(_parser(), argv, drop_separator=True)
        _check(parsed)
        flags = DeepspeedOptions(**{name: getattr(parsed, name) for name in DeepspeedOptions._fields})
        request = resolve(_options(parsed), Deepspeed(flags), notice)
        _report_unused(parsed, request.notices)
        if (outer := nested.current()) and outer.launcher:
            _check_takeover(outer, parsed, request)
    except UsageError as error:
        nested.decline(error, argv)
    if parsed.autotuning:
        notice("--autotuning starts many jobs through DeepSpeed's own launcher, so this one is handed over to it")
        launching.hand_over("deepspeed.launcher.runner", argv, request.job.program.python)
    with _pid_file() if parsed.save_pid else contextlib.nullcontext():
        return launching.run(request)


def _parser() -> LaunchParser:
    parser = LaunchParser("deepspeed", "Run a deepspeed command under Muster: put `muster` in front of it.", _EXAMPLES)

    def flag(*names: str, **options: Any) -> None:
        parser.flag(*names, original=True, **options)

    parser.section("deepspeed's flags for hosts")
    text = f"a file with lines such as `localhost slots=4` (default: {_DEFAULT_HOSTFILE}, if it exists)"
    flag("-H", "--hostfile", metavar="FILE", help=text)
    flag("-i", "--include", default="", metavar="HOST:0,1", help="use only these hosts and physical GPU ids")
    flag("-e", "--exclude", default="", metavar="HOST:0,1", help="leave out these hosts or physical GPU ids")
    flag("--num_nodes", type=whole(-1), default=-1, metavar="N", help="use the first N hosts")
    text = "the number of ranks on each host"
    flag("--num_gpus", "--num_accelerators", type=whole(-1, MAX_SLOTS), default=-1, metavar="N", help=text)
    flag("--master_addr", default="", metavar="HOST", help="MASTER_ADDR, the first host's address")
    flag("--master_port", type=whole(0, 65535), default=0, metavar="PORT", help="MASTER_PORT (default: a free port)")
    flag("--ssh_port", type=whole(1, 65535), metavar="PORT", help="the hosts' ssh port")
    text = "with slurm or an MPI, inside a Slurm allocation, reach the hosts with srun and not with ssh"
    flag("--launcher", metavar="NAME", help=text)
    flag("--no_ssh", action="store_true", help="you start this command on each host yourself")
    flag("--node_rank", type=whole(-1), default=-1, metavar="N", help="this host's number, with --no_ssh")

    parser.section("deepspeed's flags for the ranks")
    flag("--module", action="store_true", help="SCRIPT is a module, as in `python -m`")
    flag("--no_python", action="store_true", help="SCRIPT is a program to run as it is")
    flag("--no_local_rank", action="store_true", help="do not give the script --local_rank=N")
    flag("--bind_cores_to_rank", action="store_true", help="give each rank its own CPU cores")
    flag("--bind_core_list", type=_cores, metavar="1,3-5", help="the cores to divide among the ranks")
    flag("--autotuning", choices=["tune", "run"], help="hand the command over to DeepSpeed's autotuner")
    text = "send each rank's output to a file in this directory"
    flag("--enable_each_rank_log", default="None", metavar="DIRECTORY", help=text)
    flag("--save_pid", action="store_true", help="write the launcher's pid to /tmp/PID.deepspeed")
    levels = ["debug", "info", "warning", "error", "critical"]
    flag("--log_level", choices=levels, default="info", metavar="LEVEL", help="warning and above act as --quiet")
    flag("-q", "--quiet", action="store_true", help="do not print the lines that describe the launch")

    parser.section("deepspeed's flags that are accepted and have no effect")
    flag("--launcher_args", metavar="TEXT")
    flag("--no_ssh_check", action="store_true")
    flag("--force_multi", action="store_true")
    flag("--venv_script", metavar="FILE")
    add_own_flags(parser)
    return parser


def _check(parsed: argparse.Namespace) -> None:
    if (parsed.num_nodes >= 0 or parsed.num_gpus >= 0) and (parsed.include or parsed.exclude):
        raise UsageError("--num_nodes and --num_gpus cannot be used with --include or --exclude", hint="keep one kind")
    if parsed.ranks is not None and parsed.num_gpus not in (-1, parsed.ranks):
        raise UsageError("-n and --num_gpus disagree", hint="keep one of them")
    if parsed.num_nodes > MAX_NODES:
        raise UsageError(f"--num_nodes is {parsed.num_nodes:,}, and the limit is {MAX_NODES:,} hosts")


def _options(parsed: argparse.Namespace) -> Options:
    options = launching.to_options(parsed)
    if options.hostfile is None and options.hosts is None and not options.on and os.path.isfile(_DEFAULT_HOSTFILE):
        options = options._replace(hostfile=_DEFAULT_HOSTFILE)
    _, most_hosts = options.nnodes or (1, 1)
    if options.on and parsed.num_nodes > most_hosts:  # The scheduler is asked for that many hosts.
        options = options._replace(nnodes=(parsed.num_nodes, parsed.num_nodes))
    log_folder = parsed.enable_each_rank_log
    return options._replace(
        launcher_ranks=parsed.num_gpus if parsed.num_gpus > 0 else None,
        logs=Logs(each_rank_folder=None if log_folder in ("", "None") else log_folder),
        binding=Binding("cores", parsed.bind_core_list or ()) if parsed.bind_cores_to_rank else None,
        local_rank_flag="" if parsed.no_local_rank else "--local_rank",
        quiet=parsed.quiet or parsed.log_level not in ("debug", "info"),
    )


def _report_unused(parsed: argparse.Namespace, notices: Notices) -> None:
    notices.unused("launcher_args", "Muster reaches other hosts itself")
    notices.unused("no_ssh_check force_multi", "Muster runs here if the host is this machine, and otherwise uses ssh")
    notices.unused("venv_script", "name that environment's interpreter with --python")
    if not parsed.bind_cores_to_rank:
        notices.unused("bind_core_list", "it needs --bind_cores_to_rank")


def _check_takeover(outer: nested.Nested, parsed: argparse.Namespace, request: Request) -> None:
    """Raise if a script's own deepspeed command asks for something that only the original launcher does."""
    outer.check_other_hosts(request)
    if parsed.autotuning:
        raise UsageError("--autotuning starts many jobs through DeepSpeed's own launcher")
    if outer.moves_ranks or len(request.hosts.hosts) == 1:
        return
    if (parsed.launcher or "pdsh").lower() != "pdsh":
        raise UsageError(f"it reaches its hosts with {parsed.launcher}, and Muster would use ssh")
    if parsed.venv_script:
        raise UsageError("Muster does not source a --venv_script")


@contextlib.contextmanager
def _pid_file() -> Iterator[None]:
    path = f"/tmp/{os.getpid()}.deepspeed"
    try:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        with open(path, "x") as file:
            file.write(str(os.getpid()))
    except OSError as error:
        notice(f"--save_pid has no effect: cannot write {path}: {error.strerror}")
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.unlink(path)


def _cores(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\d{1,4}(-\d{1,4})?(,\d{1,4}(-\d{1,4})?)*", text):
        raise argparse.ArgumentTypeError(f"expected cores such as 1,3-5, not {text!r}")
    ranges = [part.split("-") for part in text.split(",")]
    if any(int(ends[0]) > int(ends[-1]) for ends in ranges):
        raise argparse.ArgumentTypeError(f"a range must rise, and one in {text!r} falls")
    return tuple(dict.fromkeys(core for ends in ranges for core in range(int(ends[0]), int(ends[-1]) + 1)))
