"""The commands that the coordinator sends to agents."""

from typing import Literal, NamedTuple

from muster.job.model import Job
from muster.job.plan import Placement, Seat


class Terminal(NamedTuple):
    """Which of the screen's streams are terminals, so that ranks can be given the same."""

    streams: tuple[int, ...] = ()
    rows: int = 0
    columns: int = 0


class ProbeTarget(NamedTuple):
    """Another host to try to reach. It answers a connection with its nonce."""

    host: int
    addresses: tuple[str, ...]  # the most promising first
    port: int
    nonce: str


class Assign(NamedTuple):
    job: Job  # with this host as its only one
    seat: Seat
    terminal: Terminal = Terminal()


class FileChunk(NamedTuple):
    """The next bytes of the shipped file that is due; none marks its end."""

    data: bytes


class Probe(NamedTuple):
    targets: tuple[ProbeTarget, ...]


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


class HoldShouldStop(NamedTuple):
    """Keep ranks from passing their next call of should_stop, and say how many they have made."""


class StopAtCall(NamedTuple):
    call: int  # 0 only ends a hold


class ForwardSignal(NamedTuple):
    """Send this signal to the ranks that catch it."""

    signal: int


class Resize(NamedTuple):
    terminal: Terminal


class OutputReceived(NamedTuple):
    """Makes room for that much more output on the stream."""

    size: int


Command = (
    Assign
    | FileChunk
    | Probe
    | OpenStore
    | Start
    | Stop
    | AskStacks
    | HoldShouldStop
    | StopAtCall
    | ForwardSignal
    | Resize
    | OutputReceived
)
