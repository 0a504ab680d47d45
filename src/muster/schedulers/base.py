"""The `Scheduler` protocol, and the records that pass through it.

A scheduler is used at three times. `submit` runs on the user's machine, and hands the scheduler the same `muster`
command. `detect` runs when a command starts on the scheduler's hosts, and says which hosts the job has. `status`,
`cancel`, `exec_on` and `clean` serve commands such as `muster why` and `muster stop` afterwards. They are called only
for a run that holds an `events.Submitted` with the scheduler's name, which `runs.writer.note_submitted` records at
submission, and `SchedulerHooks.submission` inside an allocation that the user made.

Every launch imports each scheduler's `__init__.py`, so that file must import its other modules only when they are used.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

from muster.coordinator.scheduler_hooks import SchedulerHooks
from muster.job.model import Job
from muster.job.options import Notices, Options
from muster.job.plan import Host, Master, Rendezvous

if TYPE_CHECKING:
    from muster.runs.reader import Run
    from muster.runs.status import SchedulerStatus
    from muster.tasks.parse import Task

# The environment variables with which a submission marks the command that it generates.
SUBMITTED = "MUSTER_SUBMITTED"  # The scheduler's name.
RUN = "MUSTER_RUN"  # The run that the submission has made for the job.
WORKDIR = "MUSTER_WORKDIR"  # The copy that --sync has made of a task's workdir.

_RENDEZVOUS_PORTS = range(20000, 29000)  # These lie below the kernel's ephemeral ports, and below torchrun's.


class Flag(NamedTuple):
    """A command-line flag of a scheduler. Its value arrives in `Options.scheduler_flags`.

    Several schedulers may have a flag such as --time, if they give it the same `kind`, `default` and `needs_on`.
    """

    name: str
    help: str
    metavar: str = ""
    # A flag of the kind "options" may be repeated, and its value may itself begin with a dash.
    kind: Literal["text", "count", "seconds", "switch", "options"] = "text"
    default: int | None = None
    needs_on: bool = True  # False for a flag that also applies inside an allocation that the user made.

    @property
    def option(self) -> str:
        """The key of its value."""
        return self.name.removeprefix("--").replace("-", "_")


class Submission(NamedTuple):
    """A job that is to be handed to a scheduler."""

    job: Job
    options: Options
    min_hosts: int  # Neither this nor `max_hosts` counts the spares.
    max_hosts: int
    task: "Task | None"
    notices: Notices
    # Runs a function in the background for --detach. The function calls its argument with the run's name once the job
    # has started, and returns an exit code.
    in_background: Callable[[Callable[[Callable[[str], None]], int]], int]
    # Records the command and the code in the directories of the runs that the scheduler has made.
    record: Callable[[Sequence[str]], None]


class Detection(NamedTuple):
    """What `Scheduler.detect` is told of the command that is starting."""

    options: Options
    notices: Notices
    submitted_to: str  # The scheduler to which Muster submitted this command, or the command around it.
    run: str | None  # The run that the submission made.
    wants_hosts: bool  # The command names no hosts itself, and is to run on those of the allocation.
    joins_copies: bool  # If the scheduler started the command several times, the copies are to form one job.


class Allocation(NamedTuple):
    """The scheduler's job inside which this command runs. The defaults are for a command outside any."""

    scheduler: str = ""
    name: str = ""  # For messages, as in "Slurm job 12".
    more_hosts_hint: str = ""  # How to ask for {count} hosts.

    # Either the hooks' engine reaches the allocation's hosts from here...
    hosts: tuple[Host, ...] = ()
    host_variables: Mapping[str, str] = {}  # Each host gets these, with its {index} and the {count} filled in.
    # ...or the scheduler has started this command on each host, and the copies meet in a rendezvous.
    master: Master | None = None
    rendezvous: Rendezvous | None = None

    ranks_per_host: int | None = None
    rank_aliases: Mapping[str, str] = {}  # The scheduler's names for RANK and LOCAL_RANK, if ranks replace its tasks.
    shares_screen: bool = False
    hooks: SchedulerHooks | None = None

    def with_rendezvous(self, first_host: str, key: str, count: int, node_rank: int) -> "Allocation":
        """Add a rendezvous on a port that every host derives from `key`, which must be unique to the job."""
        import zlib

        port = _RENDEZVOUS_PORTS[zlib.crc32(key.encode()) % len(_RENDEZVOUS_PORTS)]
        return self._replace(master=Master(first_host, port, key), rendezvous=Rendezvous(count, count, port, node_rank))


class Scheduler(Protocol):
    """A system that provides hosts, such as Slurm."""

    title: str  # Its name in messages.
    flags: tuple[Flag, ...]
    reads_task_files: bool  # It honours the keys of a task file that Muster itself ignores, such as `resources`.
    # The hosts keep the run, which `status` copies. Without --sync they also have the script, and the user need not.
    has_own_disk: bool

    def submit(self, submission: Submission) -> int:
        """Submit the job, follow it unless --detach or --dry-run was given, and return the command's exit code."""

    def detect(self, detection: Detection) -> Allocation | None:
        """Return the allocation in which this process runs, going by its environment variables, or None."""

    def status(self, run: "Run") -> "SchedulerStatus":
        """Ask about a run whose coordinator cannot answer. If the hosts keep the run, bring `run` up to date too."""

    def cancel(self, run: "Run") -> bool:
        """Cancel a job that has no coordinator to ask. Return False if the coordinator should be asked instead."""

    def exec_on(self, run: "Run", arguments: list[str], *, interactive: bool = False) -> int | None:
        """Run `muster ARGUMENTS` on the host of the run's coordinator. Return its exit code, or None to run it here.

        An `interactive` command gets this process's stdin or terminal, and its output is shown as it comes.
        """

    def clean(self, run: "Run") -> None:
        """Remove what the scheduler still keeps of a run that has ended, and is about to be deleted."""
