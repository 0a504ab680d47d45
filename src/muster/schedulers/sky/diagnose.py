"""Working out how a SkyPilot job ended, from its nodes' verdicts and SkyPilot's status. Nothing here does I/O."""

from collections.abc import Sequence
from typing import NamedTuple

from muster import formatting
from muster.diagnosis.verdict import Outcome, ended, unexplained
from muster.protocol.verdict import Cause, Verdict

# When one node fails, SkyPilot stops the others, which report these kinds of cause.
_SECONDARY = ("preempted", "interrupted", "host-lost")


class UnfollowedJob(NamedTuple):
    """The `SchedulerStatus` of a SkyPilot job. Importing the SDK takes seconds, so reading a run never asks it."""

    cluster: str
    waiting: str | None = None

    def is_alive(self, *, has_heartbeat: bool, requeued: bool) -> bool:
        return has_heartbeat

    def explain(self, recorded: Outcome, *, requeued: bool) -> Outcome:
        text = f"Muster stopped following it, and it may be running still: see `sky queue {self.cluster}`"
        return unexplained(text)._replace(may_be_running=True)


def conclude(run: str, seconds: float, status: str, from_nodes: Sequence[Verdict], log: Sequence[str]) -> Verdict:
    """Return the job's verdict. Only SkyPilot's `status` can show that every node succeeded."""
    failures = [(verdict, verdict.cause) for verdict in from_nodes if verdict.cause]
    primary = [(verdict, cause) for verdict, cause in failures if cause.kind not in _SECONDARY]
    if status == "CANCELLED" and not primary:
        text = "the SkyPilot job was cancelled"
        return ended(run, Outcome(Cause("interrupted", text, text), 143), 1, seconds)
    if not failures:
        return ended(run, None if status == "SUCCEEDED" else _without_verdict(run, status, log), 1, seconds)
    verdict, cause = (primary or failures)[0]
    hosts = dict.fromkeys(host for _, other in failures if other.summary == cause.summary for host in other.hosts)
    aftermath = cause.aftermath
    if others := [host for host in hosts if host not in cause.hosts]:
        aftermath = f"{aftermath or ''} It failed in the same way on {formatting.listing(others)}.".strip()
    cause = cause._replace(hosts=tuple(hosts), aftermath=aftermath, logs=f"muster logs {run}")
    return verdict._replace(run=run, seconds=seconds, cause=cause)


def sdk_failure(message: str, *, has_started: bool) -> Outcome:
    """Return the outcome of a job for which SkyPilot's SDK raised an exception with this message."""
    text = "SkyPilot failed while following the job" if has_started else "SkyPilot failed to launch the job"
    summary, evidence = f"{text}: {message[:300]}", tuple(message.splitlines())
    return Outcome(Cause("unknown" if has_started else "setup", text, summary, evidence=evidence), 1)


def _without_verdict(run: str, status: str, log: Sequence[str]) -> Outcome:
    text = f"SkyPilot gives the job as {status}, and no node sent a verdict"
    evidence = ("The end of its log:", *(f"    {formatting.shorten(line, 200)}" for line in log)) if log else ()
    cause = Cause("unknown", text, text, evidence=evidence, logs=f"muster logs {run}")
    return Outcome(cause._replace(kind="setup") if status == "FAILED_SETUP" else cause, 1)
