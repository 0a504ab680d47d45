"""What Slurm can tell of a run that cannot speak for itself: one that is pending, or whose coordinator was killed."""

from muster.diagnosis import slurm as diagnosis
from muster.engines import slurm
from muster.job.slurm import Record
from muster.protocol.events import Submitted
from muster.protocol.verdict import Verdict


class SlurmJob:
    def __init__(self, queued: Submitted, openings: int) -> None:
        """`openings` is how many times a coordinator has taken up the run."""
        self.id, self._log, self._openings = queued.id, queued.log, openings
        self.record: Record | None = None
        self.is_known = True  # whether Slurm could be asked
        try:
            self.record = slurm.show(self.id)
        except slurm.Unanswered:
            self.is_known = False
        # An id comes round again, and another cluster that shares this disk has its own.
        # Only the run's name and the file's are compared, since scontrol expands what it takes for patterns.
        if self.record and self._log and self.record.log.split("/")[-2:] != self._log.split("/")[-2:]:
            self.record = None

    @property
    def is_ours(self) -> bool:
        """Whether the job holds nothing but this run."""
        return bool(self._log)

    @property
    def waiting(self) -> str | None:
        if not self.is_known and not self._openings:
            return f"Slurm cannot be asked about job {self.id} from here"
        return diagnosis.waiting(self.id, self.record) if self.record and self.record.is_waiting else None

    def is_alive(self, *, beating: bool, requeued: bool) -> bool:
        if not self.is_known:
            return beating or requeued or not self._openings
        if not self.record or self.record.is_over:
            return False
        return beating or requeued or self.is_ours or self.record.is_waiting

    def explain(self, unexplained: Verdict, *, requeued: bool) -> Verdict:
        """`requeued` if the last coordinator said so, and no other has come since."""
        record = self.record or (slurm.account(self.id) if self.is_known else None)
        said = slurm.end_of_log(self._log or (record.log if record else ""))
        # The state of a job that has ended is sure. Its log may be from before a requeue.
        is_sure = record is not None and record.is_over and (requeued or record.state not in ("FAILED", "COMPLETED"))
        if ending := diagnosis.ending(self.id, record, "" if is_sure else said, max(self._openings - 1, 0)):
            return diagnosis.amend(unexplained, ending)
        if not self.is_ours:
            return unexplained
        has_completed = record is not None and record.state == "COMPLETED"  # so Muster exited with 0
        started = has_completed or (self._openings > 0 and not requeued)
        if has_completed:
            unexplained = unexplained._replace(status="stopped", exit_code=None)
        elif record or not started:
            unexplained = unexplained._replace(status="failed", exit_code=1)
        return unexplained._replace(cause=diagnosis.unexplained(self.id, record, said, started=started, again=requeued))
