"""What the cluster's objects say: why pods are pending, and why one ended. Nothing here does I/O."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from muster import formatting
from muster.diagnosis.verdict import Outcome
from muster.protocol.verdict import Cause, Kind
from muster.schedulers.kubernetes.pod.settings import CONTAINER

_Object = dict[str, Any]

# The reasons of a pod's DisruptionTarget condition.
_DISRUPTIONS: dict[str, tuple[Kind, str]] = {
    "PreemptionByScheduler": ("preempted", "was preempted"),
    "EvictionByEvictionAPI": ("preempted", "was evicted"),
    "TerminationByKubelet": ("preempted", "was evicted by its node"),
    "DeletionByTaintManager": ("host-lost", "lost its node"),
    "DeletionByPodGC": ("host-lost", "lost its node"),
}
_MEMORY_HINT = "raise the container's memory limit in --pod-template; files in /dev/shm count towards it"
_PYTHON_HINT = "check that the image has `python3`, or name its interpreter with --python"
_STARTING = ("ContainerCreating", "PodInitializing")


class Ending(NamedTuple):
    """Why the cluster ended a pod."""

    kind: Kind
    text: str  # As in "was evicted".
    message: str = ""  # The cluster's own words.
    exit_code: int = 143
    hint: str | None = None


_DELETED = Ending("preempted", "was deleted")


class Pod(NamedTuple):
    """What matters of a pod."""

    name: str
    host: str  # Its host name, by which Muster knows it, and which its replacement has too.
    number: int  # Its index in the Job.
    created: str
    node: str
    state: Literal["pending", "running", "unreachable", "ended", "gone"]
    pending: str = ""  # Why it is, in the cluster's words.
    ending: Ending | None = None
    exit_code: int | None = None


def read_pod(pod: _Object, job: str) -> Pod:
    """Return what matters of a pod's JSON."""
    metadata, status = pod["metadata"], pod.get("status", {})
    index = int(metadata.get("annotations", {}).get("batch.kubernetes.io/job-completion-index", 0))
    conditions = {each["type"]: each for each in status.get("conditions", [])}
    states = {each["name"]: each.get("state", {}) for each in status.get("containerStatuses", [])}
    own = states.get(CONTAINER, {})
    result = Pod(
        metadata["name"],
        f"{job}-{index}",
        index,
        metadata["creationTimestamp"],
        pod["spec"].get("nodeName", ""),
        "pending",
    )._replace(ending=_ending(pod, conditions, own), exit_code=own.get("terminated", {}).get("exitCode"))
    if "terminated" in own or status.get("phase") in ("Succeeded", "Failed"):
        return result._replace(state="ended")
    if "running" in own:
        # When a node stops answering, its pods lose only this one of their two conditions of readiness.
        is_ready, were_ready = (conditions.get(name, {}).get("status") for name in ("Ready", "ContainersReady"))
        return result._replace(state="unreachable" if (is_ready, were_ready) == ("False", "True") else "running")
    return result._replace(pending=_why_pending(status, conditions))


def _why_pending(status: _Object, conditions: dict[str, _Object]) -> str:
    scheduled = conditions.get("PodScheduled", {})
    if scheduled.get("status") == "False":
        return _words(scheduled)
    containers = [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]
    waits = (each.get("state", {}).get("waiting", {}) for each in containers)
    return next((_words(wait) for wait in waits if wait.get("reason", _STARTING[0]) not in _STARTING), "")


def _ending(pod: _Object, conditions: dict[str, _Object], container: _Object) -> Ending | None:
    status, terminated = pod.get("status", {}), container.get("terminated", {})
    disruption = conditions.get("DisruptionTarget", {})
    if terminated.get("reason") == "OOMKilled":
        limits = pod["spec"]["containers"][0].get("resources", {}).get("limits", {})
        limit = f" at its limit of {limits['memory']}" if "memory" in limits else ""
        return Ending("out-of-memory", f"ran out of memory{limit} (OOMKilled)", exit_code=137, hint=_MEMORY_HINT)
    if status.get("reason") == "Evicted":
        return Ending(*_DISRUPTIONS["TerminationByKubelet"], status.get("message", ""))
    if disruption.get("status") == "True":
        kind, text = _DISRUPTIONS.get(disruption.get("reason", ""), ("preempted", "was disrupted"))
        return Ending(kind, text, disruption.get("message", ""), 143 if kind == "preempted" else 1)
    if terminated.get("reason") in ("StartError", "ContainerCannotRun"):
        return Ending("setup", "could not start its container", terminated.get("message", ""), 1, _PYTHON_HINT)
    if status.get("phase") == "Failed" and status.get("reason"):  # The kubelet refused it, or a deadline passed.
        return Ending("setup", f"failed with {status['reason']}", status.get("message", ""), 1)
    return _DELETED if "deletionTimestamp" in pod["metadata"] else _failed_init_container(pod)


