"""Completing the verdict of a job with what its last attempt's evidence cannot know."""

from muster import formatting
from muster.coordinator.state.attempt import Attempt
from muster.coordinator.state.hosts import Hosts
from muster.coordinator.state.stop_signals import StopSignals, signalled_host
from muster.diagnosis import hardware, preflight
from muster.job.model import Job
from muster.protocol.events import Interrupted
from muster.protocol.verdict import Cause


def complete_cause(cause: Cause, job: Job, run: str, attempt: Attempt, hosts: Hosts, signals: StopSignals) -> Cause:
    """Add the preflight warnings and hardware faults that bear on the cause, its logs, and the signalled host."""
    cause = preflight.with_matching_warnings(cause, hosts.startup.findings, hosts.startup.names)
    if cause.kind not in ("preempted", "interrupted"):
        cause = hardware.with_evidence(cause, attempt.health_reports)
    cause = cause._replace(logs=_logs_command(cause, job, run, attempt, hosts))
    signalled = signals.only_host_signalled
    if signalled and len(attempt.hosts) > 1 and cause.kind in ("preempted", "interrupted"):
        # A signal that reached just one of several hosts was that host's doing, and the user must know which.
        host, number = signalled
        there = signalled_host(hosts.name(host), attempt.evidence.ranks.on(attempt.places.get(host)), number).cause
        return cause._replace(headline=there.summary, summary=there.summary, ranks=there.ranks, hosts=there.hosts)
    return cause


def late_stop_warning(event: Interrupted) -> str:
    """Say that a request to stop came when the job had already ended by itself."""
    what = {"signal": f"{formatting.signal_name(event.signal)} arrived", "command": "`muster stop` was run"}
    return f"{what.get(event.by, 'the muster command was killed')} while the job was being cleaned up"


def _logs_command(cause: Cause, job: Job, run: str, attempt: Attempt, hosts: Hosts) -> str | None:
    whole_log, ranks = f"muster logs {run}", attempt.evidence.ranks
    if attempt.own_groups and not cause.logs:  # Ranks that a script started share one log.
        return whole_log
    if not cause.logs and (not cause.ranks or cause.kind == "check"):
        return None
    if (
        job.container and ranks.nested_jobs
    ):  # The run of a job that was launched in a container ends with the container.
        return whole_log
    if cause.logs:
        return cause.logs
    rank = cause.ranks[0]
    if hosts.own_runs is None:
        return f"{whole_log} --rank {rank}"
    host = ranks.hosts[ranks.places_of([rank])[0]]
    return f"muster logs {hosts.own_runs.get(host.stream or 0, run)} --rank {rank} (on {host.name})"
