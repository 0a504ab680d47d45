"""Asking the cluster about one job."""

from typing import NamedTuple

from muster import formatting
from muster.schedulers.kubernetes import diagnose
from muster.schedulers.kubernetes.diagnose import Pod
from muster.schedulers.kubernetes.kubectl import Kubectl, Object
from muster.schedulers.kubernetes.manifests import JOB_LABEL


class JobState(NamedTuple):
    """A Job and its pods, at one moment."""

    job: Object | None  # None once it has been deleted.
    pods: dict[str, Pod]  # By uid, the oldest first.

    @property
    def is_over(self) -> bool:
        """Whether no pod runs, and none will."""
        has_ended = self.job is None or diagnose.job_ending(self.job) is not None
        return has_ended and all(pod.state != "running" for pod in self.pods.values())

    @property
    def first_pod(self) -> Pod | None:
        """The running pod with the index 0."""
        return next((pod for pod in reversed(self.pods.values()) if pod.number == 0 and pod.state == "running"), None)


def read_job(kubectl: Kubectl, name: str) -> JobState:
    """Return the Job of this name, and its pods."""
    found = kubectl.get("jobs,pods", f"--selector={JOB_LABEL}={name}")
    pods = {each["metadata"]["uid"]: diagnose.read_pod(each, name) for each in found if each["kind"] == "Pod"}
    job = next((each for each in found if each["kind"] == "Job"), None)
    pods = {uid: diagnose.with_deadline(pod, job or {}) for uid, pod in pods.items()}
    return JobState(job, dict(sorted(pods.items(), key=lambda each: each[1].created)))


def preempted_pods(kubectl: Kubectl, name: str) -> dict[str, Pod]:
    """Return the job's pods that were preempted, by uid. Most clusters keep such events for an hour."""
    events = kubectl.get("events", "--field-selector=involvedObject.kind=Pod,reason=Preempted")
    pods = {event["involvedObject"].get("uid", ""): diagnose.preempted_pod(event, name) for event in events}
    return {uid: pod for uid, pod in pods.items() if pod}


def why_waiting(kubectl: Kubectl, name: str, state: JobState) -> str:
    """Say, in the cluster's own words, why the job's pods are not all running."""
    assert state.job

    def latest_event(about: str, *selectors: str) -> str:
        selector = ",".join([f"involvedObject.name={about}", *selectors])
        words = diagnose.latest_words(kubectl.get("events", f"--field-selector={selector}"))
        return f": {words}" if words else ""

    spec = state.job["spec"]
    # In a short job a pod can succeed before the run has been copied, and it is then not missing.
    usable = (pod for pod in state.pods.values() if pod.state != "ended" or pod.exit_code == 0)
    current = {pod.number: pod for pod in usable if not pod.ending}
    if spec.get("suspend"):
        return f"the Job {name} is suspended, as it is while it waits in a queue{latest_event(name)}"
    if len(current) < spec["completions"]:
        count = f"{len(current)} of its {formatting.count(spec['completions'], 'pod')}"
        return f"the Job {name} has {count}{latest_event(name, 'type=Warning')}"
    if pending := [pod for pod in current.values() if pod.state == "pending"]:
        pod = max(pending, key=lambda pod: bool(pod.pending))
        others = f" and {len(pending) - 1} more are" if len(pending) > 1 else " is"
        return f"the pod {pod.host}{others} pending{f': {pod.pending}' if pod.pending else latest_event(pod.name)}"
    if lost := [pod for pod in current.values() if pod.state == "unreachable"]:
        return f"{lost[0].node} does not answer, and Kubernetes has not yet replaced its pod {lost[0].host}"
    return f"the pods of the Job {name} are starting"
