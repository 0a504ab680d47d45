"""`muster torchrun`: torchrun's flags, defaults and variables."""

import argparse
import os
import re
import signal
from typing import Any

from muster.cli import common, nested
from muster.cli.flags import add_own_flags
from muster.cli.parser import LaunchParser, host_range, notice, notice_unused, seconds, whole
from muster.errors import UsageError
from muster.job.hostfile import MAX_SLOTS
from muster.job.model import Binding, Job, Join, Logs, Meeting, Streams
from muster.launch.build import new_run_id, with_store_opt_out

_EXAMPLES = "  muster torchrun --nproc-per-node 8 train.py --lr 3e-4"
_LEGACY = "torch.distributed.launch"
_STATIC_PORT, _C10D_PORT = 29500, 29400
_UNUSED_VARIABLES = {
    "TORCHELASTIC_HEALTH_CHECK_PORT": "Muster serves no health check; `muster why` says whether a run is alive",
    "TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT": "Muster does not end a rank for waiting in the kernel",
    "TORCH_ELASTIC_WORKER_IDENTICAL": "Muster needs no such shortcut to number the ranks",
}


def main(argv: list[str]) -> int:
    if argv and argv[0].partition("=")[0] in ("--print-completion", "--print_completion"):
        common.hand_over("torch.distributed.run", argv)
    try:
        options = _parse(argv)
        job = _job(options)
        if (outer := nested.current()) and outer.launcher:
            outer.check_other_hosts(job)
            if options.logs_specs not in (None, "default") or options.event_log_handler not in (None, "null"):
                raise UsageError("Muster does not load the plug-ins of --logs-specs and --event-log-handler")
    except UsageError as error:
        nested.decline(error, argv)
    return common.start(job, options)


def _parse(argv: list[str]) -> argparse.Namespace:
    """A `PET_` variable supplies the default of the flag with its name."""
    parser = LaunchParser("torchrun", "Put `muster` in front of a torchrun command.", _EXAMPLES)
    from_variables: dict[str, str] = {}
    faults: dict[str, str] = {}

    def flag(*names: str, **options: Any) -> None:
        destination = names[-1][2:].replace("-", "_")
        variable = f"PET_{destination.upper()}"
        if variable in os.environ and destination not in ("logs_specs", "numa_binding"):
            from_variables[destination] = variable
            is_switch = options.get("action") == "store_true"
            try:
                options["default"] = (whole(-1 << 31) if is_switch else options.get("type", str))(os.environ[variable])
            except argparse.ArgumentTypeError as error:
                faults[destination] = f"{variable}: {error}"
        parser.flag(*names, original=True, **options)

    flag("--nnodes", type=host_range, default="1:1", metavar="N", help="hosts, or MIN:MAX")
    flag("--nproc-per-node", type=_ranks, metavar="N", help="ranks per host: a number, auto, cpu, gpu or xpu (1)")
    flag("--rdzv-backend", default="static", metavar="NAME", help="static or c10d")
    flag("--rdzv-endpoint", default="", metavar="HOST:PORT", help="where hosts meet")
    flag("--rdzv-id", default="none", metavar="ID", help="the job's id")
    flag("--rdzv-conf", default="", metavar="K=V,...", help="settings for the meeting")
    flag("--standalone", action="store_true", help="one host, on a free port")
    flag("--node-rank", type=whole(0), default=0, metavar="N", help="this host's number")
    flag("--master-addr", default="127.0.0.1", metavar="HOST", help="the first host's address")
    flag("--master-port", type=whole(0, 65535), metavar="PORT", help="the store's port")
    flag("--local-addr", metavar="HOST", help="this host's address")
    flag("-m", "--module", action="store_true", help="SCRIPT is a module")
    flag("--no-python", action="store_true", help="SCRIPT is a program to run as it is")
    flag("--run-path", action="store_true", help="run SCRIPT with Python, even with --no-python")
    flag("--start-method", choices=["spawn", "fork", "forkserver"], help="no effect")
    flag("--role", default="default", help="the ranks' ROLE_NAME")
    flag("--virtual-local-rank", action="store_true", help="each rank sees one GPU, and LOCAL_RANK=0")
    flag("--numa-binding", choices=["node", "socket", "exclusive", "core-complex"], help="bind ranks near their GPUs")
    flag("--max-restarts", type=whole(0), metavar="N", help="start all ranks again after a failure")
    flag("--monitor-interval", type=seconds, metavar="SECONDS", help="no effect")
    flag("--signals-to-handle", default="SIGTERM,SIGINT,SIGHUP,SIGQUIT", metavar="LIST", help="what stops the job")
    flag("--shutdown-timeout", type=seconds, metavar="SECONDS", help="the grace between stopping and killing ranks")
    flag("--log-dir", metavar="FOLDER", help="where redirected output and error files go")
    flag(
        "-r", "--redirects", type=_streams, default="0", metavar="WHICH", help="1 stdout, 2 stderr, 3 both; or 0:1,1:2"
    )
    flag("-t", "--tee", type=_streams, default="0", metavar="WHICH", help="the same, and show it too")
    flag("--local-ranks-filter", type=_numbers, default="", metavar="0,1", help="show only these local ranks")
    flag("--duplicate-stdout-filters", type=_texts, default=(), metavar="A,B", help="copy matching lines to a file")
    flag("--duplicate-stderr-filters", type=_texts, default=(), metavar="A,B", help="likewise")
    flag("--log-line-prefix-template", default="", metavar="TEXT", help="the prefix of each line that --tee shows")
    flag("--logs-specs", metavar="NAME", help="no effect")
    flag("--event-log-handler", metavar="NAME", help="no effect")
    if nested.launcher() == _LEGACY:
        flag("--use-env", action="store_true", help="do not give the script --local-rank=N")
    add_own_flags(parser)
    options = parser.parse(argv, drop_separator=True)
    for destination in faults.keys() - options.given.keys():
        raise UsageError(faults[destination], hint="correct that variable, or unset it")
    options.given = from_variables | options.given
    if outer := nested.current():
        outer.hand_down(parser, options)
    return options


