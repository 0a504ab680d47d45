"""A job: what every launch command builds, and what an agent is assigned."""

import signal
from typing import Literal, NamedTuple

Dialect = Literal["run", "torchrun", "deepspeed"]

STDOUT, STDERR = 1, 2

FAILURE_GRACE = 5.0
PATIENT_GRACE = 30.0


class Program(NamedTuple):
    kind: Literal["script", "module", "executable"]
    target: str
    args: tuple[str, ...] = ()
    python: str = "python"


class Host(NamedTuple):
    name: str = "localhost"
    slots: int | None = None  # how many ranks, which says nothing of which devices
    include: tuple[str, ...] = ()  # physical device ids
    exclude: tuple[str, ...] = ()
    source: str = ""  # where the user listed it; empty for this machine by default


class Meeting(NamedTuple):
    """Where ranks find their store. Muster chooses whatever is left open."""

    address: str | None = None
    port: int = 0
    run_id: str = "none"


class Streams(NamedTuple):
    """A choice of STDOUT and STDERR, as bits, for each local rank."""

    default: int = 0
    by_rank: dict[str, int] = {}  # noqa: RUF012

    def has(self, local_rank: int, stream: int) -> bool:
        return bool(self.by_rank.get(str(local_rank), self.default) & stream)

    @property
    def used(self) -> bool:
        return bool(self.default or any(self.by_rank.values()))


class Logs(NamedTuple):
    """The old launchers' own log files, which are written besides the run's."""

    folder: str | None = None
    redirects: Streams = Streams()
    tee: Streams = Streams()
    shown_ranks: tuple[int, ...] = ()
    prefix: str = "[${role_name}${local_rank}]:"
    stdout_filters: tuple[str, ...] = ()
    stderr_filters: tuple[str, ...] = ()
    each_rank_folder: str | None = None


class Binding(NamedTuple):
    mode: str  # "cores" for deepspeed's even split, else one of torchrun's NUMA modes
    cores: tuple[int, ...] = ()


class Job(NamedTuple):
    dialect: Dialect
    program: Program
    folder: str
    hosts: tuple[Host, ...] = (Host(),)
    ranks_per_host: int | str | None = None  # a number, a kind of device to count, or one per slot
    env: dict[str, str] = {}  # noqa: RUF012
    meeting: Meeting = Meeting()
    logs: Logs = Logs()
    binding: Binding | None = None
    name: str | None = None
    warm: bool = True
    quiet: bool = False
    role: str = "default"
    local_rank_argument: bool = False
    virtual_local_rank: bool = False
    max_restarts: int = 0
    shutdown_timeout: float | None = None
    stop_signals: tuple[int, ...] = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
    late_flags: tuple[str, ...] = ()  # the script's arguments that are spelt like the launcher's flags

    @property
    def serves_store(self) -> bool:
        """Whether Muster serves the store, so that it outlives rank 0. Under deepspeed, rank 0 does."""
        return self.dialect != "deepspeed"

    def grace(self, *, failed: bool) -> float:
        if self.shutdown_timeout is not None:
            return self.shutdown_timeout
        return FAILURE_GRACE if failed else PATIENT_GRACE
