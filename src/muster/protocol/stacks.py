"""What is known of a rank's Python process: its stack, its exception, its collectives and its workers."""

from typing import Literal, NamedTuple

from muster.protocol.message import message


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    source: str = ""


class InputFile(NamedTuple):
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
    files: tuple[InputFile, ...] = ()  # those that the failing call was given
    settings: tuple[str, ...] = ()  # what a hint might advise, and was so already


class HandledException(NamedTuple):
    """An exception that a rank is still handling."""

    error: Error
    is_caught: bool = False  # the rank is in an `except` block, which may go on; else in `finally` or `__exit__`


class OomKill(NamedTuple):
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
    memory: OomKill | None = None
    age: float = 0.0  # since it died


class PendingRendezvous(NamedTuple):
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


class Collective(NamedTuple):
    number: int  # in its group's order, from 1
    name: str
    size: str = ""  # where every rank must give the same
    unfinished: bool = False
    on_device: bool = False


class CallSite(NamedTuple):
    name: str  # of the collective
    frames: tuple[Frame, ...] = ()  # the innermost few outside torch


class ProcessGroup(NamedTuple):
    """A process group, as one rank knows it."""

    name: str
    ranks: tuple[int, ...] = ()  # none stands for all
    recent: tuple[Collective, ...] = ()  # oldest first
    stride: int = 0  # if its ranks are evenly spaced; then only the first and the last are given
    sites: tuple[CallSite, ...] = ()
    history: tuple[int, ...] = ()  # an index into those for each collective, up to the last of `recent`


@message
class Stack(NamedTuple):
    rank: int
    frames: tuple[Frame, ...]
    joining: bool = False  # it waits in init_process_group for every rank of the job
    groups: tuple[ProcessGroup, ...] = ()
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
    handling: HandledException | None = None
    rendezvous: PendingRendezvous | None = None
    lock: BuildLock | None = None
    workers: tuple[Worker, ...] = ()
    unseen: str = ""  # a process of this rank that may be training, and that has no hook
