"""`muster deepspeed`: the deepspeed launcher's flags, defaults and variables."""

import argparse
import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

from muster.cli import common, nested
from muster.cli.flags import add_own_flags
from muster.cli.parser import LaunchParser, notice, notice_unused, whole
from muster.errors import UsageError
from muster.job.hostfile import MAX_SLOTS
from muster.job.model import Binding, Job, Join, Logs, Meeting
from muster.launch import hosts

_EXAMPLES = """\
  muster deepspeed --num_gpus 2 train.py --deepspeed
  muster deepspeed --include localhost:2,3 train.py"""
_JOIN_PORT = 29500
_DEFAULT_HOSTFILE = "/job/hostfile"


def main(argv: list[str]) -> int:
    try:
        options = nested.parse(_parser(), argv, drop_separator=True)
        job = _job(options)
        if (outer := nested.current()) and outer.launcher:
            outer.check_other_hosts(job)
            if options.autotuning:
                raise UsageError("--autotuning starts many jobs through DeepSpeed's own launcher")
            if not outer.moves_ranks and len(job.hosts) > 1 and (options.launcher or "pdsh").lower() != "pdsh":
                raise UsageError(f"it reaches its hosts with {options.launcher}, and Muster would use ssh")
            if not outer.moves_ranks and len(job.hosts) > 1 and options.venv_script:
                raise UsageError("Muster does not source a --venv_script")
    except UsageError as error:
        nested.decline(error, argv)
    if options.autotuning:
        notice("--autotuning starts many jobs through DeepSpeed's own launcher, so this one is handed over to it")
        common.hand_over("deepspeed.launcher.runner", argv, job.program.python)
    with _pid_file() if options.save_pid else contextlib.nullcontext():
        return common.start(job, options)


def _parser() -> LaunchParser:
    parser = LaunchParser("deepspeed", "Put `muster` in front of a deepspeed command.", _EXAMPLES)

    def flag(*names: str, **options: Any) -> None:
        parser.flag(*names, original=True, **options)

    flag(
        "-H",
        "--hostfile",
        metavar="FILE",
        help=f"lines such as `localhost slots=4` ({_DEFAULT_HOSTFILE}, if it exists)",
    )
    flag("-i", "--include", default="", metavar="HOST:0,1", help="use only these hosts and physical devices")
    flag("-e", "--exclude", default="", metavar="HOST:0,1", help="leave out these hosts or physical devices")
    flag("--num_nodes", type=whole(-1), default=-1, metavar="N", help="use the first N hosts")
    flag("--num_gpus", "--num_accelerators", type=whole(-1, MAX_SLOTS), default=-1, metavar="N", help="ranks per host")
    flag("--master_addr", default="", metavar="HOST", help="the first host's address")
    flag("--master_port", type=whole(0, 65535), default=0, metavar="PORT", help="the store's port (a free one)")
    flag("--node_rank", type=whole(-1), default=-1, metavar="N", help="this host's number, with --no_ssh")
    flag("--launcher", metavar="NAME", help="no effect")
    flag("--launcher_args", metavar="TEXT", help="no effect")
    flag("--ssh_port", type=whole(1, 65535), metavar="PORT", help="the hosts' ssh port")
    flag("--no_ssh", action="store_true", help="this command is started on each host")
    flag("--no_ssh_check", action="store_true", help="no effect")
    flag("--force_multi", action="store_true", help="no effect")
    flag("--venv_script", metavar="FILE", help="no effect")
    flag("--module", action="store_true", help="SCRIPT is a module")
    flag("--no_python", action="store_true", help="SCRIPT is a program to run as it is")
    flag("--no_local_rank", action="store_true", help="do not give the script --local_rank=N")
    flag("--bind_cores_to_rank", action="store_true", help="give each rank its own cores")
    flag("--bind_core_list", type=_cores, metavar="1,3-5", help="the cores to share out")
    flag("--autotuning", choices=["tune", "run"], help="hand over to DeepSpeed's autotuner")
    flag("--enable_each_rank_log", default="None", metavar="FOLDER", help="send each rank's output to a file there")
    flag("--save_pid", action="store_true", help="write the pid to signal to /tmp/PID.deepspeed")
    flag("--log_level", choices=["debug", "info", "warning", "error", "critical"], default="info", help="banner or not")
    flag("-q", "--quiet", action="store_true", help="no banner")
    add_own_flags(parser)
    return parser


def _job(options: argparse.Namespace) -> Job:
    if (options.num_nodes >= 0 or options.num_gpus >= 0) and (options.include or options.exclude):
        raise UsageError("--num_nodes and --num_gpus cannot be used with --include or --exclude", hint="keep one kind")
    if options.ranks is not None and options.num_gpus not in (-1, options.ranks):
        raise UsageError("-n and --num_gpus disagree", hint="keep one of them")
    if options.hostfile is None and options.hosts is None and not options.on and os.path.isfile(_DEFAULT_HOSTFILE):
        options.hostfile = _DEFAULT_HOSTFILE
    job = common.build_job("deepspeed", options)
    listed = bool(job.hosts[0].source)
    if options.num_nodes > 0:
        job = hosts.first_hosts(job, 1 if listed else options.num_nodes, options.num_nodes, "--num_nodes")
    if not job.join:  # as it is on each of SkyPilot's nodes
        address = options.master_addr if listed and options.master_addr else None
        job = job._replace(meeting=Meeting(address, options.master_port))
    if options.no_ssh and len(job.hosts) > 1:
        job = _joined(job, options.node_rank)
    else:
        notice_unused(options, "no_ssh node_rank", "it is for a command that is started on each of several hosts")
    notice_unused(options, "launcher launcher_args", "Muster reaches other hosts with ssh itself")
    notice_unused(options, "no_ssh_check force_multi", "Muster runs here if the host is this machine, else connects")
    notice_unused(options, "venv_script", "name that environment's interpreter with --python")
    if not listed or job.join:
        notice_unused(options, "ssh_port", "no host is reached with ssh")
    if not listed and options.master_addr != "127.0.0.1":
        notice_unused(options, "master_addr", "as under deepspeed, without a hostfile it is 127.0.0.1")
    if not options.bind_cores_to_rank:
        notice_unused(options, "bind_core_list", "it needs --bind_cores_to_rank")
    return job._replace(
        ssh_port=options.ssh_port,
        ranks_per_host=options.num_gpus if options.num_gpus > 0 else options.ranks,
        logs=Logs(
            each_rank_folder=None if options.enable_each_rank_log in ("", "None") else options.enable_each_rank_log
        ),
        binding=Binding("cores", options.bind_core_list or ()) if options.bind_cores_to_rank else None,
        quiet=options.quiet or options.log_level not in ("debug", "info"),
        local_rank_argument=not options.no_local_rank,
    )


def _joined(job: Job, node_rank: int) -> Job:
    count = len(job.hosts)
    if not 0 <= node_rank < count:
        raise UsageError(f"--no_ssh needs a --node_rank from 0 to {count - 1}", hint="give each host its own")
    meeting = Meeting(job.meeting.address or job.hosts[0].name.rpartition("@")[2], job.meeting.port or _JOIN_PORT)
    return job._replace(
        hosts=(job.hosts[node_rank],), meeting=meeting, join=Join(count, count, meeting.port, node_rank)
    )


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
