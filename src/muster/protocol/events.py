"""The events that agents and the coordinator report.

Events are also the format of a run on disk. A new field needs a default, and a name never changes its meaning.
"""

from typing import Literal, NamedTuple

from muster.protocol.commands import ProbeTarget
from muster.protocol.debugger import DebuggerOutput, Paused, Resumed
from muster.protocol.hardware import HealthReport, MemoryFreed
from muster.protocol.message import message
from muster.protocol.profiles import ProfileAnswer
from muster.protocol.snapshots import SnapshotsHeld, SnapshotWritten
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
    """A problem that preflight found.

    A "warning" lets the job start. "fatal" refuses it with exit code 1. "wrong" refuses it with exit code 2, and is for
    a mistake in the command line or in a file that it names.
    """

    severity: Literal["warning", "fatal", "wrong"]
    text: str
    hint: str = ""
    evidence: str = ""
    where: str | None = None
    foretells: str = ""  # Fragments of the errors that this warning predicts, in lower case, one on each line.
    # Healthy jobs get this warning too, so it is shown only by `muster check`, or after the predicted error.
    is_doubt: bool = False


class ProbeResult(NamedTuple):
    """An address at which another host was reached."""

    host: int
    address: str
    source: str  # The address that the connection came from.
    resolved: str = ""  # The IP address, if `address` is a name.


class PlannedHost(NamedTuple):
    """One host of an attempt, which runs `ranks` ranks from `first_rank` on."""

    name: str
    first_rank: int
    ranks: int
    devices: tuple[str, ...] = ()
    address: str = ""
    stream: int | None = None  # The host's number in the run's entries, if that is not its index in the plan.


class RankStatus(NamedTuple):
    """What one rank has done since the last heartbeat."""

    rank: int
    moves: int = 0  # A counter that changes with each collective and each call of `muster.progress()`.
    waiting: bool = False  # It is inside `torch.distributed`, or waits for a collective to finish.
    busy: bool = False  # It is using the CPU or a GPU.
    samples: int = 0  # How many times it was sampled.
    waits: int = 0  # How many of those samples found it waiting.
    step: int | None = None
    told: bool = False  # `should_stop()` has returned true, or its trainer has been told to save and stop.
    listens: bool = False  # The script calls `should_stop()`.
    trains_alone: bool = False  # It has built an optimizer, and has never joined a process group.
    working: bool = False  # It is compiling, replaying CUDA graphs or taking steps, which `moves` may not count.
    total: int | None = None  # The step at which training will end.
    is_counted: bool = False  # `step` only counts the optimizer's steps, and so starts from 0 in every attempt.
    trainer_saves: bool = False  # It runs a Trainer or Lightning that writes a checkpoint on request.
    # How many of the samples found it at each `profiles.Activity`.
    activities: dict[str, int] = {}  # noqa: RUF012


class RankUsage(NamedTuple):
    """What one rank uses, together with the processes that it started."""

    rank: int
    cpu: float = 0.0  # In cores.
    memory: int = 0  # Resident bytes.
    shared: int = 0  # The resident bytes that other processes map too.
    own: int = 0  # Its proportional share of the memory that the kernel cannot reclaim.
    gpu: int | None = None  # Utilization, in percent.
    gpu_memory: int = 0


class MemoryGrowth(NamedTuple):
    """A rank's resident bytes at the first sample and at the peak."""

    first: int
    peak: int
    shared: int  # The part of the peak that was shared with other processes.
    seconds: float  # From the first sample to the peak.


# Events from agents


@message
class FilesWanted(NamedTuple):
    """The shipped files that this host lacks. Files are numbered consecutively through all shipments."""

    files: tuple[int, ...]


@message
class Preparing(NamedTuple):
    """The step that an agent is about to take before the start, so that it can be named if it hangs."""

    step: str


@message
class Arrived(NamedTuple):
    """An agent has its assignment, and says how many ranks its host will run."""

    name: str
    ranks: int
    devices: tuple[str, ...] = ()  # The GPUs that the ranks see, in order.
    machine: str = ""  # Equal for hosts that are the same machine.
    target: ProbeTarget | None = None  # How other hosts can test their connection to this one.
    pinned: str = ""  # The user's setting, such as NCCL_SOCKET_IFNAME, that limits which addresses it uses.
    checks_health: bool = False  # The host has hardware that it can check, and answers `CheckHealth`.
    gpu_models: tuple[str, ...] = ()  # The model of each of `devices`, where the driver tells.
    driver: str = ""  # The version of the GPU driver.


