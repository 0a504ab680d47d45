"""The vocabulary of a job: commands go down to agents, and events come up and are recorded.

Events are also the format of a run on disk. A new field needs a default, and a name never changes its meaning.
"""

from typing import Literal, NamedTuple

from muster.protocol.commands import (
    ProbeTarget,
)
from muster.protocol.message import message
from muster.protocol.stacks import (
    Error,
    Frame,
    HandledException,
    OomKill,
    Stack,
    Worker,
)
from muster.protocol.verdict import Cause, FailedAttempt, Verdict

# Parts of messages


class Finding(NamedTuple):
    """Something wrong that was seen before the start. `wrong` means in the command line, or a file that it names."""

    severity: Literal["warning", "fatal", "wrong"]
    text: str
    hint: str = ""
    evidence: str = ""
    where: str | None = None
    foretells: str = ""  # on each line, in lower case, a piece of an error that a warning predicts
    is_doubt: bool = False  # healthy jobs have it too, so it is shown only by `muster check`, or once it has come true


class ProbeResult(NamedTuple):
    host: int
    address: str
    source: str  # the address that the connection came from
    resolved: str = ""  # the address, if it was given as a name


class PlannedHost(NamedTuple):
    name: str
    first_rank: int
    ranks: int
    devices: tuple[str, ...] = ()
    address: str = ""
    stream: int | None = None  # its number in the run's entries, if that is not its place in the plan


class RankStatus(NamedTuple):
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


class RankUsage(NamedTuple):
    """What one rank uses, with the processes that it started."""

    rank: int
    cpu: float = 0.0  # cores
    memory: int = 0  # resident bytes
    shared: int = 0  # those that other processes have too
    own: int = 0  # its fair part of those that the kernel cannot drop
    gpu: int | None = None  # percent of the time at work
    gpu_memory: int = 0


class MemoryGrowth(NamedTuple):
    """A rank's memory, as it was sampled."""

    first: int
    peak: int
    shared: int  # at the peak
    seconds: float  # from the first to the peak


# Events from agents


@message
class FilesWanted(NamedTuple):
    """The shipped files that this host lacks, numbered through all shipments."""

    files: tuple[int, ...]


@message
class Preparing(NamedTuple):
    """The step that an agent is about to take before the start, in case it never returns from it."""

    step: str


@message
class Arrived(NamedTuple):
    name: str
    ranks: int
    devices: tuple[str, ...] = ()  # the GPUs that the ranks see, in order
    machine: str = ""
    target: ProbeTarget | None = None
    pinned: str = ""  # the user's setting that limits its addresses


@message
class Probed(NamedTuple):
    reached: tuple[ProbeResult, ...]


VARIABLE_FACT = "$"  # begins the name of a fact that is the digest of an environment variable


@message
class Checked(NamedTuple):
    findings: tuple[Finding, ...] = ()
    facts: dict[str, str] = {}  # noqa: RUF012  (what ought to be the same on every host)


@message
class StoreOpened(NamedTuple):
    address: str
    port: int


@message
class Started(NamedTuple):
    pids: tuple[int, ...]
    preloaded: tuple[str, ...] = ()
    seconds: float = 0.0
    reason: str | None = None  # why no more was preloaded
    settings: tuple[str, ...] = ()  # what a hint might advise, and is so already


@message
class Raised(NamedTuple):
    """An exception ended a Python process of a rank."""

    rank: int
    error: Error
    final: bool = True  # false behind a wrapper, which may yet succeed
    signalled: bool = False  # Muster had already told the rank to stop
    earlier: HandledException | None = (
        None  # the exception that the rank was handling when a collective raised this one
    )
    workers: tuple[Worker, ...] = ()  # those that had died


@message
class Exited(NamedTuple):
    rank: int
    status: int  # the exit code, or the negated signal
    signalled: bool = False
    tail: str = ""  # the end of its standard error
    peak: int = 0  # resident bytes
    memory: OomKill | None = None
    command: Frame | None = None  # in a task, the one that failed
    inner: Verdict | None = None  # in a task, the failed job that it launched
    went_on: bool = False  # its wrapper started another program after the last exception
    old_tail: bool = False  # it went on working after it wrote the tail
    step: int | None = None  # the last that it reported
    told: bool = False  # should_stop had returned true
    footprint: MemoryGrowth | None = None
    out_of_grace: bool = False  # it was killed because its time to stop ran out
    workers: tuple[Worker, ...] = ()  # those that had died
    trained_alone: bool = False


@message
class Heartbeat(NamedTuple):
    ranks: tuple[RankStatus, ...]
    store_starting: bool = False  # ranks that wait for it are waiting for Muster, and not for each other
    is_congested: bool = False  # Muster cannot pass on output as fast as it comes, so ranks may wait to write


@message
class HostUsage(NamedTuple):
    ranks: tuple[RankUsage, ...]
    limit: int = 0  # of the host's memory, or the job's cgroup's
    room: int = 0  # left below that
    metrics: dict[str, str] = {}  # noqa: RUF012  (the first rank's)


