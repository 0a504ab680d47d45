"""What a cause needs from beyond its attempt's evidence: which host a signal reached, and where the logs are."""

import signal

from muster import formatting
from muster.diagnosis.preflight import Outcome
from muster.diagnosis.rank_outcomes import Ranks
from muster.protocol import events
from muster.protocol.verdict import Cause, Kind


def departure(name: str, ranks: range, number: int) -> Outcome:
    """Of a host that was signalled."""
    text = f"{name} received {formatting.signal_name(number)}"
    kind: Kind = "preempted" if number in (signal.SIGTERM, signal.SIGUSR1) else "interrupted"
    return Outcome(Cause(kind, text, text, tuple(ranks), (name,), source="request"), 128 + number)


def placed(cause: Cause, departed: Cause) -> Cause:
    """A signal that reached just one of several hosts was that host's doing, and the user must know which."""
    if cause.kind not in ("preempted", "interrupted"):
        return cause
    headline = f"preempted: {departed.summary}" if cause.kind == "preempted" else departed.summary
    return cause._replace(headline=headline, summary=departed.summary, ranks=departed.ranks, hosts=departed.hosts)


def with_logs(cause: Cause, ranks: Ranks, run: str, own_runs: dict[int, str] | None) -> Cause:
    """In a joined job, each host keeps its ranks' logs in a run of its own."""
    if cause.logs or not cause.ranks or cause.kind == "check":
        return cause
    if own_runs is None:
        return cause._replace(logs=f"muster logs {run} --rank {cause.ranks[0]}")
    host = ranks.hosts[ranks.places_of(cause.ranks[:1])[0]]
    run = own_runs.get(host.stream or 0, run)
    return cause._replace(logs=f"muster logs {run} --rank {cause.ranks[0]} (on {host.name})")


def occupied(name: str, text: str) -> Outcome:
    """Of a host that is left out, since a process of the last attempt is still there."""
    return Outcome(Cause("host-lost", text, text, hosts=(name,), source="host", host_fault=True), 1)


def late_signal(event: events.Interrupted) -> str:
    what = {"signal": f"{formatting.signal_name(event.signal)} arrived", "command": "`muster stop` was run"}
    return f"{what.get(event.by, 'the muster command was killed')} while the job was being cleaned up"
