"""A job: the program that the user asked to run, and the policy for running it.

A job names no hosts. `plan.py` places it on hosts, and `launch/build.py` is the one place that builds it.
"""

import signal
from typing import Literal, NamedTuple

from muster.job.conventions import RANKS, RUN, Conventions, Supervision

STDOUT, STDERR = 1, 2
OUTCOME = 3  # A third stream of a rank, which carries what the function of `muster.run` returned or raised.

# The seconds between SIGTERM and SIGKILL, unless --shutdown-timeout is given.
FAILURE_GRACE = 5.0
PATIENT_GRACE = 30.0
SAVE_GRACE = 600.0

HOST_TIMEOUT = 20.0
HANG_WARN = 60.0
MAX_NODES = 65_536
AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"
STOP_SIGNALS: tuple[int, ...] = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


class Program(NamedTuple):
    """What each rank runs."""

    kind: Literal["script", "module", "executable", "function"]
    target: str  # For a function, only its name. The pickled call follows the assignment.
    args: tuple[str, ...] = ()
    python: str = "python"
    # For a function, a script with the same imports. It never runs: preflight and the warm start only read it.
    outline: str = ""


class Script(NamedTuple):
    """The `setup` or `run` of a task file."""

    stage: Literal["setup", "run"]
    text: str  # Blank lines in front give the text the task file's line numbers.
    gpus: int | None = None  # The GPUs that the task asks for on each host.
    placed: bool = False  # SkyPilot started the script, and has set its own environment variables.


class Mount(NamedTuple):
    """A path on the host that is visible in the container."""

    source: str
    target: str
    read_only: bool = False


class Container(NamedTuple):
    """The container in which each host runs its ranks."""

    image: str
    runtime: str | None = None  # With None, each host uses the first runtime that it finds.
    mounts: tuple[Mount, ...] = ()


class Streams(NamedTuple):
    """A choice of STDOUT and STDERR, as bits, for each local rank. It is the value of torchrun's --tee."""

    default: int = 0
    by_rank: dict[str, int] = {}  # noqa: RUF012

    def has(self, local_rank: int, stream: int) -> bool:
        """Return whether the stream is chosen for that local rank."""
        return bool(self.by_rank.get(str(local_rank), self.default) & stream)

    @property
    def used(self) -> bool:
        return bool(self.default or any(self.by_rank.values()))


class Logs(NamedTuple):
    """The log files that torchrun or deepspeed would write. Muster writes them besides the run's own logs."""

    folder: str | None = None
    redirects: Streams = Streams()
    tee: Streams = Streams()
    shown_ranks: tuple[int, ...] = ()
    prefix: str = "[${role_name}${local_rank}]:"
    stdout_filters: tuple[str, ...] = ()
    stderr_filters: tuple[str, ...] = ()
    each_rank_folder: str | None = None


class Binding(NamedTuple):
    """How ranks are bound to CPU cores."""

    mode: str  # This is "cores" for deepspeed's even split, or one of torchrun's NUMA modes.
    cores: tuple[int, ...] = ()


class Takeover(NamedTuple):
    """What a command or a task passes to each launch that Muster takes over inside it."""

    flags: tuple[str, ...] = ()  # Muster's own flags, each as one word.
    scheduler: str = ""  # A one-host launch runs on all the hosts that this scheduler has allocated.


class Parent(NamedTuple):
    """The command or task that launched this job."""

    run: str
    folder: str  # The parent's agent reads this job's reports from this private directory.
    is_command: bool


class Invocation(NamedTuple):
    """How the user asked for a job, for the run's record. It may hold secrets, so no other host is sent it."""

    words: tuple[str, ...]  # The words after `muster`, as they were typed. A call of `muster.run` has none.
    folder: str
    program_at: int = 0  # The index of the script in `words`.
    defaults: tuple[str, ...] = ()  # The flags that came from pyproject.toml.


class Job(NamedTuple):
    """What to run, and the policy for running it. A field that is named like a flag has that flag's meaning."""

    program: Program
    folder: str
    conventions: Conventions = RUN
    supervision: Supervision = RANKS
    name: str | None = None

    # What each rank gets.
    ranks_per_host: int | str | None = None  # A number, a kind of device to count, or None for one rank a slot.
    env: dict[str, str] = {}  # noqa: RUF012
    secrets: tuple[str, ...] = ()  # The values of these environment variables must stay out of logs.
    role: str = "default"
    local_rank_flag: str = ""  # The script gets its local rank through this flag, as in `--local_rank=0`.
    virtual_local_rank: bool = False
    rank_aliases: dict[str, str] = {}  # noqa: RUF012  (more variables, each with the value of RANK or LOCAL_RANK)
    binding: Binding | None = None
    container: Container | None = None
    logs: Logs = Logs()

    # Starting.
    warm: bool = True
    keep_warm: float = 0.0
    check: Literal["first", "never", "only"] = "first"  # When preflight runs. `muster check` runs only preflight.
    late_flags: tuple[str, ...] = ()  # The script's arguments that are spelt like the launcher's flags.
    quiet: bool = False

    # Failures and stopping.
    max_restarts: int = 0
    shutdown_timeout: float | None = None
    stop_signals: tuple[int, ...] = STOP_SIGNALS
    host_timeout: float = HOST_TIMEOUT
    hang_warn: float = HANG_WARN  # With 0, no stall is reported.
    hang_timeout: float | None = None
    fail_on_nan: bool = False
    notify: str | None = None

    # Task files, commands, and the jobs that they launch.
    script: Script | None = None
    setup: Script | None = None  # It runs before `script`, as a stage of its own.
    takeover: Takeover = Takeover()
    parent: Parent | None = None

    @property
    def serves_store(self) -> bool:
        """Whether Muster serves the TCPStore, so that the store outlives rank 0. Otherwise rank 0 serves it."""
        return self.conventions.torchrun_variables and self.env.get(AGENT_STORE, "True") == "True"

    def grace(self, *, failed: bool) -> float:
        """Return the seconds that ranks have between SIGTERM and SIGKILL."""
        if self.shutdown_timeout is not None:
            return self.shutdown_timeout
        return FAILURE_GRACE if failed else PATIENT_GRACE

    @property
    def save_grace(self) -> float:
        """The seconds that ranks have to write a checkpoint once `should_stop()` has returned true."""
        return SAVE_GRACE if self.shutdown_timeout is None else self.shutdown_timeout
