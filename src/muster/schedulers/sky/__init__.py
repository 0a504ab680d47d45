"""SkyPilot: running a job on cloud machines, which SkyPilot starts and ends."""

import os
from typing import TYPE_CHECKING

from muster.errors import MusterError
from muster.schedulers.base import Allocation, Detection, Flag, Submission

if TYPE_CHECKING:
    from muster.runs.reader import Run
    from muster.runs.status import SchedulerStatus


class SkyPilot:
    """Implements `Scheduler`."""

    title = "SkyPilot"
    reads_task_files = True
    has_own_disk = False
    flags: tuple[Flag, ...] = (
        Flag("--cluster", "the cluster to make or reuse", "NAME"),
        Flag("--cloud", "the cloud, and optionally the region, to run in", "NAME[/REGION]"),
        Flag("--spot", "use spot machines", kind="switch"),
        Flag("--idle-minutes", "stop the machines after they have been idle this long", "N", "count"),
        Flag("--down", "terminate the machines when the job ends, however it ends", kind="switch"),
    )

    def submit(self, submission: Submission) -> int:
        from muster.schedulers.sky import submit

        return submit.submit(submission)

    def detect(self, detection: Detection) -> Allocation | None:
        """Join the nodes of a job that Muster submitted. Under the user's own `sky launch`, their flags decide."""
        if detection.submitted_to != "sky":
            return None
        allocation = Allocation("sky", shares_screen=True)
        count = int(os.environ.get("SKYPILOT_NUM_NODES") or 1)
        if count == 1:
            return allocation
        first_host, key = os.environ["SKYPILOT_NODE_IPS"].split()[0], os.environ.get("SKYPILOT_TASK_ID", "sky")
        return allocation.with_rendezvous(first_host, key, count, int(os.environ.get("SKYPILOT_NODE_RANK") or 0))

    def status(self, run: "Run") -> "SchedulerStatus":
        from muster.schedulers.sky import diagnose

        assert run.submitted
        return diagnose.UnfollowedJob(run.submitted.id)

    def cancel(self, run: "Run") -> bool:
        from muster.schedulers.sky import submit

        submit.cancel(run)
        return True

    def exec_on(self, run: "Run", arguments: list[str], *, interactive: bool = False) -> int | None:
        assert run.submitted
        hint = f"try `ssh {run.submitted.id}`, and `muster {arguments[0]}` there"
        raise MusterError(f"{run.name} runs on a cloud", hint=hint)

    def clean(self, run: "Run") -> None:
        pass
