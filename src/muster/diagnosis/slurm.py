"""Why Slurm ended a job, from its record and its daemons' messages; and whether the job should go back in the queue.

Slurm's exit code says little: a job that ran out of time, or lost a node, shows 0:0.
"""

import re
from collections.abc import Sequence

from muster import formatting
from muster.diagnosis.preflight import Outcome
from muster.job.model import Allocation
from muster.job.slurm import Record
from muster.protocol.verdict import Cause, Kind, Verdict

# What a job looks like from inside when Slurm ends it.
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
    reason = record.reason.rstrip(",")
    meaning = next((_REASONS[key] for key in sorted(_REASONS, reverse=True) if reason.startswith(key)), None)
    why = f": {meaning} ({reason})" if meaning else f": {reason.replace('_', ' ')}" * bool(reason)
    return f"Slurm job {job} is pending{why}"


def ending(job: str, record: Record | None, said: str, requeues: int) -> Outcome | None:
    """None unless Slurm itself ended the job. `requeues` is how many there had been when it last started."""
    record = record or Record("")
    dues = re.findall(r"\*\*\* (?:JOB|STEP) (\d+)\S* ON \S+ CANCELLED AT \S+ (?:DUE TO ([A-Z ]+))?", said)
    due = " ".join(reason or "CANCELLED" for number, reason in dues if number == job)
    state = record.state

    def outcome(kind: Kind, text: str, code: int = 143, hint: str | None = None) -> Outcome:
        return Outcome(Cause(kind, text, text, hint=hint, source="scheduler"), code)

    memory = re.search(rf"\b{job}\S* exceeded (?:virtual )?memory limit \((\d+) > (\d+)\)", said)
    if memory or state == "OUT_OF_MEMORY" or re.search(rf"Detected \d+ oom.kill event.* in StepId={job}\.", said):
        figures = f": it used {formatting.size(int(memory[1]))} of {formatting.size(int(memory[2]))}" if memory else ""
        hint = "ask for more (#SBATCH --mem=..., or --sbatch=--mem=...), or load less on each rank"
        return outcome("out-of-memory", f"Slurm killed job {job}: out of memory{figures}", 137, hint)
    if state == "TIMEOUT" or record.reason == "TimeLimit" or "TIME LIMIT" in due:
        return time_limit(job, record, ahead=False)
    if state in ("NODE_FAIL", "BOOT_FAIL") or record.reason == "NodeDown" or "NODE FAIL" in due:
        nodes = f", one of {record.nodes}" * bool(record.nodes)
        return outcome(
            "host-lost", f"a node of Slurm job {job} failed{nodes}", 1, "`sinfo -R` lists those that are down"
        )
    if state == "PREEMPTED" or record.preempted or "PREEMPTION" in due:
        return outcome("preempted", f"Slurm preempted job {job}")
    if state == "DEADLINE":
        return outcome("preempted", f"Slurm job {job} could not finish by its deadline")
    if state != "CANCELLED" and ((record.restarts > requeues and not record.is_over) or "REQUEUE" in due):
        return outcome("preempted", f"Slurm requeued job {job}")
    if state == "CANCELLED" or due or state == "COMPLETING":
        return outcome("interrupted", f"Slurm job {job} was cancelled")
    return None


def time_limit(job: str, record: Record, *, ahead: bool) -> Outcome:
    limit = f" of {formatting.duration(record.limit)}" if record.limit else ""
    text = f"Slurm job {job} {'was about to reach' if ahead else 'reached'} its time limit{limit}"
    return Outcome(Cause("preempted", text, text, source="scheduler"), 138 if ahead else 143)


def amend(verdict: Verdict, slurms: Outcome | None) -> Verdict:
    """A rank's own error came first, and stands. So does a lost host's name, which Slurm does not give."""
    cause = verdict.cause
    if not slurms or not cause or cause.kind not in SYMPTOMS:
        return verdict
    if cause.kind == slurms.cause.kind == "host-lost":
        return verdict._replace(cause=cause._replace(aftermath="Slurm then ended the job for a node failure."))
    aftermath = cause.aftermath if cause.kind == "preempted" else None
    cause = slurms.cause._replace(aftermath=aftermath, saved=cause.saved)
    stopped = cause.kind in ("preempted", "interrupted")
    return verdict._replace(status="stopped" if stopped else "failed", exit_code=slurms.exit_code, cause=cause)


def unexplained(job: str, record: Record | None, said: str, *, started: bool, again: bool) -> Cause:
    """For a job that ended without a verdict, and not by Slurm's doing."""
    state = f"Slurm gives it as {record.state}, with exit code {record.exit_code}" if record else "Slurm has no record"
    when = "without a verdict" if started else "before Muster started in it" + " again" * again
    text = f"Slurm job {job} ended {when}: {state}"
    last = [f"    {formatting.shorten(line, 300)}" for line in said.splitlines() if line.strip()][-8:]
    hint = None if started else "the nodes must share this folder, MUSTER_HOME and the Python that has Muster"
    evidence = ("The end of its log:", *last) if last else ()
    return Cause("unknown" if started else "setup", text, text, hint=hint, evidence=evidence)


def restarts_used(attempts: int, verdicts: Sequence[Verdict]) -> int:
    """By the attempts that a run has had, if it now starts again. One that ended in a save uses none."""
    return attempts - sum(bool(verdict.cause and verdict.cause.saved) for verdict in verdicts)


def why_not_requeue(cause: Cause, allocation: Allocation, restarts_left: int) -> str | None:
    if not allocation.max_requeues:
        return "requeueing is turned off, by --max-requeues 0 or sbatch's --no-requeue"
    if allocation.requeues >= allocation.max_requeues:
        return (
            f"it has been requeued {formatting.count(allocation.requeues, 'time')}, which is all that "
            "--max-requeues allows"
        )
    if cause.saved or restarts_left > 0 or allocation.may_start_over:
        return None
    return "its ranks did not stop through should_stop(), so it might start over; --max-restarts allows that"
