"""`--on slurm`: submitting the same command as a batch job."""

import os
import re
import shutil
import sys

from muster.display.console import notice, show
from muster.errors import MusterError, UsageError
from muster.job.model import STDERR, STDOUT
from muster.protocol import events
from muster.runs import layout, writer
from muster.runs.reader import Run
from muster.schedulers.base import RUN, SUBMITTED, WORKDIR, Submission
from muster.schedulers.slurm import client
from muster.schedulers.slurm.batch_script import REQUEUE_OPTIONS, batch_script, sbatch_options, users_options
from muster.schedulers.slurm.follow import LOG_FILES, follow
from muster.schedulers.slurm.requeue import REQUEUE
from muster.sync.snapshot import snapshot

# These options are used up by the submission, and the batch job's command does not get them.
_ONLY_FOR_SUBMITTING = ("on", "dry_run", "gpus", "partition", "account", "time", "sbatch", "detach")


def submit(submission: Submission) -> int:
    """Submit the job and follow it. Return the command's exit code."""
    job, options = submission.job, submission.options
    name = layout.safe_name(job.name or layout.default_name(job.program))
    directives = sbatch_options(submission, name)
    env = {SUBMITTED: "slurm"}
    if given := [each for each in users_options(options.scheduler_flags["sbatch"]) if each in REQUEUE_OPTIONS]:
        env[REQUEUE] = given[-1]
    if options.dry_run:
        if options.sync:
            notice("--sync copies the directory at submission, which this script alone does not")
        argv = [*_muster_command(), *options.arguments(without=_ONLY_FOR_SUBMITTING)]
        show(batch_script(directives, os.getcwd(), env, argv).rstrip())
        return 0
    run_folder = writer.new_folder(name)
    run = os.path.basename(run_folder)
    job_id = _submit_run(submission, run_folder, directives, env)
    if options.detach:
        show(run)
        return 0
    try:
        return follow(Run(run_folder))
    except KeyboardInterrupt:
        print(file=sys.stderr)
        notice(f"stopped following. Slurm job {job_id} was NOT cancelled, and goes on")
        notice(f"`muster logs -f {run}` follows it again, and `muster stop {run}` ends it")
        return 130


def _submit_run(submission: Submission, run_folder: str, directives: list[str], env: dict[str, str]) -> str:
    """Submit the job for a run that has just been made, and return Slurm's job id. A failure leaves nothing behind."""
    job, options, task = submission.job, submission.options, submission.task
    run = os.path.basename(run_folder)
    folder, arguments = os.getcwd(), options.arguments(without=_ONLY_FOR_SUBMITTING)
    env = dict(env)
    try:
        if not os.access(run_folder, os.W_OK):
            raise MusterError(f"cannot write {run_folder}", hint="set MUSTER_HOME to a directory that the nodes share")
        if options.sync:
            folder, arguments = snapshot(folder, run), _arguments_for_a_copy(submission)
            if task and task.workdir:
                env[WORKDIR] = _copy_of_workdir(job.folder, folder)
        env |= {RUN: run, "MUSTER_HOME": os.path.dirname(layout.runs_folder())}
        script = batch_script(directives, folder, env, [*_muster_command(), *arguments])
        job_id = _sbatch(directives, script, run_folder)
    except MusterError:
        for made in {run_folder, folder, env.get(WORKDIR, run_folder)} - {os.getcwd()}:
            shutil.rmtree(made, ignore_errors=True)
        raise
    log = os.path.join(run_folder, LOG_FILES[STDERR])
    writer.note_submitted(run_folder, events.Submitted("slurm", job_id, job.program.target, log))
    notice(f"submitted Slurm job {job_id}, as the run {run}")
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


def _sbatch(directives: list[str], script: str, run_folder: str) -> str:
    output, error = (os.path.join(run_folder, LOG_FILES[each]).replace("%", "%%") for each in (STDOUT, STDERR))
    if os.path.samestat(os.fstat(STDOUT), os.fstat(STDERR)):  # One file keeps the order of the two streams.
        output = error
    # Inside an allocation, SLURM_* would describe that allocation to the new job.
    env = {name: value for name, value in os.environ.items() if not name.startswith("SLURM_") or name == "SLURM_CONF"}
    # The directives are repeated on the command line, because SBATCH_* variables override those in the script.
    argv = ["sbatch", "--parsable", "--export=ALL", f"--output={output}", f"--error={error}", *directives]
    result = client.call(*argv, input=script, env=env)
    if result.returncode or not (found := re.search(r"(?m)^(\d+)(;.*)?$", result.stdout)):
        raise UsageError(
            "Slurm did not take the job",
            evidence=f"{result.stderr.strip()[-1000:]}\nit asked for: {' '.join(directives)}",
            hint="`sinfo -o '%P %D %c %G %l'` shows what there is; --gpus 0 asks for no GPU",
        )
    return found[1]
