"""Reading the file of --pod-template."""

import json
from collections.abc import Callable
from typing import Any

import yaml

from muster import formatting
from muster.errors import UsageError
from muster.schedulers.kubernetes.kubectl import Object

_MOST_BYTES = 1 << 20
_EXAMPLE = "write `metadata:` and `spec:` as for a Pod; a whole Pod, PodTemplate or Job is read too"
_SHAPES: dict[str, type] = {"containers": list, "initContainers": list, "volumes": list}
_CONTAINER_SHAPES: dict[str, type] = {"env": list, "volumeMounts": list, "resources": dict}
_KEPT_OF_A_JOB = ("activeDeadlineSeconds", "suspend", "ttlSecondsAfterFinished")


def read_template(path: str, say: Callable[[str], None]) -> Object:
    """Return the pod's `metadata` and `spec`, its `namespace`, and as `job` what is kept of a whole Job.

    The cluster checks all but the parts to which Muster adds.
    """
    document, job = _read(path), {}
    outer = _part(document, "metadata", dict, path)
    labels = _part(outer, "labels", dict, path)
    if document.get("kind") == "Job":
        job = _job_settings(document, path, say)
        document = _part(document, "spec", dict, path)
    if "template" in document:
        document = _part(document, "template", dict, path)
    elif not document.keys() & {"metadata", "spec"}:  # It is only the pod's spec.
        document = {"spec": document}
    elif strays := document.keys() - {"apiVersion", "kind", "metadata", "spec", "status"}:
        raise UsageError(f"{path} has `{min(strays)}` beside `spec`", hint="indent it, so that it is in `spec`")
    metadata, spec = _part(document, "metadata", dict, path), _part(document, "spec", dict, path)
    spec |= {key: _part(spec, key, kind, path) for key, kind in _SHAPES.items()}
    for container in spec["containers"][:1]:
        container |= {key: _part(container, key, kind, path) for key, kind in _CONTAINER_SHAPES.items()}
        _part(container["resources"], "limits", dict, path)
    labels |= _part(metadata, "labels", dict, path)
    annotations = _part(metadata, "annotations", dict, path)
    metadata = {"labels": _as_text(labels), "annotations": _as_text(annotations)}
    return {"metadata": metadata, "spec": spec, "namespace": str(outer.get("namespace") or ""), "job": job}


def _job_settings(job: Object, path: str, say: Callable[[str], None]) -> Object:
    """Return the `metadata` and `spec` that Muster's Job takes from the user's, and name what it does not take."""
    metadata, spec = _part(job, "metadata", dict, path), _part(job, "spec", dict, path)
    ignored = [f"metadata.{key}" for key in metadata if key not in ("labels", "annotations", "namespace")]
    ignored += [f"spec.{key}" for key in spec if key not in ("template", *_KEPT_OF_A_JOB)]
    if ignored:
        say(
            f"ignoring {formatting.printable(', '.join(ignored))} in {path}: Muster names the Job itself, "
            "and takes its size and its retries from --nnodes and --max-restarts"
        )
    annotations = _as_text(_part(metadata, "annotations", dict, path))
    return {
        "metadata": {"annotations": annotations} if annotations else {},
        "spec": {key: spec[key] for key in _KEPT_OF_A_JOB if spec.get(key) is not None},
    }


def _read(path: str) -> Object:
    too_large = UsageError(f"{path} is larger than the limit of 1 MiB", hint="give the YAML of one pod")
    try:
        with open(path, "rb") as file:
            if len(data := file.read(_MOST_BYTES + 1)) > _MOST_BYTES:
                raise too_large
        documents = [each for each in yaml.safe_load_all(data) if each is not None]
        # Going through JSON copies what aliases share, and must stop at once if they multiply.
        parts, length = [], 0
        for part in json.JSONEncoder(default=str).iterencode(documents):
            parts.append(part)
            if (length := length + len(part)) > _MOST_BYTES:
                raise too_large
    except OSError as error:
        raise UsageError(f"cannot read the pod template {path}: {error.strerror}", hint="check the path") from None
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"the pod template {path} is not valid YAML", evidence=str(error)[:600]) from None
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise UsageError(f"{path} does not describe exactly one pod", hint=_EXAMPLE)
    document: Object = json.loads("".join(parts))[0]
    if (kind := document.get("kind")) not in (None, "Pod", "PodTemplate", "Job"):
        raise UsageError(f"{path} describes a {kind}, and not a pod", hint=_EXAMPLE)
    return document


def _part(parent: Object, key: str, kind: type, path: str) -> Any:
    """Return a mapping, or a list of mappings, which is empty if the key is absent."""
    value = parent.get(key) or kind()
    if not isinstance(value, kind) or (isinstance(value, list) and not all(isinstance(each, dict) for each in value)):
        wanted = "a list of entries that each begin with `- name:`" if kind is list else "a mapping of keys to values"
        raise UsageError(f"`{key}` in {path} is not {wanted}", hint=_EXAMPLE)
    return value


def _as_text(values: Object) -> dict[str, str]:
    """Labels and annotations are strings, but people write `priority: 3` and `inject: false`."""
    return {key: value if isinstance(value, str) else json.dumps(value) for key, value in values.items()}
