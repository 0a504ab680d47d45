"""The vocabulary of a job: commands go down to agents, and events come up and are recorded.

Events are also the format of a run on disk. A new field needs a default, and a name never changes its meaning.
"""

from typing import Literal, NamedTuple

from muster.job.model import Job
from muster.job.plan import Placement, Seat

# Parts of messages


class Terminal(NamedTuple):
    """Which of the screen's streams are terminals, so that ranks can be given the same."""

    streams: tuple[int, ...] = ()
    rows: int = 0
    columns: int = 0


class Finding(NamedTuple):
    """Something wrong that was seen before the start. `wrong` means in the command line, or a file that it names."""

    severity: Literal["warning", "fatal", "wrong"]
    text: str
    hint: str = ""
    evidence: str = ""
    where: str | None = None
    foretells: str = ""  # on each line, in lower case, a piece of an error that a warning predicts
    is_doubt: bool = False  # healthy jobs have it too, so it is shown only by `muster check`, or once it has come true


class Target(NamedTuple):
    """Another host to try to reach. It answers a connection with its nonce."""

    host: int
    addresses: tuple[str, ...]  # the most promising first
    port: int
    nonce: str


class Reach(NamedTuple):
    host: int
    address: str
    source: str  # the address that the connection came from
    resolved: str = ""  # the address, if it was given as a name


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    source: str = ""


class ReadFile(NamedTuple):
    path: str
    is_fresh: bool = False  # it had been written within the last two seconds


class Error(NamedTuple):
    """A Python exception."""

    type: str
    message: str
    frames: tuple[Frame, ...] = ()  # outermost first
    causes: tuple[str, ...] = ()  # the exceptions that led to it, each as `Type: message`
    address: str | None = None  # what it was downloading, without credentials
    python: str | None = None
    installer: str | None = None  # the command that installs a package for that interpreter
    size: str = ""  # of the tensor in the collective that raised it, written as a `Collective`'s
    files: tuple[ReadFile, ...] = ()  # those that the failing call was given
    settings: tuple[str, ...] = ()  # what a hint might advise, and was so already


class InFlight(NamedTuple):
    """An exception that a rank is still handling."""

    error: Error
    is_caught: bool = False  # the rank is in an `except` block, which may go on; else in `finally` or `__exit__`


class Memory(NamedTuple):
    """The state of memory when the kernel had just killed a process for lack of it."""

    scope: Literal["cgroup", "host"]
    limit: int
    peak: int | None


class Worker(NamedTuple):
    """A process that a rank started. It has died if it has a status or an error."""

    pid: int
    name: str
    frames: tuple[Frame, ...] = ()  # where it is, or where it crashed
    state: str = "S"
    status: int | None = None
    error: Error | None = None
    memory: Memory | None = None
    age: float = 0.0  # since it died


class Rendezvous(NamedTuple):
    """What a rank that is in `init_process_group` has asked for."""

    address: str
    port: str
    rank: int
    size: int
    given_port: str = ""  # the launcher's MASTER_PORT
    is_unserved: bool = False  # it is a client of a port on which it expects the launcher to serve


class BuildLock(NamedTuple):
    path: str
    age: float


class PlannedHost(NamedTuple):
    name: str
    first_rank: int
    ranks: int
    devices: tuple[str, ...] = ()
    address: str = ""
    stream: int | None = None  # its number in the run's entries, if that is not its place in the plan


class Collective(NamedTuple):
    number: int  # in its group's order, from 1
    name: str
    size: str = ""  # where every rank must give the same
    unfinished: bool = False
    on_device: bool = False


class CallSite(NamedTuple):
    name: str  # of the collective
    frames: tuple[Frame, ...] = ()  # the innermost few outside torch


class Group(NamedTuple):
    """A process group, as one rank knows it."""

    name: str
    ranks: tuple[int, ...] = ()  # none stands for all
    recent: tuple[Collective, ...] = ()  # oldest first
    stride: int = 0  # if its ranks are evenly spaced; then only the first and the last are given
    sites: tuple[CallSite, ...] = ()
    history: tuple[int, ...] = ()  # an index into those for each collective, up to the last of `recent`


class Vitals(NamedTuple):
    """One rank, since the last pulse."""

    rank: int
    moves: int = 0  # changes with each collective and each report of progress
    waiting: bool = False  # in torch.distributed, or for a collective to finish
    busy: bool = False  # on CPU or GPU
    samples: int = 0
    waits: int = 0  # the samples that found it waiting
    step: int | None = None
    told: bool = False  # should_stop has returned true
    listens: bool = False  # it has been called
    trains_alone: bool = False  # it has built an optimizer, and has never joined a process group


