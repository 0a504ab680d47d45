"""`--on kubernetes`: checking what was asked for, and creating the Job."""

import contextlib
import os
import re
import shutil
import signal
from pathlib import Path

from muster import formatting
from muster.display.console import notice, show
from muster.errors import MusterError, UsageError
from muster.job.environment import TOKEN
from muster.protocol import events
from muster.provenance.redaction import has_secret_name, secret_variables
from muster.runs import layout, writer
from muster.runs.reader import Run
from muster.schedulers.base import Submission
from muster.schedulers.kubernetes import archives, control, follow, manifests, notes
from muster.schedulers.kubernetes.kubectl import Kubectl, KubectlError, Object
from muster.schedulers.kubernetes.manifests import Workload
from muster.schedulers.kubernetes.pod import settings
from muster.schedulers.kubernetes.template import read_template

# These options are used up by the submission, and the command in the pods does not get them.
_ONLY_FOR_SUBMITTING = (
    "on", "dry_run", "gpus", "namespace", "pod_template", "ttl", "detach", "notify", "nnodes", "num_nodes", "sync",
    "env", "image", "mount", "container_runtime", "python", "keep_warm",
)  # fmt: skip
_DEFAULT_TTL = 7 * 86400
_SMALL_WORKDIR = 900_000  # A Secret holds 1 MiB.
_NO_TEMPLATE: Object = {
    "metadata": {"labels": {}, "annotations": {}},
    "spec": {"containers": [], "initContainers": [], "volumes": []},
    "namespace": "",
    "job": {},
}


def submit(submission: Submission) -> int:
    """Create the Job, follow it unless --detach or --dry-run was given, and return the command's exit code."""
    options = submission.options
    _check(submission)
    workload = _workload(submission)
    if options.dry_run:
        return _dry_run(workload, has_sync=options.sync)
    kubectl = Kubectl.current(workload.namespace)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folder = writer.new_folder(submission.job.name or layout.default_name(submission.job.program))
    if not os.path.isdir(folder):
        raise MusterError(f"cannot make the run's directory, {folder}", hint="set MUSTER_HOME to a place you can write")
    try:
        _create(submission, workload, kubectl, folder)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    submission.record([folder])
    run = Run(folder)
    pods = formatting.count(workload.settings.pods, "pod")
    notice(f"submitted the run {run.name} as the Kubernetes Job {workload.settings.job}, of {pods}")
    return follow.detach(run) if options.detach else follow.follow(run)


def _check(submission: Submission) -> None:
    options, notices = submission.options, submission.notices
    if submission.task or options.typed.command not in ("run", "torchrun", "deepspeed", "check"):
        hint = "give the Python script itself to `muster run`, `muster torchrun` or `muster deepspeed`"
        raise UsageError("--on kubernetes runs a training script, and not a command or a task file", hint=hint)
    if options.spares or submission.min_hosts < submission.max_hosts:
        hint = "give --nnodes one number, and --max-restarts in place of --spares"
        raise UsageError("Kubernetes replaces a lost pod by itself, so a job there has a fixed size", hint=hint)
    notices.unused("mount container_runtime", "Kubernetes starts the container; give volumes with --pod-template")
    notices.unused("keep_warm", "a pod ends with its job")


def _workload(submission: Submission) -> Workload:
    job, options, flags = submission.job, submission.options, submission.options.scheduler_flags
    template = read_template(flags["pod_template"], submission.notices.say) if flags["pod_template"] else _NO_TEMPLATE
    container: Object = next(iter(template["spec"]["containers"]), {})
    if not (image := options.image or container.get("image")):
        raise UsageError("--on kubernetes needs an image", hint="add --image; it needs only Python and your libraries")
    stem = re.sub(r"[^a-z0-9]+", "-", (job.name or layout.default_name(job.program)).lower())[:30].strip("-")
    name = "-".join(filter(None, ["muster", stem, os.urandom(3).hex()]))
    resource, gpus = _gpus(options.gpus, container)
    python = next(filter(None, reversed(options.python)), "python3")
    command, *arguments = options.arguments(_ONLY_FOR_SUBMITTING, _script(submission))
    env, secret_env = _environment(submission)
    for text in (*arguments, *env, *env.values()):
        if text != os.fsencode(text).decode(errors="replace"):
            raise UsageError(f"Kubernetes takes only UTF-8 text, which {text!r} is not")
    ttl = template["job"].get("spec", {}).get("ttlSecondsAfterFinished", _DEFAULT_TTL)
    return Workload(
        settings.Settings(name, name, submission.max_hosts, gpus, job.max_restarts, workdir_digest=""),
        flags["namespace"] or template["namespace"],
        template,
        image,
        python,
        [command, f"--python={python}", *arguments],
        resource,
        env,
        secret_env,
        small_workdir=b"",
        grace=int(job.save_grace) + 30,
        ttl=ttl if flags["ttl"] is None else flags["ttl"],
    )


