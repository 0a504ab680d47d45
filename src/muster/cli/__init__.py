"""The `muster` command: arguments in, exit code out."""

import importlib
import io
import os
import sys
from typing import TYPE_CHECKING

from muster import __version__, paths
from muster.errors import LaunchedElsewhere, MusterError

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

COMMANDS = {
    "run": "run a script on several ranks",
    "torchrun": "the same, with torchrun's flags, defaults and environment variables",
    "deepspeed": "the same, with those of the deepspeed launcher",
    "exec": "run any command, and take over where it starts ranks",
    "check": "check a job on its hosts, and print the plan",
    "why": "say how a run ended, and why",
    "ps": "list runs",
    "logs": "print or follow a run's output",
    "show": "say what a run was: its command, code, packages and hosts",
    "diff": "say what differs between two runs",
    "rerun": "run a run's command again, and say what has changed since",
    "top": "watch a running job's hosts and ranks",
    "stacks": "print the Python stacks of a running job's ranks",
    "profile": "show where a running job's ranks spend their time",
    "debug": "give the pdb prompt of a rank that is paused at breakpoint()",
    "stop": "send a running job SIGTERM, and wait for it to end",
    "wait": "wait for a job to end, and exit with its exit code",
    "report": "write a run as one HTML page",
    "clean": "delete old runs",
    "data": "prepare and inspect training data",
    "completion": "print the script that completes muster's commands in a shell",
}

_EXAMPLES = """\
  muster run -n 2 train.py --lr 3e-4
  muster torchrun --nproc-per-node 8 train.py
  muster deepspeed --num_gpus 2 train.py --deepspeed
  muster accelerate launch train.py
  muster ./run_train.sh
  muster why"""


_LAUNCHES = ("run", "torchrun", "deepspeed", "exec", "check")
# These commands only print, so a closed pipe is no failure. Any other command still had work to do.
_ONLY_PRINTING = (
    "why", "ps", "logs", "show", "diff", "top", "stacks", "report", "data info", "data show", "completion", "help",
    "--version",
)  # fmt: skip


class _Stderr(io.FileIO):
    """A stderr that ignores errors, so that a notice which cannot be shown neither stops a job nor changes its code."""

    def write(self, data: "ReadableBuffer") -> int:
        """Write what can be written, and report all of `data` as written if that fails."""
        try:
            return super().write(data) or memoryview(data).nbytes
        except OSError:
            return memoryview(data).nbytes


def main(argv: list[str] | None = None) -> int:
    """Run the `muster` command, and return its exit code."""
    args = sys.argv[1:] if argv is None else argv
    # If stdin, stdout or stderr is closed, the first socket to be opened would take its place.
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
    if sys.stderr is sys.__stderr__:
        stderr = io.BufferedWriter(_Stderr(2, "w", closefd=False))
        sys.stderr = io.TextIOWrapper(
            stderr, getattr(sys.stderr, "encoding", None), "backslashreplace", line_buffering=True
        )
    try:
        return _dispatch(args)
    except MusterError as error:
        print(error.render(), file=sys.stderr)
        if foreground := sys.modules.get("muster.cli.foreground"):
            foreground.leave_termination_message(error.render())
        if (module := sys.modules.get("muster.cli.nested")) and (nested := module.current()):
            nested.report_error(error)
        return error.exit_code
    except LaunchedElsewhere as elsewhere:
        elsewhere.wait()
        return 0
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Otherwise Python reports the error again as it exits.
        return 0 if {" ".join(args[:1]), " ".join(args[:2])}.intersection(_ONLY_PRINTING) else 141  # 128 + SIGPIPE


def _dispatch(args: list[str]) -> int:
    command = args[0] if args else ""
    if command in _LAUNCHES:
        from muster.cli import line_ends

        line_ends.warn(args[1:], is_command=command == "exec")
    if command in COMMANDS:
        paths.for_output(os.environ.get("MUSTER_HOME", ""), "MUSTER_HOME")
        module = "muster.cli.data" if command == "data" else f"muster.cli.commands.{command}"
        code: int = importlib.import_module(module).main(args[1:])
        return code
    if command == "--version":
        print(f"muster {__version__}")
        return 0
    if command in ("", "-h", "--help", "help"):
        commands = "\n".join(f"  {name:<11}{text}" for name, text in COMMANDS.items())
        usage = "usage: muster COMMAND [--help] ...\n       muster PROGRAM [ARGS...]"
        text = f"{usage}\n\ncommands:\n{commands}\n\nexamples:\n{_EXAMPLES}"
        print(text, file=sys.stdout if command else sys.stderr)
        return 0 if command else 2
    from muster.system import processes

    if not command.startswith("-") and processes.which(command, os.environ):
        return _dispatch(["exec", "--", *args])
    from muster.cli import hints, line_ends

    line_ends.warn(args, is_command=False)
    raise hints.unknown_command(command, COMMANDS)
