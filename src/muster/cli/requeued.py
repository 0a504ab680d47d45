"""A Slurm job takes up the run that its submission made, or that it had before it was requeued."""

import os
import time

from muster import formatting
from muster.coordinator.server import Reopened
from muster.coordinator.state.restarts import NO_PAST, Past
from muster.diagnosis.slurm import restarts_used
from muster.errors import MusterError
from muster.job.model import Allocation, Job
from muster.protocol.verdict import Cause, FailedAttempt
from muster.runs import layout, metrics
from muster.runs.reader import Run, read_queued, run_names


def resume(job: Job, allocation: Allocation) -> tuple[Job, Reopened | None]:
    """The job with the restarts that it has left, and its run if it has one already."""
    if not (run := _find(job, allocation)):
        return job, None
    past = _past(run)
    left = job.max_restarts - restarts_used(past.attempts, run.verdicts)
    has_saved = run.recorded and run.recorded.cause and run.recorded.cause.saved
    is_unasked = left < 0 and not has_saved and not allocation.may_start_over
    if allocation.submitted and (is_unasked or allocation.requeues > allocation.max_requeues):
        raise MusterError(
            f"Slurm requeued job {allocation.id} {formatting.count(allocation.requeues, 'time')}, and "
            "no restart is left",
            hint="--max-restarts and --max-requeues set the limits",
        )
    return job._replace(max_restarts=max(left, 0)), Reopened(run.name, past)


def _find(job: Job, allocation: Allocation) -> Run | None:
    if allocation.run:
        return Run(os.path.join(layout.runs_folder(), allocation.run))
    if not allocation.requeues or (job.join and job.join.node_rank):
        return None
    for name in run_names():
        queued = read_queued(folder := os.path.join(layout.runs_folder(), name))
        if queued and queued[:3] == ("slurm", allocation.id, job.program.target):
            run = Run(folder)
            if not run.recorded or run.recorded.requeued:
                return run
    return None


def _past(run: Run) -> Past:
    if not (attempts := max([0, *run.plans])):
        return NO_PAST
    latest = metrics.read_latest(run.folder)
    point = latest.job if latest and latest.job.attempt == attempts else metrics.Point(run.last, attempts)
    text = "it ended without a verdict, and Slurm requeued the job"
    cause = (run.recorded and run.recorded.cause) or Cause("unknown", text, text)
    ended, now = max(point.at, run.last), time.time()
    last = FailedAttempt(attempts, cause._replace(evidence=()), ended - run.planned_at, point.step)
    setbacks = {attempts: last} | run.setbacks
    return Past(attempts, max(now - run.began, 0), tuple(map(setbacks.__getitem__, sorted(setbacks))), now - ended)
