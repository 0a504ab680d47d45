"""Slurm: submitting with sbatch, running inside an allocation, requeueing, and explaining why Slurm ended a job."""

import os
from typing import TYPE_CHECKING

from muster.schedulers.base import Allocation, Detection, Flag, Submission

if TYPE_CHECKING:
    from muster.runs.reader import Run
    from muster.runs.status import SchedulerStatus


class Slurm:
    """Implements `Scheduler`."""

    title = "Slurm"
    reads_task_files = False
    has_own_disk = False
    flags: tuple[Flag, ...] = (
        Flag("--partition", "the partition to submit to", "NAME"),
        Flag("--account", "the account to charge", "NAME"),
        Flag("--time", "the time limit, as sbatch takes it", "LIMIT"),
        Flag("--sbatch", "any other sbatch option, as in --sbatch=--mem=64G", "OPTION", "options"),
        Flag("--max-requeues", "how often the job may be requeued (default: 10)", "N", "count", 10, needs_on=False),
        Flag(
            "--save-ahead",
            "ask for a checkpoint this long before the time limit (default: 300)",
            "SECONDS",
            "seconds",
            needs_on=False,
        ),
    )

    def submit(self, submission: Submission) -> int:
        from muster.schedulers.slurm import submit

        return submit.submit(submission)

    def detect(self, detection: Detection) -> Allocation | None:
        if not os.environ.get("SLURM_JOB_ID"):
            return None
        from muster.schedulers.slurm import detect

        return detect.detect(detection)

    def status(self, run: "Run") -> "SchedulerStatus":
        from muster.schedulers.slurm import status

        return status.SlurmStatus(run)

    def cancel(self, run: "Run") -> bool:
        from muster.schedulers.slurm import status

        return status.cancel(run)

    def exec_on(self, run: "Run", arguments: list[str], *, interactive: bool = False) -> int | None:
        from muster.schedulers.slurm import status

        return status.exec_on(run, arguments, interactive=interactive)

    def clean(self, run: "Run") -> None:
        pass
