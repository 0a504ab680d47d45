"""The Kubernetes objects of one job.

The Job has no `podFailurePolicy` if it has several pods, because with one a pod on a dead node is never replaced. So
the Job cannot tell a lost pod from a job that has failed for good. Its two limits are chosen to make up for that:

- `backoffLimitPerIndex` is the number of restarts, so without restarts no pod is ever replaced.
- `backoffLimit` lets all pods but one fail, so the Job deletes none that is still writing its log. When all have
  failed, so has the Job, unless it has more restarts than that. New pods then find that none has lived on, and exit.
"""

import base64
import os
from pathlib import Path
from typing import NamedTuple

import yaml

from muster.job.environment import TASK_SECRETS, TOKEN
from muster.provenance.redaction import has_secret_name, secret_variables
from muster.schedulers.kubernetes import archives
from muster.schedulers.kubernetes.kubectl import Object
from muster.schedulers.kubernetes.pod import settings, start
from muster.schedulers.kubernetes.pod.settings import Settings

JOB_LABEL = "muster/job"
# `kubectl apply` copies a whole object into an annotation of at most 256 KiB, as base64.
_PART_SIZE = 180_000
_WORKDIR_KEY = os.path.basename(settings.SMALL_WORKDIR_ARCHIVE)
# Autoscalers would otherwise evict a training pod, only to pack the cluster more tightly.
_ANNOTATIONS = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false", "karpenter.sh/do-not-disrupt": "true"}


class Workload(NamedTuple):
    """Everything that goes into the manifests."""

    settings: Settings
    namespace: str
    template: Object
    image: str
    python: str
    arguments: list[str]  # Of the `muster` command.
    gpu_resource: str
    env: dict[str, str]
    secret_env: dict[str, str]
    small_workdir: bytes  # The archive of --sync, if it fits in the Secret.
    grace: int
    ttl: int

    @property
    def has_secret(self) -> bool:
        return bool(self.secret_env or self.settings.workdir_digest)


def build(workload: Workload) -> tuple[Object, list[Object]]:
    """Return the Job, and the objects that belong to it."""
    name, package = workload.settings.job, archives.package()
    parts = [package[offset : offset + _PART_SIZE] for offset in range(0, len(package), _PART_SIZE)]
    config_maps = [
        _object(workload, "v1", "ConfigMap", f"{name}-{number}", binaryData={f"part-{number:03}": _base64(part)})
        for number, part in enumerate(parts)
    ]
    config_maps[0]["data"] = {"start.py": Path(start.__file__).read_text()}
    # Pods must find each other before they are ready.
    headless = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {JOB_LABEL: name}}
    service = _object(workload, "v1", "Service", name, spec=headless)
    secrets = [_secret(workload)] if workload.has_secret else []
    return _job(workload, [each["metadata"]["name"] for each in config_maps]), [service, *secrets, *config_maps]


def as_yaml(objects: list[Object]) -> str:
    """Return the objects as YAML, leaving out the Secret."""
    shown = [each for each in objects if each["kind"] != "Secret"]
    return yaml.safe_dump_all(shown, sort_keys=False, width=120).rstrip()


def _object(workload: Workload, version: str, kind: str, name: str, **fields: object) -> Object:
    labels = {"app.kubernetes.io/managed-by": "muster", JOB_LABEL: workload.settings.job}
    namespace = {"namespace": workload.namespace} if workload.namespace else {}
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name, **namespace, "labels": labels}, **fields}


def _secret(workload: Workload) -> Object:
    values = workload.secret_env | {TOKEN: os.urandom(16).hex()}
    data = {_secret_key(name): _base64(os.fsencode(value)) for name, value in values.items()}
    if workload.small_workdir:
        data[_WORKDIR_KEY] = _base64(workload.small_workdir)
    return _object(workload, "v1", "Secret", workload.settings.job, data=data)


def _secret_key(variable: str) -> str:
    return f"env.{variable}"


def _job(workload: Workload, config_maps: list[str]) -> Object:
    job, metadata, given = workload.settings, workload.template["metadata"], workload.template["job"]
    spec: Object = {
        **given.get("spec", {}),
        "completionMode": "Indexed",
        "completions": job.pods,
        "parallelism": job.pods,
        "backoffLimitPerIndex": job.max_restarts,
        "backoffLimit": max(job.max_restarts, job.pods - 1),
        "ttlSecondsAfterFinished": workload.ttl,
    }
    if job.pods == 1:
        lost = {"containerName": settings.CONTAINER, "operator": "NotIn", "values": [137, settings.SIGNALLED]}
        spec["podFailurePolicy"] = {"rules": [{"action": "FailJob", "onExitCodes": lost}]}
    result = _object(workload, "batch/v1", "Job", job.job, spec=spec)
    result["metadata"] |= given.get("metadata", {})
    # Queues such as Kueue read their labels from the Job.
    result["metadata"]["labels"] = labels = metadata["labels"] | result["metadata"]["labels"]
    pod_metadata = {"labels": dict(labels), "annotations": _ANNOTATIONS | metadata["annotations"]}
    spec["template"] = {"metadata": pod_metadata, "spec": _pod_spec(workload, config_maps)}
    return result


