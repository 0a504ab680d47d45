"""Reading Slurm's formats: a job's record, node lists, task counts and spans of time. Nothing here does I/O."""

import itertools
import re
from typing import NamedTuple

from muster.errors import UsageError
from muster.job.model import MAX_NODES

MAX_ARRAY_TASKS = 10_000

_WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT")
_UNDER_WAY = ("RUNNING", "COMPLETING", "SUSPENDED", "STOPPED", "RESIZING", "SIGNALING", "STAGE_OUT")


class Record(NamedTuple):
    """What Slurm says of a job. While the state is COMPLETING, only the other fields tell why the job is ending."""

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
    excluded_nodes: str = ""
    gpus: dict[str, int] = {}  # noqa: RUF012  (the number on each node)
    array_task: str = ""  # ARRAY_TASK, if the job belongs to an array.
    id: str = ""  # The tasks of an array share its id until they start.
    asked_gpus_per_node: int = 0  # Only if the job asked for its GPUs by the node, and in no other way.

    @property
    def is_waiting(self) -> bool:
        return self.state in _WAITING

    @property
    def is_over(self) -> bool:
        return self.state not in _WAITING + _UNDER_WAY


def read_record(text: str) -> Record | None:
    """Read one job's block from `scontrol --details show job`."""
    # Only the start of the first line is read, because the job's name is free text.
    array_task = re.match(r"JobId=\d+ ArrayJobId=(\d+) ArrayTaskId=(\d+) ", text)
    body = re.sub(r"(?m)^\s*(SubmitLine|Command|\w*Comment)=.*", "", text.partition("\n")[2])  # So are these.

    def field(name: str, pattern: str = r"\S*") -> str:
        found = re.search(rf"(?m)(?:^| ){name}=({pattern})", body)
        return found[1].strip() if found else ""

    if not field("JobState"):
        return None
    gpus: dict[str, int] = {}
    for nodes, gres in re.findall(r"(?m)^\s*Nodes=(\S+) .*GRES=(.*)", body):
        gpus |= dict.fromkeys(expand(nodes), sum(map(int, re.findall(r"\bgpu(?::[^:(,]+)?:(\d+)\(", gres))))
    return Record(
        state=field("JobState"),
        reason=field("Reason").removeprefix("None"),
        exit_code=field("ExitCode"),
        restarts=int(field("Restarts", r"\d+") or 0),
        limit=seconds(field("TimeLimit")),
        elapsed=seconds(field("RunTime")) or 0.0,
        preempted=field("PreemptTime") not in ("", "None"),
        may_requeue=field("Requeue") == "1",
        is_batch=field("BatchFlag") not in ("", "0"),
        log=field("StdErr", ".*") or field("StdOut", ".*"),  # Slurm 25 leaves it empty if they are one file.
        nodes=field("NodeList").removeprefix("(null)"),
        excluded_nodes=field("ExcNodeList").removeprefix("(null)"),
        gpus=gpus,
        array_task="_".join(array_task.groups()) if array_task else "",
        id=text.partition(" ")[0].removeprefix("JobId="),
        asked_gpus_per_node=0 if "gpu" in field("TresPerJob") + field("TresPerTask") else _gpus(field("TresPerNode")),
    )


def _gpus(tres: str) -> int:
    """Count the GPUs in a request, which is `gres:gpu:a100:2` up to Slurm 23.02, and `gres/gpu:a100:2` after it."""
    return sum(map(int, re.findall(r"\bgpu(?::[^:=,]+)?[:=](\d+)(?=,|$)", tres)))


def find_record(text: str, job: str) -> Record | None:
    """Pick one job's record from scontrol's output. The id of an array's last task gives the records of all tasks."""
    if "_" in job:  # ARRAY_TASK has one record, which may also stand for other tasks that are pending.
        return read_record(text.partition("\n\n")[0])
    return read_record(next((block for block in text.split("\n\n") if block.startswith(f"JobId={job} ")), ""))


def seconds(text: str) -> float | None:
    """Convert `[DAYS-]HH:MM:SS` to seconds."""
    found = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):(\d+)", text)
    return found and sum(int(n or 0) * unit for n, unit in zip(found.groups(), (86400, 3600, 60, 1), strict=True))


def expand(nodes: str) -> list[str]:
    """Expand a node list such as `a[08-10],b`. scontrol can do the same, but is often missing from containers."""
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


def array_indexes(text: str) -> list[int]:
    """Expand the value of sbatch's --array, such as `0-15:4,20%2`, in which `%2` limits how many run at once."""
    indexes: dict[int, None] = {}
    for part in re.sub(r"%\d+$", "", text).split(","):
        found = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9})(?::([1-9]\d{0,8}))?)?", part)
        span = range(int(found[1]), int(found[2] or found[1]) + 1, int(found[3] or 1)) if found else range(0)
        if not span:
            raise UsageError(f"cannot read --array={text[:80]}", hint="write it as 0-15, 1,3,5, 0-15:4 or 0-15%2")
        indexes |= dict.fromkeys(span[: MAX_ARRAY_TASKS + 1])
        if len(indexes) > MAX_ARRAY_TASKS:
            raise UsageError(f"the array has more than the limit of {MAX_ARRAY_TASKS:,} tasks", hint="split it up")
    return sorted(indexes)


def counts(text: str) -> list[int]:
    """Expand a list of counts for each node. `2(x3),1` gives 2, 2, 2, 1."""
    found = re.findall(r"(\d{1,9})(?:\(x(\d{1,5})\))?", text)
    return [int(count) for count, times in found for _ in range(int(times or 1))]