def _job(options: argparse.Namespace) -> Job:
    if options.run_path:
        options.module = options.no_python = False
    job = common.build_job("torchrun", options)
    notice_unused(options, "monitor_interval", "Muster is told of an exit at once, and does not poll")
    notice_unused(options, "start_method", "ranks are forked warm, or started afresh with --cold")
    notice_unused(options, "logs_specs event_log_handler", "plug-ins are not loaded; the run has logs and events")
    for variable, why in _UNUSED_VARIABLES.items():
        if variable in os.environ:
            notice(f"{variable} has no effect: {why}")
    typed = options.given.get("nproc_per_node", "").startswith("-")
    if typed and options.ranks not in (None, options.nproc_per_node):
        raise UsageError("-n and --nproc-per-node disagree", hint="keep one of them")
    listed = any(host.slots or host.include or host.exclude for host in job.hosts)
    timeout = os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT")
    try:
        grace = seconds(timeout) if timeout and job.shutdown_timeout is None else job.shutdown_timeout
    except argparse.ArgumentTypeError as error:
        raise UsageError(f"TORCH_ELASTIC_SHUTDOWN_TIMEOUT: {error}") from None
    if job.join:  # on each of SkyPilot's nodes
        meeting, join = job.meeting, job.join
    elif job.hosts[0].source:
        meeting, join = _meeting(options, alone=len(job.hosts) == 1), None
    elif options.nnodes == (1, 1) or (options.standalone and options.nnodes[0] == 1):
        meeting, join = _meeting(options, alone=True), None
    else:
        meeting, join = _join(options)
    names_its_port = options.rdzv_endpoint or options.master_port is not None or options.nnodes != (1, 1)
    if options.standalone or options.rdzv_backend != "static" or not names_its_port:  # else torchrun ignores it too
        job = with_store_opt_out(job)
    return job._replace(
        join=join,
        ranks_per_host=options.ranks or options.nproc_per_node or (None if listed else 1),
        env={"TORCHELASTIC_SIGNALS_TO_HANDLE": options.signals_to_handle} | job.env,
        meeting=meeting,
        logs=_logs(options),
        binding=Binding(options.numa_binding) if options.numa_binding else None,
        role=options.role,
        local_rank_argument=nested.launcher() == _LEGACY and not options.use_env,
        virtual_local_rank=bool(options.virtual_local_rank),
        shutdown_timeout=grace,
        stop_signals=_signals(options.signals_to_handle),
    )


def _join(options: argparse.Namespace) -> tuple[Meeting, Join]:
    least, most = options.nnodes
    backend = options.rdzv_backend
    if options.standalone:
        raise UsageError(f"--standalone is for one host, and --nnodes asks for {least}", hint="drop one of them")
    if backend not in ("static", "c10d"):
        raise UsageError(f"hosts cannot meet through the {backend} backend", hint="use --rdzv-backend c10d")
    settings = _settings(options.rdzv_conf)
    try:
        timeout = seconds(settings.pop("timeout" if backend == "static" else "join_timeout", "600"))
        last_call = seconds(settings.pop("last_call_timeout", "30"))
    except argparse.ArgumentTypeError as error:
        raise UsageError(f"--rdzv-conf: {error}") from None
    is_host = settings.pop("is_host", None)
    if settings:
        notice(f"--rdzv-conf {', '.join(settings)} has no effect; --host-timeout says how long a host may be silent")
    notice_unused(options, "local_addr", "each host is known by the address that it connects from")
    if options.rdzv_endpoint or backend == "c10d":
        notice_unused(options, "master_addr master_port", "hosts meet at --rdzv-endpoint")
        address, port = _endpoint(
            options.rdzv_endpoint or "localhost", _C10D_PORT if backend == "c10d" else _STATIC_PORT
        )
    else:
        address, port = options.master_addr, _STATIC_PORT if options.master_port is None else options.master_port
    if not port:
        raise UsageError("hosts cannot meet on port 0", hint="give every host the same port")
    meeting = Meeting(address.strip("[]"), port, options.rdzv_id)
    if backend == "c10d":
        notice_unused(options, "node_rank", "as under torchrun, the c10d backend numbers hosts as they arrive")
        leads = None if is_host is None else is_host.lower() in ("1", "true", "t", "yes", "y")
        return meeting._replace(port=0), Join(least, most, port, None, timeout, last_call, leads)
    if options.node_rank >= most:
        raise UsageError(f"--node-rank {options.node_rank} is outside a job of {most} hosts", hint="they count from 0")
    return meeting, Join(most, most, port, options.node_rank, timeout)


