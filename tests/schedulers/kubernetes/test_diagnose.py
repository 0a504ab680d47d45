"""What Muster reads from the JSON of pods and events. No cluster is needed."""

import pytest

from muster.schedulers.kubernetes import cluster, diagnose


def failed_pod(terminated, container=None, **metadata):
    metadata |= {"name": "job-0-abcde", "namespace": "team", "creationTimestamp": "2026-01-01T00:00:00Z"}
    states = {"first": {"exitCode": 0, "reason": "Completed"}, "fetch": terminated}
    statuses = [{"name": name, "state": {"terminated": state}} for name, state in states.items()]
    spec = {"nodeName": "n2", "initContainers": [{"name": "first"}, {"name": "fetch", **(container or {})}]}
    status = {"phase": "Failed", "initContainerStatuses": statuses}
    return diagnose.read_pod({"metadata": metadata, "spec": spec, "status": status}, "job")


@pytest.mark.parametrize(
    ("code", "reason", "evidence"), [(3, "Error", ()), (137, "OOMKilled", ("Kubernetes says: OOMKilled",))]
)
def test_a_failed_init_container_is_named_with_its_code_and_its_log(code, reason, evidence):
    cause = diagnose.explain(failed_pod({"exitCode": code, "reason": reason})).cause
    assert cause.headline == f"the pod job-0 on n2 failed in its init container fetch, which exited with code {code}"
    assert (cause.kind, cause.evidence) == ("setup", evidence)
    assert "`kubectl logs job-0-abcde -c fetch -n team`" in cause.hint


def test_a_container_that_was_killed_with_its_pod_is_not_blamed():
    killed = {"exitCode": 137, "reason": "Error"}
    assert failed_pod(killed, {"restartPolicy": "Always"}).ending is None
    assert failed_pod(killed, deletionTimestamp="2026-01-01T00:01:00Z").ending.text == "was deleted"


def test_a_pod_that_the_jobs_deadline_ended_says_so():
    pod = failed_pod({"exitCode": 0}, deletionTimestamp="2026-01-01T00:01:00Z")
    job = {"status": {"conditions": [{"type": "FailureTarget", "status": "True", "reason": "DeadlineExceeded"}]}}
    assert diagnose.with_deadline(pod, job).ending.text == "was ended at the Job's deadline"
    assert diagnose.with_deadline(pod, {}) == pod


@pytest.mark.parametrize(
    ("kind", "reasons", "words"),
    [
        ("Pod", "Scheduled", ""),
        ("Pod", "Scheduled Pulling Pulled", ""),
        ("Pod", "Scheduled Pulled Created Started", ""),
        ("Pod", "FailedScheduling Scheduled Pulling", "Pulling"),
        ("Pod", "Scheduled FailedMount SuccessfulAttachVolume", "FailedMount"),
        ("Job", "Suspended", "Suspended"),
    ],
)
def test_only_an_event_that_explains_a_wait_is_given_as_its_reason(kind, reasons, words):
    common = {"involvedObject": {"kind": kind}, "lastTimestamp": "2026-01-01T00:00:00Z"}
    events = [common | {"reason": each, "type": "Warning" if "Fail" in each else "Normal"} for each in reasons.split()]
    assert diagnose.latest_words(events) == words


def test_a_mount_that_waits_for_the_kubelets_cache_is_a_reason_only_if_it_keeps_failing():
    message = 'MountVolume.SetUp failed for volume "kube-api-access-a" : failed to sync configmap cache: timed out'
    event = {"involvedObject": {"kind": "Pod"}, "type": "Warning", "reason": "FailedMount", "message": message}
    assert [bool(diagnose.latest_words([event | {"count": count}])) for count in (1, 5)] == [False, True]


def test_a_pod_that_has_succeeded_is_not_called_missing():
    pods = {"a": diagnose.Pod("job-0-a", "job-0", 0, "", "n1", "ended", exit_code=0)}
    assert "0 of" not in cluster.why_waiting(None, "job", cluster.JobState({"spec": {"completions": 1}}, pods))
