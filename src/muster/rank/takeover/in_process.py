"""Take over a launch that a program makes inside its own process, as accelerate, torchtune and TRL do.

By then the program has parsed its own flags. Its request to torch is translated back into torchrun's flags, and a
nested Muster job runs as a child process. If Muster declines the launch, torch's original function runs instead.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import threading
from importlib import import_module

from . import env_vars, launchers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


def patch_run(module: Any) -> None:
    """Wrap `torch.distributed.run.run`, which takes torchrun's parsed flags."""
    original = module.run

    @functools.wraps(original)
    def run(args: Any) -> Any:
        launcher = launchers.LEGACY if hasattr(args, "use_env") else "torchrun"
        is_old_torch = sys.modules["torch"].__version__.startswith("1.")
        if not is_old_torch and _run_nested_job(
            launcher, _flags_of_args(module.get_args_parser(), args), args.training_script
        ):
            return None
        with _original_launcher():
            return original(args)

    module.run = run


def patch_launch_agent(module: Any) -> None:
    """Wrap the function behind `elastic_launch`. An entry point that is a function is left to torch."""
    original = module.launch_agent

    @functools.wraps(original)
    def launch_agent(config: Any, entrypoint: Any, args: Any, *more: Any, **options: Any) -> Any:
        if isinstance(entrypoint, str):
            python, program = _split_program(entrypoint, [str(arg) for arg in args])
            if _run_nested_job("torchrun", [*_flags_of_config(config), *program], entrypoint, python):
                # A program returns no value. On several hosts, this host's rank numbers are not known here.
                return dict.fromkeys(range(config.nproc_per_node)) if config.max_nodes == 1 else {}
        return original(config, entrypoint, args, *more, **options)

    module.launch_agent = launch_agent


def silence_failed_child() -> None:
    """Hide the traceback that accelerate prints when a single-process script exits with code 1.

    accelerate runs that script as a plain child, and raises if it fails. The verdict uses the last traceback, which
    must be the script's. Other exit codes are not hidden, because only accelerate's error reports them.
    """
    _hide_tracebacks(lambda error: isinstance(error, subprocess.CalledProcessError) and error.returncode == 1)


def _flags_of_args(parser: Any, args: Any) -> list[str]:
    """Translate torchrun's parsed arguments back into its command line."""
    flags = ["--use-env"] if getattr(args, "use_env", False) else []
    for action in parser._actions:
        value = getattr(args, action.dest, None)
        if not action.option_strings or value is None or str(value) == str(action.default):
            continue
        name = "--" + action.dest.replace("_", "-")
        if action.nargs == 0:
            if value:
                flags.append(name)
        elif value != []:
            flags.append(f"{name}={_format_value(value)}")
    # The second -- is the one that torchrun's parser would drop.
    return [*flags, "--", args.training_script, "--", *map(str, args.training_script_args)]


def _flags_of_config(config: Any) -> list[str]:
    """Translate a `LaunchConfig` into torchrun's flags."""
    settings = dict(config.rdzv_configs)
    logs = getattr(config, "logs_specs", config)  # before torch 2.3, these were the configuration's own fields
    numa = getattr(config, "numa_options", None)
    values = {
        "nnodes": f"{config.min_nodes}:{config.max_nodes}",
        "nproc-per-node": config.nproc_per_node,
        "rdzv-backend": config.rdzv_backend,
        "rdzv-endpoint": config.rdzv_endpoint,
        "rdzv-id": config.run_id,
        "node-rank": settings.pop("rank", None),
        "rdzv-conf": ",".join(f"{key}={value}" for key, value in settings.items()),
        "role": config.role,
        "max-restarts": config.max_restarts,
        "log-dir": getattr(logs, "_root_log_dir", None) or getattr(logs, "log_dir", None),
        "redirects": getattr(logs, "_redirects", None) or getattr(logs, "redirects", None),
        "tee": getattr(logs, "_tee", None) or getattr(logs, "tee", None),
        "local-ranks-filter": getattr(logs, "_local_ranks_filter", None),
        "numa-binding": numa and numa.affinity_mode.value,
    }
    for name in (
        "local_addr", "log_line_prefix_template", "signals_to_handle", "duplicate_stdout_filters",
        "duplicate_stderr_filters",
    ):  # fmt: skip
        values[name.replace("_", "-")] = getattr(config, name, None)
    if getattr(config, "shutdown_timeout", 30) != 30:
        values["shutdown-timeout"] = config.shutdown_timeout
    flags = [f"--{name}={_format_value(value)}" for name, value in values.items() if value]
    return [*flags, "--virtual-local-rank"] if getattr(config, "virtual_local_rank", False) else flags


