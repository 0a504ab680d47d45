"""What `muster top` shows: a run's hosts and ranks, with those that need attention first."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from muster import formatting
from muster.display import messages
from muster.protocol.events import RankUsage
from muster.protocol.verdict import Verdict
from muster.runs import metrics, status
from muster.runs.reader import Run

_URGENCY = {"failed": 0, "paused": 1, "stalled": 2, "slow": 3}
_HEADINGS = ("", "HOST", "RANK", "STATE", "STEP", "STEP/S", "CPU", "MEM", "GPU", "GPU MEM")


class Row(NamedTuple):
    """One rank's line in the table. The field names are the keys of `muster top --json`."""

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
    """The state of a run's ranks at one moment."""

    def __init__(self, run: Run, verdict: Verdict) -> None:
        self._run, self._verdict = run, verdict
        latest = metrics.read_latest(run.folder)
        latest = latest if latest and run.plan and latest.job.attempt == run.plan.attempt else None
        self.job = latest.job if latest else None
        readings = {reading.gauge.rank: reading for reading in latest.ranks} if latest else {}
        self.skipped = 0  # How far the last call of `lines` scrolled, which is never past the end.
        self.rows = []
        for host in run.plan.hosts if run.plan else ():
            for rank in range(host.first_rank, host.first_rank + host.ranks):
                reading = readings.get(rank) or metrics.Reading(RankUsage(rank))
                usage = reading.gauge
                row = Row(
                    rank=rank,
                    host=host.name,
                    state=self._state(rank, readings.get(rank)),
                    step=reading.step,
                    rate=reading.rate,
                    cpu=usage.cpu,
                    memory=usage.memory,
                    gpu=usage.gpu,
                    gpu_memory=usage.gpu_memory,
                )
                self.rows.append(row)

    def _state(self, rank: int, reading: metrics.Reading | None) -> str:
        run = self._run
        if exited := run.exits.get(rank):
            return "stopped" if exited.signalled else "failed" if exited.status else "finished"
        if self._verdict.status != "running" or self._verdict.waiting:
            return "gone"
        if any(each.rank == rank for each in run.pauses) and not run.nested_job:
            return "paused"
        if run.stall and (run.nested_job or run.is_relayed):  # The stall names a nested job's ranks, not these.
            return "stalled"
        if run.stall and (rank in run.stall.ranks or not (run.stall.ranks or (reading and reading.waiting))):
            return "stalled"
        if run.straggling and rank in run.straggling.ranks:
            return "slow"
        if reading is None:
            return "starting"
        return "waiting" if reading.waiting and (run.stall or not reading.rate) else "running"

    def lines(self, width: int, height: int | None, *, by_host: bool | None = None, skip: int = 0) -> list[str]:
        """Return the screen's lines: one for each rank if they all fit, and otherwise one for each host.

        A rank that needs attention has its own line in either case. `skip` is how far the user has scrolled.
        """
        head = [formatting.shorten(line, width) for line in self._head()]
        room = len(self.rows) * 2 if height is None else max(height - len(head) - 2, 1)
        urgent = sorted((row for row in self.rows if row.state in _URGENCY), key=lambda row: _URGENCY[row.state])
        hosts: dict[str, list[Row]] = {}
        for row in self.rows:
            hosts.setdefault(row.host, []).append(row)
        if by_host is None:
            by_host = len(self.rows) > room and len(hosts) > 1
        if by_host:
            groups = [[row] for row in urgent[: room // 2]] + sorted(hosts.values(), key=_urgency)
        else:
            groups = [[row] for row in self.rows]
            groups = groups if len(groups) <= room else sorted(groups, key=_urgency)
        self.skipped = skip = max(min(skip, len(groups) - room), 0)
        cells = [_HEADINGS, *map(_cells, groups[skip : skip + room])]
        body = self._table(cells, width) if groups else []
        if len(groups) > room:
            body.append(f"lines {skip + 1}-{skip + len(cells) - 1} of {len(groups)}")
        return head + body

    def _table(self, cells: list[tuple[str, ...]], width: int) -> list[str]:
        has_gpus = any(row.gpu is not None for row in self.rows)
        columns = len(_HEADINGS) if has_gpus else _HEADINGS.index("GPU")
        numeric = range(_HEADINGS.index("STEP"), len(_HEADINGS))
        return formatting.table([row[:columns] for row in cells], numeric, width)

    def _head(self) -> list[str]:
        run, verdict, job = self._run, self._verdict, self.job
        facts = [f"{run.name}: {status.state(run, verdict)} after {formatting.age(verdict.seconds)}"]
        if verdict.attempts > 1:
            facts.append(f"attempt {verdict.attempts}")
        if run.plan:
            facts.append(
                f"{formatting.count(len(self.rows), 'rank')} on {formatting.count(len(run.plan.hosts), 'host')}"
            )
        lines = [", ".join(facts)]
        if job and (job.step is not None or job.metrics):
            rate = [f"{_rate(job.rate)} steps/s"] if job.rate else []
            # The line may be cut at the screen's edge, and a trainer logs many metrics.
            names = sorted(job.metrics, key=lambda name: name != "loss")
            values = [f"{name} {formatting.metric(job.metrics[name])}" for name in names]
            lines.append(", ".join([*_step(job), *rate, *_time_left(job, verdict), *values]))
        if verdict.waiting:
            lines.append(verdict.waiting)
        elif verdict.cause and verdict.status != "running":
            lines.append(verdict.cause.headline)
        elif problem := run.stall or run.straggling:
            lines += messages.announcement(problem, verdict.attempts).removeprefix("muster: ").split("\n")[:3]
        if job and verdict.status == "running" and not verdict.waiting and (age := time.time() - job.at) > 15:
            lines.append(f"these figures are {formatting.age(age)} old")
        return [*map(formatting.printable, lines), ""]


def _step(job: metrics.Point) -> list[str]:
    if job.step is None:
        return []
    return [f"step {job.step} of {job.total}" if job.total else f"step {job.step}"]


def _time_left(job: metrics.Point, verdict: Verdict) -> list[str]:
    if verdict.status != "running" or job.step is None or not job.rate or (job.total or 0) <= job.step:
        return []
    return [f"about {formatting.age(((job.total or 0) - job.step) / job.rate)} left"]


def _urgency(rows: Sequence[Row]) -> int:
    return min(_URGENCY.get(row.state, len(_URGENCY)) for row in rows)


def _cells(rows: Sequence[Row]) -> tuple[str, ...]:
    """Return one line for these ranks: their worst state, least progress, total use, and mean GPU utilization."""
    first = min(rows, key=lambda row: _urgency([row]))
    steps = [row.step for row in rows if row.step is not None]
    loads = [row.gpu for row in rows if row.gpu is not None]
    return (
        "!" if first.state in _URGENCY else "",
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
    if rate is None:
        return "-"
    if rate >= 100:
        return f"{rate:.0f}"
    return f"{rate:.3f}" if rate < 1 else f"{rate:.3g}"


def _bytes(size: int) -> str:
    if size < 1 << 30:
        return f"{size >> 20}M"
    return f"{size / 2**30:.1f}G" if size < 100 << 30 else f"{size / 2**30:.0f}G"
