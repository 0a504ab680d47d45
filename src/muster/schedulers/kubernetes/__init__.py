"""Kubernetes: running a job as an Indexed Job, through the user's kubectl and with no more than the `edit` role.

`submit.py` creates the objects that `manifests.py` describes. Each pod runs `pod/`, which starts the user's `muster`
command once all pods have met. The first pod coordinates, and keeps the run. `mirror.py` copies that run to the user's
machine whenever a command there asks about it.
"""

from typing import TYPE_CHECKING

from muster.schedulers.base import Allocation, Detection, Flag, Submission

if TYPE_CHECKING:
    from muster.runs.reader import Run
    from muster.runs.status import SchedulerStatus


class Kubernetes:
    """Implements `Scheduler`."""

    title = "Kubernetes"
    reads_task_files = False
    has_own_disk = True
    flags: tuple[Flag, ...] = (
        Flag("--namespace", "the namespace to run in (default: that of kubectl's context)", "NAME"),
        Flag("--pod-template", "a pod's YAML, for volumes, resources, tolerations, node selectors and labels", "FILE"),
        Flag("--ttl", "how long the cluster keeps the job after its end (default: 604800, a week)", "SECONDS", "count"),
    )

    def submit(self, submission: Submission) -> int:
        from muster.schedulers.kubernetes import submit

        return submit.submit(submission)

    def detect(self, detection: Detection) -> Allocation | None:
        """Join the pods of a job that Muster submitted. In the user's own manifests, their flags decide."""
        if detection.submitted_to != "kubernetes":
            return None
        from muster.schedulers.kubernetes.pod import hooks

        return hooks.allocation(detection)

    def status(self, run: "Run") -> "SchedulerStatus":
        from muster.schedulers.kubernetes import control

        return control.status(run)

    def cancel(self, run: "Run") -> bool:
        from muster.schedulers.kubernetes import control

        control.stop(run)
        return True

    def exec_on(self, run: "Run", arguments: list[str], *, interactive: bool = False) -> int | None:
        from muster.schedulers.kubernetes import control

        return control.run_in_first_pod(run, arguments, interactive=interactive)

    def clean(self, run: "Run") -> None:
        from muster.schedulers.kubernetes import control

        control.delete_job(run)
