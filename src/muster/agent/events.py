"""The vocabulary of a job: commands go down to agents, and events come up and are recorded.

Events are also the format of a run on disk. A new field needs a default, and a name never changes its meaning.
"""

from typing import Literal, NamedTuple

from muster.job.model import Job
from muster.job.plan import Placement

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


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    source: str = ""


class Error(NamedTuple):
    """A Python exception."""

    type: str
    message: str
    frames: tuple[Frame, ...] = ()  # outermost first
    causes: tuple[str, ...] = ()  # the exceptions that led to it, each as `Type: message`
    address: str | None = None  # what it was downloading, without credentials
    python: str | None = None
    installer: str | None = None  # the command that installs a package for that interpreter


class Memory(NamedTuple):
    """The state of memory when the kernel had just killed a process for lack of it."""

    scope: Literal["cgroup", "host"]
    limit: int
    peak: int | None


class PlannedHost(NamedTuple):
    name: str
    first_rank: int
    ranks: int
    devices: tuple[str, ...] = ()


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


# Commands


class Assign(NamedTuple):
    job: Job
    host_index: int
    terminal: Terminal = Terminal()


class OpenStore(NamedTuple):
    pass


class Start(NamedTuple):
    placement: Placement


class Stop(NamedTuple):
    """End the attempt. Without a signal, the ranks have finished and what they left may use the grace to finish too."""

    signal: int | None
    grace: float


class AskStacks(NamedTuple):
    pass


class Resize(NamedTuple):
    terminal: Terminal


class Received(NamedTuple):
    """Makes room for that much more output on the stream."""

    size: int


# Events from agents


class Arrived(NamedTuple):
    name: str
    ranks: int
    devices: tuple[str, ...] = ()  # the GPUs that the ranks see, in order


class Checked(NamedTuple):
    findings: tuple[Finding, ...] = ()


class StoreOpened(NamedTuple):
    address: str
    port: int


class Started(NamedTuple):
    pids: tuple[int, ...]
    preloaded: tuple[str, ...] = ()
    seconds: float = 0.0
    reason: str | None = None  # why no more was preloaded


class Raised(NamedTuple):
    """An exception ended a Python process of a rank."""

    rank: int
    error: Error
    final: bool = True  # false behind a wrapper, which may yet succeed
    signalled: bool = False  # Muster had already told the rank to stop


class Exited(NamedTuple):
    rank: int
    status: int  # the exit code, or the negated signal
    signalled: bool = False
    tail: str = ""  # the end of its standard error
    peak: int = 0  # resident bytes
    memory: Memory | None = None


class Stack(NamedTuple):
    rank: int
    frames: tuple[Frame, ...]
    joining: bool = False  # it waits in init_process_group for every rank of the job


class Broke(NamedTuple):
    """A part of Muster on this host failed, so the attempt cannot go on."""

    text: str
    hint: str = ""
    status: int = 1


class Cleared(NamedTuple):
    """No process of the attempt is left on this host, and all of its output has been sent."""


class Notice(NamedTuple):
    text: str


class Output(NamedTuple):
    """Bytes that a rank wrote; none marks the end of the stream. It goes to the rank's log, not the event log."""

    rank: int
    stream: int
    data: bytes
    traceback: bool = False  # this is the text of the exception that the rank has just reported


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


class Planned(NamedTuple):
    attempt: int
    hosts: tuple[PlannedHost, ...]


class Interrupted(NamedTuple):
    signal: int
    by: Literal["signal", "command", "screen-lost"] = "signal"


class Lost(NamedTuple):
    """A host's stream ended before the job did."""

    text: str


class Retrying(NamedTuple):
    cause: Cause
    restarts_left: int


class Verdict(NamedTuple):
    run: str
    status: Literal["running", "succeeded", "failed", "stopped"]
    exit_code: int | None
    attempts: int
    seconds: float
    cause: Cause | None = None


Command = Assign | OpenStore | Start | Stop | AskStacks | Resize | Received
AgentEvent = (
    Arrived | Checked | StoreOpened | Started | Raised | Exited | Stack | Broke | Cleared | Notice | Interrupted
)
Event = AgentEvent | Opened | Planned | Lost | Retrying | Verdict


class Entry(NamedTuple):
    """An event as the run records it. Its place in the log orders it; `at` is the coordinator's clock, for people."""

    at: float
    host: int | None
    event: Event


Message = Command | Event | Entry | Output
