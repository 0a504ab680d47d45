"""The signals and `muster stop` requests that a job has received, and which host each one reached."""

import signal
from typing import NamedTuple

from muster import formatting
from muster.diagnosis.verdict import Outcome
from muster.protocol.events import Interrupted
from muster.protocol.verdict import Cause, Kind

REPEAT_INTERVAL = 0.2  # Wrappers such as `uv run` pass on a Ctrl-C that Muster has also received itself.
ECHO_INTERVAL = 2.0  # A scheduler's signal reaches the coordinator through every process that it was sent to.


class Received(NamedTuple):
    """A request to stop or to save, and when it came."""

    event: Interrupted
    at: float


class StopSignals:
    """A record of the requests. `transitions.Goal` says what follows from them."""

    def __init__(self) -> None:
        self.first_stop: Received | None = None
        self.last_sigusr1: Received | None = None  # It makes `should_stop()` true in all later attempts too.
        self.leaving: dict[int, Received] = {}  # The job is to go on without these hosts, which were signalled.
        self._stops_by_host: dict[int | None, Interrupted] = {}

    def add_stop(self, host: int | None, event: Interrupted, now: float) -> None:
        """Note a request to stop the whole job. `host` is None if it reached the coordinator itself."""
        self.first_stop = self.first_stop or Received(event, now)
        self._stops_by_host.setdefault(host, event)

    @property
    def only_host_signalled(self) -> tuple[int, int] | None:
        """The host and the signal, if every request to stop was a signal that reached one host."""
        if len(self._stops_by_host) != 1:
            return None
        ((host, event),) = self._stops_by_host.items()
        return (host, event.signal) if host is not None and event.by == "signal" else None


def signalled_host(name: str, ranks: range, number: int) -> Outcome:
    """Return the outcome of a host that received a signal."""
    text = f"{name} received {formatting.signal_name(number)}"
    kind: Kind = "preempted" if number in (signal.SIGTERM, signal.SIGUSR1) else "interrupted"
    return Outcome(Cause(kind, text, text, tuple(ranks), (name,), source="request"), 128 + number)
