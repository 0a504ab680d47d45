"""What is known of a rank's Python process: its stack, its exception, its collectives and its workers."""

from typing import Literal, NamedTuple

from muster.protocol.message import message


class Frame(NamedTuple):
    """One frame of a Python stack, or one line of a task's script."""

    file: str
    line: int
    function: str
    source: str = ""


class InputFile(NamedTuple):
    """A file that a failing call was given."""

    path: str
    is_fresh: bool = False  # It had been written within the last two seconds.


class Error(NamedTuple):
    """A Python exception."""

    type: str
    message: str
    frames: tuple[Frame, ...] = ()  # The outermost comes first.
    causes: tuple[str, ...] = ()  # The exceptions that led to it, each as `Type: message`.
    address: str | None = None  # The URL that was being downloaded, without credentials.
    python: str | None = None  # The interpreter's path. It is None if the exception was parsed from stderr.
    installer: str | None = None  # The command that installs a package for that interpreter.
    size: str = ""  # The size of the tensor in the collective that raised it, as in "4 x float".
    files: tuple[InputFile, ...] = ()  # The files that the failing call was given.
    settings: tuple[str, ...] = ()  # What the rank had already set, so that no hint recommends it.


class HandledException(NamedTuple):
    """An exception that a rank is still handling."""

    error: Error
    is_caught: bool = False  # True in an `except` block, which may recover. False in `finally` or `__exit__`.


class OomKill(NamedTuple):
    """The state of memory when the kernel had just killed a process for lack of it."""

    scope: Literal["cgroup", "host"]
    limit: int
    peak: int | None


class Worker(NamedTuple):
    """A process that a rank started. It has died if it has a status or an error."""

    pid: int
    name: str
    frames: tuple[Frame, ...] = ()  # Where it is, or where it crashed.
    state: str = "S"  # The process state, as `ps` shows it.
    status: int | None = None
    error: Error | None = None
    memory: OomKill | None = None
    age: float = 0.0  # Seconds since it died.


class PendingRendezvous(NamedTuple):
    """The arguments of a rank that is inside `init_process_group`."""

    address: str
    port: str
    rank: int
    size: int
    given_port: str = ""  # The MASTER_PORT that the launcher set.
    is_unserved: bool = False  # It expects the launcher to serve a TCPStore on this port, and nothing does.


class BuildLock(NamedTuple):
    """The lock file of a torch C++ extension that a rank waits for, and its age in seconds."""

    path: str
    age: float


class Collective(NamedTuple):
    """One entry of torch's flight recorder."""

    number: int  # Its sequence number in its process group, from 1.
    name: str
    size: str = ""  # As in "4 x float". It is set only where every rank must pass the same size.
    unfinished: bool = False
    on_device: bool = False  # It runs on a GPU, as under NCCL.
    started: bool = False  # The GPU has begun it. Only TORCH_NCCL_ENABLE_TIMING=1 shows that.
    at: int = 0  # When it was called, in nanoseconds by its host's clock.


class Transfer(NamedTuple):
    """An unfinished `send` or `recv` on a GPU."""

    name: str
    peer: int  # The global rank at the other end.
    at: int = 0


class CallSite(NamedTuple):
    """A place from which a rank has called a collective."""

    name: str  # The collective's name.
    frames: tuple[Frame, ...] = ()  # The innermost few frames outside torch.


class ProcessGroup(NamedTuple):
    """A process group, as one rank knows it."""

    name: str
    ranks: tuple[int, ...] = ()  # Empty for a group of all ranks.
    recent: tuple[Collective, ...] = ()  # The oldest comes first.
    stride: int = 0  # Set if the ranks are evenly spaced. `ranks` then holds only the first and the last.
    sites: tuple[CallSite, ...] = ()
    history: tuple[int, ...] = ()  # An index into `sites` for each collective, up to the last one of `recent`.
    transfers: tuple[Transfer, ...] = ()  # The oldest comes first.
    is_numbered: bool = True  # False if its sequence numbers cannot be compared between ranks. `recent` is then empty.


@message
class Stack(NamedTuple):
    """Where one rank is, with everything else that may explain why it is not making progress."""

    rank: int
    frames: tuple[Frame, ...]
    joining: bool = False  # It waits in `init_process_group` for every rank of the job.
    groups: tuple[ProcessGroup, ...] = ()
    stage: Literal["starting", "running", "exiting", "exited"] = "running"
    state: str = "S"  # The process state, as `ps` shows it.
    busy: bool = False  # It is using the CPU or a GPU.
    silent: bool = False  # Its hook did not answer.
    age: float | None = None  # Set if `frames` is only its last known position: the seconds since then.
    alone: bool = False  # It has no other thread that might call a collective.
    gave_up: bool = False  # torch's timeout has expired, and `frames` shows where.
    step: int | None = None
    metrics: dict[str, str] = {}  # noqa: RUF012
    metrics_step: int | None = None  # The step of `metrics`, which are not read at every step.
    blocked: bool = False  # Its innermost call is known to return only when a collective completes.
    may_time_out: bool = False  # The script has set a timeout of its own, and may catch the error.
    saving: bool = False  # The names of its functions suggest that it is saving a checkpoint.
    writing: tuple[str, ...] = ()  # The files that it has open for writing.
    handling: HandledException | None = None
    rendezvous: PendingRendezvous | None = None
    lock: BuildLock | None = None
    workers: tuple[Worker, ...] = ()
    unseen: str = ""  # The name of a process of this rank that may be training, and that has no hook.
    unread: str = ""  # Why the flight recorder of one of its backends cannot be read.
    on_device: bool = False  # It may be waiting for other ranks on a GPU, in a way that `groups` cannot show.