class Gauge(NamedTuple):
    """What one rank uses, with the processes that it started."""

    rank: int
    cpu: float = 0.0  # cores
    memory: int = 0  # resident bytes
    shared: int = 0  # those that other processes have too
    own: int = 0  # its fair part of those that the kernel cannot drop
    gpu: int | None = None  # percent of the time at work
    gpu_memory: int = 0


class Footprint(NamedTuple):
    """A rank's memory, as it was sampled."""

    first: int
    peak: int
    shared: int  # at the peak
    seconds: float  # from the first to the peak


Kind = Literal[
    "exception", "exit", "signal", "out-of-memory", "early-exit", "hang", "mismatch", "host-lost", "check", "setup",
    "interrupted", "preempted", "unknown",
]  # fmt: skip


class Cause(NamedTuple):
    kind: Kind
    headline: str
    summary: str
    ranks: tuple[int, ...] = ()
    hosts: tuple[str, ...] = ()
    where: str | None = None
    hint: str | None = None
    evidence: tuple[str, ...] = ()
    aftermath: str | None = None
    logs: str | None = None  # the command that shows more
    saved: bool = False  # every rank stopped through should_stop
    # Policy reads these, and never the words above.
    source: Literal["job", "host", "muster", "scheduler", "request"] = "job"
    transient: bool | None = None  # whether it may pass by itself; None if nothing shows that
    host_fault: bool = False


class Setback(NamedTuple):
    """An attempt that was followed by another. It is also recorded on its own, at once and again when its cost is
    known, for a run whose coordinator does not live to give a verdict."""

    attempt: int
    cause: Cause
    seconds: float
    step: int | None = None
    cost: float = 0.0  # from its last work until the job was as far again


class Verdict(NamedTuple):
    run: str
    status: Literal["running", "succeeded", "failed", "stopped"]
    exit_code: int | None
    attempts: int  # none for `muster check`
    seconds: float
    cause: Cause | None = None
    earlier: tuple[Setback, ...] = ()
    no_retry: str | None = None  # why restarts that were allowed did not save it
    requeued: bool = False  # Slurm is to start it again, as the same run
    waiting: str | None = None  # why a job that has not ended is not running
    warnings: tuple[str, ...] = ()  # what the user must know beside the cause, or in spite of a success


# Commands


class Assign(NamedTuple):
    job: Job  # with this host as its only one
    seat: Seat
    terminal: Terminal = Terminal()


class Piece(NamedTuple):
    """The next bytes of the shipped file that is due; none marks its end."""

    data: bytes


class Probe(NamedTuple):
    targets: tuple[Target, ...]


class OpenStore(NamedTuple):
    pass


class Start(NamedTuple):
    placement: Placement


class Stop(NamedTuple):
    """End the attempt. Without a signal, the ranks have finished and what they left may use the grace to finish too."""

    signal: int | None
    grace: float
    spares_saves: bool = False  # the job's coordinator is gone, so the agent is to wait for a save that was asked for


class AskStacks(NamedTuple):
    patience: float = 1.0
    stalled: bool = False  # no rank is making progress, so one that cannot answer may be signalled
    inner: str = ""  # the endpoint of a job that a task launched, to ask in its place
    group: int = 0  # the process group of own ranks, to ask in place of the process that started them
    detail: Literal["stack", "collectives", "history"] = "collectives"


class Hold(NamedTuple):
    """Keep ranks from passing their next call of should_stop, and say how many they have made."""


class StopAt(NamedTuple):
    call: int  # 0 only ends a hold


class Warn(NamedTuple):
    """Send this signal to the ranks that catch it."""

    signal: int


class Resize(NamedTuple):
    terminal: Terminal


class Received(NamedTuple):
    """Makes room for that much more output on the stream."""

    size: int


# Events from agents


class Wanted(NamedTuple):
    """The shipped files that this host lacks, numbered through all shipments."""

    files: tuple[int, ...]


class Preparing(NamedTuple):
    """The step that an agent is about to take before the start, in case it never returns from it."""

    step: str


class Arrived(NamedTuple):
    name: str
    ranks: int
    devices: tuple[str, ...] = ()  # the GPUs that the ranks see, in order
    machine: str = ""
    target: Target | None = None
    pinned: str = ""  # the user's setting that limits its addresses


class Probed(NamedTuple):
    reached: tuple[Reach, ...]


