"""What the coordinator does inside a Slurm job: ask for a checkpoint before the time limit, and learn why it ended."""

import contextlib
import functools
import os
import signal
from collections.abc import Callable

from muster import formatting
from muster.coordinator import disk_process
from muster.coordinator.scheduler_hooks import Reopened, SchedulerHooks
from muster.diagnosis.verdict import revised
from muster.engines import Engine, spawn_transport
from muster.job.plan import Plan
from muster.protocol import events
from muster.protocol.verdict import Verdict
from muster.schedulers.slurm import client, diagnose, requeue, sibling_tasks
from muster.schedulers.slurm.parse import Record, find_record
from muster.schedulers.slurm.requeue import SlurmJob
from muster.schedulers.slurm.srun import Srun
from muster.system import processes
from muster.system.event_loop import Loop

SAVE_AHEAD = 300.0
_RECHECK = 900.0  # An administrator can change the time limit, and the clock stops while a job is suspended.
_RETRY = 30.0
_LOG_TIMEOUT = 1.0  # The job's log is on a shared disk, which may be stalled.


class SlurmHooks(SchedulerHooks):
    """The coordinator's hooks inside a Slurm job."""

    signals_every_process = True  # Slurm does so on a requeue, and under `srun --kill-on-bad-exit`.

    def __init__(self, job: SlurmJob, *, uses_srun: bool, siblings_key: str | None = None) -> None:
        self._job, self._uses_srun, self._siblings_key = job, uses_srun, siblings_key
        self._srun: Srun | None = None
        self._time_limit: _TimeLimit | None = None  # Only the leader has one.
        self._max_restarts = self._earlier_attempts = 0
        self._calls_should_stop = False

    def prepare(self, plan: Plan) -> Reopened | None:
        if self._siblings_key:
            sibling_tasks.act_for_all_tasks(self._siblings_key)
        reopened = requeue.reopen_run(plan, self._job)
        self._max_restarts = reopened.restarts_left if reopened else plan.job.max_restarts
        self._earlier_attempts = reopened.history.attempts if reopened else 0
        return reopened

    def host_name(self) -> str:
        return os.environ.get("SLURMD_NODENAME") or super().host_name()

    def submission(self, plan: Plan) -> events.Submitted | None:
        return None if self._job.run else events.Submitted("slurm", self._job.id, plan.job.program.target)

    def engine(self, loop: Loop, plan: Plan) -> Engine | None:
        if self._uses_srun:
            self._srun = Srun(loop, plan.job, self._job)
        return self._srun

    def lead(self, loop: Loop, plan: Plan, announce: Callable[[events.Event], object]) -> None:
        self._time_limit = _TimeLimit(loop, self._job, announce)

    def on_heartbeat(self, heartbeat: events.Heartbeat) -> None:
        """Allow requeueing once the script is seen to call `should_stop()`. Slurm refuses that while it ends a job."""
        job = self._job
        if self._calls_should_stop or not any(rank.listens for rank in heartbeat.ranks):
            return
        self._calls_should_stop = True
        if self._time_limit and job.submitted and job.requeues < job.max_requeues:
            argv = client.permit_requeue_command(job.name)
            _, reading, writing = spawn_transport(self._time_limit.loop, argv, os.environ, lambda: None)
            os.close(reading)
            os.close(writing)

    def conclude(self, verdict: Verdict) -> Verdict:
        job, time_limit, cause = self._job, self._time_limit, verdict.cause
        if not time_limit or not cause or cause.kind not in (*diagnose.SYMPTOMS, "hardware"):
            return verdict
        record = None
        with contextlib.suppress(client.Unanswered):
            record = client.show_job(job.id, job.array_task)
        messages = [step.stderr for step in self._srun.steps] if self._srun else []
        messages.append(time_limit.log_since_start(record) if record else "")
        ending = diagnose.ending(job.id, record, "\n".join(messages), job.requeues)
        if record and not ending and time_limit.is_near and cause.kind == "preempted":
            ending = diagnose.time_limit(job.id, record, ahead=True)
        if ending and cause.kind != "hardware":
            verdict = revised(verdict, diagnose.combined(cause, verdict.exit_code, ending))
        if not (record and record.is_batch):
            return verdict
        used = sum(each.attempt > self._earlier_attempts for each in verdict.earlier)
        return requeue.requeue_if_right(verdict, job, record, self._max_restarts, self._max_restarts - used)


class _TimeLimit:
    """Asks ranks for a checkpoint shortly before the time limit.

    Slurm's own --signal would need a line in the user's script, and comes up to a minute early.
    """

    def __init__(self, loop: Loop, job: SlurmJob, announce: Callable[[events.Event], object]) -> None:
        self.loop = loop
        self.is_near = False
        self._job, self._announce = job, announce
        self._left_at_first: float | None = None
        self._log_start: int | None = None  # What comes before is from earlier steps, or from before a requeue.
        if processes.which("scontrol", os.environ):
            loop.after(1, self._ask_scontrol)

    def log_since_start(self, record: Record) -> str:
        """Return the end of what has been written to the job's log since this coordinator started."""
        if self._log_start is None:
            return ""
        read = functools.partial(client.end_of_log, record.log, self._log_start)
        return disk_process.call_with_timeout(self.loop, _LOG_TIMEOUT, read) or ""

    def _ask_scontrol(self) -> None:
        output = bytearray()

        def read() -> None:
            # The output is read as it comes, because the record of a job on many nodes does not fit in a pipe.
            output.extend(data := os.read(reading, 1 << 16))
            if not data:
                self.loop.on_readable(reading, None)
                os.close(reading)
                self._on_record(find_record(output.decode(errors="replace"), self._job.id))

        argv = ["scontrol", "show", "job", self._job.name]
        _, reading, writing = spawn_transport(self.loop, argv, os.environ, lambda: None)
        self.loop.on_readable(reading, read)
        os.close(writing)

    def _on_record(self, record: Record | None) -> None:
        if record and self._log_start is None:
            self._log_start = disk_process.call_with_timeout(
                self.loop, _LOG_TIMEOUT, functools.partial(_file_size, record.log)
            )
        if not record or not record.limit:
            self.loop.after(_RECHECK if record else _RETRY, self._ask_scontrol)
            return
        left = record.limit - record.elapsed
        # A job that starts late in its allocation must not be stopped at its first step.
        self._left_at_first = self._left_at_first or max(left, 1)
        ahead = self._job.save_ahead
        if ahead is None:
            ahead = min(SAVE_AHEAD, record.limit / 5, self._left_at_first / 2)
        if ahead and left > ahead + 1:
            self.loop.after(min(left - ahead, _RECHECK), self._ask_scontrol)
        elif ahead:
            self.is_near = True
            text = f"Slurm's time limit is {formatting.duration(max(left, 0))} away: asking ranks to save a checkpoint"
            self._announce(events.Notice(text))
            self._announce(events.Interrupted(signal.SIGUSR1))


def _file_size(path: str) -> int | None:
    with contextlib.suppress(OSError):
        return os.stat(path).st_size
    return None
