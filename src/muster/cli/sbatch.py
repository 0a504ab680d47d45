"""`--on slurm`: submit the same command as a batch job, and follow it from here."""

import argparse
import os
import re
import shlex
import shutil
import sys
import time
from typing import TYPE_CHECKING

from muster import formatting
from muster.cli.foreground import exit_code
from muster.cli.parser import command_again, notice, show
from muster.cli.surroundings import REQUEUE, RUN, SUBMITTED, WORKDIR
from muster.display import messages
from muster.display.line_buffer import Lines
from muster.engines import slurm
from muster.engines.wait_notices import next_notice
from muster.errors import MusterError, UsageError
from muster.job.model import STDERR, STDOUT, Job
from muster.job.slurm import batch_script
from muster.launch import sync
from muster.protocol import events
from muster.runs import layout, writer
from muster.runs.reader import Run

if TYPE_CHECKING:
    from muster.tasks.parse import Task

_SUBMISSIONS_OWN = "on dry_run gpus partition account time sbatch detach"
_CORES_A_GPU = 4
_GPU_OPTIONS = ("--gpus-per-node", "--gres", "--gpus", "-G", "--gpus-per-task")
_REQUEUES = ("--requeue", "--no-requeue")
_MUSTERS_OWN = "--output -o --error -e --open-mode --wrap --wait -W --array -a --quiet -Q"


def submit(job: Job, options: argparse.Namespace, task: "Task | None") -> int:
    name = layout.safe_name(job.name or layout.default_name(job.program))
    wanted = _options(job, options, task, name)
    env = {SUBMITTED: "slurm"}
    if requeues := [each for each in _passed_on(options.sbatch) if each in _REQUEUES]:
        env[REQUEUE] = requeues[-1]
    if options.dry_run:
        if options.sync:
            notice("--sync copies the folder at submission, which this script alone does not")
        argv = [*_muster(), *command_again(options, _SUBMISSIONS_OWN)]
        show(batch_script(wanted, os.getcwd(), env, argv).rstrip())
        return 0
    run = writer.new_folder(name)
    folder, command = os.getcwd(), command_again(options, _SUBMISSIONS_OWN)
    try:
        if not os.access(run, os.W_OK):
            raise MusterError(f"cannot write {run}", hint="set MUSTER_HOME to a folder that the nodes share")
        if options.sync:
            folder, command = _snapshot(job, options, os.path.basename(run))
            if task and task.workdir:
                env[WORKDIR] = _workdir(job.folder, folder)
        env |= {RUN: os.path.basename(run), "MUSTER_HOME": os.path.dirname(layout.runs_folder())}
        number = _sbatch(wanted, batch_script(wanted, folder, env, [*_muster(), *command]), run)
    except MusterError:
        for made in {run, folder, env.get(WORKDIR, run)} - {os.getcwd()}:
            shutil.rmtree(made, ignore_errors=True)
        raise
    log = os.path.join(run, layout.SLURM_LOGS[STDERR])
    writer.note_queued(run, events.Submitted("slurm", number, job.program.target, log))
    notice(f"submitted Slurm job {number}, as the run {os.path.basename(run)}")
    if options.sync:
        what, copy = ("its workdir", env[WORKDIR]) if WORKDIR in env else ("this folder", folder)
        notice(f"it runs in a copy of {what}, where files with relative paths are then written: {copy}")
    if options.detach:
        show(os.path.basename(run))
        return 0
    try:
        return _follow(Run(run))
    except KeyboardInterrupt:
        name = os.path.basename(run)
        print(file=sys.stderr)
        notice(f"stopped following. Slurm job {number} was NOT cancelled, and goes on")
        notice(f"`muster logs -f {name}` follows it again, and `muster stop {name}` ends it")
        return 130


def _muster() -> list[str]:
    is_command = os.path.basename(sys.argv[0]) == "muster" and os.access(sys.argv[0], os.X_OK)
    return [os.path.abspath(sys.argv[0])] if is_command else [sys.executable, "-m", "muster"]