def _gpus(flag: str | None, container: Object) -> tuple[str, int]:
    """Return the name of the GPUs' resource, and how many each pod gets."""
    limits = container.get("resources", {}).get("limits") or {}
    resource = next((name for name in limits if name.endswith("/gpu")), "nvidia.com/gpu")
    kind, _, count = (str(limits.get(resource, 0)) if flag is None else flag).rpartition(":")
    if not count.isdecimal() or (kind and "/" not in kind):
        hint = "write --gpus 8 or --gpus amd.com/gpu:8; to choose a model, put a nodeSelector in --pod-template"
        raise UsageError(
            f"Kubernetes counts GPUs by a resource's name, and cannot be asked for {flag or count}", hint=hint
        )
    return kind or resource, int(count)


def _script(submission: Submission) -> str:
    """Return the script as the pods know it. Without --sync it is in the image, or on a volume."""
    job, script = submission.job, submission.options.script
    if not submission.options.sync or job.program.kind == "module":
        return script
    if os.path.normpath(script).startswith("../"):
        hint = "start from a directory that holds it"
        raise UsageError(f"{script} is outside this directory, which is all that is shipped", hint=hint)
    return os.path.join(".", os.path.relpath(script)) if script.startswith(job.folder + os.sep) else script


def _environment(submission: Submission) -> tuple[dict[str, str], dict[str, str]]:
    """Return the pods' plain environment variables, and those that travel in the Secret."""
    job = submission.job
    env = {name: value for name, value in job.env.items() if name != TOKEN}
    if wrong := [name for name in env if not re.fullmatch(r"[\w.-]+", name, re.ASCII)]:
        raise UsageError(f"Kubernetes does not take {wrong[0]!r} as the name of an environment variable")
    # A value that `--env KEY` takes from this shell is often a token, and others look like one.
    secret = {name for name in env if name in submission.options.env or has_secret_name(name)} | secret_variables(env)
    secret_env = {name: env[name] for name in sorted(secret)} | ({settings.NOTIFY: job.notify} if job.notify else {})
    return {name: value for name, value in env.items() if name not in secret}, secret_env


def _dry_run(workload: Workload, *, has_sync: bool) -> int:
    if has_sync:
        workload = workload._replace(settings=workload.settings._replace(workdir_digest="known at submission"))
    job, dependents = manifests.build(workload)
    show(manifests.as_yaml([job, *dependents]))
    if workload.has_secret:
        notice("a dry run. The job's Secret is not shown, so these manifests do not work by themselves")
    else:
        notice("a dry run. `kubectl apply -f` starts these manifests, and `kubectl delete -f` removes them")
    return 0


def _create(submission: Submission, workload: Workload, kubectl: Kubectl, folder: str) -> None:
    """Create the Job first, so that all else can be owned by it, and goes when it does."""
    name, digest, archive = workload.settings.job, "", Path(folder, notes.WORKDIR_ARCHIVE)
    if submission.options.sync:
        digest = archives.write_workdir(submission.job.folder, str(archive))
        if archive.stat().st_size + len(str(workload.secret_env)) < _SMALL_WORKDIR:
            workload = workload._replace(small_workdir=archive.read_bytes())
            archive.unlink()
    workload = workload._replace(
        settings=workload.settings._replace(run=os.path.basename(folder), workdir_digest=digest)
    )
    job, dependents = manifests.build(workload)
    try:
        namespace, uid = kubectl.create([job]).split()
        kubectl = kubectl._replace(namespace=namespace)
        notes.Notes(kubectl, name, workload.python).save(folder)
        writer.note_submitted(folder, events.Submitted("kubernetes", name, submission.job.program.target))
        for each in dependents:
            each["metadata"]["ownerReferences"] = [{"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid}]
        kubectl.create(dependents)
    except (KubectlError, KeyboardInterrupt) as error:
        with contextlib.suppress(KubectlError):
            control.delete(kubectl, name)
        if isinstance(error, KeyboardInterrupt):
            raise
        hint = "`kubectl auth can-i create jobs` tests the connection and your role; --dry-run prints the manifests"
        raise MusterError("Kubernetes did not accept the job", evidence=error.evidence, hint=hint) from None
