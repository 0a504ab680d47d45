"""A job: what every launch command builds, and what an agent is assigned."""

import signal
from typing import Literal, NamedTuple

Dialect = Literal["run", "torchrun", "deepspeed", "task", "command"]

STDOUT, STDERR = 1, 2

FAILURE_GRACE = 5.0
PATIENT_GRACE = 30.0
SAVE_GRACE = 600.0
HOST_TIMEOUT = 20.0
HANG_WARN = 60.0
MAX_NODES = 65_536
AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"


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
    local: bool = True  # else an engine has to reach it
    python: str | None = None  # if not the job's


class Meeting(NamedTuple):
    """Where ranks find their store. Muster chooses whatever is left open."""

    address: str | None = None
    port: int = 0
    run_id: str = "none"


class Join(NamedTuple):
    """Something else starts this command on every host, and the hosts meet at `Meeting.address` on this port."""

    least: int
    most: int
    port: int
    node_rank: int | None  # without one, hosts are numbered as they arrive
    timeout: float = 600.0
    last_call: float = 30.0  # how long to wait for more hosts, once there are enough
    leads: bool | None = None  # whether the address is this host's, if the user said


class ShippedFile(NamedTuple):
    path: str  # below the shipment's root; empty if the root is itself the file
    digest: str  # for a link, its target
    size: int = 0
    mode: int | None = None  # its permissions; a link has none


class Shipment(NamedTuple):
    """Files on the launching machine that the hosts are to have."""

    source: str
    target: str
    identity: str  # a host that sees the same at `target` shares the source's disk
    files: tuple[ShippedFile, ...] | None  # None once it has been shipped


class Script(NamedTuple):
    """The `setup` or `run` of a task file."""

    stage: Literal["setup", "run"]
    text: str  # blank lines in front give it the task file's line numbers
    gpus: int | None = None  # per host, as the task asks
    placed: bool = False  # SkyPilot started it, and has set its own variables


class Mount(NamedTuple):
    source: str
    target: str
    read_only: bool = False


class Container(NamedTuple):
    image: str
    runtime: str | None = None  # else each host uses what it has
    mounts: tuple[Mount, ...] = ()


class Allocation(NamedTuple):
    """The Slurm job that this one runs in."""

    id: str
    steps: bool = False  # its hosts are reached with srun
    submitted: bool = False  # by Muster, so it holds nothing else
    run: str | None = None  # if the submission has made it
    requeues: int = 0  # so far
    max_requeues: int = 0
    save_ahead: float | None = None
    may_start_over: bool = False  # the user gave sbatch's --requeue
    array_task: str = ""  # as ARRAY_TASK, if it is one of an array

    @property
    def name(self) -> str:
        """What to call it in a command that acts on it. The id of an array's last task also means the whole array."""
        return self.array_task or self.id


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


class Takeover(NamedTuple):
    """What a command or a task hands to each launch that Muster takes over inside it."""

    flags: tuple[str, ...] = ()  # Muster's own, each as one word
    scheduler: str = ""  # "slurm" or "sky", if a one-host launch is to run on all of that scheduler's hosts


class Parent(NamedTuple):
    """The command or task that launched this job."""

    run: str
    folder: str  # private to the parent's agent, which reads this job's reports there
    is_command: bool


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
    shares_screen: bool = False  # its joined hosts all write to one, where what the leader says is enough
    role: str = "default"
    local_rank_argument: bool = False
    virtual_local_rank: bool = False
    max_restarts: int = 0
    shutdown_timeout: float | None = None
    stop_signals: tuple[int, ...] = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
    late_flags: tuple[str, ...] = ()  # the script's arguments that are spelt like the launcher's flags
    check: Literal["first", "never", "only"] = "first"
    join: Join | None = None
    carried: dict[str, str] = {}  # noqa: RUF012  (from the launching shell, for hosts that do not inherit it)
    left_behind: tuple[str, ...] = ()  # the names of that shell's other variables
    templates: dict[str, str] = {}  # noqa: RUF012  (variables in which $NAME is the host's, and $$ a dollar sign)
    secrets: tuple[str, ...] = ()  # the names of variables whose values must stay out of logs
    shipments: tuple[Shipment, ...] = ()
    ssh_port: int | None = None
    host_timeout: float = HOST_TIMEOUT
    script: Script | None = None
    hang_warn: float = HANG_WARN  # 0 for never
    hang_timeout: float | None = None
    spares: int = 0  # so many of the last hosts stand by
    least_hosts: int | None = None  # if it may go on with fewer than it has
    setup: Script | None = None  # comes before `script`
    container: Container | None = None
    allocation: Allocation | None = None
    notify: str | None = None
    keep_warm: float = 0.0  # seconds for which this machine keeps the imported libraries after the job
    takeover: Takeover = Takeover()
    parent: Parent | None = None

    @property
    def is_command(self) -> bool:
        """Whether the program is any command, as `muster exec` runs it, and not a rank."""
        return self.dialect == "command"

    @property
    def takes_over(self) -> bool:
        """Whether Muster takes over the launches that the program makes."""
        return self.is_command or self.script is not None

    @property
    def uses_srun(self) -> bool:
        return self.allocation is not None and self.allocation.steps

    @property
    def is_enclosed(self) -> bool:
        """Whether what an agent leaves behind ends with it, as in a container or a Slurm step."""
        return self.container is not None or self.uses_srun

    @property
    def host_range(self) -> tuple[int, int]:
        """How few and how many hosts an attempt may have."""
        if self.join:
            return self.join.least, self.join.most
        most = len(self.hosts) - self.spares
        return self.least_hosts or most, most

    @property
    def takes_late_hosts(self) -> bool:
        """With static ranks the hosts' meeting place becomes the store's, and nobody else can come."""
        join = self.join
        return join is not None and join.node_rank is None and (join.least < join.most or self.max_restarts > 0)

    @property
    def has_torchrun_variables(self) -> bool:
        return self.dialect in ("run", "torchrun")

    @property
    def serves_store(self) -> bool:
        """Whether Muster serves the store, so that it outlives rank 0. Under deepspeed, or if asked to, rank 0 does."""
        return self.has_torchrun_variables and self.env.get(AGENT_STORE, "True") == "True"

    def grace(self, *, failed: bool) -> float:
        if self.shutdown_timeout is not None:
            return self.shutdown_timeout
        return FAILURE_GRACE if failed else PATIENT_GRACE

    @property
    def save_grace(self) -> float:
        """Return how long ranks have to save once they were asked to through `should_stop`."""
        return SAVE_GRACE if self.shutdown_timeout is None else self.shutdown_timeout
