"""Gathers all that is known of what a run was, from its record, its events and its measurements."""

import itertools
import math
import shlex
from collections.abc import Sequence
from typing import Any, NamedTuple

from muster.protocol import events
from muster.protocol.debugger import Paused, Resumed
from muster.protocol.verdict import Verdict
from muster.provenance import record
from muster.runs import metrics
from muster.runs.reader import Run


class HostFacts(NamedTuple):
    """One host of the last attempt."""

    name: str
    ranks: int
    gpus: tuple[str, ...] = ()  # Each GPU's model, or "GPU" if that is not known.
    driver: str = ""
    python: str = ""  # The version.
    executable: str = ""
    packages: dict[str, str] = {}  # noqa: RUF012


class Results(NamedTuple):
    """How far a run came, and how fast."""

    step: int | None
    steps_per_second: float | None
    metrics: dict[str, str]  # The last value of each.


class Facts(NamedTuple):
    """What a run was."""

    run: Run
    verdict: Verdict
    launch: record.Launch | None
    code: record.Code | None
    hosts: tuple[HostFacts, ...]
    import_folders: tuple[str, ...]
    results: Results

    @property
    def packages(self) -> dict[str, str]:
        """The version of each imported package. Where hosts differ, their versions are joined by ` or `."""
        versions: dict[str, dict[str, None]] = {}
        for host in self.hosts:
            for name, version in [("python", host.python), *host.packages.items()]:
                if version:
                    versions.setdefault(name, {})[version] = None
        return {
            name: " or ".join(versions[name]) for name in sorted(versions, key=lambda name: (name != "python", name))
        }


def gather(run: Run, verdict: Verdict) -> Facts:
    """Read a run. A command stands for the job that it launched last, whose hosts and packages are then given."""
    launch = run.last_launch()
    hosts, folders = _hosts(launch or run)
    recorded = run.leader() or run
    code = record.read_code(recorded.folder)
    return Facts(run, verdict, record.read_launch(recorded.folder), code, hosts, folders, results(launch or run))


def command_line(words: Sequence[str]) -> str:
    """Return the words after `muster` as a command for a shell."""
    return shlex.join(["muster", *words])


def _hosts(run: Run) -> tuple[tuple[HostFacts, ...], tuple[str, ...]]:
    by_stream: dict[int | None, HostFacts] = {}
    folders: dict[str, None] = {}
    for _, stream, event, _ in run.entries():
        host = by_stream.get(stream, HostFacts("", 0))
        if isinstance(event, events.Arrived):
            models = event.gpu_models or [""] * len(event.devices)
            by_stream[stream] = host._replace(gpus=tuple(model or "GPU" for model in models), driver=event.driver)
        elif isinstance(event, events.Imported):
            packages = host.packages | event.packages
            by_stream[stream] = host._replace(python=event.python, executable=event.executable, packages=packages)
            folders |= dict.fromkeys(event.folders)
    hosts = (
        by_stream.get(index if each.stream is None else each.stream, HostFacts("", 0))._replace(
            name=each.name, ranks=each.ranks
        )
        for index, each in enumerate(run.hosts)
    )
    return tuple(hosts), tuple(folders)


def results(run: Run) -> Results:
    """Return the run's last step and metrics, and its mean speed between the first and last step of each attempt.

    Steps during which a rank was at a debugger's prompt are left out of the speed.
    """
    latest = metrics.read_latest(run.folder)
    history = [*metrics.read_history(run.folder), *([latest.job] if latest else ())]
    stretches = list(metrics.step_changes(history))
    pauses, steps, seconds = _pauses(run), 0, 0.0
    for before, after in itertools.chain.from_iterable(map(itertools.pairwise, stretches)):
        if not any(start < after.step_at and before.step_at < end for start, end in pauses):
            steps += (after.step or 0) - (before.step or 0)
            seconds += after.step_at - before.step_at
    last_values = {name: value for point in history for name, value in point.metrics.items()}
    rate = float(f"{steps / seconds:.4g}") if seconds > 0 else None
    return Results(stretches[-1][-1].step if stretches else None, rate, last_values)


def _pauses(run: Run) -> list[tuple[float, float]]:
    """Return the start and the end of each time that a rank spent at a debugger's prompt."""
    pauses = []
    paused_at: dict[int, float] = {}
    for entry in run.entries():
        match entry.event:
            case Paused(rank):
                paused_at.setdefault(rank, entry.at)
            case Resumed(rank) if rank in paused_at:
                pauses.append((paused_at.pop(rank), entry.at))
            case events.Planned():  # The ranks of the attempt before may have been ended at their prompts.
                pauses += [(start, entry.at) for start in paused_at.values()]
                paused_at.clear()
    return pauses + [(start, math.inf) for start in paused_at.values()]


def as_json(facts: Facts) -> dict[str, Any]:
    """Return the facts as `muster show --json` prints them."""
    run, launch, code = facts.run, facts.launch, facts.code
    return {
        "run": run.name,
        "status": facts.verdict.status,
        "started": round(run.began, 3),
        "seconds": round(facts.verdict.seconds, 3),
        "command": ["muster", *launch.command] if launch and launch.command else None,
        "defaults": launch.defaults if launch else (),
        "folder": launch.folder if launch else run.opened.folder if run.opened else None,
        "muster": launch and launch.muster,
        "code": code
        and {
            "root": code.root,
            "commit": code.commit or None,
            "branch": code.branch or None,
            "changed": sorted(code.files),
            "left_out": code.left_out,
        },
        "environment": launch.environment if launch else {},
        "packages": facts.packages,
        "hosts": [host._asdict() for host in facts.hosts],
        "scheduler": run.submitted and {"name": run.submitted.engine, "id": run.submitted.id},
        **facts.results._asdict(),
    }