def _pod_spec(workload: Workload, config_maps: list[str]) -> Object:
    name, given = workload.settings.job, workload.template["spec"]
    first, *others = given["containers"] or [{"env": [], "volumeMounts": [], "resources": {}}]
    sources = [{"configMap": {"name": each}} for each in config_maps]
    volumes: dict[str, Object] = {
        settings.STATE: {"name": "muster", "emptyDir": {}},
        settings.PACKAGE_PARTS: {"name": "muster-package", "projected": {"sources": sources}},
    }
    if workload.small_workdir:
        secret = {"secretName": name, "items": [{"key": _WORKDIR_KEY, "path": _WORKDIR_KEY}]}
        volumes[settings.SECRET_FILES] = {"name": "muster-secret", "secret": secret}
    # The default is 64 MiB. This one may use all of the pod's memory, as on a machine.
    if all(mount.get("mountPath") != "/dev/shm" for mount in first["volumeMounts"]):
        volumes["/dev/shm"] = {"name": "muster-shm", "emptyDir": {"medium": "Memory"}}
    mounts = [{"name": volume["name"], "mountPath": path} for path, volume in volumes.items()]
    defaults: Object = {"terminationGracePeriodSeconds": workload.grace}
    if given.get("hostNetwork"):
        defaults["dnsPolicy"] = "ClusterFirstWithHostNet"
    ours = {
        "subdomain": name,
        "restartPolicy": "Never",
        # As ordinary containers, sidecars would keep the pod from ever ending.
        "initContainers": [*given["initContainers"], *(each | {"restartPolicy": "Always"} for each in others)],
        "containers": [_container(workload, first, mounts)],
        "volumes": [*given["volumes"], *volumes.values()],
    }
    return {key: value for key, value in (defaults | given | ours).items() if value != [] and key != "hostname"}


def _container(workload: Workload, given: Object, mounts: list[Object]) -> Object:
    env = _environment(workload, given["env"])
    names, resources = {each["name"] for each in env}, dict(given["resources"])
    if gpus := workload.settings.gpus:
        for key in {"limits"} | (resources.keys() & {"requests"}):
            resources[key] = (resources.get(key) or {}) | {workload.gpu_resource: gpus}
    return given | {
        "name": settings.CONTAINER,
        "image": workload.image,
        "command": [_literal(word) for word in settings.command(workload.python, settings.SUPERVISOR)],
        "args": [_literal(word) for word in workload.arguments],
        "env": [*(each for each in given["env"] if each.get("name") not in names), *env],
        "resources": resources,
        "volumeMounts": [*given["volumeMounts"], *mounts],
    }


def _environment(workload: Workload, given: list[Object]) -> list[Object]:
    def from_secret(name: str) -> Object:
        return {"name": name, "valueFrom": {"secretKeyRef": {"name": workload.settings.job, "key": _secret_key(name)}}}

    def from_pod(name: str, field: str) -> Object:
        return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": field}}}

    plain = workload.env | {"MUSTER_HOME": settings.HOME, settings.SETTINGS: workload.settings.to_json()}
    # The values that the template takes from the cluster are not known here, so only their names can be judged.
    referenced = (str(each.get("name")) for each in given if "valueFrom" in each)
    if hidden := secret_variables(workload.secret_env) | set(filter(has_secret_name, referenced)):
        plain[TASK_SECRETS] = " ".join(sorted(hidden))  # Their values are then hidden in the ranks' output.
    # With nothing to protect, the Job's uid serves as the token, and the manifests need no Secret.
    uid = "metadata.labels['batch.kubernetes.io/controller-uid']"
    return [
        *({"name": name, "value": _literal(value)} for name, value in plain.items()),
        *map(from_secret, workload.secret_env),
        from_secret(TOKEN) if workload.has_secret else from_pod(TOKEN, uid),
        from_pod(settings.REPLACED, "metadata.annotations['batch.kubernetes.io/job-index-failure-count']"),
    ]


def _literal(text: str) -> str:
    """Kubernetes replaces $(NAME) in commands and environment variables, and $$ with one dollar sign."""
    return text.replace("$", "$$")


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
