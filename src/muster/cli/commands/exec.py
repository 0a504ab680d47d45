"""`muster exec`, and `muster COMMAND`: run any command once, and take over where it starts ranks."""

import argparse
import contextlib
import os

from muster.cli import launching, nested
from muster.cli.flags import add_own_flags
from muster.cli.parser import LaunchParser
from muster.display.console import notice
from muster.errors import UsageError
from muster.job.model import Job
from muster.launch.request import resolve_command
from muster.schedulers import SCHEDULERS
from muster.system import processes

_EXAMPLES = """\
  muster accelerate launch train.py                   with no flags of Muster's, leave out `exec`
  muster exec --max-restarts 3 -- ./run_train.sh      the flags apply to each launch that the command makes
  muster exec --hosts a,b -- tune run --nproc_per_node 8 ...    8 ranks on each host, as one job"""

# These options are about the command as a whole, as are the schedulers'. All others are passed to its launches.
_COMMANDS_OWN = ("name", "detach", "notify")


def main(argv: list[str]) -> int:
    description = "Run any command once, and take over where it starts ranks with torchrun, deepspeed or accelerate."
    parser = LaunchParser("exec", description, _EXAMPLES, target="command")
    add_own_flags(parser)
    parsed = nested.parse(parser, argv)
    parsed.module, parsed.no_python = False, True
    parsed.name = parsed.name or _name(parsed.script, parsed.args)
    request = resolve_command(launching.to_options(parsed), _flags_for_launches(parsed), notice)
    if not (parsed.on and parsed.no_check):
        _check_program(request.job)
    if not parsed.on:
        _pass_on_descriptors()
    return launching.run(request)


def _flags_for_launches(parsed: argparse.Namespace) -> tuple[str, ...]:
    own = {*_COMMANDS_OWN, *(flag.option for scheduler in SCHEDULERS.values() for flag in scheduler.flags)}
    flags = []
    for destination, text in parsed.flags:
        name, equals, value = text.partition("=")
        if destination == "env":  # The value may be a secret, and each launch inherits it anyway.
            value = value.partition("=")[0]
        elif destination in ("hostfile", "image", "python", "mount"):
            value = _anchored(destination, value)
        if destination not in own:
            flags.append(name + equals + value)
    return tuple(flags)


def _anchored(destination: str, value: str) -> str:
    """Make a relative path absolute, since the command may change directory before it launches."""
    path = value.partition(":")[0] if destination == "mount" else value
    is_path = destination in ("hostfile", "mount") or "/" in path or path.endswith(".sif")
    return os.path.join(os.getcwd(), value) if is_path and os.path.exists(path) else value


def _name(program: str, args: list[str]) -> str:
    """Name the run after the script, where the program is only an interpreter or a launcher."""
    for word in (program, *args):
        if word.endswith((".py", ".sh")) and {"=", " "}.isdisjoint(word):
            return os.path.splitext(os.path.basename(word))[0]
    return os.path.basename(program)


def _check_program(job: Job) -> None:
    if not processes.which(job.program.target, os.environ | job.env):
        from muster.cli import hints

        reason = "it is not an executable on PATH" if os.path.exists(job.program.target) else "no such program"
        word = job.program.target
        raise UsageError(f"cannot run {word.partition('=')[0]}: {reason}", hint=hints.for_program(word))


def _pass_on_descriptors() -> None:
    """Let the command inherit what this process did, such as `<(...)` or MPI's socket. Python's own do not qualify."""
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # The listing's own descriptor is closed by now.
            if fd > 2 and os.get_inheritable(fd):
                processes.PASSED_ON.add(fd)
