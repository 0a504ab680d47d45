"""What a new coordinator must know of a run that a scheduler has started again."""

import time

from muster.coordinator.state.restarts import NO_HISTORY, RunHistory
from muster.protocol.verdict import Cause, FailedAttempt
from muster.runs import metrics
from muster.runs.reader import Run


def read_history(run: Run, cause: Cause) -> RunHistory:
    """Return what the run has been through. `cause` is why its last attempt ended."""
    if not (attempts := max([0, *run.plans])):
        return NO_HISTORY
    latest = metrics.read_latest(run.folder)
    point = latest.job if latest and latest.job.attempt == attempts else metrics.Point(run.last, attempts)
    ended, now = max(point.at, run.last), time.time()
    last = FailedAttempt(attempts, cause._replace(evidence=()), ended - run.planned_at, point.step)
    failed = {attempts: last} | run.failed_attempts
    in_order = tuple(failed[attempt] for attempt in sorted(failed))
    return RunHistory(attempts, max(now - run.began, 0), in_order, idle=now - ended)
