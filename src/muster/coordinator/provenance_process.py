"""The child that records what was launched, so that neither git nor a slow disk delays the job's start."""

import signal
from collections.abc import Callable

from muster.job.model import Invocation, Job
from muster.system import processes
from muster.system.event_loop import Loop

_WAIT_AFTER_JOB = 2.0


class ProvenanceProcess:
    """Runs `provenance/capture.py`. `on_done` is called when the child has ended, or has been given up on."""

    def __init__(self, loop: Loop, on_done: Callable[[], object]) -> None:
        self._loop, self._on_done = loop, on_done
        self._pid: int | None = None

    @property
    def is_running(self) -> bool:
        return self._pid is not None

    def start(self, run_folder: str, invocation: Invocation, job: Job, *, was_submitted: bool) -> None:
        """Start recording. A job that was submitted already has a record of the command that submitted it."""

        def record() -> None:
            processes.die_with_parent()
            processes.release_streams()
            from muster.provenance import capture

            if was_submitted:
                capture.record_start(run_folder, invocation, job)
            else:
                capture.record_launch([run_folder], invocation, job)

        self._pid = processes.fork("muster-record", record, keep=[])
        self._loop.on_exit[self._pid] = lambda _: self._end()

    def finish(self) -> None:
        """Give the child a short time to end, now that the job has."""
        if self.is_running:
            self._loop.after(_WAIT_AFTER_JOB, self._give_up)

    def _give_up(self) -> None:
        if self._pid is not None:
            processes.send([-self._pid], signal.SIGKILL)
            self._end()

    def _end(self) -> None:
        self._pid = None
        self._on_done()
