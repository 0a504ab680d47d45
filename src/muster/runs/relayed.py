"""The local run of a job whose coordinator is on machines that do not share this disk."""

import os
import socket
import threading
import time
from collections.abc import Callable, Sequence

from muster.job.model import Job
from muster.protocol import events
from muster.protocol.verdict import Verdict
from muster.runs import layout, writer
from muster.system import network


class RelayedRun(writer.RunWriter):
    """A run that the process which follows the job fills from the scheduler's log. Each host counts as one rank."""

    def __init__(
        self, job: Job, submitted: events.Submitted, hosts: Sequence[str], warn: Callable[[str], None]
    ) -> None:
        super().__init__(writer.new_folder(job.name or layout.default_name(job.program)), warn)
        writer.note_submitted(self.folder, submitted)
        # The run has no control socket, which is how readers know that it is relayed.
        self.record(
            events.RunOpened(
                layout.FORMAT,
                self.name,
                job.program.target,
                job.folder,
                machine=network.machine_id(),
                pid=os.getpid(),
                node=socket.gethostname(),
            )
        )
        self.record(events.Planned(1, tuple(events.PlannedHost(name, index, 1) for index, name in enumerate(hosts))))
        # The follower blocks in the scheduler's client for minutes at a time.
        threading.Thread(target=self._keep_beating, daemon=True).start()

    def record(self, event: events.Event) -> None:
        """Append an event to the run."""
        self.write(events.Entry(time.time(), None, event))

    def finish(self, verdict: Verdict) -> None:
        """Record the verdict, and mark the run as ended."""
        self.record(verdict)
        self.leave()

    def _keep_beating(self) -> None:
        while True:
            time.sleep(layout.HEARTBEAT)
            self.beat()