@message
class Probed(NamedTuple):
    """The answer to `Probe`: the hosts that this one could reach."""

    reached: tuple[ProbeResult, ...]


ENV_VAR_FACT = "$"  # The prefix of a fact that holds the digest of an environment variable.


@message
class Checked(NamedTuple):
    """The result of preflight on one host."""

    findings: tuple[Finding, ...] = ()
    # Values that should be the same on every host, such as torch's version.
    facts: dict[str, str] = {}  # noqa: RUF012


@message
class StoreOpened(NamedTuple):
    """The first host has bound the TCPStore's port. These become MASTER_ADDR and MASTER_PORT."""

    address: str
    port: int


@message
class AttemptBegun(NamedTuple):
    """All that the host says of its ranks from now on belongs to this attempt. A connection keeps messages in order."""

    attempt: int


@message
class Started(NamedTuple):
    """A host has started its ranks."""

    pids: tuple[int, ...]
    preloaded: tuple[str, ...] = ()  # The libraries that were imported once, before the ranks were forked.
    seconds: float = 0.0  # How long those imports took.
    reason: str | None = None  # Why no more was preloaded.
    settings: tuple[str, ...] = ()  # What the job has already set, so that no hint recommends it.


@message
class Imported(NamedTuple):
    """The packages that a host's first rank has imported since its last such report."""

    python: str  # The interpreter's version.
    executable: str
    packages: dict[str, str]  # The version of each.
    folders: tuple[str, ...] = ()  # The directories from which it imported modules that are not installed copies.


@message
class Raised(NamedTuple):
    """An exception ended a Python process of a rank."""

    rank: int
    error: Error
    final: bool = True  # False behind a wrapper script, which may still succeed.
    signalled: bool = False  # Muster had already signalled the rank to stop.
    earlier: HandledException | None = None  # What the rank was handling when a collective raised this exception.
    workers: tuple[Worker, ...] = ()  # The rank's child processes that had died.


@message
class Exited(NamedTuple):
    """A rank's process has ended."""

    rank: int
    status: int  # The exit code, or the negated number of the signal.
    signalled: bool = False  # Muster had already signalled the rank to stop.
    tail: str = ""  # The end of its stderr.
    peak: int = 0  # Its peak resident bytes.
    memory: OomKill | None = None  # Set if the kernel killed a process for lack of memory at that moment.
    command: Frame | None = None  # In a task, the line of the script that failed.
    inner: Verdict | None = None  # In a task or a command, the verdict of the failed job that it launched.
    went_on: bool = False  # Its wrapper script started another program after the last exception.
    old_tail: bool = False  # It went on working after it wrote `tail`, so `tail` does not explain the exit.
    step: int | None = None  # The last step that it reported.
    told: bool = False  # `should_stop()` had returned true, or its trainer had been told to save and stop.
    footprint: MemoryGrowth | None = None
    out_of_grace: bool = False  # It was killed because it did not exit within the shutdown timeout.
    workers: tuple[Worker, ...] = ()  # The rank's child processes that had died.
    trained_alone: bool = False  # It built an optimizer, and never joined a process group.
    # The last value of each metric that it reported.
    metrics: dict[str, str] = {}  # noqa: RUF012
    total: int | None = None  # This and `is_counted` are as in `RankStatus`.
    is_counted: bool = False
    told_trainer: bool = False  # It was its trainer that had been told.


@message
class LossNotFinite(NamedTuple):
    """A rank's loss was NaN or infinite, for the first time in this attempt."""

    rank: int  # It may be one of a script's own ranks.
    step: int
    value: Literal["nan", "inf", "-inf"]


@message
class Heartbeat(NamedTuple):
    """An agent's periodic report on its ranks, for the hang detector."""

    ranks: tuple[RankStatus, ...]
    store_starting: bool = False  # The TCPStore is still starting, so ranks wait for Muster and not for each other.
    is_congested: bool = False  # Muster cannot forward output as fast as it comes, so ranks may block as they print.


