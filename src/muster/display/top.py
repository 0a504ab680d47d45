"""What `muster top` shows: a run's hosts and ranks, with those that need attention first."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from muster import formatting
from muster.display import messages
from muster.display.tables import table
from muster.protocol.events import RankUsage
from muster.protocol.verdict import Verdict
from muster.runs import metrics, status
from muster.runs.reader import Run

_URGENCY = {"failed": 0, "stalled": 1, "slow": 2}
_HEADINGS = ("", "HOST", "RANK", "STATE", "STEP", "STEP/S", "CPU", "MEM", "GPU", "GPU MEM")


class Row(NamedTuple):
    rank: int
    host: str
    state: str
    step: int | None
    rate: float | None
    cpu: float
    memory: int
    gpu: int | None
    gpu_memory: int


class Overview:
    def __init__(self, run: Run, verdict: Verdict) -> None:
        self._run, self._verdict = run, verdict
        latest = metrics.read_latest(run.folder)
        latest = latest if latest and run.plan and latest.job.attempt == run.plan.attempt else None
        self.job = latest.job if latest else None
        readings = {reading.gauge.rank: reading for reading in latest.ranks} if latest else {}
        self.skipped = 0  # by the last call of `lines`, which scrolls no further than the end
        self.rows = []
        for host in run.plan.hosts if run.plan else ():
            for rank in range(host.first_rank, host.first_rank + host.ranks):
                reading = readings.get(rank) or metrics.Reading(RankUsage(rank))
                gauge, state = reading.gauge, self._state(rank, readings.get(rank))
                used = gauge.cpu, gauge.memory, gauge.gpu, gauge.gpu_memory
                self.rows.append(Row(rank, host.name, state, reading.step, reading.rate, *used))

    def _state(self, rank: int, reading: metrics.Reading | None) -> str:
        run = self._run
        if exited := run.exits.get(rank):
            return "stopped" if exited.signalled else "failed" if exited.status else "finished"
        if self._verdict.status != "running" or self._verdict.waiting:
            return "gone"
        if run.stall and (run.nested_job or run.is_relayed):  # the ranks that it names are not these
            return "stalled"
        if run.stall and (rank in run.stall.ranks or not (run.stall.ranks or (reading and reading.waiting))):
            return "stalled"
        if run.straggling and rank in run.straggling.ranks:
            return "slow"
        if reading is None:
            return "starting"
        return "waiting" if reading.waiting and (run.stall or not reading.rate) else "running"

    def lines(self, width: int, height: int | None, *, by_host: bool | None = None, skip: int = 0) -> list[str]:
        """Ranks if they all fit, and otherwise hosts. A rank that needs attention has its own line in either case."""
        head = [formatting.shorten(line, width) for line in self._head()]
        room = len(self.rows) * 2 if height is None else max(height - len(head) - 2, 1)
        marked = sorted((row for row in self.rows if row.state in _URGENCY), key=lambda row: _URGENCY[row.state])
        hosts: dict[str, list[Row]] = {}
        for row in self.rows:
            hosts.setdefault(row.host, []).append(row)
        if by_host is None:
            by_host = len(self.rows) > room and len(hosts) > 1
        if by_host:
            groups = [[row] for row in marked[: room // 2]] + sorted(hosts.values(), key=_urgency)
        else:
            groups = [[row] for row in self.rows]
            groups = groups if len(groups) <= room else sorted(groups, key=_urgency)
        self.skipped = skip = max(min(skip, len(groups) - room), 0)
        cells = [_HEADINGS, *map(_cells, groups[skip : skip + room])]
        columns = len(_HEADINGS) - 2 * all(row.gpu is None for row in self.rows)
        body = table([row[:columns] for row in cells], range(4, 10), width) if groups else []
        more = [f"lines {skip + 1}-{skip + len(cells) - 1} of {len(groups)}"] * (len(groups) > room)
        return head + body + more

    def _head(self) -> list[str]:
        run, verdict, job = self._run, self._verdict, self.job
        facts = [f"{run.name}: {status.state(run, verdict)} after {formatting.age(verdict.seconds)}"]
        facts += [f"attempt {verdict.attempts}"] * (verdict.attempts > 1)
        if run.plan:
            facts.append(
                f"{formatting.count(len(self.rows), 'rank')} on {formatting.count(len(run.plan.hosts), 'host')}"
            )
        lines = [", ".join(facts)]
        if job and (job.step is not None or job.metrics):
            metrics = [f"{name} {_number(value)}" for name, value in job.metrics.items()]
            lines.append(", ".join([f"step {job.step}", *[f"{_rate(job.rate)} steps/s"] * bool(job.rate), *metrics]))
        if verdict.waiting:
            lines.append(verdict.waiting)
        elif verdict.cause and verdict.status != "running":
            lines.append(verdict.cause.headline)
        elif news := run.stall or run.straggling:
            lines += messages.news(news, verdict.attempts).removeprefix("muster: ").split("\n")[:3]
        if job and verdict.status == "running" and not verdict.waiting and (age := time.time() - job.at) > 15:
            lines.append(f"these figures are {formatting.age(age)} old")
        return [*map(formatting.printable, lines), ""]


def _urgency(rows: Sequence[Row]) -> int:
    return min(_URGENCY.get(row.state, len(_URGENCY)) for row in rows)


def _cells(rows: Sequence[Row]) -> tuple[str, ...]:
    """Of several ranks: the worst state, the least progress, the sum of what they use, and their GPUs' mean load."""
    first = min(rows, key=lambda row: _urgency([row]))
    steps = [row.step for row in rows if row.step is not None]
    loads = [row.gpu for row in rows if row.gpu is not None]
    return (
        "!" * (first.state in _URGENCY),
        first.host if len(first.host) <= 14 else f"{first.host[:5]}~{first.host[-8:]}",
        f"{rows[0].rank}-{rows[-1].rank}" if len(rows) > 1 else str(first.rank),
        first.state,
        str(min(steps)) if steps else "-",
        _rate(min((row.rate for row in rows if row.rate is not None), default=None)),
        f"{sum(row.cpu for row in rows):.0%}",
        _bytes(sum(row.memory for row in rows)),
        f"{sum(loads) // len(loads)}%" if loads else "-",
        _bytes(sum(row.gpu_memory for row in rows)) if loads else "-",
    )


def _rate(rate: float | None) -> str:
    return "-" if rate is None else f"{rate:.0f}" if rate >= 100 else f"{rate:.3f}" if rate < 1 else f"{rate:.3g}"


def _number(text: str) -> str:
    try:
        return f"{float(text):.4g}"
    except ValueError:
        return text


def _bytes(size: int) -> str:
    return f"{size / 2**30:.{int(size < 100 << 30)}f}G" if size >= 1 << 30 else f"{size >> 20}M"