def _settings(text: str) -> dict[str, str]:
    pairs = [part.partition("=") for part in text.split(",") if part.strip()]
    if not all(key.strip() and value.strip() for key, _, value in pairs):
        raise UsageError(f"cannot read --rdzv-conf {text!r}", hint="write it as KEY=VALUE,KEY=VALUE")
    return {key.strip(): value.strip() for key, _, value in pairs}


def _meeting(options: argparse.Namespace, *, alone: bool) -> Meeting:
    """For a job whose agents Muster starts itself."""
    static = options.rdzv_backend == "static"
    if not alone:
        unused = "rdzv_backend rdzv_endpoint rdzv_conf standalone node_rank local_addr"
        notice_unused(options, unused, "Muster starts these hosts itself")
        address = options.master_addr.strip("[]") if "master_addr" in options.given else None
        return Meeting(address, options.master_port or 0, options.rdzv_id)
    notice_unused(options, "rdzv_conf", "one host has no others to meet")
    if options.standalone or (static and not options.rdzv_endpoint and options.master_port is None):
        unused = "rdzv_endpoint rdzv_id master_addr master_port" + " rdzv_backend" * (not static)
        unused += " node_rank" * bool(options.node_rank)
        notice_unused(options, unused, "as under torchrun, a standalone job chooses its own address, port and id")
        return Meeting(options.local_addr, 0, new_run_id())
    if not static:
        unused = "rdzv_endpoint master_addr master_port" + " node_rank" * bool(options.node_rank)
        notice_unused(options, unused, "one host has no others to meet, and its store takes a free port")
        return Meeting(options.local_addr, 0, options.rdzv_id or new_run_id())
    if options.node_rank:
        raise UsageError(f"--node-rank {options.node_rank} is outside a job of one host", hint="raise --nnodes")
    notice_unused(options, "local_addr", "with the static backend the address is --master-addr")
    address, port = options.master_addr, options.master_port
    if options.rdzv_endpoint:
        notice_unused(options, "master_addr master_port", "--rdzv-endpoint is given")
        address, port = _endpoint(options.rdzv_endpoint, _STATIC_PORT)
    return Meeting(address.strip("[]"), port, options.rdzv_id or new_run_id())


def _endpoint(text: str, default_port: int) -> tuple[str, int]:
    found = re.fullmatch(r"(\[[^\]]+\]|[\w.-]+)(?::(\d{1,5}))?", text.strip())
    if not found or int(found[2] or 0) > 65535:
        raise UsageError(f"--rdzv-endpoint {text!r} is not an address", hint="write it as HOST:PORT")
    return found[1], int(found[2]) if found[2] else default_port


def _logs(options: argparse.Namespace) -> Logs:
    if not options.tee.used:
        notice_unused(options, "duplicate_stdout_filters duplicate_stderr_filters", "it filters what --tee shows")
    logs = Logs(options.log_dir or None, options.redirects, options.tee, options.local_ranks_filter)
    template = options.log_line_prefix_template or os.environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE")
    return logs._replace(
        prefix=template or logs.prefix,
        stdout_filters=options.duplicate_stdout_filters,
        stderr_filters=options.duplicate_stderr_filters,
    )


def _signals(text: str) -> tuple[int, ...]:
    numbers = []
    for name in filter(None, map(str.strip, text.split(","))):
        if name in signal.Signals.__members__ and name not in ("SIGKILL", "SIGSTOP", "SIGCHLD"):
            numbers.append(int(signal.Signals[name]))
        else:
            notice(f"--signals-to-handle: {name} is not a signal that can be handled")
    return tuple(numbers)


def _ranks(text: str) -> int | str:
    return text if text.isidentifier() else whole(1, MAX_SLOTS)(text)


def _streams(text: str) -> Streams:
    if re.fullmatch(r"[0-3]", text):
        return Streams(int(text))
    if re.fullmatch(r"\d{1,6}:[0-3](,\d{1,6}:[0-3])*", text):
        return Streams(0, {str(int(pair[:-2])): int(pair[-1]) for pair in text.split(",")})
    raise argparse.ArgumentTypeError(f"expected 0 to 3, or pairs such as 0:1,1:2, not {text!r}")


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(whole(0), text.split(","))) if text else ()


def _texts(text: str) -> tuple[str, ...]:
    """A doubled comma stands for a comma."""
    return tuple(part.replace("\0", ",") for part in text.replace(",,", "\0").split(","))
