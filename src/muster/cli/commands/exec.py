"""`muster exec`, and `muster COMMAND`: run any command once, and take over where it starts ranks."""

import argparse
import contextlib
import os

from muster.cli import common, nested
from muster.cli.flags import add_own_flags
from muster.cli.parser import LaunchParser
from muster.errors import UsageError
from muster.job.model import Host, Job, Program, Takeover
from muster.system import processes

_EXAMPLES = """\
  muster accelerate launch train.py                   with no flags of Muster's, leave out `exec`
  muster exec --max-restarts 3 -- ./run_train.sh      the flags apply to each launch that the command makes
  muster exec --hosts a,b -- tune run --nproc_per_node 8 ...    8 ranks on each host, as one job"""

# These are about the command as a whole. Every other flag is handed to its launches.
_COMMANDS_OWN = ("name", "detach", "notify", "max_requeues", "save_ahead")
_TASK_NUMBERS = ("SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")


def main(argv: list[str]) -> int:
    description = "Run any command once, and take over where it starts ranks with torchrun, deepspeed or accelerate."
    parser = LaunchParser("exec", description, _EXAMPLES, target="command")
    add_own_flags(parser)
    options = nested.parse(parser, argv)
    options.module, options.no_python = False, True
    options.name = options.name or _name(options.script, options.args)
    # Building the job that a launch would be finds a wrong flag now, and not after the command's first hour.
    launch = common.build_job("command", options)
    if not (options.on and options.no_check):
        _check_program(launch)
    if (code := common.submit(launch, options)) is not None:
        return code
    _pass_on_descriptors()
    return common.run_here(_command_job(launch, options), options)


def _command_job(launch: Job, options: argparse.Namespace) -> Job:
    scheduler = "slurm" if launch.uses_srun else "sky" if launch.join else ""
    return Job(
        "command",
        Program("executable", options.script, tuple(options.args)),
        launch.folder,
        (Host(),),
        ranks_per_host=1,
        env=launch.env,
        name=launch.name,
        warm=False,
        check="never",
        # Under srun or mpirun every task runs this command, and one banner is enough.
        quiet=any(os.environ.get(name, "0") != "0" for name in _TASK_NUMBERS),
        max_restarts=launch.max_restarts,
        shutdown_timeout=launch.shutdown_timeout,
        secrets=launch.secrets,
        hang_warn=launch.hang_warn,
        hang_timeout=launch.hang_timeout,
        allocation=launch.allocation and launch.allocation._replace(steps=False),
        notify=launch.notify,
        takeover=Takeover(_flags_for_launches(options), scheduler),
        parent=launch.parent,
    )


def _flags_for_launches(options: argparse.Namespace) -> tuple[str, ...]:
    flags = []
    for destination, text in options.typed:
        name, equals, value = text.partition("=")
        if destination == "env":  # the value may be a secret, and each launch inherits it anyway
            value = value.partition("=")[0]
        elif destination in ("hostfile", "image", "python", "mount"):
            value = _anchored(destination, value)
        if destination not in _COMMANDS_OWN:
            flags.append(name + equals + value)
    return tuple(flags)


def _anchored(destination: str, value: str) -> str:
    """Make a relative path absolute, since the command may change folder before it launches."""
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
        with contextlib.suppress(OSError):  # the listing's own descriptor
            if fd > 2 and os.get_inheritable(fd):
                processes.PASSED_ON.add(fd)
