"""The options of a launch, as the user gave them. `launch/` turns them into a job and a plan."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from muster.job.model import HANG_WARN, HOST_TIMEOUT, STOP_SIGNALS, Binding, Invocation, Logs, Parent


class CommandLine(NamedTuple):
    """How the options were typed. Messages quote it, and a submission runs it again on the scheduler's hosts."""

    command: str = "run"
    flags: tuple[tuple[str, str], ...] = ()  # Each is an option's name, and its flag as one word: `--time=4:00`.
    spellings: Mapping[str, str] = {}  # The flag or environment variable that gave each option that was given.
    words: tuple[str, ...] = ()  # All that followed `muster`.
    program_at: int = 0  # The index of the script in `words`.
    defaults: tuple[str, ...] = ()  # The flags that came from pyproject.toml.


class Outer(NamedTuple):
    """What a launch knows of the command or task in which it runs."""

    parent: Parent
    scheduler: str = ""  # The command wants its launches to run on all of this scheduler's hosts.
    launcher: str | None = None  # The launcher that Muster took over, or None if the script typed `muster`.
    python: str | None = None  # The interpreter that the original launcher would have given the ranks.
    exported: Mapping[str, str] = {}  # The environment variables that the command set before this launch.


class Function(NamedTuple):
    """The function of `muster.run`. The two file descriptors are of files in memory, which the coordinator inherits."""

    outline: str  # See `Program.outline`.
    call: int  # The pickled function and its arguments.
    outcomes: int  # The coordinator writes what the ranks send back here, as frames of `Output`.


class Options(NamedTuple):
    """The options that all launch commands share. One that is named like a flag has that flag's meaning."""

    script: str
    args: Sequence[str] = ()
    module: bool = False
    no_python: bool = False
    no_setup: bool = False
    function: Function | None = None  # `script` is then the function's name.
    python: Sequence[str] = ()  # Each is PATH or HOST=PATH.
    env: Sequence[str] = ()  # Each is KEY or KEY=VALUE.
    name: str | None = None
    megatron_helpers: bool = False
    no_auto_progress: bool = False

    ranks: int | None = None  # -n, the ranks on each host.
    hosts: str | None = None
    hostfile: str | None = None
    include: str = ""
    exclude: str = ""
    devices_on_each_host: tuple[str, ...] = ()  # Physical device ids, which replace each host's --include.
    nnodes: tuple[int, int] | None = None  # The fewest and the most hosts.
    spares: int = 0
    sync: bool = False
    ssh_port: int | None = None

    image: str | None = None
    mount: Sequence[str] = ()
    container_runtime: str | None = None

    cold: bool = False
    keep_warm: float = 0.0
    no_check: bool = False
    no_record: bool = False
    check_only: bool = False

    max_restarts: int | None = None
    hang_warn: float = HANG_WARN
    hang_timeout: float | None = None
    fail_on_nan: bool = False
    shutdown_timeout: float | None = None
    host_timeout: float = HOST_TIMEOUT
    notify: str | None = None

    on: str | None = None
    gpus: str | None = None
    dry_run: bool = False
    detach: bool = False
    scheduler_flags: Mapping[str, Any] = {}  # The values of the flags that the schedulers declare, by name.

    # These come from the flags of torchrun and deepspeed. `Job` describes them.
    launcher_ranks: int | str | None = None  # --nproc-per-node or --num_gpus.
    logs: Logs = Logs()
    binding: Binding | None = None
    role: str = "default"
    local_rank_flag: str = ""
    virtual_local_rank: bool = False
    stop_signals: tuple[int, ...] = STOP_SIGNALS
    quiet: bool = False

    late_flags: tuple[str, ...] = ()
    typed: CommandLine = CommandLine()
    outer: Outer | None = None

    def invocation(self, folder: str) -> Invocation | None:
        """Return what the run is to record of these options, which were given in `folder`."""
        typed = self.typed
        return None if self.no_record else Invocation(typed.words, folder, typed.program_at, typed.defaults)

    def arguments(self, without: Sequence[str], script: str | None = None) -> list[str]:
        """Return the arguments after `muster` that give these options again, leaving out the options in `without`."""
        arguments = [self.typed.command, *(flag for name, flag in self.typed.flags if name not in without)]
        script = script or self.script
        if script.startswith("-"):
            arguments.append("--")
        return [*arguments, script, *self.args]


class Notices:
    """Tells the user things that do not stop the launch."""

    def __init__(self, say: Callable[[str], None], options: Options) -> None:
        self.say = say
        outer = options.outer
        # The flags of a launch that a command made belong to someone else's script, and the job works without them.
        is_taken_over = outer is not None and outer.parent.is_command and outer.launcher is not None
        self._spellings = {} if is_taken_over else options.typed.spellings

    def unused(self, names: str, why: str) -> None:
        """Say of each option in `names`, which are separated by spaces, that it has no effect, if it was given."""
        for name in names.split():
            if name in self._spellings:
                self.say(f"{self._spellings[name]} has no effect: {why}")


def parse_seconds(text: str) -> float:
    """Convert a number of seconds, and raise `ValueError` with a message for the user if the text is not one."""
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < 1e9:
        raise ValueError(f"expected a number of seconds, not {text!r}")
    return value
