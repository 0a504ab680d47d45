"""Asking Slurm about a run from outside its job, as `muster why` and `muster stop` do on a login node."""

import os
import subprocess
import sys

from muster.diagnosis.verdict import Outcome
from muster.errors import MusterError
from muster.runs.reader import Run
from muster.schedulers.slurm import client, diagnose
from muster.schedulers.slurm.parse import Record


class SlurmStatus:
    """What Slurm says of a run's job at one moment. It implements `SchedulerStatus`."""

    def __init__(self, run: Run) -> None:
        assert run.submitted
        self.id, self._log, self._openings = run.submitted.id, run.submitted.log, run.openings
        self.cluster = run.submitted.cluster
        self.record: Record | None = None
        self.is_known = True  # False if Slurm could not be asked.
        try:
            self.record = client.show_job(self.id, cluster=self.cluster)
        except client.Unanswered:
            self.is_known = False
        # Job ids are reused, and another cluster that shares this disk has its own, so the log must match too.
        if self.record and self._log and self._log_key(self.record.log) != self._log_key(self._log):
            self.record = None

    def _log_key(self, path: str) -> str:
        """Return the part of a log's path that scontrol shows faithfully. It expands what looks like a pattern."""
        run = os.path.basename(os.path.dirname(path))
        return run.rpartition("-")[0] if "_" in self.id else run  # A pending task of an array has no index there yet.

    @property
    def _was_submitted(self) -> bool:
        """Whether Muster submitted the job, which then runs nothing but this run."""
        return bool(self._log)

    @property
    def waiting(self) -> str | None:
        if not self.is_known and not self._openings:
            return f"Slurm cannot be asked about job {self.id} from here"
        return diagnose.waiting(self.id, self.record) if self.record and self.record.is_waiting else None

    def is_alive(self, *, has_heartbeat: bool, requeued: bool) -> bool:
        if not self.is_known:
            return has_heartbeat or requeued or not self._openings
        if not self.record or self.record.is_over:
            return False
        return has_heartbeat or requeued or self._was_submitted or self.record.is_waiting

    def explain(self, recorded: Outcome, *, requeued: bool) -> Outcome:
        record = self.record or (client.accounted_job(self.id, self.cluster) if self.is_known else None)
        if not record and "_" in self.id and self.is_known and self._log and not os.path.exists(self._log):
            record = Record("CANCELLED")  # Slurm keeps no record of an array's task that is cancelled while pending.
        log = client.end_of_log(self._log or (record.log if record else ""))
        # The state of a job that has ended is certain, whereas its log may be from before a requeue.
        is_certain = record is not None and record.is_over and (requeued or record.state not in ("FAILED", "COMPLETED"))
        logged_id = record.id if record and record.id and record.array_task else self.id
        if ending := diagnose.ending(logged_id, record, "" if is_certain else log, max(self._openings - 1, 0)):
            return ending
        return self._without_verdict(recorded, record, log, requeued) if self._was_submitted else recorded

    def _without_verdict(self, recorded: Outcome, record: Record | None, log: str, requeued: bool) -> Outcome:
        has_completed = record is not None and record.state == "COMPLETED"  # Muster itself exited with 0.
        started = has_completed or (self._openings > 0 and not requeued)
        cause = diagnose.without_verdict(self.id, record, log, started=started, again=requeued)
        if has_completed:
            return Outcome(cause, None)
        return Outcome(cause, 1 if record or not started else recorded.exit_code)


def cancel(run: Run) -> bool:
    """Cancel the job if no coordinator runs in it now, and return whether that was so."""
    status = SlurmStatus(run)
    if not status.record or not (status.record.is_waiting or not run.opened or run.recorded):
        return False
    job = status.id if "_" in status.id else status.record.array_task or status.id
    if failure := client.call("scancel", job, cluster=status.cluster).stderr.strip():
        raise MusterError(f"Slurm would not cancel job {status.id}", evidence=failure)
    return True


def exec_on(run: Run, arguments: list[str], *, interactive: bool = False) -> int | None:
    """Run a `muster` command through srun on the coordinator's node, since the coordinator answers only there."""
    if run.is_here or not (run.submitted and run.opened and run.opened.node):
        return None
    if os.environ.get("SLURMD_NODENAME") == run.opened.node:  # The coordinator is in another network namespace here.
        return None
    job = run.submitted.id
    if "_" in job and (record := SlurmStatus(run).record):  # srun takes only a task's own id.
        job = record.id
    options = ["--quiet", "--gres=none", "--chdir=/"]
    if interactive:  # srun would otherwise hold back a prompt, which ends in no newline.
        options.append("--pty" if os.isatty(0) and os.isatty(1) else "--unbuffered")
    srun, env = client.step_command(job, [run.opened.node], options, run.submitted.cluster)
    try:
        return subprocess.call([*srun, sys.executable, "-m", "muster", *arguments, run.folder], env=env)
    except FileNotFoundError:
        return None