VARIABLE_FACT = "$"  # begins the name of a fact that is the digest of an environment variable


class Checked(NamedTuple):
    findings: tuple[Finding, ...] = ()
    facts: dict[str, str] = {}  # noqa: RUF012  (what ought to be the same on every host)


class StoreOpened(NamedTuple):
    address: str
    port: int


class Started(NamedTuple):
    pids: tuple[int, ...]
    preloaded: tuple[str, ...] = ()
    seconds: float = 0.0
    reason: str | None = None  # why no more was preloaded
    settings: tuple[str, ...] = ()  # what a hint might advise, and is so already


class Raised(NamedTuple):
    """An exception ended a Python process of a rank."""

    rank: int
    error: Error
    final: bool = True  # false behind a wrapper, which may yet succeed
    signalled: bool = False  # Muster had already told the rank to stop
    earlier: InFlight | None = None  # the exception that the rank was handling when a collective raised this one
    workers: tuple[Worker, ...] = ()  # those that had died


class Exited(NamedTuple):
    rank: int
    status: int  # the exit code, or the negated signal
    signalled: bool = False
    tail: str = ""  # the end of its standard error
    peak: int = 0  # resident bytes
    memory: Memory | None = None
    command: Frame | None = None  # in a task, the one that failed
    inner: Verdict | None = None  # in a task, the failed job that it launched
    went_on: bool = False  # its wrapper started another program after the last exception
    old_tail: bool = False  # it went on working after it wrote the tail
    step: int | None = None  # the last that it reported
    told: bool = False  # should_stop had returned true
    footprint: Footprint | None = None
    out_of_grace: bool = False  # it was killed because its time to stop ran out
    workers: tuple[Worker, ...] = ()  # those that had died
    trained_alone: bool = False


class Stack(NamedTuple):
    rank: int
    frames: tuple[Frame, ...]
    joining: bool = False  # it waits in init_process_group for every rank of the job
    groups: tuple[Group, ...] = ()
    stage: Literal["starting", "running", "exiting", "exited"] = "running"
    state: str = "S"  # the kernel's letter
    busy: bool = False
    silent: bool = False  # its hook did not answer
    age: float | None = None  # of the frames, if they are only its last known position
    alone: bool = False  # it has no other thread that might make a collective call
    gave_up: bool = False  # the frames are those of torch's timeout
    step: int | None = None
    metrics: dict[str, str] = {}  # noqa: RUF012
    metrics_step: int | None = None  # they are not read at every step
    blocked: bool = False  # its innermost call is proved to return only when a collective does
    may_time_out: bool = False  # the script has set a timeout of its own, and may catch the error
    saving: bool = False  # going by the names of its calls
    writing: tuple[str, ...] = ()  # the files that it has open for writing
    handling: InFlight | None = None
    rendezvous: Rendezvous | None = None
    lock: BuildLock | None = None
    workers: tuple[Worker, ...] = ()
    unseen: str = ""  # a process of this rank that may be training, and that has no hook


class Pulse(NamedTuple):
    ranks: tuple[Vitals, ...]
    store_starting: bool = False  # ranks that wait for it are waiting for Muster, and not for each other
    is_congested: bool = False  # Muster cannot pass on output as fast as it comes, so ranks may wait to write


class Gauged(NamedTuple):
    ranks: tuple[Gauge, ...]
    limit: int = 0  # of the host's memory, or the job's cgroup's
    room: int = 0  # left below that
    metrics: dict[str, str] = {}  # noqa: RUF012  (the first rank's)


class Held(NamedTuple):
    calls: int  # the most that a rank here has made


class Warned(NamedTuple):
    ranks: tuple[int, ...]


class Broke(NamedTuple):
    """A part of Muster on this host failed, so the attempt cannot go on."""

    text: str
    hint: str = ""
    status: int = 1


class Cleared(NamedTuple):
    """No process of the attempt is left on this host, and all of its output has been sent."""


class Unkillable(NamedTuple):
    """Processes of the attempt have outlived SIGKILL, and may still hold devices. `Cleared` follows if they end."""

    text: str


class Notice(NamedTuple):
    text: str


class Output(NamedTuple):
    """Bytes that a rank wrote; none marks the end of the stream. It goes to the rank's log, not the event log."""

    rank: int
    stream: int
    data: bytes
    traceback: bool = False  # this is the text of the exception that ended the rank


# Events from the coordinator


