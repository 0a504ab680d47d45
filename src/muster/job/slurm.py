"""Slurm's spellings: lists of nodes, spans of time, a job's record, and the batch script."""

import itertools
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from muster.errors import UsageError
from muster.job.model import MAX_NODES

_WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT")
_UNDER_WAY = ("RUNNING", "COMPLETING", "SUSPENDED", "STOPPED", "RESIZING", "SIGNALING", "STAGE_OUT")


class Record(NamedTuple):
    """What Slurm says of a job. While it is COMPLETING, only the other fields tell why."""

    state: str
    reason: str = ""
    exit_code: str = ""  # CODE:SIGNAL
    restarts: int = 0
    limit: float | None = None
    elapsed: float = 0.0
    preempted: bool = False
    may_requeue: bool = False
    is_batch: bool = False
    log: str = ""
    nodes: str = ""
    gpus: dict[str, int] = {}  # noqa: RUF012  (on each node)
    array_task: str = ""  # as ARRAY_TASK, if it is one of an array

    @property
    def is_waiting(self) -> bool:
        return self.state in _WAITING

    @property
    def is_over(self) -> bool:
        return self.state not in _WAITING + _UNDER_WAY


def read_record(text: str) -> Record | None:
    """From `scontrol --details show job`. Of its first line only the start is read: the job's name is free text."""
    array_task = re.match(r"JobId=\d+ ArrayJobId=(\d+) ArrayTaskId=(\d+) ", text)
    body = text.partition("\n")[2]

    def field(name: str, pattern: str = r"\S*") -> str:
        found = re.search(rf"(?m)(?:^| ){name}=({pattern})", body)
        return found[1].strip() if found else ""

    if not field("JobState"):
        return None
    shares = re.findall(r"(?m)^\s*Nodes=(\S+) .*GRES=(.*)", body)
    counts = {nodes: sum(map(int, re.findall(r"\bgpu(?::[^:(,]+)?:(\d+)\(", gres))) for nodes, gres in shares}
    return Record(
        field("JobState"),
        field("Reason").removeprefix("None"),
        field("ExitCode"),
        int(field("Restarts", r"\d+") or 0),
        seconds(field("TimeLimit")),
        seconds(field("RunTime")) or 0.0,
        field("PreemptTime") not in ("", "None"),
        field("Requeue") == "1",
        field("BatchFlag") not in ("", "0"),
        field("StdErr", ".*"),
        field("NodeList").removeprefix("(null)"),
        {node: count for nodes, count in counts.items() for node in expand(nodes)},
        "_".join(array_task.groups()) if array_task else "",
    )


def find_record(text: str, job: str) -> Record | None:
    """The id of an array's last task is also the whole array's, so asking for it gives the records of all."""
    return read_record(next((block for block in text.split("\n\n") if block.startswith(f"JobId={job} ")), ""))


def seconds(text: str) -> float | None:
    """Of `[DAYS-]HH:MM:SS`."""
    found = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):(\d+)", text)
    return found and sum(int(n or 0) * unit for n, unit in zip(found.groups(), (86400, 3600, 60, 1), strict=True))


def expand(nodes: str) -> list[str]:
    """`a[08-10],b` as its names. scontrol does the same, but is often missing from containers."""
    names: list[str] = []
    for entry in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", nodes):
        parts = re.split(r"\[([^\]]*)\]", entry)
        choices = [_numbers(part) if index % 2 else [part] for index, part in enumerate(parts)]
        names += map("".join, itertools.islice(itertools.product(*choices), MAX_NODES + 1))
        if len(names) > MAX_NODES:
            raise UsageError(f"Slurm's list of nodes has more than {MAX_NODES:,}")
    return names


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for part in ranges.split(","):
        if not (found := re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", part)):
            raise UsageError(f"cannot read [{ranges[:80]}] in Slurm's list of nodes", hint="check SLURM_JOB_NODELIST")
        span = range(int(found[1]), int(found[2] or found[1]) + 1)[: MAX_NODES + 1]
        numbers += (str(number).zfill(len(found[1])) for number in span)
    return numbers


def counts(text: str) -> list[int]:
    """`2(x3),1` is 2, 2, 2, 1."""
    found = re.findall(r"(\d{1,9})(?:\(x(\d{1,5})\))?", text)
    return [int(count) for count, times in found for _ in range(int(times or 1))]


def batch_script(options: Sequence[str], folder: str, env: Mapping[str, str], argv: Sequence[str]) -> str:
    """`exec`, so that Slurm's signals reach Muster, and Muster's exit code is the job's."""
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
