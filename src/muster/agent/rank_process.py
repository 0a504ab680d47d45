"""One rank, as its agent sees it."""

import os
import time
from typing import TYPE_CHECKING, Any, NamedTuple

from muster.agent.connection import Uplink
from muster.agent.host_setup import Assignment
from muster.agent.monitor.progress_page import Board
from muster.agent.output.capture import Pace, Tap
from muster.agent.output.forward import Sink
from muster.job import plan
from muster.job.model import STDERR, STDOUT
from muster.protocol.events import NestedJob
from muster.rank.ipc import with_hook
from muster.rank.takeover import env_vars
from muster.system import processes
from muster.system.event_loop import Loop

if TYPE_CHECKING:
    from muster.takeover.nested_jobs import Launched


class Progress(NamedTuple):
    """What a script has said through `muster.progress` and `muster.should_stop`."""

    step: int | None
    listens: bool  # it has called should_stop
    told: bool  # should_stop has returned true
    metrics: dict[str, str]

    @classmethod
    def of(cls, board: Board) -> "Progress":
        return cls(board.step, board.calls > 0, board.was_told, board.metrics)


class Rank:
    def __init__(
        self,
        loop: Loop,
        uplink: Uplink,
        assignment: Assignment,
        place: plan.Placement,
        local_rank: int,
        folder: str | None,
        hook_address: str,
        pace: Pace | None,
    ) -> None:
        job = assignment.job
        self.number = place.first_rank + local_rank
        self.pid: int | None = None  # while it lives
        self.has_started = False
        self.board = Board()
        self.signalled = False  # it has been told to stop, or is about to be
        self.out_of_grace = False
        self.dying = False  # an exception has reached the top, so it is on its way out
        self.went_on = False  # behind a wrapper, another Python has started since the last exception
        self.sinks: dict[int, Sink] = {}
        self.taps: dict[int, Tap] = {}
        self._argv = plan.command(job, local_rank)
        self._args = self._argv[len(self._argv) - len(job.program.args) - job.local_rank_argument :]
        self._env = plan.rank_variables(job, assignment.share, place, local_rank, folder)
        self.task = assignment.task
        self.launched: Launched | None = None
        if self.task:
            from muster.takeover import nested_jobs

            self._argv, self._env = self.task.begin(place), {}
            self.launched = nested_jobs.Launched(loop, uplink, self.task.folder)
        self._cpus = assignment.cpus[local_rank]
        # A command, or the only rank of `muster run`, may start ranks of its own.
        may_start_ranks = job.is_command or (job.dialect == "run" and place.world_size == 1)
        self.own_ranks_address = f"muster-ranks-{os.urandom(8).hex()}" if may_start_ranks else ""
        self.own_progress: Progress | None = None
        if job.dialect == "run" and job.program.kind == "executable" and self.number:
            self._env[env_vars.WRAPPER] = job.program.target
        self._hook = f"{hook_address}:{local_rank}:{job.grace(failed=True)}:{place.attempt}:{self.board.path}"
        self._hook += f":{self.own_ranks_address}:{'y' if job.dialect == 'run' else ''}"
        # The order of writes to two terminals is lost, and progress bars depend on it. So one serves both streams.
        is_merged = all(assignment.terminal_for(local_rank, stream) for stream in (STDOUT, STDERR))
        stamp, host = assignment.folders.stamp, os.uname().nodename
        for stream in (STDOUT, STDERR):
            route = plan.route(job, self.number, local_rank, stream, folder, stamp, host)
            self.sinks[stream] = Sink(loop, uplink, self.number, stream, route, is_merged=is_merged)
            self.sinks[stream].holds_tracebacks = not job.is_command  # no hook will report one of the command's
            if stream == STDERR or not is_merged:
                self.taps[stream] = Tap(loop, uplink, assignment.terminal_for(local_rank, stream), pace)
                self.taps[stream].pour_into(self.sinks[stream])
        self._fds = {stream: self.taps.get(stream, self.taps[STDERR]).writing for stream in (STDOUT, STDERR)}

    def fork_spec(self, changes: dict[str, str]) -> dict[str, Any]:
        """What the warm parent needs to become this rank. `changes` are to the variables that it started with."""
        spec = {"argv": self._argv, "args": self._args, "env": changes | self._env, "cpus": self._cpus}
        return {**spec, "hook": self._hook, "fds": list(self._fds.values())}

    def spawn(self, env: dict[str, str]) -> None:
        if not self.task:
            env = with_hook(env | self._env, "rank", self._hook)
        elif self.own_ranks_address:
            env = self.task.intercepting(env) | {env_vars.OWN_RANKS: self.own_ranks_address}
        else:
            env = self.task.intercepting(env)
        self.started(processes.spawn(self._argv, env, self._fds, self._cpus))

    def started(self, pid: int | None) -> None:
        self.pid, self.has_started = pid, True
        for fd in set(self._fds.values()):
            os.close(fd)
        self._fds.clear()

    @property
    def inner(self) -> NestedJob | None:
        """In a task, the job that it launched, whose step and metrics are then this rank's."""
        return self.launched.job if self.launched else None

    @property
    def progress(self) -> Progress:
        """That of the ranks which this process launched or started, if there are any, else its own."""
        if (inner := self.inner) and (inner.live or not self.own_progress):
            return Progress(inner.step, inner.listens, False, inner.metrics)
        return self.own_progress or Progress.of(self.board)

    def review_inner(self) -> None:
        if self.launched:
            self.launched.review()

    @property
    def tail_is_old(self) -> bool:
        """Whether it went on working after its last words on standard error."""
        said = self.sinks[STDERR].written_at
        return self.sinks[STDOUT].written_at > said + 0.5 or time.monotonic() > said + 10

    def drain(self) -> None:
        for tap in self.taps.values():
            tap.drain()

    def close(self) -> None:
        self.started(None)
        self.review_inner()  # it may have outlived the script, in order to save
        self.board.close()
        self.drain()
        for tap in self.taps.values():
            tap.close()
        for stream in (
            STDERR,
            STDOUT,
        ):  # with one terminal, the first may still have something to pass on as the second
            self.sinks[stream].close()
