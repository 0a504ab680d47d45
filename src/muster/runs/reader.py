"""Reading a run from disk. Nothing here starts a program or asks a scheduler."""

import contextlib
import glob
import json
import math
import os
import re
import socket
import time
from collections.abc import Iterator
from typing import NamedTuple

from muster.diagnosis.lasting_warnings import LastingWarnings
from muster.errors import MusterError
from muster.job.model import STDERR, STDOUT
from muster.protocol import codec, control_socket, events
from muster.protocol.debugger import Paused, Resumed
from muster.protocol.verdict import FailedAttempt, Verdict
from muster.runs import layout
from muster.system import network, procfs


def read_submitted(folder: str) -> events.Submitted | None:
    """Read which scheduler holds the run's job, if any does."""
    with contextlib.suppress(OSError, codec.Malformed), open(os.path.join(folder, layout.SUBMITTED), "rb") as file:
        if isinstance(submitted := codec.decode(file.read(1 << 16)), events.Submitted):
            return submitted
    return None


class OwnGroup(NamedTuple):
    """A process group whose ranks a script, srun or mpirun started."""

    number: int
    size: int
    seen: set[int]
    live: set[int]


class _CurrentCoordinator:
    """Tells the entries of a run's latest coordinator from those that an earlier one wrote too late."""

    def __init__(self) -> None:
        self._first_attempt = 0

    def __call__(self, entry: events.Entry) -> bool:
        if isinstance(entry.event, events.RunOpened):
            self._first_attempt = entry.attempt
        return not 0 < entry.attempt < self._first_attempt


