"""Completing a job's verdicts with what only the cluster knows, and making one when no pod has."""

import time
from pathlib import Path

from muster import formatting
from muster.diagnosis.verdict import Outcome, revised, unexplained
from muster.protocol.verdict import Cause, Verdict
from muster.schedulers.kubernetes import cluster, diagnose, record
from muster.schedulers.kubernetes.diagnose import Pod
from muster.schedulers.kubernetes.pod import settings
from muster.schedulers.kubernetes.tracked_job import TrackedJob

_KUBELET_DELAY = 2.0  # A pod's status follows its container's end within about this many seconds.
_MAY_BE_A_PODS_END = ("host-lost", "preempted", "signal")


class Verdicts:
    """The verdicts of one update of a run, which waits at most once for the cluster to catch up."""

    def __init__(self, job: TrackedJob) -> None:
        self._job = job
        self._has_asked_again = False

    def explained(self, verdict: Verdict) -> Verdict:
        """Return the verdict with the cluster's reasons. Inside the job, a pod's end is only a signal or a silence."""
        earlier = []
        for each in verdict.earlier:
            pod = self._pod_to_blame(each.attempt, each.cause)
            earlier.append(each._replace(cause=diagnose.explain(pod, each.cause).cause) if pod else each)
        verdict, cause = verdict._replace(earlier=tuple(earlier)), verdict.cause
        if cause and cause.kind in ("preempted", "host-lost") and self._is_suspended():
            text = f"the Job {self._job.notes.job} was suspended"
            cause = cause._replace(kind="preempted", headline=text, summary=text, source="scheduler")
            return verdict._replace(cause=cause, requeued=True, no_retry=None)  # It starts again when it is resumed.
        if cause and (pod := self._pod_to_blame(verdict.attempts, cause)):
            return revised(verdict, diagnose.explain(pod, cause))
        if cause and cause.kind == "host-lost":  # The cluster takes longer than Muster to miss a node.
            nodes = {
                pod.host: pod.node for pod in self._job.notes.pods.values() if pod.host in cause.hosts and pod.node
            }
            lines = (f"The pod {host} is on the node {node}." for host, node in nodes.items())
            return verdict._replace(cause=cause._replace(evidence=(*cause.evidence, *lines)))
        return verdict

    def _is_suspended(self) -> bool:
        job = self._job.ask_cluster().job  # That may have happened since this update began.
        return job is not None and bool(job["spec"].get("suspend"))

    def _pod_to_blame(self, attempt: int, cause: Cause) -> Pod | None:
        """Return the earliest pod whose end fits the cause, and has not been blamed for another attempt."""
        if cause.kind in _MAY_BE_A_PODS_END and str(attempt) not in self._job.notes.blamed:
            uid = self._unblamed(cause)
            if uid is None and not self._has_asked_again:
                self._has_asked_again = True
                time.sleep(_KUBELET_DELAY)
                self._job.ask_cluster()
                preempted = cluster.preempted_pods(self._job.kubectl, self._job.notes.job)
                explained = {
                    uid: pod for uid, pod in self._job.notes.pods.items() if pod.ending or uid not in preempted
                }
                self._job.note(pods=preempted | explained)
                uid = self._unblamed(cause)
            if uid:
                self._job.note(blamed=self._job.notes.blamed | {str(attempt): uid})
        return self._job.notes.pods.get(self._job.notes.blamed.get(str(attempt), ""))

    def _unblamed(self, cause: Cause) -> str | None:
        pods = {uid: pod for uid, pod in self._job.notes.pods.items() if uid not in self._job.notes.blamed.values()}
        return next((uid for uid, pod in pods.items() if diagnose.could_explain(pod, cause)), None)

    def take_another_pods(self) -> None:
        """Use the verdict of a pod that is not the first, if the first has none to give."""
        pods = self._job.state.pods
        first_may_answer = any(pod.number == 0 and pod.state == "running" for pod in pods.values())
        for uid, pod in [(uid, pod) for uid, pod in pods.items() if pod.number and pod.state == "ended"][-3:]:
            if first_may_answer or (log := self._job.unread_log(uid, pod, lines=500)) is None:
                continue
            if (verdict := record.verdict_in_log(log)) and not verdict.requeued:
                self._job.record(self.explained(verdict))
                return

    def from_cluster(self) -> Verdict:
        """Return the verdict of a job that has ended with no pod left to give one."""
        run, job, name = self._job.run, self._job.state.job, self._job.notes.job
        if run.recorded:  # It was to go on.
            why = f"the Job {name} " + (f"ended, as {diagnose.job_ending(job)}" if job else "was deleted")
            return run.recorded._replace(requeued=False, no_retry=why)
        if job is None and self._was_deleted_under_its_pods():
            text = f"the Job {name} was deleted"
            return self._job.ended(Outcome(Cause("interrupted", text, text, source="scheduler"), 143))
        if job is None:
            text = f"the Job {name} was deleted, or its time to live passed, before its verdict was copied"
            return self._job.ended(unexplained(text, exit_code=None))
        if (ending := diagnose.job_ending(job) or "").startswith("Complete"):
            return self._job.ended(None)
        if uid := self._unblamed(Cause("unknown", "", "")):
            return self._job.ended(diagnose.explain(self._job.notes.pods[uid]))
        cause, code = unexplained(f"no pod left a verdict, and the Job {name} ended as {ending}")[:2]
        screen = Path(run.folder, record.SCREEN_FILES[2])
        last_lines = screen.read_bytes()[-2000:].decode(errors="replace").splitlines()[-6:] if screen.exists() else []
        return self._job.ended(Outcome(cause._replace(evidence=tuple(map(formatting.printable, last_lines))), code))

    def _was_deleted_under_its_pods(self) -> bool:
        """Return whether all pods were seen to be told to end. At the end of a time to live, they had exited."""
        pods = self._job.notes.pods.values()
        return bool(pods) and all(pod.ending and pod.exit_code in (None, settings.SIGNALLED) for pod in pods)
