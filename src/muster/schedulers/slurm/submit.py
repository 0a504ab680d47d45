"""`--on slurm`: submitting the same command as a batch job."""

import contextlib
import os
import re
import shutil
import sys
from typing import NamedTuple

from muster import formatting
from muster.display.console import notice, show
from muster.errors import MusterError, UsageError
from muster.job.model import STDERR, STDOUT
from muster.protocol import events
from muster.runs import layout, writer
from muster.runs.reader import Run
from muster.schedulers.base import RUN, SUBMITTED, WORKDIR, Submission
from muster.schedulers.slurm import client, parse
from muster.schedulers.slurm.batch_script import REQUEUE_OPTIONS, batch_script, sbatch_options, users_options, value_of
from muster.schedulers.slurm.follow import LOG_FILES, follow
from muster.schedulers.slurm.requeue import REQUEUE
from muster.sync.snapshot import snapshot

# These options are used up by the submission, and the batch job's command does not get them.
_ONLY_FOR_SUBMITTING = ("on", "dry_run", "gpus", "partition", "account", "time", "sbatch", "detach")
_NOT_RESOURCES = ("--job-name", "--open-mode", "--no-kill", *REQUEUE_OPTIONS)
_CONNECTION = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS", "SLURM_SACK_SOCKET")
# sbatch's errors for a request that was sent, and that the controller may yet act on.
_NO_REPLY = ("Socket timed out", "Zero Bytes were transmitted", "Message receive failure", "(receive failure)")


class _MayBeQueued(MusterError):
    """sbatch failed without hearing whether Slurm took the job."""


def submit(submission: Submission) -> int:
    """Submit the job and follow it. Return the command's exit code."""
    job, options = submission.job, submission.options
    name = layout.safe_name(job.name or layout.default_name(job.program))
    directives = sbatch_options(submission, name)
    array = value_of(directives, "--array", "-a") or os.environ.get("SBATCH_ARRAY_INX")
    indexes = parse.array_indexes(array) if array else None
    env = {SUBMITTED: "slurm"}
    if given := [each for each in users_options(options.scheduler_flags["sbatch"]) if each in REQUEUE_OPTIONS]:
        env[REQUEUE] = given[-1]
    if options.dry_run:
        if options.sync:
            notice("--sync copies the directory at submission, which this script alone does not")
        argv = [*_muster_command(), *options.arguments(without=_ONLY_FOR_SUBMITTING)]
        show(batch_script(directives, os.getcwd(), env, argv).rstrip())
        return 0
    runs = _new_runs(name, indexes)
    job_id = _submit_runs(submission, runs, directives, env)
    if options.detach:
        show("\n".join(map(os.path.basename, runs.folders)))
        return 0
    codes = []
    for folder in runs.folders:
        run = os.path.basename(folder)
        try:
            if runs.indexes:
                notice(f"following the run {run}")
            codes.append(follow(Run(folder)))
        except KeyboardInterrupt:
            print(file=sys.stderr)
            notice(f"stopped following. Slurm job {job_id} was NOT cancelled, and goes on")
            notice(f"`muster logs -f {run}` follows it again, and `muster stop {run}` ends it")
            return 130
    if runs.indexes:
        notice(f"{codes.count(0)} of the array's {formatting.count(len(codes), 'task')} succeeded")
    return next(filter(None, codes), 0)


class _Runs(NamedTuple):
    """The run of a job, or the runs of an array's tasks, each of which has `-INDEX` added to `base`."""

    base: str
    indexes: list[int] | None

    @property
    def folders(self) -> list[str]:
        return [f"{self.base}-{index}" for index in self.indexes] if self.indexes else [self.base]

    def log_pattern(self, stream: int) -> str:
        """Return the path of a log as sbatch takes it, where `%a` is the task's index."""
        return os.path.join(self.base.replace("%", "%%") + ("-%a" if self.indexes else ""), LOG_FILES[stream])


def _new_runs(name: str, indexes: list[int] | None) -> _Runs:
    if not indexes:
        return _Runs(writer.new_folder(name), None)
    # The random part keeps apart two arrays that are submitted in the same minute.
    runs = _Runs(os.path.join(layout.runs_folder(), f"{writer.dated(name)}-{os.urandom(2).hex()}"), indexes)
    with contextlib.suppress(OSError):  # `_submit_runs` reports it.
        os.makedirs(layout.runs_folder(), exist_ok=True)
        for folder in runs.folders:
            writer.make_folder(folder)
    return runs


