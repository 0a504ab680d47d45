"""Writing the batch script for `--on slurm`: its #SBATCH options, and the line that runs Muster."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from muster.errors import UsageError
from muster.schedulers.base import Submission
from muster.schedulers.slurm import client

REQUEUE_OPTIONS = ("--requeue", "--no-requeue")

_CORES_PER_GPU = 4
_GPU_OPTIONS = ("--gpus-per-node", "--gres", "--gpus", "-G", "--gpus-per-task")
_RESERVED = ("--output", "-o", "--error", "-e", "--open-mode", "--wrap", "--wait", "-W", "--quiet", "-Q")
# A site may choose the partition from these.
_ROUTING_OPTIONS = ("--constraint", "-C", "--qos", "-q", "--reservation")


class _NodeSize(NamedTuple):
    cores: int
    gpus: int


def batch_script(options: Sequence[str], folder: str, env: Mapping[str, str], argv: Sequence[str]) -> str:
    """Return the script. It uses `exec`, so that Slurm's signals reach Muster, and Muster's exit code is the job's."""
    lines = ["#!/bin/sh", *(f"#SBATCH {_directive(option)}" for option in options)]
    lines.append(f"cd {shlex.quote(folder)} || exit")
    lines += [f"export {name}={shlex.quote(value)}" for name, value in env.items()]
    return "\n".join([*lines, f"exec {shlex.join(argv)}", ""])


def _directive(option: str) -> str:
    if re.search(r"[\x00-\x1f]", option):
        raise UsageError(f"an sbatch option cannot hold a line break: {option!r}", hint="write it on one line")
    name, equals, value = option.partition("=")
    if re.search(r"""[\s"'#\\]""", value):
        value = '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'
    return name + equals + value


def users_options(settings: Sequence[str]) -> list[str]:
    """Return the values of --sbatch, each as one word. `--mem=4G`, `--mem 4G` and `mem=4G` are the same."""
    options: list[str] = []
    for setting in settings:
        try:
            parts = shlex.split(setting) if re.match(r"-[\w-]+\s|\S+\s+--?\w", setting) else [setting]
        except ValueError as error:
            raise UsageError(f"cannot read --sbatch {setting}: {error}") from None
        for index, part in enumerate(parts):
            if index and not part.startswith("-") and "=" not in options[-1]:
                options[-1] += f"={part}" if options[-1].startswith("--") else part
            else:
                options.append(part if part.startswith("-") else f"--{part}")
    if wrong := [option for option in options if not re.match(r"--[a-z][\w-]*(=|$)|-[A-Za-z]\S*$", option)]:
        raise UsageError(f"--sbatch {wrong[0]!r} is not an option", hint="write it as --sbatch=--mem=64G")
    return options