@message
class ShouldStopHeld(NamedTuple):
    calls: int  # the most that a rank here has made


@message
class SignalForwarded(NamedTuple):
    ranks: tuple[int, ...]


@message
class InternalError(NamedTuple):
    """A part of Muster on this host failed, so the attempt cannot go on."""

    text: str
    hint: str = ""
    status: int = 1


@message
class Cleared(NamedTuple):
    """No process of the attempt is left on this host, and all of its output has been sent."""


@message
class Unkillable(NamedTuple):
    """Processes of the attempt have outlived SIGKILL, and may still hold devices. `Cleared` follows if they end."""

    text: str


@message
class Notice(NamedTuple):
    text: str


@message
class Output(NamedTuple):
    """Bytes that a rank wrote; none marks the end of the stream. It goes to the rank's log, not the event log."""

    rank: int
    stream: int
    data: bytes
    traceback: bool = False  # this is the text of the exception that ended the rank


# Events from the coordinator


@message
class RunOpened(NamedTuple):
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


@message
class Submitted(NamedTuple):
    """A scheduler holds the job."""

    engine: str  # The scheduler's name, as --on takes it.
    id: str
    program: str
    log: str = ""  # The file to which the scheduler writes the job's stderr, if Muster submitted the job.
    job: str = ""  # Where `id` names a cluster, this is the job's id on it.


@message
class Planned(NamedTuple):
    attempt: int
    hosts: tuple[PlannedHost, ...]
    spares: tuple[str, ...] = ()
    leader: str = ""  # on a joined host that does not lead, the run of the one that does


@message
class Interrupted(NamedTuple):
    signal: int
    by: Literal["signal", "command", "screen-lost"] = "signal"


@message
class Joined(NamedTuple):
    name: str
    run: str  # its own, which has its ranks' logs
    address: str
    our_address: str


@message
class RendezvousComplete(NamedTuple):
    """No more hosts will join."""

    hosts: int


@message
class HostLost(NamedTuple):
    """A host's stream ended before the job did, or never began."""

    text: str
    fell_silent: bool = False
    is_ending_ranks: bool = False  # its keeper lives, and `Cleared` follows once that has ended the ranks


@message
class Retrying(NamedTuple):
    cause: Cause
    restarts_left: int


@message
class Stalled(NamedTuple):
    seconds: float
    lines: tuple[str, ...]
    ranks: tuple[int, ...] = ()  # those that the others wait for
    hosts: tuple[str, ...] = ()


@message
class StallEnded(NamedTuple):
    seconds: float  # for which it stood still


@message
class Straggling(NamedTuple):
    ranks: tuple[int, ...]
    hosts: tuple[str, ...]
    cost: float  # the share of their time that the other ranks wait for these


# Events from the agents of a task or a command, about a job that it launched


@message
class NestedJob(NamedTuple):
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
    earlier: tuple[FailedAttempt, ...] = ()
    step: int | None = None
    metrics: dict[str, str] = {}  # noqa: RUF012


@message
class NestedStack(NamedTuple):
    stack: Stack
    group: int = 0  # if it is an own rank's


# Events about own ranks: processes that a script, srun or mpirun started, and that joined a process group. Groups are
# numbered from 1, in the order in which they formed.


@message
class GroupJoined(NamedTuple):
    group: int
    rank: int
    size: int
    is_certain: bool = True  # its ranks are known to have met at the same place, and so cannot be of two groups


@message
class GroupRaised(NamedTuple):
    group: int
    raised: Raised


@message
class GroupLeft(NamedTuple):
    """The rank's process ended, or joined another group. `signalled` is also set where its status is not known."""

    group: int
    exited: Exited


@message
class GroupHeartbeat(NamedTuple):
    group: int
    pulse: Heartbeat


# Too many, or of no later use: a run does not record these.
UnrecordedEvent = Stack | NestedStack | Heartbeat | GroupHeartbeat | HostUsage | ShouldStopHeld | Preparing
RankEvent = Raised | Exited | SignalForwarded | NestedJob | GroupJoined | GroupRaised | GroupLeft | UnrecordedEvent
HostEvent = (
    Arrived | Probed | Checked | StoreOpened | Started | InternalError | Cleared | Unkillable | Notice | Interrupted
)
AgentEvent = RankEvent | HostEvent
Announcement = Notice | Retrying | Stalled | StallEnded | Straggling  # for every screen of a job
Event = (
    AgentEvent
    | Announcement
    | RunOpened
    | Submitted
    | Joined
    | RendezvousComplete
    | Planned
    | HostLost
    | FailedAttempt
    | Verdict
)


class Entry(NamedTuple):
    """An event as the run records it. Its place in the log orders it; `at` is the coordinator's clock, for people."""

    at: float
    host: int | None
    event: Event