def _submit_runs(submission: Submission, runs: _Runs, directives: list[str], env: dict[str, str]) -> str:
    """Submit the job for runs that have just been made, and return Slurm's job id. A refusal leaves nothing behind."""
    job, options, task = submission.job, submission.options, submission.task
    run = os.path.basename(runs.base)
    folder, arguments = os.getcwd(), options.arguments(without=_ONLY_FOR_SUBMITTING)
    env = dict(env)
    try:
        if not os.access(last := runs.folders[-1], os.W_OK):
            raise MusterError(f"cannot write {last}", hint="set MUSTER_HOME to a directory that the nodes share")
        if options.sync:
            folder, arguments = snapshot(folder, run), _arguments_for_a_copy(submission)
            if task and task.workdir:
                env[WORKDIR] = _copy_of_workdir(job.folder, folder)
        env |= {RUN: run, "MUSTER_HOME": os.path.dirname(layout.runs_folder())}
        script = batch_script(directives, folder, env, [*_muster_command(), *arguments])
        job_id, cluster = _sbatch(directives, script, runs)
    except _MayBeQueued:
        raise
    except MusterError:
        for made in {*runs.folders, folder, env.get(WORKDIR, folder)} - {os.getcwd()}:
            shutil.rmtree(made, ignore_errors=True)
        raise
    ids = [f"{job_id}_{index}" for index in runs.indexes] if runs.indexes else [job_id]
    for each, run_folder in zip(ids, runs.folders, strict=True):
        log = os.path.join(run_folder, LOG_FILES[STDERR])
        writer.note_submitted(run_folder, events.Submitted("slurm", each, job.program.target, log, cluster))
    submission.record(runs.folders)
    as_runs = f"an array of {formatting.count(len(ids), 'run')}, {run}-INDEX" if runs.indexes else f"the run {run}"
    notice(f"submitted Slurm job {job_id}{f' on {cluster}' if cluster else ''}, as {as_runs}")
    notice(f"it asks for {' '.join(each for each in directives if not each.startswith(_NOT_RESOURCES))}")
    if options.sync:
        what, copy = ("its workdir", env[WORKDIR]) if WORKDIR in env else ("this directory", folder)
        notice(f"it runs in a copy of {what}, where files with relative paths are then written: {copy}")
    return job_id


def _muster_command() -> list[str]:
    is_command = os.path.basename(sys.argv[0]) == "muster" and os.access(sys.argv[0], os.X_OK)
    return [os.path.abspath(sys.argv[0])] if is_command else [sys.executable, "-m", "muster"]


def _arguments_for_a_copy(submission: Submission) -> list[str]:
    """Return the command's arguments, with its paths adjusted to the copy that --sync makes of this directory."""
    options, here = submission.options, os.getcwd()

    def absolute_if_outside(text: str) -> str:
        # The copy has another parent directory, so `..` would lead somewhere else.
        return re.sub(r"^(--(?:mount|image|python)=)?(?=\.\./)", lambda found: f"{found[0]}{here}/", text)

    script = options.script
    if script.startswith(here + os.sep):
        script = os.path.join(".", os.path.relpath(script, here))
    flags = tuple((name, absolute_if_outside(flag)) for name, flag in options.typed.flags)
    adjusted = options._replace(typed=options.typed._replace(flags=flags))
    command, *arguments = adjusted.arguments((*_ONLY_FOR_SUBMITTING, "sync"), absolute_if_outside(script))
    if outside := [arg for arg in options.args if re.search(r"(^|=)\.\.(/|$)", arg)]:
        notice(f"warning: in the copy, {outside[0]} leads somewhere else: give an absolute path")
    # The copy has links to the files that were left out of it, and a container must be able to follow them.
    originals = dict.fromkeys([here, submission.job.folder]) if submission.job.container else {}
    return [command, *(f"--mount={path}" for path in originals), *arguments]


def _copy_of_workdir(workdir: str, copy: str) -> str:
    """Return a copy of a task's workdir: the one inside the copy of this directory, or else a new one."""
    within = os.path.normpath(os.path.join(copy, os.path.relpath(workdir)))
    is_copied = f"{os.path.realpath(within)}/".startswith(f"{os.path.realpath(copy)}/")
    return within if is_copied and os.path.isdir(within) else snapshot(workdir, os.path.basename(copy))


def _sbatch(directives: list[str], script: str, runs: _Runs) -> tuple[str, str]:
    """Submit the script, and return the job's id and, if there are several clusters, the name of its cluster."""
    output, error = runs.log_pattern(STDOUT), runs.log_pattern(STDERR)
    if os.path.samestat(os.fstat(STDOUT), os.fstat(STDERR)):  # One file keeps the order of the two streams.
        output = error
    env = dict(os.environ)
    if "SLURM_JOB_ID" in env:  # Most SLURM_* variables would describe this allocation to the new job.
        env = {name: value for name, value in env.items() if not name.startswith("SLURM_") or name in _CONNECTION}
    # The directives are repeated on the command line, because SBATCH_* variables override those in the script.
    argv = ["sbatch", "--parsable", "--export=ALL", f"--output={output}", f"--error={error}", *directives]
    # There is no timeout, because sbatch retries while the controller is busy, and has timeouts of its own.
    result = client.run(argv, env, input=script)
    if found := re.search(r"(?m)^(\d+)(?:;(.*))?$", result.stdout):
        return found[1], found[2] or ""
    said = result.stderr.strip()[-1000:]
    if result.returncode < 0 or any(text in said for text in _NO_REPLY):
        hint = "`squeue --me` tells. Its run is kept, so that the job can start"
        raise _MayBeQueued("Slurm did not answer sbatch, and the job may be queued", evidence=said, hint=hint)
    raise UsageError(
        "Slurm did not take the job",
        evidence=f"{said}\nit asked for: {' '.join(directives)}",
        hint="`sinfo -o '%P %D %c %G %l'` shows what there is; --gpus 0 asks for no GPU",
    )
