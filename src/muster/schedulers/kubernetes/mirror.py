"""Bringing the run on the user's machine up to date, from the first pod and from what the cluster says.

Any command that asks how the run stands comes here, until the run has its final verdict.
"""

import contextlib
import json
import time
from pathlib import Path
from typing import NamedTuple

from muster import formatting
from muster.diagnosis.verdict import Outcome
from muster.errors import MusterError
from muster.protocol.verdict import Cause, Verdict
from muster.runs import layout
from muster.runs.reader import Run
from muster.schedulers.kubernetes import cluster, diagnose, notes
from muster.schedulers.kubernetes.copying import Copier
from muster.schedulers.kubernetes.diagnose import Pod
from muster.schedulers.kubernetes.kubectl import KubectlError, in_pod
from muster.schedulers.kubernetes.manifests import JOB_LABEL
from muster.schedulers.kubernetes.tracked_job import TrackedJob
from muster.schedulers.kubernetes.verdicts import Verdicts

_FRESH_FOR = 0.5  # One command asks several times.


class Status(NamedTuple):
    """Implements `SchedulerStatus`. A job that has ended needs none, because its run then has a verdict."""

    waiting: str | None
    trouble: str | None  # Why the cluster could not be asked. The run is then as it was last seen.

    def is_alive(self, *, has_heartbeat: bool, requeued: bool) -> bool:
        return True

    def explain(self, recorded: Outcome, *, requeued: bool) -> Outcome:
        return recorded


def update(run: Run) -> Status:
    """Copy what is new, record the verdict if the job has ended, and refresh `run`."""
    with notes.locked(run.folder) as known:
        run.refresh()
        if not run.final_verdict and not 0 <= time.time() - known.updated_at < _FRESH_FOR:
            job = TrackedJob(run, known)
            try:
                waiting, trouble = _Mirror(job).update(), None
            except MusterError as error:
                said = formatting.shorten((error.evidence or error.message).splitlines()[-1], 300)
                waiting, trouble = known.waiting, f"the cluster cannot be asked: {said}"
            known = job.notes._replace(waiting=waiting, trouble=trouble, updated_at=time.time())
            known.save(run.folder)
    return Status(known.waiting, known.trouble)


class _Mirror:
    """One update of a run."""

    def __init__(self, job: TrackedJob) -> None:
        self._job, self._verdicts = job, Verdicts(job)
        self._copier = Copier(job, self._verdicts)

    def update(self) -> str | None:
        """Return why no rank is running, if the job has not ended and none is."""
        run, state = self._job.run, self._job.ask_cluster()
        trouble = None
        for uid, pod in state.pods.items():
            if pod.number == 0 and not run.final_verdict:
                if pod.state == "ended":
                    self._copier.copy_from_log(uid, pod)
                elif pod.state == "running":
                    trouble = self._copier.copy_from_running(uid, pod)
        if not run.final_verdict:
            self._verdicts.take_another_pods()
        if not run.final_verdict and state.is_over:
            self._job.record(self._verdicts.from_cluster())
        has_ranks = run.opened is not None and run.recorded is None and state.first_pod is not None
        if not run.final_verdict and self._job.notes.is_stopping:
            self._stop(state.first_pod if has_ranks else None)
        if not run.final_verdict and not has_ranks and not trouble:
            self._end_if_a_pod_never_comes()
        if run.final_verdict:
            self._finish(run.final_verdict)
            return None
        if has_ranks:
            return None
        return trouble or (cluster.why_waiting(self._job.kubectl, self._job.notes.job, state) if state.job else None)

    def _stop(self, first_pod: Pod | None) -> None:
        """Ask the coordinator in that pod to stop the job. A job that has none is deleted."""
        if first_pod is None:
            self._delete_job()
            text = "`muster stop` was run while the job had no ranks"
            self._job.record(self._job.ended(Outcome(Cause("interrupted", text, text, source="request"), 143)))
        elif not self._job.notes.has_passed_on_stop:
            self._job.kubectl.call(*in_pod(first_pod.name, self._job.notes.python, "muster", "stop", "--no-wait"))
            self._job.note(has_passed_on_stop=True)

    def _end_if_a_pod_never_comes(self) -> None:
        """End a job whose pods wait for one that is lost for good, as they would hold their GPUs for an hour."""
        job, run = self._job.state.job, self._job.run
        if not job or (run.opened and not run.recorded) or not job.get("status", {}).get("failedIndexes"):
            return
        pods = sorted(self._job.notes.pods.values(), key=lambda pod: pod.created)
        for pod in reversed({pod.number: pod for pod in pods}.values()):  # The others have been replaced.
            if pod.ending and pod.ending.kind == "setup":
                self._fail_job()
            # Without a first pod to say otherwise, a pod that has run may have been part of an attempt. The other
            # pods then give a better verdict.
            elif pod.ending and not run.opened and (self._job.state.first_pod or pod.exit_code is None):
                self._delete_job()
            else:
                continue
            self._job.record(self._job.ended(diagnose.explain(pod)))
            return

    def _fail_job(self) -> None:
        """Make the Job end its running pods. Unlike a deletion, this keeps those that failed, and their logs."""
        patch = json.dumps({"spec": {"backoffLimit": 0}})
        self._job.kubectl.call("patch", "job", self._job.notes.job, "--type=merge", f"--patch={patch}")

    def _delete_job(self) -> None:
        self._job.kubectl.call("delete", "jobs", f"--selector={JOB_LABEL}={self._job.notes.job}", "--wait=false")

    def _finish(self, verdict: Verdict) -> None:
        for name in (layout.ALIVE, notes.WORKDIR_ARCHIVE):
            Path(self._job.run.folder, name).unlink(missing_ok=True)
        job = self._job.state.job
        if verdict.cause and job and job["spec"]["backoffLimitPerIndex"] and not diagnose.job_ending(job):
            with contextlib.suppress(KubectlError):  # Pods that replaced these would only find that the job has ended.
                self._fail_job()
