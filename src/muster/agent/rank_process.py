"""One rank as its agent sees it: its process, command line, output and progress page."""

import os
import time
from typing import TYPE_CHECKING, Any, NamedTuple

from muster.agent.connection import Uplink
from muster.agent.host_setup import HostSetup
from muster.agent.monitor.progress_page import ProgressPage
from muster.agent.output.capture import OutputPipe, ReadThrottle
from muster.agent.output.forward import OutputForwarder
from muster.job.model import STDERR, STDOUT
from muster.job.plan import Placement
from muster.job.ranks import output_route, rank_command, rank_variables, script_arguments
from muster.protocol.events import NestedJob
from muster.rank.ipc import with_hook
from muster.rank.takeover import env_vars
from muster.system import processes
from muster.system.event_loop import Loop

if TYPE_CHECKING:
    from muster.takeover.nested_jobs import NestedJobMonitor


class Progress(NamedTuple):
    """What a rank has written to its progress page. `RankStatus` and `Exited` describe the fields."""

    step: int | None
    metrics: dict[str, str]
    total: int | None
    is_counted: bool
    listens: bool
    trainer_saves: bool
    told: bool = False
    told_trainer: bool = False

    @classmethod
    def of(cls, page: ProgressPage) -> "Progress":
        """Read the current values from a progress page."""
        return cls(
            step=page.step,
            metrics=page.metrics,
            total=page.total,
            is_counted=page.is_counted,
            listens=page.calls > 0,
            trainer_saves=page.trainer_calls > 0,
            told=page.should_stop_returned_true or page.is_trainer_stopping,
            told_trainer=page.is_trainer_stopping,
        )


