"""Explaining why a job is pending, or why Slurm ended it, from its record and Slurm's messages. Nothing here does I/O.

Slurm's exit code says little: a job that ran out of time, or lost a node, shows 0:0.
"""

import re

from muster import formatting
from muster.diagnosis.verdict import Outcome
from muster.protocol.verdict import Cause, Kind
from muster.schedulers.slurm.parse import Record

# The kinds of cause that the coordinator finds when in truth Slurm has ended the job.
SYMPTOMS = ("preempted", "host-lost", "signal", "unknown", "setup", "check")

_REASONS = {
    "Resources": "the nodes that it needs are busy",
    "Priority": "jobs with a higher priority come first",
    "Dependency": "it waits for another job",
    "DependencyNeverSatisfied": "the job that it waits for has failed, so it will never start",
    "BeginTime": "it may not start yet",
    "JobHeldUser": "it is held, until `scontrol release`",
    "JobHeldAdmin": "an administrator holds it",
    "PartitionNodeLimit": "it asks for more nodes than the partition gives, and may never start",
    "PartitionTimeLimit": "it asks for more time than the partition gives, and may never start",
    "PartitionConfig": "the partition does not have what it asks for, and it may never start",
    "PartitionDown": "its partition is down",
    "ReqNodeNotAvail": "nodes that it needs are down, drained or reserved",
    "QOS": "a limit of its QOS has been reached",
    "Assoc": "a limit of its account has been reached",
}


def waiting(job: str, record: Record) -> str:
    """Say why the job is pending."""
    text, reason = f"Slurm job {job} is pending", record.reason.rstrip(",")
    for prefix in sorted(_REASONS, reverse=True):  # In this order, a longer prefix is tried before a shorter one.
        if reason.startswith(prefix):
            return f"{text}: {_REASONS[prefix]} ({reason})"
    return f"{text}: {reason.replace('_', ' ')}" if reason else text


def ending(job: str, record: Record | None, log: str, requeues: int) -> Outcome | None:
    """Return the outcome if Slurm itself ended the job. `requeues` is how many there had been at its last start."""
    record = record or Record("")
    state, cancelled_for = record.state, _cancellation_reasons(job, log)
    if out_of_memory := _out_of_memory(job, record, log):
        return out_of_memory
    if state == "TIMEOUT" or record.reason == "TimeLimit" or "TIME LIMIT" in cancelled_for:
        return time_limit(job, record, ahead=False)
    if state in ("NODE_FAIL", "BOOT_FAIL") or record.reason == "NodeDown" or "NODE FAIL" in cancelled_for:
        return _node_failure(job, record)
    if state == "PREEMPTED" or record.preempted or "PREEMPTION" in cancelled_for:
        return _outcome("preempted", f"Slurm preempted job {job}")
    if state == "DEADLINE":
        return _outcome("preempted", f"Slurm job {job} could not finish by its deadline")
    return _requeued_or_cancelled(job, record, cancelled_for, requeues)


def time_limit(job: str, record: Record, *, ahead: bool) -> Outcome:
    """Return the outcome of a job that reached its time limit or, with `ahead`, that stopped shortly before it."""
    limit = f" of {formatting.duration(record.limit)}" if record.limit else ""
    if ahead:
        return _outcome("preempted", f"Slurm job {job} was about to reach its time limit{limit}", 138)
    return _outcome("preempted", f"Slurm job {job} reached its time limit{limit}")


def combined(seen: Cause, exit_code: int | None, slurms: Outcome) -> Outcome:
    """Combine the cause that Muster saw, which is one of `SYMPTOMS`, with Slurm's reason for ending the job."""
    if seen.kind == slurms.cause.kind == "host-lost":  # Muster knows the host's name, which Slurm does not give.
        return Outcome(seen._replace(aftermath="Slurm then ended the job for a node failure."), exit_code)
    aftermath = seen.aftermath if seen.kind == "preempted" else None
    cause = slurms.cause._replace(aftermath=aftermath, saved=seen.saved, trainer_saved=seen.trainer_saved)
    return slurms._replace(cause=cause)


def without_verdict(job: str, record: Record | None, log: str, *, started: bool, again: bool) -> Cause:
    """Return the cause for a job that left no verdict, and that Slurm did not end."""
    state = f"Slurm gives it as {record.state}, with exit code {record.exit_code}" if record else "Slurm has no record"
    last_lines = [f"    {formatting.shorten(line, 300)}" for line in log.splitlines() if line.strip()][-8:]
    evidence = ("The end of its log:", *last_lines) if last_lines else ()
    if started:
        text = f"Slurm job {job} ended without a verdict: {state}"
        return Cause("unknown", text, text, evidence=evidence)
    text = f"Slurm job {job} ended before Muster started in it{' again' if again else ''}: {state}"
    hint = "the nodes must share this directory, MUSTER_HOME and the Python that has Muster"
    return Cause("setup", text, text, hint=hint, evidence=evidence)


def _outcome(kind: Kind, text: str, exit_code: int = 143, hint: str | None = None) -> Outcome:
    return Outcome(Cause(kind, text, text, hint=hint, source="scheduler"), exit_code)


def _cancellation_reasons(job: str, log: str) -> str:
    """Return the reasons that slurmstepd has logged for cancelling the job or its steps."""
    found = re.findall(r"\*\*\* (?:JOB|STEP) (\d+)\S* ON \S+ CANCELLED AT \S+ (?:DUE TO ([A-Z ]+))?", log)
    return " ".join(reason or "CANCELLED" for number, reason in found if number == job)


def _out_of_memory(job: str, record: Record, log: str) -> Outcome | None:
    text = f"Slurm killed job {job}: out of memory"
    if sizes := re.search(rf"\b{job}\S* exceeded (?:virtual )?memory limit \((\d+) > (\d+)\)", log):
        text += f": it used {formatting.size(int(sizes[1]))} of {formatting.size(int(sizes[2]))}"
    elif record.state != "OUT_OF_MEMORY" and not re.search(rf"Detected \d+ oom.kill event.* in StepId={job}\.", log):
        return None
    hint = "ask for more (#SBATCH --mem=..., or --sbatch=--mem=...), or load less on each rank"
    return _outcome("out-of-memory", text, 137, hint)


def _node_failure(job: str, record: Record) -> Outcome:
    text = f"a node of Slurm job {job} failed"
    if record.nodes:
        text += f", one of {record.nodes}"
    return _outcome("host-lost", text, 1, "`sinfo -R` lists those that are down")


def _requeued_or_cancelled(job: str, record: Record, cancelled_for: str, requeues: int) -> Outcome | None:
    is_back_in_queue = record.restarts > requeues and not record.is_over
    if record.state != "CANCELLED" and (is_back_in_queue or "REQUEUE" in cancelled_for):
        return _outcome("preempted", f"Slurm requeued job {job}")
    if record.state in ("CANCELLED", "COMPLETING") or cancelled_for:
        return _outcome("interrupted", f"Slurm job {job} was cancelled")
    return None
