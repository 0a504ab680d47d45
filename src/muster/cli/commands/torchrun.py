"""`muster torchrun`: torchrun's flags, their defaults, and the environment variables that stand for them."""

import argparse
import os
import re
import signal
from typing import Any

from muster.cli import defaults, launching, nested
from muster.cli.flags import add_own_flags
from muster.cli.parser import LaunchParser, host_range, seconds, whole
from muster.display.console import notice
from muster.errors import UsageError
from muster.job.hostfile import MAX_SLOTS
from muster.job.model import Binding, Logs, Streams
from muster.job.options import Notices, Options, parse_seconds
from muster.launch.request import resolve
from muster.launch.torchrun import DEFAULT_MASTER_ADDR, Torchrun, TorchrunOptions

_EXAMPLES = "  muster torchrun --nproc-per-node 8 train.py --lr 3e-4"
_LEGACY = "torch.distributed.launch"
_UNUSED_VARIABLES = {
    "TORCHELASTIC_HEALTH_CHECK_PORT": "Muster serves no health check; `muster why` says whether a run is alive",
    "TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT": "Muster does not end a rank for waiting in the kernel",
    "TORCH_ELASTIC_WORKER_IDENTICAL": "Muster needs no such shortcut to number the ranks",
}


def main(argv: list[str]) -> int:
    if argv and argv[0].partition("=")[0] in ("--print-completion", "--print_completion"):
        launching.hand_over("torch.distributed.run", argv)
    try:
        parsed = _parse(argv)
        request = resolve(_options(parsed), _launcher(parsed), notice)
        _report_unused(parsed, request.notices)
        if (outer := nested.current()) and outer.launcher:
            outer.check_other_hosts(request)
            if parsed.logs_specs not in (None, "default") or parsed.event_log_handler not in (None, "null"):
                raise UsageError("Muster does not load the plug-ins of --logs-specs and --event-log-handler")
    except UsageError as error:
        nested.decline(error, argv)
    return launching.run(request)


def _parse(argv: list[str]) -> argparse.Namespace:
    """Parse the arguments. As under torchrun, a `PET_` environment variable gives the default of its flag."""
    parser = LaunchParser("torchrun", "Run a torchrun command under Muster: put `muster` in front of it.", _EXAMPLES)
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

    parser.section("torchrun's flags for hosts and the rendezvous")
    flag("--nnodes", type=host_range, default="1:1", metavar="[MIN:]MAX", help="the number of hosts (default: 1)")
    text = "the ranks on each host: a number, auto, cpu, gpu or xpu (default: 1)"
    flag("--nproc-per-node", type=_ranks, metavar="N", help=text)
    flag("--rdzv-backend", default="static", metavar="NAME", help="the rendezvous backend: static or c10d")
    flag("--rdzv-endpoint", default="", metavar="HOST:PORT", help="the address of the rendezvous")
    flag("--rdzv-id", default="none", metavar="ID", help="the job's id, which is the same on all of its hosts")
    text = "rendezvous options: timeout, join_timeout, last_call_timeout, is_host"
    flag("--rdzv-conf", default="", metavar="K=V,...", help=text)
    flag("--standalone", action="store_true", help="run on one host, with a free MASTER_PORT")
    flag("--node-rank", type=whole(0), default=0, metavar="N", help="this host's number, with the static backend")
    flag("--master-addr", default=DEFAULT_MASTER_ADDR, metavar="HOST", help="MASTER_ADDR, the first host's address")
    flag("--master-port", type=whole(0, 65535), metavar="PORT", help="MASTER_PORT, the port of the TCPStore")
    flag("--local-addr", metavar="HOST", help="this host's address")

    parser.section("torchrun's flags for the ranks")
    flag("-m", "--module", action="store_true", help="SCRIPT is a module, as in `python -m`")
    flag("--no-python", action="store_true", help="SCRIPT is a program to run as it is")
    flag("--run-path", action="store_true", help="run SCRIPT with Python, even with --no-python")
    flag("--role", default="default", help="the ranks' ROLE_NAME")
    flag("--virtual-local-rank", action="store_true", help="show each rank only its own GPU, with LOCAL_RANK=0")
    flag("--numa-binding", choices=["node", "socket", "exclusive", "core-complex"], help="bind ranks near their GPUs")
    flag("--max-restarts", type=whole(0), metavar="N", help="how often to start all ranks again after a failure")
    text = "the signals that stop the job"
    flag("--signals-to-handle", default="SIGTERM,SIGINT,SIGHUP,SIGQUIT", metavar="LIST", help=text)
    text = "how long ranks have to exit before they are killed"
    flag("--shutdown-timeout", type=seconds, metavar="SECONDS", help=text)
    if nested.launcher() == _LEGACY:
        flag("--use-env", action="store_true", help="do not give the script --local-rank=N")

    parser.section("torchrun's flags for logs")
    flag("--log-dir", metavar="DIRECTORY", help="where redirected output and error files go")
    text = "send streams to log files: 1 is stdout, 2 stderr and 3 both; or by local rank, as in 0:1,1:2"
    flag("-r", "--redirects", type=_streams, default="0", metavar="WHICH", help=text)
    flag("-t", "--tee", type=_streams, default="0", metavar="WHICH", help="like --redirects, but also show the streams")
    flag("--local-ranks-filter", type=_numbers, default="", metavar="0,1", help="show only these local ranks")
    for stream in ("stdout", "stderr"):
        text = f"copy the lines of {stream} that contain one of these texts to a file"
        flag(f"--duplicate-{stream}-filters", type=_texts, default=(), metavar="A,B", help=text)
    flag("--log-line-prefix-template", default="", metavar="TEXT", help="the prefix of each line that --tee shows")

    parser.section("torchrun's flags that are accepted and have no effect")
    flag("--start-method", choices=["spawn", "fork", "forkserver"])
    flag("--monitor-interval", type=seconds, metavar="SECONDS")
    flag("--logs-specs", metavar="NAME")
    flag("--event-log-handler", metavar="NAME")
    add_own_flags(parser)
    parsed = parser.parse(argv, drop_separator=True)
    for destination in faults.keys() - parsed.given.keys():
        raise UsageError(faults[destination], hint="correct that environment variable, or unset it")
    parsed.given = from_variables | parsed.given
    if outer := nested.current():
        outer.apply_outer_flags(parser, parsed)
    defaults.apply(parser, parsed, is_nested=outer is not None)
    return parsed


