"""Requeueing: whether a job should go back in the queue, and how it continues its run when it starts again."""

import contextlib
import os
import socket
from typing import NamedTuple

from muster import formatting
from muster.coordinator.scheduler_hooks import Reopened
from muster.errors import MusterError
from muster.job.plan import Plan
from muster.protocol.verdict import Cause, Verdict
from muster.runs import find, layout
from muster.runs.reader import Run, read_submitted
from muster.schedulers.history import read_history
from muster.schedulers.slurm import client, lost_nodes, parse
from muster.schedulers.slurm.parse import Record

REQUEUE = "MUSTER_REQUEUE"  # The batch script passes on the user's own `--requeue` or `--no-requeue` in this variable.


class SlurmJob(NamedTuple):
    """The Slurm job in which Muster runs."""

    id: str
    array_task: str = ""  # ARRAY_TASK, if the job belongs to an array.
    submitted: bool = False  # Muster submitted the job, so the job runs nothing else.
    run: str | None = None  # The run that the submission made.
    requeues: int = 0  # So far.
    max_requeues: int = 0
    save_ahead: float | None = None
    may_start_over: bool = False  # The user gave sbatch's --requeue.

    @property
    def name(self) -> str:
        """What to call the job in a command that acts on it. The id of an array's last task means the whole array."""
        return self.array_task or self.id


def reopen_run(plan: Plan, job: SlurmJob) -> Reopened | None:
    """Find the run that the submission made, or that the job had before it was requeued, and read its history."""
    if not (run := _find_run(plan, job)):
        return None
    lost_nodes.claim_run(run, plan.job, job.requeues)
    history = read_history(run, _last_cause(run))
    # An attempt that ended with a checkpoint uses no restart.
    saves = sum(bool(verdict.cause and verdict.cause.saved) for verdict in run.verdicts)
    restarts_left = plan.job.max_restarts - history.attempts + saves
    has_saved = run.recorded and run.recorded.cause and run.recorded.cause.saved
    would_start_over = restarts_left < 0 and not has_saved and not job.may_start_over
    if job.submitted and (would_start_over or job.requeues > job.max_requeues):
        raise MusterError(
            f"Slurm requeued job {job.id} {formatting.count(job.requeues, 'time')}, and no restart is left",
            hint="--max-restarts and --max-requeues set the limits",
        )
    return Reopened(run.name, history, max(restarts_left, 0))


def _find_run(plan: Plan, job: SlurmJob) -> Run | None:
    if job.run:
        return Run(os.path.join(layout.runs_folder(), job.run))
    is_follower = plan.rendezvous is not None and bool(plan.rendezvous.node_rank)
    if not job.requeues or is_follower:
        return None
    for name in find.run_names():
        found = read_submitted(folder := os.path.join(layout.runs_folder(), name))
        if found and (found.engine, found.id, found.program) == ("slurm", job.id, plan.job.program.target):
            run = Run(folder)
            if not run.recorded or run.recorded.requeued:
                return run
    return None


def _last_cause(run: Run) -> Cause:
    text = "it ended without a verdict, and Slurm requeued the job"
    cause = (run.recorded and run.recorded.cause) or Cause("unknown", text, text)
    # A coordinator that is cut off blames the other nodes.
    if cause.kind in ("unknown", "host-lost") and run.plans and run.opened and client.is_down(node := run.opened.node):
        text = f"{node}, which ran the batch script, was lost"
        return Cause("host-lost", text, text, hosts=(node,), source="scheduler")
    return cause


def requeue_if_right(verdict: Verdict, job: SlurmJob, record: Record, max_restarts: int, left: int) -> Verdict:
    """Requeue a batch job that was preempted or has a bad node, and return the verdict with what was done.

    `left` is how many of the `max_restarts` the job has not used.
    """
    assert verdict.cause
    cause = verdict.cause
    refusal = _why_not_requeue(cause, job, left)
    if record.restarts > job.requeues:  # Slurm has requeued the job already.
        if not (refusal and job.submitted):
            return verdict._replace(requeued=True, no_retry=None)
        with contextlib.suppress(client.Unanswered):
            client.call("scancel", job.name)
        return verdict._replace(no_retry=refusal)
    # A signal that reached only Muster, and led to no checkpoint, means that somebody wants the job to end.
    was_preempted = cause.kind == "preempted" and (cause.saved or cause.trainer_saved or cause.source == "scheduler")
    lost_a_node = cause.kind in ("host-lost", "hardware") and max_restarts > 0
    if not was_preempted and not lost_a_node:
        return verdict
    refusal = refusal or _requeue(job, record)
    if not refusal:
        verdict = _exclude_faulty_nodes(verdict, job, record)
    return verdict._replace(requeued=not refusal, no_retry=refusal)


def _requeue(job: SlurmJob, record: Record) -> str | None:
    """Ask Slurm to requeue the job. Return why it did not, if it did not."""
    if not record.may_requeue and not job.submitted:
        return f"Slurm job {job.id} was submitted with --no-requeue"
    try:
        if not record.may_requeue:
            client.call(*client.permit_requeue_command(job.name))
        failure = client.call("scontrol", "requeue", job.name).stderr.strip()
    except client.Unanswered as error:
        failure = error.message
    return f"Slurm would not requeue it: {formatting.shorten(failure, 200)}" if failure else None


def _exclude_faulty_nodes(verdict: Verdict, job: SlurmJob, record: Record) -> Verdict:
    """Keep a requeued job off the nodes that had a hardware fault. Slurm allows that only once the job is pending."""
    causes = [verdict.cause, *(each.cause for each in verdict.earlier)]
    hosts = {host for cause in causes if cause and cause.kind == "hardware" for host in cause.hosts}
    # A host that Slurm's name did not reach is known by the name that it gives itself.
    if socket.gethostname() in hosts:
        hosts.add(os.environ.get("SLURMD_NODENAME", ""))
    hosts |= {host.partition(".")[0] for host in hosts}
    if not (faulty := [node for node in parse.expand(record.nodes) if node in hosts]):
        return verdict
    excluded = ",".join(filter(None, [record.excluded_nodes, *faulty]))
    try:
        failure = client.call("scontrol", "update", f"JobId={job.name}", f"ExcNodeList={excluded}").stderr.strip()
    except client.Unanswered as error:
        failure = error.message
    names = formatting.listing(faulty)
    text = f"Slurm would not exclude {names}: {failure}" if failure else f"the requeued job will not run on {names}"
    return verdict._replace(warnings=(*verdict.warnings, formatting.shorten(text, 300)))


def _why_not_requeue(cause: Cause, job: SlurmJob, restarts_left: int) -> str | None:
    if not job.max_requeues:
        return "requeueing is turned off, by --max-requeues 0 or sbatch's --no-requeue"
    if job.requeues >= job.max_requeues:
        return f"it has been requeued {formatting.count(job.requeues, 'time')}, which is all that --max-requeues allows"
    if cause.saved or restarts_left > 0 or job.may_start_over:
        return None
    if cause.trainer_saved:
        return "the script might not resume from that checkpoint by itself; if it does, give --max-restarts"
    return "its ranks did not stop through should_stop(), so it might start over; --max-restarts allows that"