class Run:
    """A run as it was when it was read. `refresh` reads what has been recorded since."""

    def __init__(self, folder: str) -> None:
        self.folder = os.path.abspath(folder)
        self.name = os.path.basename(self.folder)
        self.submitted: events.Submitted | None = None
        self.opened: events.RunOpened | None = None
        self.openings = 0  # A requeued job has a new coordinator each time that it starts.
        self.recorded: Verdict | None = None  # The verdict of the latest coordinator.
        self.verdicts: list[Verdict] = []  # The verdicts of all coordinators.
        self.plans: dict[int, events.Planned] = {}
        self.failed_attempts: dict[int, FailedAttempt] = {}
        self.announcements: list[tuple[int, events.Announcement]] = []  # Each comes with its attempt.
        self.warnings = LastingWarnings()  # Those that the verdict is to repeat.
        self.joined: list[events.Joined] = []
        self.began = self.last = 0.0  # The times of the first and the latest event.

        # These describe the latest attempt.
        self.planned_at = 0.0
        self.stall: events.Stalled | None = None
        self.straggling: events.Straggling | None = None
        self.exits: dict[int, events.Exited] = {}
        self.own_groups: dict[int, OwnGroup] = {}

        self._nested_jobs: dict[int | None, events.NestedJob] = {}  # By the host that coordinates each.
        self._paused: dict[int, Paused] = {}
        self._launched_last = False  # A launch came after the last of `own_groups`.
        self._offset = 0
        self._is_current = _CurrentCoordinator()
        with contextlib.suppress(OSError):
            self.began = self.last = os.stat(os.path.join(folder, layout.CREATED)).st_mtime
        self.refresh()

    @property
    def program(self) -> str:
        described = self.opened or self.submitted
        return described.program if described else ""

    @property
    def plan(self) -> events.Planned | None:
        """The plan of the latest attempt."""
        return next(reversed(self.plans.values()), None)

    @property
    def attempts(self) -> int:
        return max([1, *self.plans])

    @property
    def final_verdict(self) -> Verdict | None:
        """The recorded verdict, unless the job is to start again from the scheduler's queue."""
        return self.recorded if self.recorded and not self.recorded.requeued else None

    @property
    def is_command(self) -> bool:
        """Whether this is the run of `muster exec`, which stands for the jobs that the command launches."""
        return self.opened is not None and self.opened.is_command

    @property
    def is_relayed(self) -> bool:
        """Whether the run is copied from a scheduler's log, with one rank for each host. See `relayed.py`."""
        return self.opened is not None and self.submitted is not None and not self.opened.endpoint

    @property
    def is_here(self) -> bool:
        """Whether the process that writes the run was started on this machine."""
        return self.opened is not None and self.opened.machine == network.machine_id()

    @property
    def hosts(self) -> tuple[events.PlannedHost, ...]:
        """The hosts of the ranks. A command has those of its latest launch or process group."""
        if self.is_command and self._launched_last:
            return self._nested_jobs[0].hosts
        if self.plan and self.own_groups:
            return (self.plan.hosts[0]._replace(ranks=self.own_groups[max(self.own_groups)].size),)
        return self.plan.hosts if self.plan else ()

    @property
    def nested_job(self) -> events.NestedJob | None:
        """The job that this task or command is now running. Of several, a paused or stalled one is chosen."""
        live = (job for job in self._nested_jobs.values() if job.live)
        return max(live, key=lambda job: (bool(job.paused), job.stall is not None), default=None)

    @property
    def pauses(self) -> list[Paused]:
        """The ranks that are at a debugger's prompt, in order: those of `nested_job`, or else the run's own."""
        return sorted(self.nested_job.paused if self.nested_job and self.nested_job.paused else self._paused.values())

    @property
    def latest_launch(self) -> events.NestedJob | None:
        """The job that this command launched last, whether or not that job has ended."""
        return self._nested_jobs.get(0) if self.is_command else None

    # One job may have several runs. These methods find the others, if their hosts share MUSTER_HOME.

    def leader(self) -> "Run | None":
        """Return the run of the host that leads this host's rendezvous."""
        leader = self._sibling(self.plan.leader) if self.plan else None
        return leader if leader and any(joined.run == self.name for joined in leader.joined) else None

    def followers(self) -> "list[Run]":
        """Return the runs of the hosts that joined this host's rendezvous."""
        found = (self._sibling(name) for name in dict.fromkeys(joined.run for joined in self.joined))
        return [run for run in found if run and run.plan and run.plan.leader == self.name]

    def task(self) -> "Run | None":
        """Return the run of the task or command that launched this job."""
        return self._sibling(self.opened.task) if self.opened else None

    def command(self) -> "Run | None":
        """Return the run of the command that launched this job, which stands for it."""
        parent = self.task()
        return parent if parent and parent.is_command else None

    def last_launch(self) -> "Run | None":
        """Return the run of this command's launch that failed, or else the run of its latest launch."""
        failed = self.exits[0].inner if 0 in self.exits else None
        launch = failed or self.latest_launch
        return self._sibling(launch.run) if launch and self.is_command else None

    def launched(self) -> "Run | None":
        """Return the run of `nested_job`."""
        job = self.nested_job
        run = self._sibling(job.run) if job else None
        return run if job and run and run.opened and run.opened.endpoint == job.endpoint else None

    def _sibling(self, name: str) -> "Run | None":
        folder = os.path.join(os.path.dirname(self.folder), name)
        is_other = name not in ("", self.name) and "/" not in name
        return Run(folder) if is_other and os.path.isfile(os.path.join(folder, layout.CREATED)) else None

    def silence(self) -> float:
        """Return the seconds since the run's writer last showed that it is alive, or infinity if it is dead."""
        opened = self.opened if self.is_here else None
        if opened and opened.endpoint:
            with control_socket.connect(opened.endpoint, opened.pid) or contextlib.nullcontext() as connection:
                return 0.0 if connection else math.inf
        if opened and not procfs.is_alive(opened.pid):
            return math.inf
        try:
            return time.time() - os.stat(os.path.join(self.folder, layout.ALIVE)).st_mtime
        except OSError:
            return math.inf

    def connect(self, command: str) -> socket.socket:
        """Connect to the coordinator of a live run. `command` is the one to suggest if that is on another machine."""
        if connection := self.opened and control_socket.connect(self.opened.endpoint, self.opened.pid):
            return connection
        where = self.opened.node if self.opened and self.opened.node else "another machine"
        raise MusterError(f"{self.name} was started on {where}", hint=f"run `muster {command}` there")

    def logged_ranks(self) -> dict[int, int]:
        """Return the number of ranks in each attempt. After a disk has filled, only the logs may show an attempt."""
        sizes = {attempt: sum(host.ranks for host in plan.hosts) for attempt, plan in self.plans.items()}
        for attempt, rank, _ in self.logs():
            sizes[attempt] = max(sizes.get(attempt, 0), rank + 1)
        return dict(sorted(sizes.items()))

    def logs(self) -> list[tuple[int, int, int]]:
        """Return the attempt, rank and stream of each log file."""
        paths = glob.glob("attempt-*/rank-*", root_dir=self.folder)
        found = filter(None, (re.fullmatch(r"attempt-(\d+)/rank-(\d+)\.(stdout|stderr)", path) for path in paths))
        return sorted((int(each[1]), int(each[2]), STDOUT if each[3] == "stdout" else STDERR) for each in found)

    def entries(self) -> Iterator[events.Entry]:
        """Yield all recorded events, from the start."""
        is_current = _CurrentCoordinator()
        return (entry for entry, _ in self._entries_from(0) if is_current(entry))

    def refresh(self) -> None:
        """Read the events that have been recorded since the last call."""
        self.submitted = self.submitted or read_submitted(self.folder)
        for entry, offset in self._entries_from(self._offset):
            self._offset = offset
            if not self._is_current(entry):
                continue
            self.last = entry.at
            if entry.host is None and isinstance(entry.event, events.Announcement):
                self.announcements.append((self.plan.attempt if self.plan else 1, entry.event))
            self.warnings.add(entry.event, self.plan.attempt if self.plan else 1)
            self._apply_to_job(entry)
            self._apply_to_attempt(entry)

    def _apply_to_job(self, entry: events.Entry) -> None:
        match event := entry.event:
            case events.RunOpened():
                self.began = self.began if self.opened else entry.at
                self.opened, self.recorded, self.openings = event, None, self.openings + 1
            case events.Planned(attempt):
                self.planned_at = entry.at if attempt else self.planned_at
                self.plans.pop(attempt, None)  # A task's setup runs again after a requeue.
                self.plans[attempt] = event
            case events.Joined():
                self.joined.append(event)
            case FailedAttempt(attempt):
                self.failed_attempts[attempt] = event
            case Verdict():
                self.recorded = event
                self.verdicts.append(event)
                self.failed_attempts |= {each.attempt: each for each in event.earlier}

    def _apply_to_attempt(self, entry: events.Entry) -> None:
        match event := entry.event:
            case events.Planned():
                self.exits, self.own_groups, self.stall, self.straggling = {}, {}, None, None
                self._paused.clear()
                self._nested_jobs = {host: job._replace(live=False) for host, job in self._nested_jobs.items()}
            case events.NestedJob():
                self._nested_jobs[entry.host] = event
                self._launched_last = entry.host == 0
            case events.GroupJoined(number, rank, size):
                group = self.own_groups.setdefault(number, OwnGroup(number, size, set(), set()))
                group.seen.add(rank)
                group.live.add(rank)
                self._launched_last = False
            case events.GroupLeft(number, exited) if number in self.own_groups:
                self.own_groups[number].live.discard(exited.rank)
            case events.Exited(rank):
                self.exits[rank] = event
            case Paused(rank):
                self._paused[rank] = event
            case Resumed(rank):
                self._paused.pop(rank, None)
            case events.Stalled():
                self.stall = event
            case events.StallEnded():
                self.stall = None
            case events.Straggling():
                self.straggling = event

    def _entries_from(self, offset: int) -> Iterator[tuple[events.Entry, int]]:
        try:
            with open(os.path.join(self.folder, layout.EVENTS), "rb") as log:
                log.seek(offset)
                for line in log:
                    offset += len(line)
                    if b'"format"' in line:
                        self._check_format(line)
                    # A malformed line was cut short by a kill, or was written by a later version of Muster.
                    with contextlib.suppress(codec.Malformed):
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