def sbatch_options(submission: Submission, job_name: str) -> list[str]:
    """Return all of the job's sbatch options. One that the user gives through --sbatch replaces Muster's choice."""
    flags, spares = submission.options.scheduler_flags, submission.options.spares
    theirs = users_options(flags["sbatch"])
    their_names = {option.partition("=")[0] if option.startswith("--") else option[:2] for option in theirs}
    _refuse_reserved(their_names)
    _check_overridden(submission, theirs)
    if not any(re.match(r"--gres=(.*,)?(gres[:/])?gpu\b", option) for option in theirs):
        their_names.discard("--gres")  # Sites also use it for other things, such as a local disk.
    fewest, most = (count + spares for count in _host_range(submission))
    gpus, cores = _gpus_and_cores(submission, theirs, their_names)
    # Each key lists the spellings by which the user may have given the same thing.
    ours = {
        ("--job-name", "-J"): job_name,
        ("--nodes", "-N"): str(fewest) if fewest == most else f"{fewest}-{most}",
        ("--ntasks-per-node", "--ntasks", "-n"): "1",
        _GPU_OPTIONS: gpus,
        ("--cpus-per-task", "-c", "--cpus-per-gpu", "--exclusive"): str(max(cores // _tasks_per_node(theirs, most), 1)),
        ("--partition", "-p"): flags["partition"],
        ("--account", "-A"): flags["account"],
        ("--time", "-t"): flags["time"],
        ("--open-mode",): "append",
    }
    chosen = [f"{names[0]}={value}" for names, value in ours.items() if value and their_names.isdisjoint(names)]
    if their_names.isdisjoint(REQUEUE_OPTIONS):
        chosen.append("--requeue" if submission.job.max_restarts else "--no-requeue")
    if spares or fewest < most:  # The job can go on without a node, so Slurm must not end it for losing one.
        chosen.append("--no-kill")
    return chosen + theirs


def value_of(options: Sequence[str], long: str, short: str = "") -> str | None:
    """Return the value that sbatch's options last give to one of them. sbatch accepts any prefix of a long option."""
    for option in reversed(options):
        name, _, value = option.partition("=")
        if short and option.startswith(short):
            return option[2:].removeprefix("=")
        if len(name) > 4 and long.startswith(name):
            return value
    return None


def _refuse_reserved(names: set[str]) -> None:
    if clashes := [option for option in _RESERVED if option.startswith(tuple(names))]:
        raise UsageError(f"Muster needs sbatch's {min(clashes)} for itself", hint="--dry-run prints a script to edit")


def _check_overridden(submission: Submission, theirs: list[str]) -> None:
    """Tell of options that work against the rest of the command."""
    if value_of(theirs, "--chdir", "-D") is not None:
        submission.notices.say(
            "sbatch's --chdir has no effect: the job runs in the directory that it is submitted from"
        )
    exported = {entry.partition("=")[0] for entry in (value_of(theirs, "--export") or "ALL").split(",")}
    wanted = [name for name in submission.options.env if "=" not in name and name not in exported]
    if wanted and "ALL" not in map(str.upper, exported):
        raise UsageError(
            f"--env {wanted[0]} needs this shell's value, which sbatch's --export leaves behind",
            hint=f"list it there, as in --sbatch=--export={','.join(wanted)}",
        )


def _tasks_per_node(theirs: list[str], nodes: int) -> int:
    """Return how many tasks the user's own options put on a node. They share the cores that Muster asks for."""
    each, total = value_of(theirs, "--ntasks-per-node"), value_of(theirs, "--ntasks", "-n")
    if total and total.isdecimal():
        return max(-(-int(total) // nodes), 1)
    return max(int(each), 1) if each and each.isdecimal() else 1


def _host_range(submission: Submission) -> tuple[int, int]:
    task = submission.task
    if task and task.num_nodes and not submission.options.nnodes:
        return task.num_nodes, task.num_nodes
    return submission.min_hosts, submission.max_hosts


def _gpus_and_cores(submission: Submission, theirs: list[str], their_names: set[str]) -> tuple[str | None, int]:
    """Return the value of --gpus-per-node, if any, and the number of cores to ask for on each node."""
    options, task = submission.options, submission.task
    asked = options.ranks or (task.gpus if task else submission.job.ranks_per_host)
    ranks = asked if isinstance(asked, int) else 0
    partition = value_of(theirs, "--partition", "-p") or options.scheduler_flags["partition"]
    partition = partition or os.environ.get("SBATCH_PARTITION", "")
    is_routed = not partition and not their_names.isdisjoint(_ROUTING_OPTIONS)
    node, has_gpus = _smallest_gpu_node(None if is_routed else partition, value_of(theirs, "--clusters", "-M") or "")
    gpus = _gpus_per_node(theirs) or options.gpus or str(ranks if has_gpus else 0)
    if not (found := re.fullmatch(r"(?:[\w.-]+:)?(\d{1,4})", gpus)):
        raise UsageError(f"cannot read --gpus {gpus}", hint="give the number on each node, as in 8 or a100:8")
    if count := int(found[1]):
        # A job gets one core unless it asks. More than its GPUs' share of a node could keep it pending for ever.
        cores_per_gpu = max(min(_CORES_PER_GPU, node.cores // node.gpus), 1) if node else 1
        return gpus, cores_per_gpu * count
    if node and not options.gpus and not _asks_for_gpus(their_names):
        if has_gpus:
            text = "the job asks for none of the partition's GPUs: -n or --gpus says how many on each node"
            submission.notices.say(text)
        elif not partition:
            submission.notices.say("the job asks for no GPU, since the default partition has none: give --partition")
    return None, ranks or 1


def _gpus_per_node(theirs: list[str]) -> str | None:
    """Return the number of GPUs that the user's own options ask for on each node, if they say."""
    found = re.search(r"(?m)^--(?:gpus-per-node=|gres=(?:.*,)?gpu:)(?:[\w.-]+:)?(\d{1,4})(?:,|$)", "\n".join(theirs))
    return found[1] if found else None


def _asks_for_gpus(their_names: set[str]) -> bool:
    in_environment = any(re.match("SBATCH_G(PUS|RES)", name) for name in os.environ)
    return in_environment or not their_names.isdisjoint([*_GPU_OPTIONS, "--exclusive"])


def _smallest_gpu_node(partition: str | None, clusters: str) -> tuple[_NodeSize | None, bool]:
    """Return the kind of node that has the fewest cores for each GPU, and whether the partition may have GPUs.

    The node is one of the partition's if possible. The partition is "" for the default, and None if it is not known.
    """
    try:
        result = client.call("sinfo", "-h", "--exact", "-o", "%P|%c|%G", cluster=clusters)
    except client.Unanswered:
        return None, True
    everywhere, wanted = [], []
    for name, cores, gres in (line.split("|") for line in result.stdout.splitlines() if line.count("|") == 2):
        gpus = sum(map(int, re.findall(r"\bgpu(?::[^:(,]+)?:(\d+)(?=[(,]|$)", gres)))
        everywhere.append(size := _NodeSize(int(cores.rstrip("+")), gpus))
        # `*` marks the default.
        if name.rstrip("*") in partition.split(",") if partition else partition == "" and name.endswith("*"):
            wanted.append(size)
    sizes = [size for size in wanted if size.gpus] or [size for size in everywhere if size.gpus]
    has_gpus = not everywhere or any(size.gpus for size in wanted or everywhere)
    return min(sizes, key=lambda size: size.cores / size.gpus, default=None), has_gpus