class Opened(NamedTuple):
    """A coordinator took up the run."""

    format: int
    run: str
    program: str
    folder: str
    machine: str = ""
    pid: int = 0
    endpoint: str = ""
    node: str = ""  # the name of its host
    task: str = ""  # the run of the task or command that launched this job
    is_command: bool = False  # this run is of `muster exec`, and stands for the jobs that it launches


class Queued(NamedTuple):
    """A scheduler holds the job."""

    engine: Literal["slurm", "sky"]
    id: str
    program: str
    log: str = ""  # where Slurm writes the job's standard error, if Muster submitted it


class Planned(NamedTuple):
    attempt: int
    hosts: tuple[PlannedHost, ...]
    spares: tuple[str, ...] = ()
    leader: str = ""  # on a joined host that does not lead, the run of the one that does


class Interrupted(NamedTuple):
    signal: int
    by: Literal["signal", "command", "screen-lost"] = "signal"


class Joined(NamedTuple):
    name: str
    run: str  # its own, which has its ranks' logs
    address: str
    our_address: str


class Gathered(NamedTuple):
    """No more hosts will join."""

    hosts: int


class Lost(NamedTuple):
    """A host's stream ended before the job did, or never began."""

    text: str
    fell_silent: bool = False
    is_ending_ranks: bool = False  # its keeper lives, and `Cleared` follows once that has ended the ranks


class Retrying(NamedTuple):
    cause: Cause
    restarts_left: int


class Stalled(NamedTuple):
    seconds: float
    lines: tuple[str, ...]
    ranks: tuple[int, ...] = ()  # those that the others wait for
    hosts: tuple[str, ...] = ()


class Moving(NamedTuple):
    seconds: float  # for which it stood still


class Straggling(NamedTuple):
    ranks: tuple[int, ...]
    hosts: tuple[str, ...]
    cost: float  # the share of their time that the other ranks wait for these


# Events from the agents of a task or a command, about a job that it launched


class Inner(NamedTuple):
    """It comes from the host that coordinates that job."""

    run: str
    folder: str
    pid: int
    endpoint: str
    began: float  # by that host's monotonic clock
    hosts: tuple[PlannedHost, ...] = ()
    live: bool = True
    stall: Stalled | None = None
    listens: bool = False  # it calls should_stop, and has not ended by itself
    saved: bool = False  # every rank stopped through that
    attempts: int = 1
    earlier: tuple[Setback, ...] = ()
    step: int | None = None
    metrics: dict[str, str] = {}  # noqa: RUF012


class InnerStack(NamedTuple):
    stack: Stack
    group: int = 0  # if it is an own rank's


# Events about own ranks: processes that a script, srun or mpirun started, and that joined a process group. Groups are
# numbered from 1, in the order in which they formed.


class GroupJoined(NamedTuple):
    group: int
    rank: int
    size: int
    is_certain: bool = True  # its ranks are known to have met at the same place, and so cannot be of two groups


class GroupRaised(NamedTuple):
    group: int
    raised: Raised


class GroupLeft(NamedTuple):
    """The rank's process ended, or joined another group. `signalled` is also set where its status is not known."""

    group: int
    exited: Exited


class GroupPulse(NamedTuple):
    group: int
    pulse: Pulse


# The handshake of hosts that join


class Greeting(NamedTuple):
    protocol: int
    nonce: str
    instance: str


class Hello(NamedTuple):
    run_id: str
    node_rank: int | None
    size: str
    program: str
    name: str
    run: str
    nonce: str
    proof: str


class Welcome(NamedTuple):
    proof: str


class Rejected(NamedTuple):
    text: str
    hint: str = ""


Command = Assign | Piece | Probe | OpenStore | Start | Stop | AskStacks | Hold | StopAt | Warn | Resize | Received
# Too many, or of no later use: a run does not record these.
Passing = Stack | InnerStack | Pulse | GroupPulse | Gauged | Held | Preparing
RankEvent = Raised | Exited | Warned | Inner | GroupJoined | GroupRaised | GroupLeft | Passing
HostEvent = Arrived | Probed | Checked | StoreOpened | Started | Broke | Cleared | Unkillable | Notice | Interrupted
AgentEvent = RankEvent | HostEvent
News = Notice | Retrying | Stalled | Moving | Straggling  # for every screen of a job
Event = AgentEvent | News | Opened | Queued | Joined | Gathered | Planned | Lost | Setback | Verdict


class Entry(NamedTuple):
    """An event as the run records it. Its place in the log orders it; `at` is the coordinator's clock, for people."""

    at: float
    host: int | None
    event: Event


Message = Command | Event | Entry | Output | Wanted | Greeting | Hello | Welcome | Rejected
