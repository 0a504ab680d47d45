"""Finding a run and reading it back."""

import contextlib
import glob
import json
import math
import os
import re
import socket
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from muster import formatting
from muster.display import messages
from muster.errors import MusterError, UsageError
from muster.job.environment import TASK_RUN
from muster.job.model import STDERR, STDOUT
from muster.protocol import codec, control_socket, events
from muster.protocol.verdict import Cause, FailedAttempt, Verdict
from muster.runs import layout
from muster.system import network

if TYPE_CHECKING:
    from muster.runs.queued import SlurmJob

_HEARTBEAT_PATIENCE = 60.0  # covers a network disk's cache, and some difference between hosts' clocks
_SILENT = 3 * layout.HEARTBEAT


def run_names() -> list[str]:
    """The newest first."""
    home, created = layout.runs_folder(), {}
    with contextlib.suppress(OSError):
        for run in os.listdir(home):
            with contextlib.suppress(OSError):
                created[run] = os.stat(os.path.join(home, run, layout.CREATED)).st_mtime_ns
    return sorted(created, key=lambda run: (created[run], len(run), run), reverse=True)


def find_run(name: str | None, *, prefer_live: bool = False, to_ask: bool = False) -> "Run":
    """By its full name or its folder, else the newest with that `--name` or script; without a name, the newest.

    Unless it was named in full, a part of a job stands for the whole. `to_ask` keeps a part that answers from here.
    """
    home = layout.runs_folder()
    for folder in [os.path.join(home, name), name] if name else []:
        if os.path.isfile(os.path.join(folder, layout.CREATED)):
            return Run(folder)
    runs = run_names()
    if not runs:
        raise UsageError(f"there are no runs in {home}", hint="start one with `muster run`, or set MUSTER_HOME")
    pattern = rf"\d{{4}}-\d{{4}}-{re.escape(layout.safe_name(name))}(\+\d+)?" if name else ".*"
    if found := [os.path.join(home, run) for run in runs if re.fullmatch(pattern, run)]:
        live = (Run(run) for run in found if prefer_live and might_be_live(run))
        run = next(filter(Run.is_alive, live), None) or Run(found[0])
        # Inside a command or a task, a script means the job that it has just launched.
        steps = [Run.leader] if TASK_RUN in os.environ else [Run.leader, Run.command if name else Run.task]
        for step in steps:
            if (whole := step(run)) and not (to_ask and run.is_here and not whole.is_here):
                run = whole
        return run
    raise UsageError(f"no run is named {name!r} in {home}", evidence=f"the newest are: {formatting.listing(runs)}")


def live_jobs() -> "list[Run]":
    """The newest first. Of a job's several runs, only the one that stands for the whole or that answers from here."""
    found: dict[str, Run] = {}
    for name in run_names():
        with contextlib.suppress(MusterError):
            if might_be_live(folder := os.path.join(layout.runs_folder(), name)) and (run := Run(folder)).is_alive():
                whole = run.leader() or run
                whole = whole.task() or whole
                if whole.name not in found or not found[whole.name].is_here:
                    found[whole.name] = run if run.is_here and not whole.is_here else whole
    return list(found.values())


def might_be_live(folder: str) -> bool:
    """A cheap test that passes over most runs that have ended."""
    return any(os.path.exists(os.path.join(folder, sign)) for sign in (layout.ALIVE, layout.QUEUED))


def read_queued(folder: str) -> events.Submitted | None:
    with contextlib.suppress(OSError, codec.Malformed), open(os.path.join(folder, layout.QUEUED), "rb") as file:
        if isinstance(queued := codec.decode(file.read(1 << 16)), events.Submitted):
            return queued
    return None


def unexplained_end(run: str, attempts: int, seconds: float, text: str) -> Verdict:
    return Verdict(run, "failed", 1, attempts, seconds, Cause("unknown", text, text))


class OwnGroup(NamedTuple):
    """A process group whose ranks a script, srun or mpirun started."""

    number: int
    size: int
    seen: set[int]
    live: set[int]


