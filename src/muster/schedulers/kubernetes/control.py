"""Acting on a job from the user's machine: `muster ps`, `stop`, `stacks` and `clean`."""

import os
import sys

from muster.display.console import notice
from muster.errors import MusterError
from muster.runs.reader import Run
from muster.schedulers.kubernetes import cluster, mirror, notes
from muster.schedulers.kubernetes.kubectl import TIMEOUT, Kubectl, in_pod
from muster.schedulers.kubernetes.manifests import JOB_LABEL

_warned_of: set[str] = set()


def stop(run: Run) -> None:
    """Note that the job is to stop. Updating the run carries that out, in whatever state it finds the job."""
    with notes.locked(run.folder) as known:
        known._replace(is_stopping=True, has_passed_on_stop=False, updated_at=0).save(run.folder)
    if trouble := mirror.update(run).trouble:
        hint = "the next `muster` command that reaches the cluster stops it"
        raise MusterError(f"{run.name} has not been stopped", evidence=trouble, hint=hint)


def status(run: Run) -> mirror.Status:
    """Bring the run up to date, and warn once if that fails."""
    found = mirror.update(run)
    if found.trouble and run.name not in _warned_of:
        _warned_of.add(run.name)
        notice(f"warning: {run.name} is shown as it was last seen, because {found.trouble}")
    return found


def run_in_first_pod(run: Run, arguments: list[str], *, interactive: bool = False) -> int:
    """Run `muster ARGUMENTS` beside the job's coordinator, and return its exit code."""
    known = notes.read(run.folder)
    if not (pod := cluster.read_job(known.kubectl, known.job).first_pod):
        raise MusterError(f"the first pod of {run.name} is not running", hint=f"`muster why {run.name}` says why")
    if interactive:
        verb, *rest = in_pod(pod.name, known.python, "muster", *arguments)
        return known.kubectl.interact(verb, *(["--tty"] if os.isatty(0) and os.isatty(1) else []), *rest)
    timeout = None if arguments[0] == "profile" else TIMEOUT  # That command takes as long as the user asks.
    result = known.kubectl.run(*in_pod(pod.name, known.python, "muster", *arguments), timeout=timeout)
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
