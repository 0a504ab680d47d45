"""Watching a job from inside, so that ranks hear in good time of its time limit and of its preemption."""

import contextlib
import functools
import os
import signal
import time
from collections.abc import Callable

from muster import formatting
from muster.coordinator import disk_process
from muster.engines import spawn_transport
from muster.protocol import events
from muster.schedulers.slurm import client
from muster.schedulers.slurm.parse import Record, find_record
from muster.schedulers.slurm.requeue import SlurmJob
from muster.system import processes
from muster.system.event_loop import Loop

SAVE_AHEAD = 300.0
_RECHECK = 900.0  # An administrator can change the time limit, and the clock stops while a job is suspended.
_RETRY = 30.0
_LOG_TIMEOUT = 1.0  # The job's log is on a shared disk, which may be stalled.
# This prints a line on SIGTERM, and exits when the coordinator does.
_RELAY = "trap 'echo TERM; exit' TERM; trap '' HUP INT USR1 USR2; read -r _"


class JobWatcher:
    """Asks ranks for a checkpoint shortly before the time limit.

    Slurm's own --signal would need a line in the user's script, and comes up to a minute early.
    """

    def __init__(
        self,
        loop: Loop,
        job: SlurmJob,
        announce: Callable[[events.Event], object],
        on_batch_job: Callable[[Record], object],
    ) -> None:
        self.loop = loop
        self.near_limit: Record | None = None  # The job's record when ranks were asked to save.
        self.first_record: Record | None = None
        self._on_batch_job = on_batch_job  # It is called once, if the job turns out to be a batch job.
        self._job, self._announce = job, announce
        self._left_at_first: float | None = None
        self._log_start: int | None = None  # What comes before is from earlier steps, or from before a requeue.
        loop.after(1, self._ask_scontrol)

    def log_since_start(self, record: Record) -> str:
        """Return the end of what has been written to the job's log since this coordinator started."""
        if self._log_start is None:
            return ""
        read = functools.partial(client.end_of_log, record.log, self._log_start)
        return disk_process.call_with_timeout(self.loop, _LOG_TIMEOUT, read) or ""

    def _ask_scontrol(self) -> None:
        if not processes.which("scontrol", os.environ):
            self._on_record(None)
            return
        output = bytearray()

        def read() -> None:
            # The output is read as it comes, because the record of a job on many nodes does not fit in a pipe.
            output.extend(data := os.read(reading, 1 << 16))
            if not data:
                self.loop.on_readable(reading, None)
                os.close(reading)
                self._on_record(find_record(output.decode(errors="replace"), self._job.id))

        argv = ["scontrol", "show", "job", self._job.name]
        _, reading, writing = spawn_transport(self.loop, argv, client.environment(), lambda: None)
        self.loop.on_readable(reading, read)
        os.close(writing)

    def _on_record(self, record: Record | None) -> None:
        if record and self._log_start is None:
            self._log_start = disk_process.call_with_timeout(
                self.loop, _LOG_TIMEOUT, functools.partial(_file_size, record.log)
            )
        if record and not self.first_record:
            self.first_record = record
            if record.is_batch:
                self._on_batch_job(record)
        # The environment does not follow a change of the limit, so it serves only where scontrol never answers.
        record = record if self.first_record else _record_from_environment()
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
            self.near_limit = record
            text = f"Slurm's time limit is {formatting.duration(max(left, 0))} away: asking ranks to save a checkpoint"
            self._announce(events.Notice(text))
            self._announce(events.Interrupted(signal.SIGUSR1))

    def relay_sigterm(self) -> None:
        """Start an idle step that passes on SIGTERM. When a preemption's GraceTime begins, only steps get that."""
        node = os.environ.get("SLURMD_NODENAME")
        if not node or not processes.which("srun", os.environ):
            return

        def read() -> None:
            data = os.read(reading, 1 << 16)
            if data.endswith(b"TERM\n"):
                self._announce(events.Interrupted(signal.SIGTERM))
            elif not data:
                self.loop.on_readable(reading, None)
                os.close(reading)
                os.close(writing)

        argv, env = client.step_command(self._job.id, [node], ["--quiet", "--gres=none", "--chdir=/"])
        _, reading, writing = spawn_transport(self.loop, [*argv, "sh", "-c", _RELAY], env, lambda: None)
        self.loop.on_readable(reading, read)


def _file_size(path: str) -> int | None:
    with contextlib.suppress(OSError):
        return os.stat(path).st_size
    return None


def _record_from_environment() -> Record | None:
    """Return the job's times as Slurm 23.02 and later export them, which is all that a container knows."""
    start, end = (os.environ.get(f"SLURM_JOB_{which}_TIME", "") for which in ("START", "END"))
    if not (start.isdecimal() and end.isdecimal()):
        return None
    return Record("RUNNING", limit=int(end) - int(start), elapsed=time.time() - int(start))