def _options(parsed: argparse.Namespace) -> Options:
    if parsed.run_path:
        parsed.module = parsed.no_python = False
    was_typed = parsed.given.get("nproc_per_node", "").startswith("-")
    if was_typed and parsed.ranks not in (None, parsed.nproc_per_node):
        raise UsageError("-n and --nproc-per-node disagree", hint="keep one of them")
    return launching.to_options(parsed)._replace(
        launcher_ranks=parsed.nproc_per_node,
        logs=_logs(parsed),
        binding=Binding(parsed.numa_binding) if parsed.numa_binding else None,
        local_rank_flag="--local-rank" if nested.launcher() == _LEGACY and not parsed.use_env else "",
        virtual_local_rank=bool(parsed.virtual_local_rank),
        shutdown_timeout=_shutdown_timeout(parsed),
        stop_signals=_signals(parsed.signals_to_handle),
    )


def _launcher(parsed: argparse.Namespace) -> Torchrun:
    flags = TorchrunOptions(**{name: getattr(parsed, name) for name in TorchrunOptions._fields})
    return Torchrun(flags if "master_addr" in parsed.given else flags._replace(master_addr=None))


def _report_unused(parsed: argparse.Namespace, notices: Notices) -> None:
    notices.unused("monitor_interval", "Muster is told of an exit at once, and does not poll")
    notices.unused("start_method", "ranks are forked after a warm start, or started afresh with --cold")
    notices.unused("logs_specs event_log_handler", "plug-ins are not loaded; the run has logs and events")
    if not parsed.tee.used:
        notices.unused("duplicate_stdout_filters duplicate_stderr_filters", "it filters what --tee shows")
    for variable, why in _UNUSED_VARIABLES.items():
        if variable in os.environ:
            notice(f"{variable} has no effect: {why}")


def _shutdown_timeout(parsed: argparse.Namespace) -> float | None:
    given: float | None = parsed.shutdown_timeout
    text = os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT")
    try:
        return parse_seconds(text) if text and given is None else given
    except ValueError as error:
        raise UsageError(f"TORCH_ELASTIC_SHUTDOWN_TIMEOUT: {error}") from None


def _logs(parsed: argparse.Namespace) -> Logs:
    prefix = parsed.log_line_prefix_template or os.environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE")
    return Logs(
        folder=parsed.log_dir or None,
        redirects=parsed.redirects,
        tee=parsed.tee,
        shown_ranks=parsed.local_ranks_filter,
        prefix=prefix or Logs().prefix,
        stdout_filters=parsed.duplicate_stdout_filters,
        stderr_filters=parsed.duplicate_stderr_filters,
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
    """Split a list at its commas. A doubled comma stands for a comma within an item."""
    return tuple(part.replace("\0", ",") for part in text.replace(",,", "\0").split(","))