def _format_value(value: Any) -> str:
    """Format a parsed value as it is written on torchrun's command line."""
    if isinstance(value, dict):
        return ",".join(f"{rank}:{int(streams)}" for rank, streams in value.items())
    if isinstance(value, (list, set, tuple)):
        return ",".join(str(item).replace(",", ",,") for item in value)
    return str(int(value) if isinstance(value, int) else value)


def _split_program(entrypoint: str, args: list[str]) -> tuple[str | None, list[str]]:
    """Return the ranks' interpreter, if the entry point is one, and the end of torchrun's command line."""
    rest = args[1:] if args[:1] == ["-u"] else args
    if os.path.basename(entrypoint).startswith("python") and rest:
        if rest[0] == "-m" and len(rest) > 1:
            return entrypoint, ["--module", "--", rest[1], "--", *rest[2:]]
        if not rest[0].startswith("-"):
            return entrypoint, ["--", rest[0], "--", *rest[1:]]
    return None, ["--no-python", "--", entrypoint, "--", *args]


def _run_nested_job(launcher: str, args: list[str], name: str, python: str | None = None) -> bool:
    """Run the launch as a nested Muster job, and raise as torch does if it fails. Return False if Muster declines."""
    if env_vars.ORIGINAL in os.environ or env_vars.FOLDER not in os.environ:
        return False
    sys.stdout.flush()
    sys.stderr.flush()
    reading, writing = os.pipe()
    argv, env = launchers.muster_command(launcher, args, reply=writing, python=python or sys.executable)
    with open(reading, "rb") as reply:
        try:
            code, received = _run_child(argv, env, writing)
        except OSError as error:
            print(f"muster: leaving this launch to torch: cannot start {argv[0]}: {error.strerror}", file=sys.stderr)
            return False
        finally:
            os.close(writing)
        if reply.read(1):
            return False
    if received:
        stopped = import_module("torch.distributed.elastic.multiprocessing.api").SignalException
        raise _without_traceback(
            stopped(f"Process {os.getpid()} got signal: {received}", sigval=signal.Signals(received))
        )
    if code:
        raise _without_traceback(_child_failed_error(name, code))
    return True


def _run_child(argv: list[str], env: dict[str, str], reply: int) -> tuple[int, int]:
    """Run a child and forward signals to it. Return its exit code, and the first stop signal received or 0."""
    if threading.current_thread() is not threading.main_thread():  # only that thread may handle signals
        return subprocess.call(argv, env=env, pass_fds=[reply]), 0
    received = []

    def forward(number: int, _: object) -> None:
        if number in _STOP_SIGNALS:
            received.append(number)
        child.send_signal(number)

    # In a session of its own, the child gets a signal to this process's group once, and not twice.
    child = subprocess.Popen(argv, env=env, pass_fds=[reply], start_new_session=True)
    forwarded = [number for number in (*_STOP_SIGNALS, signal.SIGUSR1) if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, forward) for number in forwarded}
    try:
        code = child.wait()
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
    return code, received[0] if received else 0


def _child_failed_error(name: str, code: int) -> Exception:
    """Return the `ChildFailedError` that torch would have raised, with the headline of the nested job's verdict."""
    errors = import_module("torch.distributed.elastic.multiprocessing.errors")
    try:
        with open(os.path.join(os.environ[env_vars.FOLDER], "verdict")) as file:
            cause = json.load(file)["cause"]
        rank, headline = (cause["ranks"] or [0])[0], cause["headline"]
    except (OSError, ValueError):
        rank, headline = 0, f"exit code {code}"
    failure = errors.ProcessFailure(local_rank=rank, pid=0, exitcode=code, error_file="")
    error: Exception = errors.ChildFailedError(name, {rank: failure})
    error.args = (f"{name} failed: {headline}",)
    return error


def _without_traceback(error: Exception) -> Exception:
    """Keep Python from printing `error` if it ends the program, since Muster's verdict will say what happened."""
    _hide_tracebacks(lambda value: value is error)
    return error


def _hide_tracebacks(is_hidden: Callable[[BaseException], bool]) -> None:
    earlier = sys.excepthook

    def excepthook(kind: Any, value: Any, traceback: Any) -> None:
        if not is_hidden(value):
            earlier(kind, value, traceback)

    sys.excepthook = excepthook


@contextlib.contextmanager
def _original_launcher() -> Iterator[None]:
    """Keep `launch_agent` from offering Muster a launch that it has just declined."""
    was_set = env_vars.ORIGINAL in os.environ
    os.environ[env_vars.ORIGINAL] = "1"
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop(env_vars.ORIGINAL, None)
