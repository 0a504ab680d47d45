"""Explains the end of a `muster exec` command by the last job that it launched."""

from muster.diagnosis import failures
from muster.diagnosis.failures import Failure
from muster.diagnosis.rank_outcomes import RankOutcomes
from muster.diagnosis.verdict import Outcome
from muster.protocol.verdict import Verdict


def explain(failure: Failure, ranks: RankOutcomes, run: str) -> Outcome:
    """Return why the command failed. The exit code stays the command's own."""
    launch = failure.exited.inner if failure.exited else None
    if launch and launch.cause:
        logs = launch.cause.logs and launch.cause.logs.replace(f" {launch.run} ", f" {run} ")
        return Outcome(launch.cause._replace(logs=logs), failure.exit_code)
    cause = failures.explain(failure, ranks.folder)
    cause = cause._replace(
        headline=f"the command {cause.headline}", hosts=ranks.hosts_of([0]), logs=f"muster logs {run}"
    )
    return Outcome(cause, failure.exit_code)


def with_attempts(verdict: Verdict, ranks: RankOutcomes) -> Verdict:
    """Return the command's verdict with the attempts and restarts of its last launch."""
    exited = ranks.exited.get(0)
    if exited and (failed := exited.inner):
        return verdict._replace(attempts=max(failed.attempts, 1), earlier=failed.earlier, no_retry=failed.no_retry)
    if last := ranks.nested_jobs.get(0):
        return verdict._replace(attempts=last.attempts, earlier=last.earlier)
    return verdict
