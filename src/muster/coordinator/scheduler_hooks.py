"""What the coordinator needs from the scheduler in whose allocation it runs. The coordinator is given these hooks."""

import socket
from collections.abc import Callable
from typing import NamedTuple

from muster.coordinator.state.restarts import RunHistory
from muster.engines import Engine
from muster.job.plan import Plan
from muster.protocol import events
from muster.protocol.verdict import Verdict
from muster.system.event_loop import Loop


class Reopened(NamedTuple):
    """A run that exists already, because the job was submitted or has been requeued."""

    run: str
    history: RunHistory
    restarts_left: int


class SchedulerHooks:
    """These defaults are for a job outside any allocation. A scheduler overrides those that it needs."""

    # The scheduler may send SIGTERM to every process just as the job ends, and the --notify command must survive that.
    signals_every_process = False

    def prepare(self, plan: Plan) -> Reopened | None:
        """Do what must precede the coordinator, in the process that the user started. Return the run to continue."""
        return None

    def host_name(self) -> str:
        """Return the name by which the scheduler knows this host."""
        return socket.gethostname()

    def submission(self, plan: Plan) -> events.Submitted | None:
        """Return the scheduler's job, for a run that does not record it yet."""
        return None

    def on_run_opened(self, folder: str) -> None:
        """Take note of the run's directory, in the coordinator's process."""

    def engine(self, loop: Loop, plan: Plan) -> Engine | None:
        """Return the engine that starts agents on the allocation's hosts, or None to use ssh."""
        return None

    def lead(self, loop: Loop, plan: Plan, announce: Callable[[events.Event], object]) -> None:
        """Start watching the allocation. Of the hosts of a rendezvous, only the leader calls this."""

    def on_heartbeat(self, heartbeat: events.Heartbeat) -> None:
        """Take note of the state of one host's ranks."""

    def conclude(self, verdict: Verdict) -> Verdict:
        """Return the verdict with what the scheduler knows of the job's end, and requeue the job if that is right."""
        return verdict
