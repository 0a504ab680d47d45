"""The commands that the coordinator sends to agents."""

from typing import Literal, NamedTuple

from muster.job.plan import Assignment, Placement
from muster.protocol.message import message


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


@message
class Assign(NamedTuple):
    assignment: Assignment
    terminal: Terminal = Terminal()


@message
class FileChunk(NamedTuple):
    """The next bytes of the shipped file that is due; none marks its end."""

    data: bytes


@message
class Probe(NamedTuple):
    targets: tuple[ProbeTarget, ...]


@message
class OpenStore(NamedTuple):
    pass


@message
class Start(NamedTuple):
    placement: Placement


@message
class Stop(NamedTuple):
    """End the attempt. Without a signal, the ranks have finished and what they left may use the grace to finish too."""

    signal: int | None
    grace: float
    spares_saves: bool = False  # the job's coordinator is gone, so the agent is to wait for a save that was asked for


@message
class AskStacks(NamedTuple):
    patience: float = 1.0
    stalled: bool = False  # no rank is making progress, so one that cannot answer may be signalled
    inner: str = ""  # the endpoint of a job that a task launched, to ask in its place
    group: int = 0  # the process group of own ranks, to ask in place of the process that started them
    detail: Literal["stack", "collectives", "history"] = "collectives"


@message
class HoldShouldStop(NamedTuple):
    """Keep ranks from passing their next call of should_stop, and say how many they have made."""


@message
class StopAtCall(NamedTuple):
    call: int  # 0 only ends a hold


@message
class ForwardSignal(NamedTuple):
    """Send this signal to the ranks that catch it."""

    signal: int


@message
class Resize(NamedTuple):
    terminal: Terminal


@message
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
