"""The commands that the coordinator sends to agents."""

from typing import Literal, NamedTuple

from muster.job.plan import Assignment, Placement
from muster.protocol.debugger import DebuggerInput
from muster.protocol.message import message
from muster.protocol.profiles import AskProfile
from muster.protocol.snapshots import WriteSnapshot


class Terminal(NamedTuple):
    """Which of the screen's streams are terminals, so that ranks can be given the same."""

    streams: tuple[int, ...] = ()
    rows: int = 0
    columns: int = 0


class ProbeTarget(NamedTuple):
    """A host that other hosts are to try to reach. It answers each connection with `nonce`."""

    host: int
    addresses: tuple[str, ...]  # The one that is likeliest to work comes first.
    port: int
    nonce: str


@message
class Assign(NamedTuple):
    """Gives an agent its job. The agent prepares, runs preflight, and answers with `Arrived` and `Checked`."""

    assignment: Assignment
    terminal: Terminal = Terminal()


@message
class FileChunk(NamedTuple):
    """The next bytes of the file that is being shipped. An empty chunk ends the file."""

    data: bytes


@message
class Probe(NamedTuple):
    """Try to connect to these hosts, and answer with `Probed`."""

    targets: tuple[ProbeTarget, ...]


@message
class OpenStore(NamedTuple):
    """Bind the port of the TCPStore, and answer with `StoreOpened`."""


@message
class Start(NamedTuple):
    """Start this host's ranks for one attempt."""

    placement: Placement


@message
class Stop(NamedTuple):
    """End the attempt: send `signal`, wait for `grace` seconds, and kill what is left.

    `signal` is None when the ranks have finished. The processes that they left may then use the time to finish too.
    """

    signal: int | None
    grace: float
    # The coordinator is gone, so the agent itself must wait for a checkpoint that was asked for.
    spares_saves: bool = False


@message
class AskStacks(NamedTuple):
    """Send a `Stack` for each rank."""

    patience: float = 1.0  # How many seconds a rank has to answer.
    stalled: bool = False  # No rank is making progress, so one that cannot answer may be sent a signal.
    inner: str = ""  # The control endpoint of a nested job, whose ranks are to be asked instead.
    group: int = 0  # The number of a process group of the script's own ranks, which are to be asked instead.
    detail: Literal["stack", "collectives", "history"] = "collectives"


@message
class HoldShouldStop(NamedTuple):
    """Make ranks wait in their next call of `should_stop()`, and answer with `ShouldStopHeld`."""


@message
class StopAtCall(NamedTuple):
    """Make `should_stop()` return true from this call on, so that all ranks save at the same step."""

    call: int  # Calls are counted from 1. With 0, the ranks only stop waiting.
    trainer_call: int = 0  # The call at which Trainer or Lightning is to write a checkpoint, or 0.
    trainer_stops: bool = False  # It then ends the script.


@message
class ForwardSignal(NamedTuple):
    """Send this signal to the ranks that have a handler for it."""

    signal: int


@message
class Resize(NamedTuple):
    """The user's terminal has changed its size."""

    terminal: Terminal


@message
class OutputReceived(NamedTuple):
    """Acknowledges output, so that the agent may send that many more bytes."""

    size: int


@message
class CheckHealth(NamedTuple):
    """Check the host's hardware, and answer with a `HealthReport`."""

    ranks_have_ended: bool  # The GPUs should then be free of the job's memory.


Command = (
    Assign
    | FileChunk
    | Probe
    | OpenStore
    | Start
    | Stop
    | AskStacks
    | AskProfile
    | HoldShouldStop
    | StopAtCall
    | ForwardSignal
    | CheckHealth
    | WriteSnapshot
    | DebuggerInput
    | Resize
    | OutputReceived
)