class Rank:
    """One rank of an attempt. For a task or a `muster exec` command, this is the shell or command that Muster runs."""

    def __init__(
        self,
        loop: Loop,
        uplink: Uplink,
        setup: HostSetup,
        place: Placement,
        local_rank: int,
        folder: str | None,
        hook_address: str,
        throttle: ReadThrottle | None,
    ) -> None:
        job = setup.job
        self.number = place.first_rank + local_rank
        self.pid: int | None = None  # None before the process starts, and after it exits
        self.has_started = False
        self.page = ProgressPage(setup.snapshots_key)
        self.signalled = False  # it has been sent a stop signal, or is about to be
        self.out_of_grace = False  # it was killed because the shutdown timeout ran out
        self.dying = False  # an uncaught exception is ending it
        self.went_on = False  # behind a wrapper, another Python has started since the last exception
        self.forwarders: dict[int, OutputForwarder] = {}
        self.pipes: dict[int, OutputPipe] = {}
        self._argv = rank_command(job, local_rank)
        self._args = script_arguments(job, local_rank)
        self._env = rank_variables(job, setup.share, place, local_rank, folder)
        self.task = setup.task
        self.launched: NestedJobMonitor | None = None
        if self.task:
            from muster.takeover import nested_jobs

            self._argv, self._env = self.task.begin(place), {}
            self.launched = nested_jobs.NestedJobMonitor(loop, uplink, self.task.folder)
        self._cpus = setup.cpus[local_rank]
        # A command, or the only rank of `muster run`, may start ranks of its own.
        may_start_ranks = job.supervision.defers_to_launches or (
            job.conventions.script_may_launch and place.world_size == 1
        )
        self.own_ranks_address = f"muster-ranks-{os.urandom(8).hex()}" if may_start_ranks else ""
        self.own_progress: Progress | None = None  # of the ranks that this process started itself
        if job.conventions.script_may_launch and job.program.kind == "executable" and self.number:
            self._env[env_vars.WRAPPER] = job.program.target
        self._hook = f"{hook_address}:{local_rank}:{job.grace(failed=True)}:{place.attempt}:{self.page.path}"
        self._hook += f":{self.own_ranks_address}:{'y' if job.conventions.script_may_launch else ''}"
        # Progress bars depend on the order of writes to stdout and stderr, which two pseudo-terminals would lose. So
        # one serves both streams.
        is_merged = all(setup.terminal_for(local_rank, stream) for stream in (STDOUT, STDERR))
        stamp, host = setup.folders.stamp, os.uname().nodename
        for stream in (STDOUT, STDERR):
            route = output_route(job, self.number, local_rank, stream, folder, stamp, host)
            self.forwarders[stream] = OutputForwarder(loop, uplink, self.number, stream, route, is_merged=is_merged)
            # A command has no hook to report its exceptions.
            self.forwarders[stream].holds_tracebacks = not job.supervision.defers_to_launches
            if stream == STDERR or not is_merged:
                self.pipes[stream] = OutputPipe(loop, uplink, setup.terminal_for(local_rank, stream), throttle)
                self.pipes[stream].forward_to(self.forwarders[stream])
        self._fds = {stream: self.pipes.get(stream, self.pipes[STDERR]).writing for stream in (STDOUT, STDERR)}

    def add_arguments(self, *arguments: str) -> None:
        """Append arguments to the command line of a rank that has not started yet."""
        self._argv += arguments
        self._args += arguments

    def fork_spec(self, changes: dict[str, str]) -> dict[str, Any]:
        """Return what the warm parent needs to fork this rank. `changes` are to the warm parent's environment."""
        spec = {"argv": self._argv, "args": self._args, "env": changes | self._env, "cpus": self._cpus}
        return {**spec, "hook": self._hook, "fds": list(self._fds.values())}

    def spawn(self, env: dict[str, str]) -> None:
        """Start the rank cold, as a new process."""
        if not self.task:
            env = with_hook(env | self._env, "rank", self._hook)
        elif self.own_ranks_address:
            env = self.task.with_interception(env) | {env_vars.OWN_RANKS: self.own_ranks_address}
        else:
            env = self.task.with_interception(env)
        self.started(processes.spawn(self._argv, env, self._fds, self._cpus))

    def started(self, pid: int | None) -> None:
        """Record the rank's pid, and close the agent's copies of its stdout and stderr."""
        self.pid, self.has_started = pid, True
        if pid:
            self.page.note_rank_pid(pid)
        for fd in set(self._fds.values()):
            os.close(fd)
        self._fds.clear()

    @property
    def nested_job(self) -> NestedJob | None:
        """The nested job that a task or command has launched. Its step and metrics count as this rank's."""
        return self.launched.job if self.launched else None

    @property
    def progress(self) -> Progress:
        """The progress of the ranks that this process launched or started, if there are any, and otherwise its own."""
        if (inner := self.nested_job) and (inner.live or not self.own_progress):
            return Progress(
                inner.step, inner.metrics, inner.total, inner.is_counted, inner.listens, inner.trainer_saves
            )
        return self.own_progress or Progress.of(self.page)

    def refresh_nested_job(self) -> None:
        """Read the nested job's latest report."""
        if self.launched:
            self.launched.review()

    @property
    def tail_is_old(self) -> bool:
        """Whether the rank kept working after it last wrote to stderr, so that text is unlikely to explain an exit."""
        last_stderr = self.forwarders[STDERR].written_at
        return self.forwarders[STDOUT].written_at > last_stderr + 0.5 or time.monotonic() > last_stderr + 10

    def drain(self) -> None:
        """Read the output that the rank has written so far."""
        for pipe in self.pipes.values():
            pipe.drain()

    def close(self) -> None:
        """Forward the remaining output, and release the pipes and the progress page."""
        self.started(None)
        self.refresh_nested_job()  # the nested job may have outlived the script in order to save a checkpoint
        self.page.close()
        self.drain()
        for pipe in self.pipes.values():
            pipe.close()
        # stderr goes first, because with one terminal its forwarder may still hold text to pass on as stdout.
        for stream in (STDERR, STDOUT):
            self.forwarders[stream].close()