@message
class HostUsage(NamedTuple):
    """An agent's periodic report on the CPU, memory and GPUs that its ranks use."""

    ranks: tuple[RankUsage, ...]
    limit: int = 0  # The bytes of memory of the host, or the limit of the job's cgroup.
    room: int = 0  # The bytes that are left below that limit.
    # The latest metrics of the host's ranks, as `protocol.metrics.merge` combines them.
    metrics: dict[str, str] = {}  # noqa: RUF012


@message
class ShouldStopHeld(NamedTuple):
    """The answer to `HoldShouldStop`."""

    calls: int  # The most calls of `should_stop()` that a rank on this host has made.
    trainer_calls: int = 0  # The same for the trainers that write a checkpoint on request.
    has_other_trainer: bool = False  # Some rank runs a trainer that does not, so no trainer may be asked.


@message
class SignalForwarded(NamedTuple):
    """The answer to `ForwardSignal`: the ranks that were sent the signal."""

    ranks: tuple[int, ...]


@message
class InternalError(NamedTuple):
    """A part of Muster on this host failed, so the attempt cannot go on."""

    text: str
    hint: str = ""
    status: int = 1
    is_host_fault: bool = False  # It is no fault of the job or of its setup, so another attempt can succeed.


@message
class Cleared(NamedTuple):
    """No process of the attempt is left on this host, and all of its output has been sent."""


@message
class Unkillable(NamedTuple):
    """Processes of the attempt have survived SIGKILL, and may still hold GPUs. `Cleared` follows if they end."""

    text: str


@message
class Notice(NamedTuple):
    """A line for the user's screen."""

    text: str
    topic: Literal["", "not-finite", "slowdown"] = ""  # With a topic, the verdict repeats the text as a warning.


@message
class Output(NamedTuple):
    """Bytes that a rank wrote. Empty `data` ends the stream. It goes to the rank's log, not to the event log."""

    rank: int
    stream: int
    data: bytes
    traceback: bool = False  # This is the traceback of the exception that ended the rank.


# Events from the coordinator


@message
class RunOpened(NamedTuple):
    """A coordinator has started to write the run."""

    format: int
    run: str
    program: str
    folder: str
    machine: str = ""
    pid: int = 0
    endpoint: str = ""  # The address of its control socket.
    node: str = ""  # The name of its host.
    task: str = ""  # The run of the task or command that launched this job.
    is_command: bool = False  # This is a run of `muster exec`, and stands for the jobs that it launches.


@message
class Submitted(NamedTuple):
    """A scheduler holds the job."""

    engine: str  # The scheduler's name, as --on takes it.
    id: str
    program: str
    log: str = ""  # The file to which the scheduler writes the job's stderr, if Muster submitted the job.
    cluster: str = ""  # Where the job is, if the scheduler has several clusters.


@message
class Planned(NamedTuple):
    """An attempt is about to start on these hosts. A task's setup is attempt 0."""

    attempt: int
    hosts: tuple[PlannedHost, ...]
    spares: tuple[str, ...] = ()
    leader: str = ""  # On a follower of a rendezvous, the name of the leader's run.


@message
class Interrupted(NamedTuple):
    """The job was asked to stop: by a signal, by `muster stop`, or because the `muster` command was killed."""

    signal: int
    by: Literal["signal", "command", "screen-lost"] = "signal"


@message
class Joined(NamedTuple):
    """A host has joined the rendezvous."""

    name: str
    run: str  # That host's own run, which has its ranks' logs.
    address: str
    our_address: str  # The address at which it reached the leader.


@message
class RendezvousComplete(NamedTuple):
    """No more hosts will join."""

    hosts: int


@message
class HostLost(NamedTuple):
    """The connection to a host ended before the job did, or was never made."""

    text: str
    fell_silent: bool = False  # The connection stayed open, but nothing arrived for --host-timeout.
    is_ending_ranks: bool = False  # The host's keeper is alive, and `Cleared` follows once it has ended the ranks.


@message
class Retrying(NamedTuple):
    """An attempt has failed, and the job is restarting."""

    cause: Cause
    restarts_left: int


