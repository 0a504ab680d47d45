"""Finds what differs between two runs, or between a run and what the same command would be now."""

import collections
from collections.abc import Mapping
from typing import Any, NamedTuple

from muster import formatting
from muster.provenance import arguments, code_diff
from muster.provenance.facts import Facts, HostFacts
from muster.provenance.record import Code, Launch
from muster.provenance.redaction import Redactor


class Difference(NamedTuple):
    """One thing that differs. A side that lacks it has None."""

    name: str
    before: str | None
    after: str | None


class Comparison(NamedTuple):
    """All that differs, by section, in the order in which it is shown."""

    sections: dict[str, list[Difference]]
    files: list[code_diff.FileChange]
    doubts: list[str]  # What could not be compared.

    def as_json(self) -> dict[str, Any]:
        """Return the comparison as `muster diff --json` prints it."""
        sections = {name: [each._asdict() for each in found] for name, found in self.sections.items()}
        return sections | {"files": [each._asdict() for each in self.files], "not_compared": self.doubts}


def differences(before: Mapping[str, str | None], after: Mapping[str, str | None]) -> list[Difference]:
    """Return the names whose values differ."""
    pairs = (Difference(name, before.get(name), after.get(name)) for name in dict.fromkeys([*before, *after]))
    return [pair for pair in pairs if pair.before != pair.after]


def compare_runs(first: Facts, second: Facts, redactor: Redactor) -> Comparison:
    """Compare two runs. A part that one of them did not record is not compared."""
    names = ("arguments", "environment", "code", "packages", "hosts", "results")
    found = Comparison({name: [] for name in names}, [], [])

    def both_have(part: str) -> bool:
        lacking = [each.run.name for each in (first, second) if not getattr(each, part)]
        what = "command and variables" if part == "launch" else part
        found.doubts.extend(f"{name} has no record of its {what}" for name in dict.fromkeys(lacking))
        return not lacking

    if both_have("launch") and first.launch and second.launch:
        found.sections["arguments"] = differences(launch_settings(first.launch), launch_settings(second.launch))
        found.sections["environment"] = differences(first.launch.environment, second.launch.environment)
    if both_have("code") and first.code and second.code:
        add_code(found, first.code, second.code, redactor)
    if both_have("packages"):
        found.sections["packages"] = differences(_with_muster(first), _with_muster(second))
    found.sections["hosts"] = differences(_host_summary(first.hosts), _host_summary(second.hosts))
    found.sections["results"] = differences(_outcome(first), _outcome(second))
    return found


def add_code(comparison: Comparison, before: Code, after: Code, redactor: Redactor) -> None:
    """Add the commits and the files that differ."""
    comparison.sections["code"] = differences(*({"commit": each.commit[:12] or None} for each in (before, after)))
    changes = code_diff.compare(before, after, redactor)
    comparison.files.extend(changes.files)
    comparison.doubts.extend(filter(None, [changes.doubt]))


def launch_settings(launch: Launch) -> dict[str, str]:
    """Return each part of a command by name. The launcher's flags are marked, since a script may have the same."""
    flags = arguments.settings([*launch.defaults, *launch.command[1 : launch.program_at]])
    return {
        "command": " ".join([*launch.command[:1], *launch.command[launch.program_at :][:1]]) or "muster.run()",
        "folder": launch.folder,
        **{f"muster {name}": value for name, value in flags.items()},
        **arguments.settings(launch.script_arguments),
    }


def gpu_summary(hosts: tuple[HostFacts, ...]) -> str | None:
    """Count the GPUs by model, as in "16 x NVIDIA H100"."""
    counts = collections.Counter(model for host in hosts for model in host.gpus)
    return ", ".join(f"{count} x {model}" for model, count in counts.items()) or None


def _with_muster(facts: Facts) -> dict[str, str]:
    return facts.packages | ({"muster-train": facts.launch.muster} if facts.launch else {})


def _host_summary(hosts: tuple[HostFacts, ...]) -> dict[str, str | None]:
    return {
        "hosts": ", ".join(sorted(host.name for host in hosts)) or None,
        "ranks": str(sum(host.ranks for host in hosts)),
        "GPUs": gpu_summary(hosts),
        "driver": " or ".join(sorted({host.driver for host in hosts} - {""})) or None,
    }


def _outcome(facts: Facts) -> dict[str, str | None]:
    verdict, (step, rate, metrics) = facts.verdict, facts.results
    return {
        "status": verdict.status,
        "cause": verdict.cause.summary if verdict.cause else None,
        "duration": formatting.duration(verdict.seconds),
        "steps a second": None if rate is None else f"{rate:.3g}",
        "last step": None if step is None else str(step),
        **{f"last {name}": value for name, value in metrics.items()},
    }
