"""A job's dealings with the Slurm job around it: saving ahead of the time limit, Slurm's reasons, and requeueing."""

import contextlib
import functools
import os
import signal
from collections.abc import Callable

from muster import formatting
from muster.coordinator import disk_process
from muster.diagnosis import slurm as diagnosis
from muster.engines import Carrier, slurm, spawn_carrier
from muster.job.model import Allocation, Job
from muster.job.slurm import Record, find_record
from muster.protocol import events
from muster.protocol.verdict import Verdict
from muster.system import processes
from muster.system.event_loop import Loop

SAVE_AHEAD = 300.0
_RECHECK = 900.0  # a limit can be changed, and the clock stops while a job is suspended
_LOG_WAIT = 1.0  # the job's log is on a shared disk, which may be stalled


def _size(path: str) -> int | None:
    with contextlib.suppress(OSError):
        return os.stat(path).st_size
    return None


class Tenancy:
    def __init__(
        self,
        loop: Loop,
        job: Job,
        allocation: Allocation,
        earlier_attempts: int,
        announce: Callable[[events.Event], object],
    ) -> None:
        self.steps: list[Carrier] = []
        self.leads = True  # of the hosts of a joined job, only one deals with Slurm
        self._loop, self._job, self._allocation, self._announce = loop, job, allocation, announce
        self._id, self._earlier_attempts = allocation.id, earlier_attempts
        self._warned = self._listens = False
        self._left_at_first: float | None = None
        self._log_began: int | None = None  # what comes before is of earlier steps, or from before a requeue
        if processes.which("scontrol", os.environ):
            loop.after(1, self._watch_clock)

    def _watch_clock(self) -> None:
        """Slurm's own --signal would need a line in the user's script, and comes up to a minute early."""

        if not self.leads:
            return

        output = bytearray()

        def read() -> None:
            """As it comes, since the record of a job on many nodes does not fit in a pipe."""
            output.extend(data := os.read(reading, 1 << 16))
            if data:
                return
            self._loop.on_readable(reading, None)
            os.close(reading)
            record = find_record(output.decode(errors="replace"), self._id)
            if record and self._log_began is None:
                self._log_began = disk_process.within(self._loop, _LOG_WAIT, lambda: _size(record.log))
            if record and record.limit:
                self._consider(record.limit, record.limit - record.elapsed)
            else:
                self._loop.after(_RECHECK if record else 30, self._watch_clock)

        argv = ["scontrol", "show", "job", self._allocation.name]
        _, reading, writing = spawn_carrier(self._loop, argv, os.environ, lambda: None)
        self._loop.on_readable(reading, read)
        os.close(writing)

    def _consider(self, limit: float, left: float) -> None:
        asked = self._allocation.save_ahead
        # A job that starts late in its allocation is not to be stopped at its first step.
        self._left_at_first = self._left_at_first or max(left, 1)
        lead = min(SAVE_AHEAD, limit / 5, self._left_at_first / 2) if asked is None else asked
        if not lead:
            return
        if left > lead + 1:
            self._loop.after(min(left - lead, _RECHECK), self._watch_clock)
            return
        self._warned = True
        self._announce(
            events.Notice(f"Slurm's time limit is {formatting.duration(max(left, 0))} away: asking ranks to save")
        )
        self._announce(events.Interrupted(signal.SIGUSR1))

    def on_pulse(self, pulse: events.Heartbeat) -> None:
        """A script that can save may be requeued. Slurm must be told now: once it is ending the job, it refuses."""
        allocation = self._allocation
        if self._listens or not any(vitals.listens for vitals in pulse.ranks):
            return
        self._listens = True
        if self.leads and allocation.submitted and allocation.requeues < allocation.max_requeues:
            _, *pipes = spawn_carrier(self._loop, slurm.permit_requeue(allocation.name), os.environ, lambda: None)
            for fd in pipes:
                os.close(fd)

    def conclude(self, verdict: Verdict) -> Verdict:
        if not self.leads or not verdict.cause or verdict.cause.kind not in diagnosis.SYMPTOMS:
            return verdict
        record = None
        with contextlib.suppress(slurm.Unanswered):
            record = slurm.show(self._id, self._allocation.array_task)
        log = ""
        if record and self._log_began is not None:
            log = (
                disk_process.within(
                    self._loop, _LOG_WAIT, functools.partial(slurm.end_of_log, record.log, self._log_began)
                )
                or ""
            )
        said = "\n".join([*(step.said for step in self.steps), log])
        ending = diagnosis.ending(self._id, record, said, self._allocation.requeues)
        if record and not ending and self._warned and verdict.cause.kind == "preempted":
            ending = diagnosis.time_limit(self._id, record, ahead=True)
        verdict = diagnosis.amend(verdict, ending)
        return self._requeue(verdict, record) if record and record.is_batch else verdict

    def _requeue(self, verdict: Verdict, record: Record) -> Verdict:
        assert verdict.cause
        left = self._job.max_restarts - sum(each.attempt > self._earlier_attempts for each in verdict.earlier)
        refusal = diagnosis.why_not_requeue(verdict.cause, self._allocation, left)
        if record.restarts > self._allocation.requeues:  # Slurm has done it
            if not (refusal and self._allocation.submitted):
                return verdict._replace(requeued=True, no_retry=None)
            with contextlib.suppress(slurm.Unanswered):
                slurm.call("scancel", self._allocation.name)
            return verdict._replace(no_retry=refusal)
        # A signal to Muster alone, with no save, is somebody's wish that the job end.
        by_slurm = verdict.cause.kind == "preempted" and (verdict.cause.saved or verdict.cause.source == "scheduler")
        if not by_slurm and (verdict.cause.kind != "host-lost" or not self._job.max_restarts):
            return verdict
        if refusal:
            return verdict._replace(no_retry=refusal)
        if not record.may_requeue and not self._allocation.submitted:
            return verdict._replace(no_retry="Slurm job " + self._id + " was submitted with --no-requeue")
        try:
            if not record.may_requeue:
                slurm.call(*slurm.permit_requeue(self._allocation.name))
            failure = slurm.call("scontrol", "requeue", self._allocation.name).stderr.strip()
        except slurm.Unanswered as error:
            failure = error.message
        no_retry = f"Slurm would not requeue it: {formatting.shorten(failure, 200)}" if failure else None
        return verdict._replace(requeued=not failure, no_retry=no_retry)