@message
class Stalled(NamedTuple):
    """Ranks have made no progress for `seconds`. `lines` is the report."""

    seconds: float
    lines: tuple[str, ...]
    ranks: tuple[int, ...] = ()  # The ranks that the others wait for.
    hosts: tuple[str, ...] = ()


@message
class StallEnded(NamedTuple):
    """The stalled ranks are making progress again."""

    seconds: float  # How long the stall lasted.


@message
class Straggling(NamedTuple):
    """These ranks are steadily the last to arrive at collectives."""

    ranks: tuple[int, ...]
    hosts: tuple[str, ...]
    cost: float  # The share of their time that the other ranks spend waiting for these.


# Events from the agents of a task or a command, about a job that it launched


@message
class NestedJob(NamedTuple):
    """The state of a job that a task or a command launched. The host that coordinates that job reports it."""

    run: str
    folder: str
    pid: int
    endpoint: str
    began: float  # By that host's monotonic clock.
    hosts: tuple[PlannedHost, ...] = ()
    live: bool = True
    stall: Stalled | None = None
    listens: bool = False  # Its ranks call `should_stop()`, and it has not ended by itself.
    saved: bool = False  # Every rank stopped through `should_stop()`.
    attempts: int = 1
    earlier: tuple[FailedAttempt, ...] = ()
    step: int | None = None
    metrics: dict[str, str] = {}  # noqa: RUF012
    total: int | None = None  # This and the next two are as in `RankStatus`.
    is_counted: bool = False
    trainer_saves: bool = False
    trainer_saved: bool = False  # As in `Cause`.
    warnings: tuple[str, ...] = ()  # Those about its training, which the verdict of the task or command repeats.
    paused: tuple[Paused, ...] = ()


@message
class NestedStack(NamedTuple):
    """The stack of a rank of a nested job, or of one of a script's own ranks."""

    stack: Stack
    group: int = 0  # The own rank's process group, or 0 for a nested job.


# Events about own ranks: processes that a script, srun or mpirun started, and that joined a process group. Groups are
# numbered from 1, in the order in which they formed.


@message
class GroupJoined(NamedTuple):
    """An own rank has called `init_process_group`."""

    group: int
    rank: int
    size: int
    is_certain: bool = True  # The ranks are known to use the same TCPStore, so they cannot belong to two groups.


@message
class GroupRaised(NamedTuple):
    """An exception ended an own rank."""

    group: int
    raised: Raised


@message
class GroupLeft(NamedTuple):
    """An own rank's process ended, or joined another group. `signalled` is also set if its status is unknown."""

    group: int
    exited: Exited


@message
class GroupHeartbeat(NamedTuple):
    """The heartbeat of the own ranks in one process group."""

    group: int
    pulse: Heartbeat  # The same report as for ordinary ranks.


# A run does not record these, because they are too frequent or of no later use.
UnrecordedEvent = (
    Stack
    | NestedStack
    | Heartbeat
    | GroupHeartbeat
    | HostUsage
    | ShouldStopHeld
    | Preparing
    | AttemptBegun
    | SnapshotsHeld
    | SnapshotWritten
    | ProfileAnswer
    | DebuggerOutput
)
RankEvent = (
    Raised
    | Exited
    | SignalForwarded
    | NestedJob
    | GroupJoined
    | GroupRaised
    | GroupLeft
    | LossNotFinite
    | Paused
    | Resumed
    | UnrecordedEvent
)
HostEvent = (
    Arrived | Probed | Checked | StoreOpened | Started | InternalError | Cleared | Unkillable | Notice | Interrupted
)
AgentEvent = RankEvent | HostEvent | HealthReport | MemoryFreed | Imported
Announcement = Notice | Retrying | Stalled | StallEnded | Straggling  # Every screen of a job shows these.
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
    """An event as the run records it. Its position in the log orders it, and `at` is only for display."""

    at: float  # The Unix time on the coordinator's clock.
    host: int | None  # The number of the connection that it came from, or None for the coordinator's own.
    event: Event
    # The attempt that the coordinator was running or preparing, or 0 if that is not known. By this a reader knows the
    # entries of a coordinator that was only paused, and woke after another had taken over the run.
    attempt: int = 0