def _options(job: Job, options: argparse.Namespace, task: "Task | None", name: str) -> list[str]:
    """What the user gives through --sbatch stands in place of our own choice of the same."""
    theirs = _passed_on(options.sbatch)
    names = {option.partition("=")[0] if option.startswith("--") else option[:2] for option in theirs}
    if clash := [own for own in _MUSTERS_OWN.split() if own.startswith(tuple(names))]:  # sbatch takes a prefix
        if min(clash) in ("--array", "-a"):
            raise UsageError(
                "a job array cannot be submitted: its tasks would all write to one run, and overwrite each other",
                hint="submit each job by itself, or put `muster run` in your own sbatch script; --dry-run prints one",
            )
        raise UsageError(f"Muster needs sbatch's {min(clash)} for itself", hint="--dry-run prints a script to edit")
    least, most = (task.num_nodes,) * 2 if task and task.num_nodes and not options.nnodes else job.host_range
    least, most = least + job.spares, most + job.spares
    ranks = options.ranks or (task.gpus if task else job.ranks_per_host)
    ranks = ranks if isinstance(ranks, int) else None
    cores, gpus_there = _node_size(options.partition)
    gpus = options.gpus or str(ranks if ranks and (gpus_there or gpus_there is None) else 0)
    if not (count := re.fullmatch(r"(?:[\w.-]+:)?(\d{1,4})", gpus)):
        raise UsageError(f"cannot read --gpus {gpus}", hint="give the number on each node, as in 8 or a100:8")
    has_own = names & {*_GPU_OPTIONS, "--exclusive"} or any(re.match("SBATCH_G(PUS|RES)", name) for name in os.environ)
    if gpus_there and not (options.gpus or ranks or has_own):
        notice("the job asks for none of the partition's GPUs: -n or --gpus says how many on each node")
    # A job gets one core unless it asks. More than its GPUs' share of a node could keep it waiting for ever.
    each = max(min(_CORES_A_GPU, cores // gpus_there), 1) if gpus_there and int(count[1]) else 1
    ours = {
        ("--job-name", "-J"): name,
        ("--nodes", "-N"): str(least) if least == most else f"{least}-{most}",
        ("--ntasks-per-node", "--ntasks", "-n"): "1",
        _GPU_OPTIONS: gpus if int(count[1]) else None,
        ("--cpus-per-task", "-c", "--cpus-per-gpu", "--exclusive"): str(each * (int(count[1]) or ranks or 1)),
        ("--partition", "-p"): options.partition,
        ("--account", "-A"): options.account,
        ("--time", "-t"): options.time,
        ("--open-mode",): "append",
    }
    chosen = [f"{spellings[0]}={value}" for spellings, value in ours.items() if value and names.isdisjoint(spellings)]
    if names.isdisjoint(_REQUEUES):
        chosen.append("--requeue" if job.max_restarts else "--no-requeue")
    return chosen + ["--no-kill"] * (job.spares > 0 or least < most) + theirs


def _passed_on(settings: list[str]) -> list[str]:
    """`--mem=4G`, `--mem 4G` and `mem=4G` are the same."""
    options: list[str] = []
    for setting in settings:
        try:
            parts = shlex.split(setting) if re.match(r"-[\w-]+\s|\S+\s+--?\w", setting) else [setting]
        except ValueError as error:
            raise UsageError(f"cannot read --sbatch {setting}: {error}") from None
        for index, part in enumerate(parts):
            if index and not part.startswith("-") and "=" not in options[-1]:
                options[-1] += "=" * options[-1].startswith("--") + part
            else:
                options.append(part if part.startswith("-") else f"--{part}")
    if wrong := [option for option in options if not re.match(r"--[a-z][\w-]*(=|$)|-[A-Za-z]\S*$", option)]:
        raise UsageError(f"--sbatch {wrong[0]!r} is not an option", hint="write it as --sbatch=--mem=64G")
    return options


def _node_size(partition: str | None) -> tuple[int, int | None]:
    """The cores and GPUs of the partition's kind of node with the fewest cores to a GPU. None if Slurm cannot say."""
    try:
        result = slurm.call("sinfo", "-h", "--exact", "-o", "%P|%c|%G")
    except slurm.Unanswered:
        return 1, None
    rows = [line.split("|") for line in result.stdout.splitlines() if line.count("|") == 2]
    wanted = (partition or os.environ.get("SBATCH_PARTITION", "")).split(",")
    rows = [row for row in rows if (row[0].rstrip("*") in wanted if wanted[0] else row[0].endswith("*"))]
    sizes = [
        (int(row[1].rstrip("+")), sum(map(int, re.findall(r"\bgpu(?::[^:(,]+)?:(\d+)(?=[(,]|$)", row[2]))))
        for row in rows
    ]
    return min((size for size in sizes if size[1]), key=lambda size: size[0] / size[1], default=(1, 0))


def _snapshot(job: Job, options: argparse.Namespace, run: str) -> tuple[str, list[str]]:
    here = os.getcwd()
    copy = sync.snapshot(here, run)
    inside = os.path.isabs(options.script) and options.script.startswith(here + os.sep)
    script = os.path.join(".", os.path.relpath(options.script, here)) if inside else options.script

    def anchored(text: str) -> str:
        """The copy has another parent."""
        return re.sub(r"^(--(?:mount|image|python)=)?(?=\.\./)", lambda found: f"{found[0]}{here}/", text)

    again = argparse.Namespace(**vars(options) | {"typed": [(name, anchored(text)) for name, text in options.typed]})
    command = command_again(again, f"{_SUBMISSIONS_OWN} sync", anchored(script))
    if astray := [arg for arg in options.args if re.search(r"(^|=)\.\.(/|$)", arg)]:
        notice(f"warning: in the copy, {astray[0]} leads somewhere else: give an absolute path")
    if job.container:  # what was left out of the copy is linked from it
        command[1:1] = [f"--mount={path}" for path in dict.fromkeys([here, job.folder])]
    return copy, command


def _workdir(workdir: str, copy: str) -> str:
    """A task's, as it is now: within the copy of this folder if it was copied with that, else in a copy of its own."""
    within = os.path.normpath(os.path.join(copy, os.path.relpath(workdir)))
    is_copied = f"{os.path.realpath(within)}/".startswith(f"{os.path.realpath(copy)}/")
    return within if is_copied and os.path.isdir(within) else sync.snapshot(workdir, os.path.basename(copy))


def _sbatch(wanted: list[str], script: str, run: str) -> str:
    logs = [os.path.join(run, name).replace("%", "%%") for name in layout.SLURM_LOGS.values()]
    if os.path.samestat(os.fstat(STDOUT), os.fstat(STDERR)):  # one file keeps their order
        logs[0] = logs[1]
    # Inside an allocation, these would describe that one to the new job. On the command line, options beat SBATCH_*.
    env = {name: value for name, value in os.environ.items() if not name.startswith("SLURM_") or name == "SLURM_CONF"}
    argv = ["sbatch", "--parsable", "--export=ALL", f"--output={logs[0]}", f"--error={logs[1]}", *wanted]
    result = slurm.call(*argv, input=script, env=env)
    if result.returncode or not (found := re.search(r"(?m)^(\d+)(;.*)?$", result.stdout)):
        raise UsageError(
            "Slurm did not take the job",
            evidence=f"{result.stderr.strip()[-1000:]}\nit asked for: {' '.join(wanted)}",
            hint="`sinfo -o '%P %D %c %G %l'` shows what there is; --gpus 0 asks for no GPU",
        )
    return found[1]


def _follow(run: Run) -> int:
    """Shows the batch job's own screen. Slurm is asked less often the longer that nothing changes."""
    lines, offsets = Lines(), dict.fromkeys(layout.SLURM_LOGS, 0)
    lines.alone = True
    waiting, asked, changed, due = None, 0.0, time.monotonic(), 0.0

    def copy_logs() -> None:
        for stream, name in layout.SLURM_LOGS.items():
            if os.path.exists(path := os.path.join(run.folder, name)):
                with open(path, "rb") as log:
                    log.seek(offsets[stream])
                    while data := log.read(1 << 20):
                        lines.write(stream, stream, b"", data)
                    offsets[stream] = log.tell()

    while True:
        before = run.openings, len(run.verdicts)
        run.refresh()
        copy_logs()
        now = time.monotonic()
        changed = changed if before == (run.openings, len(run.verdicts)) else now
        if now - asked >= min((now - changed) / 4, 10):
            asked, held = now, run.in_slurm
            assert held
            if held.is_known and (not held.record or held.record.is_over):
                break
            if held.waiting and held.waiting != waiting and now - changed > 1:
                lines.say(f"muster: {formatting.printable(held.waiting)}")
                due = next_notice(now - changed)
            elif held.waiting and waiting and now - changed > due:
                lines.say(f"muster: after {formatting.duration(now - changed)}, {formatting.printable(held.waiting)}")
                due = next_notice(now - changed)
            waiting = held.waiting if now - changed > 1 else waiting
        time.sleep(0.1 if now - changed < 10 else 0.5)
    copy_logs()
    run.refresh()
    verdict = run.verdict()
    if verdict != run.recorded:
        writer.record_verdict(run.folder, verdict)  # Slurm will soon have forgotten
    if not slurm.end_of_log(os.path.join(run.folder, layout.SLURM_LOGS[STDERR])).endswith(
        f"{messages.verdict(verdict)}\n"
    ):
        lines.say(messages.verdict(verdict))
    # The run holds no verdict, but Slurm knows that Muster exited with 0.
    has_completed = verdict.exit_code is None and run.openings and held.record and held.record.state == "COMPLETED"
    return 0 if has_completed else exit_code(verdict)