class Run:
    """As it was when it was read. `refresh` takes in what has happened since."""

    def __init__(self, folder: str) -> None:
        self.folder = os.path.abspath(folder)
        self.name = os.path.basename(self.folder)
        self.queued: events.Submitted | None = None
        self.verdicts: list[Verdict] = []  # one for each time that it left Slurm's queue and ended
        self.openings = 0
        self.stall: events.Stalled | None = None  # unless the job has moved since
        self.straggling: events.Straggling | None = None
        self.exits: dict[int, events.Exited] = {}  # in the last attempt
        self.news: list[tuple[int, events.Announcement]] = []  # each with its attempt
        self.joined: list[events.Joined] = []
        self._inner: dict[int | None, events.NestedJob] = {}
        self.own_groups: dict[int, OwnGroup] = {}  # in the last attempt
        self._launched_last = False  # a launch came after the last of those groups
        self.setbacks: dict[int, FailedAttempt] = {}
        self.planned_at = 0.0  # when the last attempt began
        self._offset = 0
        self.opened: events.RunOpened | None = None
        self.plans: dict[int, events.Planned] = {}
        self.recorded: Verdict | None = None
        self.began = self.last = 0.0
        with contextlib.suppress(OSError):
            self.began = self.last = os.stat(os.path.join(folder, layout.CREATED)).st_mtime
        self.refresh()

    @property
    def program(self) -> str:
        return self.opened.program if self.opened else self.queued.program if self.queued else ""

    @property
    def plan(self) -> events.Planned | None:
        """The last attempt's."""
        return next(reversed(self.plans.values()), None)

    @property
    def is_command(self) -> bool:
        return self.opened is not None and self.opened.is_command

    @property
    def hosts(self) -> tuple[events.PlannedHost, ...]:
        """Where the ranks are. A command's are those of its latest launch or process group."""
        if self.is_command and self._launched_last:
            return self._inner[0].hosts
        if self.plan and self.own_groups:
            return (self.plan.hosts[0]._replace(ranks=self.own_groups[max(self.own_groups)].size),)
        return self.plan.hosts if self.plan else ()

    @property
    def inner(self) -> events.NestedJob | None:
        """The job that this task is now running. Of several, one that is stalled."""
        live = (job for job in self._inner.values() if job.live)
        return max(live, key=lambda job: job.stall is not None, default=None)

    # One job may have several runs. These give the others, where their hosts share this folder.

    def leader(self) -> "Run | None":
        leader = self._sibling(self.plan.leader) if self.plan else None
        return leader if leader and any(joined.run == self.name for joined in leader.joined) else None

    def followers(self) -> "list[Run]":
        found = (self._sibling(name) for name in dict.fromkeys(joined.run for joined in self.joined))
        return [run for run in found if run and run.plan and run.plan.leader == self.name]

    def task(self) -> "Run | None":
        return self._sibling(self.opened.task) if self.opened else None

    def command(self) -> "Run | None":
        """Return the run of the command that launched this job, which stands for it."""
        parent = self.task()
        return parent if parent and parent.is_command else None

    def last_launch(self) -> "Run | None":
        """Return the run of this command's launch that failed, else that of its latest launch."""
        failed = self.exits[0].inner if 0 in self.exits else None
        launch = failed or self._inner.get(0)
        return self._sibling(launch.run) if launch and self.is_command else None

    def launched(self) -> "Run | None":
        run = self._sibling(self.inner.run) if self.inner else None
        return run if run and run.opened and self.inner and run.opened.endpoint == self.inner.endpoint else None

    def _sibling(self, name: str) -> "Run | None":
        folder = os.path.join(os.path.dirname(self.folder), name)
        is_other = name not in ("", self.name) and "/" not in name
        return Run(folder) if is_other and os.path.isfile(os.path.join(folder, layout.CREATED)) else None

    @property
    def in_slurm(self) -> "SlurmJob | None":
        """Asks Slurm afresh."""
        if not self.queued or self.queued.engine != "slurm":
            return None
        from muster.runs.queued import SlurmJob

        return SlurmJob(self.queued, self.openings)

    def entries(self) -> Iterator[events.Entry]:
        return (entry for entry, _ in self._entries_from(0))

    def _entries_from(self, offset: int) -> Iterator[tuple[events.Entry, int]]:
        try:
            with open(os.path.join(self.folder, layout.EVENTS), "rb") as log:
                log.seek(offset)
                for line in log:
                    offset += len(line)
                    if b'"format"' in line:
                        self._check_format(line)
                    with contextlib.suppress(codec.Malformed):  # cut short by a kill, or from a later version
                        if isinstance(entry := codec.decode(line), events.Entry):
                            yield entry, offset
        except FileNotFoundError:
            return
        except OSError as error:
            raise MusterError(f"cannot read the run in {self.folder}: {error.strerror}") from None

    def _check_format(self, line: bytes) -> None:
        with contextlib.suppress(ValueError, TypeError, KeyError):
            if (number := json.loads(line)["format"]) > layout.FORMAT:
                raise MusterError(
                    f"the run {self.name} has format {number}, and this Muster reads up to {layout.FORMAT}",
                    hint="upgrade Muster",
                )

    def is_alive(self) -> bool:
        return self.verdict().status == "running"

    def is_held(self) -> bool:
        """A coordinator keeps it past the verdict, until the hosts are clean: a container takes a while to go."""
        return os.path.exists(os.path.join(self.folder, layout.ALIVE)) and self.silence() <= _SILENT

    def state(self, verdict: Verdict) -> str:
        """The verdict's status, told more finely for a job that has not ended."""
        if verdict.status != "running":
            return "unknown" if verdict.exit_code is None else verdict.status
        if verdict.waiting or self.recorded or not self.opened:
            return "queued"
        if self.silence() > _SILENT:  # seen from another machine, it may have died just now
            return "silent"
        return "stalled" if self.stall else "running"

    @property
    def is_on_a_cloud(self) -> bool:
        return self.queued is not None and self.queued.engine == "sky"

    @property
    def is_here(self) -> bool:
        return self.opened is not None and self.opened.machine == network.machine_id()

    def silence(self) -> float:
        """For how long its coordinator has given no sign of life. On its own machine, that is none or for ever."""
        if self.opened and self.is_here:
            with (
                control_socket.connect(self.opened.endpoint, self.opened.pid) or contextlib.nullcontext() as connection
            ):
                return 0.0 if connection else math.inf
        try:
            return time.time() - os.stat(os.path.join(self.folder, layout.ALIVE)).st_mtime
        except OSError:
            return math.inf

    def connect(self, command: str) -> socket.socket:
        """To the coordinator of a live run."""
        if connection := self.opened and control_socket.connect(self.opened.endpoint, self.opened.pid):
            return connection
        where = self.opened.node if self.opened and self.opened.node else "another machine"
        raise MusterError(f"{self.name} was started on {where}", hint=f"run `muster {command}` there")

    def verdict(self) -> Verdict:
        if self.recorded and not self.recorded.requeued:
            return self.recorded
        beating = not self.recorded and self.silence() < _HEARTBEAT_PATIENCE
        slurm = None if beating and self.is_here else self.in_slurm
        if not (slurm.is_alive(beating=beating, requeued=bool(self.recorded)) if slurm else beating):
            self.refresh()  # it may have ended just now
            return self._ending(slurm)
        waiting = slurm.waiting if slurm else None
        stall = messages.stall(self.stall) if self.stall and not (waiting or self.recorded) else None
        verdict = Verdict(self.name, "running", None, max([1, *self.plans]), time.time() - self.began, stall)
        if self.is_command and (launch := self._inner.get(0)):
            return verdict._replace(attempts=launch.attempts, earlier=launch.earlier, waiting=waiting)
        return verdict._replace(earlier=tuple(self.setbacks.values()), waiting=waiting)

    def _ending(self, slurm: "SlurmJob | None") -> Verdict:
        if self.recorded and not self.recorded.requeued:
            return self.recorded
        text = "the run holds no verdict: its coordinator was killed, its host went down, or its disk stopped working"
        if is_unknown := not self.is_on_a_cloud and not self._shows_failure():
            text = "the run holds no verdict, which may be only because its disk was full or could not be written"
        if self.queued and self.is_on_a_cloud:
            text = f"Muster stopped following it, and it may be running still: see `sky queue {self.queued.id}`"
        verdict = unexplained_end(self.name, max([1, *self.plans]), self.last - self.began, text)
        verdict = verdict._replace(status="stopped") if self.is_on_a_cloud else verdict
        verdict = verdict._replace(status="stopped", exit_code=None) if is_unknown else verdict
        verdict = verdict._replace(earlier=tuple(self.setbacks.values()))
        return slurm.explain(verdict, requeued=bool(self.recorded)) if slurm else verdict

    def _shows_failure(self) -> bool:
        """Whether a coordinator that could write was cut off while ranks ran, or a rank is known to have failed."""
        if not self.opened or os.path.exists(layout.unrecorded_mark(self.opened.endpoint)):
            return False
        size = sum(host.ranks for host in self.plan.hosts) if self.plan else 0
        if 0 < size == sum(exited.status == 0 for exited in self.exits.values()):
            return False
        with contextlib.suppress(OSError):  # its reserve is given up for the verdict
            return os.path.getsize(os.path.join(self.folder, layout.ALIVE)) > 0
        is_last = self.plan is not None and self.plan.attempt not in self.setbacks
        return is_last and any(exited.status and not exited.signalled for exited in self.exits.values())

    def logged_ranks(self) -> dict[int, int]:
        """How many ranks each attempt had. The logs can outlast the events that say so, as on a disk that filled."""
        sizes = {attempt: sum(host.ranks for host in plan.hosts) for attempt, plan in self.plans.items()}
        for attempt, rank, _ in self.logs():
            sizes[attempt] = max(sizes.get(attempt, 0), rank + 1)
        return dict(sorted(sizes.items()))

    def logs(self) -> list[tuple[int, int, int]]:
        """The attempt, rank and stream of each."""
        paths = glob.glob("attempt-*/rank-*", root_dir=self.folder)
        found = filter(None, (re.fullmatch(r"attempt-(\d+)/rank-(\d+)\.(stdout|stderr)", path) for path in paths))
        return sorted((int(each[1]), int(each[2]), STDOUT if each[3] == "stdout" else STDERR) for each in found)

    def refresh(self) -> None:
        self.queued = self.queued or read_queued(self.folder)
        for (at, host, event), self._offset in self._entries_from(self._offset):  # noqa: B020
            self.last = at
            if host is None and isinstance(event, events.Announcement):
                self.news.append((self.plan.attempt if self.plan else 1, event))
            match event:
                case events.RunOpened():
                    self.began = self.began if self.opened else at
                    self.opened, self.recorded, self.openings = event, None, self.openings + 1
                case events.Planned(attempt):
                    self.planned_at = at if attempt else self.planned_at
                    self.plans.pop(attempt, None)  # a setup runs again after a requeue
                    self.plans[attempt], self.exits, self.stall, self.straggling = event, {}, None, None
                    self.own_groups = {}
                    self._inner = {host: job._replace(live=False) for host, job in self._inner.items()}
                case events.NestedJob():
                    self._inner[host] = event
                    self._launched_last = host == 0
                case events.GroupJoined(number, rank, size):
                    group = self.own_groups.setdefault(number, OwnGroup(number, size, set(), set()))
                    group.seen.add(rank)
                    group.live.add(rank)
                    self._launched_last = False
                case events.GroupLeft(number, exited) if number in self.own_groups:
                    self.own_groups[number].live.discard(exited.rank)
                case events.Joined():
                    self.joined.append(event)
                case events.Exited(rank):
                    self.exits[rank] = event
                case events.Stalled():
                    self.stall = event
                case events.StallEnded():
                    self.stall = None
                case events.Straggling():
                    self.straggling = event
                case FailedAttempt(attempt):
                    self.setbacks[attempt] = event
                case Verdict():
                    self.recorded = event
                    self.verdicts.append(event)
                    self.setbacks |= {each.attempt: each for each in event.earlier}