def _failed_init_container(pod: _Object) -> Ending | None:
    # A sidecar is listed among these too, but it is restarted when it fails, and killed when the pod ends.
    sidecars = {each["name"] for each in pod["spec"].get("initContainers", []) if each.get("restartPolicy") == "Always"}
    for each in pod.get("status", {}).get("initContainerStatuses", []):
        name, terminated = each["name"], each.get("state", {}).get("terminated", {})
        if terminated.get("exitCode") and name not in sidecars:
            text = f"failed in its init container {name}, which exited with code {terminated['exitCode']}"
            logs = f"kubectl logs {pod['metadata']['name']} -c {name} -n {pod['metadata']['namespace']}"
            said = _words(terminated)
            return Ending("setup", text, "" if said == "Error" else said, 1, f"`{logs}` shows that container's output")
    return None


def preempted_pod(event: _Object, job: str) -> Pod | None:
    """Return what the scheduler's event still says of one of the job's pods, which may have gone long ago."""
    name = event["involvedObject"].get("name", "")
    index = name.removeprefix(f"{job}-").partition("-")[0]
    if not name.startswith(f"{job}-") or not index.isdecimal():
        return None
    ending = Ending(*_DISRUPTIONS["PreemptionByScheduler"], event.get("message", ""))
    return Pod(name, f"{job}-{index}", int(index), event["metadata"]["creationTimestamp"], "", "gone", ending=ending)


def latest_words(events: Iterable[_Object]) -> str:
    """Return the reason and the message of the latest warning, or else of the latest event, if that explains a wait."""

    def rank(event: _Object) -> tuple[bool, str]:
        return event.get("type") == "Warning", event.get("lastTimestamp") or event.get("eventTime") or ""

    # Times are in whole seconds, and the stable sort keeps the events of one second in their order.
    ranked = sorted((event for event in events if not _is_routine(event)), key=rank)
    return _words(ranked[-1]) if ranked and not _is_a_finished_step(ranked[-1]) else ""


def _is_a_finished_step(event: _Object) -> bool:
    """Of a pod's normal events, such as Scheduled, Pulled and Started, only Pulling is about something unfinished."""
    is_a_pods = event["involvedObject"].get("kind") == "Pod"
    return is_a_pods and event.get("type") == "Normal" and event.get("reason") != "Pulling"


def _is_routine(event: _Object) -> bool:
    if event.get("reason") == "FailedScheduling":  # The pod's own status says this for as long as it is true.
        return True
    # The Job is created just before its ConfigMaps and its Secret, so a quick kubelet misses them at first. A busy
    # one may also be late to fill its cache of them.
    is_early = any(words in event.get("message", "") for words in ('volume "muster-', "cache: timed out"))
    return event.get("reason") == "FailedMount" and is_early and bool(event.get("count", 1) < 5)


def job_ending(job: _Object) -> str | None:
    """Return how the Job has ended, in its own words, or None while it has not."""
    for condition in job.get("status", {}).get("conditions", []):
        if condition["type"] in ("Complete", "Failed") and condition["status"] == "True":
            return f"{condition['type']}: {_words(condition)}".removesuffix(": ")
    return None


def with_deadline(pod: Pod, job: _Object) -> Pod:
    """Return the pod with the reason for its deletion, if that is the Job's deadline. The pod itself does not say."""
    reasons = {each.get("reason") for each in job.get("status", {}).get("conditions", []) if each["status"] == "True"}
    if pod.ending != _DELETED or "DeadlineExceeded" not in reasons:
        return pod
    hint = "raise the Job's activeDeadlineSeconds in --pod-template"
    return pod._replace(ending=Ending("preempted", "was ended at the Job's deadline", hint=hint))


def explain(pod: Pod, seen: Cause | None = None) -> Outcome:
    """Return the outcome of a job whose pod the cluster has ended. `seen` is the cause that the job itself found."""
    assert pod.ending
    ending = pod.ending
    text = f"the pod {pod.host}{f' on {pod.node}' if pod.node else ''} {ending.text}"
    said = (f"Kubernetes says: {formatting.printable(ending.message)}",) if ending.message else ()
    cause = (seen or Cause(ending.kind, text, text))._replace(
        kind=ending.kind, headline=text, summary=text, hosts=(pod.host,), hint=ending.hint, source="scheduler"
    )
    return Outcome(cause._replace(evidence=(*said, *cause.evidence)), ending.exit_code)


def could_explain(pod: Pod, cause: Cause) -> bool:
    """Return whether the pod's end may be what the job saw as this cause."""
    if pod.ending is None or (cause.hosts and not _is_among(pod, cause.hosts)):
        return False
    if pod.ending.kind == "out-of-memory":
        return cause.kind in ("host-lost", "signal", "unknown")
    return cause.kind in ("host-lost", "preempted", "unknown")


def _is_among(pod: Pod, hosts: tuple[str, ...]) -> bool:
    """With hostNetwork, a pod has the host name of its node."""
    return not {pod.host, pod.node.partition(".")[0]}.isdisjoint(host.partition(".")[0] for host in hosts)


def _words(reported: _Object) -> str:
    return formatting.printable(": ".join(filter(None, [reported.get("reason"), reported.get("message", "").strip()])))
