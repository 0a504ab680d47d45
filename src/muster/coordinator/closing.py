"""What a cause needs from beyond its attempt's evidence: which host a signal reached, and where the logs are."""

import signal

from muster import words
from muster.agent import events
from muster.agent.events import Cause
from muster.diagnosis.findings import Outcome
from muster.diagnosis.ranks import Ranks


def departure(name: str, ranks: range, number: int) -> Outcome:
    """Of a host that was signalled."""
    text = f"{name} received {words.signal_name(number)}"
    kind: events.Kind = "preempted" if number in (signal.SIGTERM, signal.SIGUSR1) else "interrupted"
    return Outcome(Cause(kind, text, text, tuple(ranks), (name,)), 128 + number)


def placed(cause: Cause, departed: Cause) -> Cause:
    """A signal that reached just one of several hosts was that host's doing, and the user must know which."""
    if cause.kind not in ("preempted", "interrupted"):
        return cause
    headline = cause.headline.replace(cause.summary, departed.summary)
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
