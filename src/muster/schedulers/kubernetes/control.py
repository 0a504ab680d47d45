"""Acting on a job from the user's machine: `muster stop`, `muster stacks` and `muster clean`."""

import sys

from muster.errors import MusterError
from muster.runs.reader import Run
from muster.schedulers.kubernetes import cluster, mirror, notes
from muster.schedulers.kubernetes.kubectl import Kubectl, in_pod
from muster.schedulers.kubernetes.manifests import JOB_LABEL


def stop(run: Run) -> None:
    """Ask the job's coordinator to stop it. If it has none, updating the run deletes the Job."""
    with notes.locked(run.folder) as known:
        known._replace(is_stopping=True, updated_at=0).save(run.folder)
    if run.opened and not run.recorded and (pod := cluster.read_job(known.kubectl, known.job).first_pod):
        known.kubectl.call(*in_pod(pod.name, known.python, "muster", "stop", "--no-wait"))
    else:
        mirror.update(run)


def run_in_first_pod(run: Run, arguments: list[str]) -> int:
    """Run `muster ARGUMENTS` beside the job's coordinator, and return its exit code."""
    known = notes.read(run.folder)
    if not (pod := cluster.read_job(known.kubectl, known.job).first_pod):
        raise MusterError(f"the first pod of {run.name} is not running", hint=f"`muster why {run.name}` says why")
    result = known.kubectl.run(*in_pod(pod.name, known.python, "muster", *arguments))
    sys.stdout.buffer.write(result.stdout)
    sys.stderr.buffer.write(result.stderr)
    return result.returncode


def delete_job(run: Run) -> None:
    """Delete all that the run has in the cluster."""
    known = notes.read(run.folder)
    delete(known.kubectl, known.job)


def delete(kubectl: Kubectl, job: str) -> None:
    """Delete a Job and what belongs to it. The label makes sure that nothing else of the same name is touched."""
    kubectl.call("delete", "jobs,services,secrets,configmaps", f"--selector={JOB_LABEL}={job}", "--wait=false")
