"""Putting the hosts' reports on their hardware into a verdict."""

import re
from collections.abc import Mapping

from muster import formatting
from muster.diagnosis.verdict import Outcome
from muster.protocol.events import PlannedHost
from muster.protocol.hardware import Fault, HealthReport
from muster.protocol.verdict import Cause

_HINT = "take the host out of service, and send the lines above to its provider"
_MOST_SHOWN = 6
# After these kinds of failure even an old or a mild fault may be the explanation.
_UNEXPLAINED = ("hang", "signal", "unknown", "hardware", "host-lost")

Reports = Mapping[PlannedHost, HealthReport]


def fatal_outcome(reports: Reports, seen: Outcome | None) -> Outcome | None:
    """Return the outcome if a host has a fatal fault. `seen` is how the ranks failed, which is then a consequence."""
    faults = [(host, fault) for host, report in reports.items() for fault in report.faults if fault.severity == "fatal"]
    if not faults:
        return None
    host, first = faults[0]
    ranks = _ranks(host, first)
    headline = first.sentence(host.name) + (f", and {formatting.ranks(ranks)} with it" if ranks else "")
    evidence = list(first.evidence)
    for other_host, other in faults[1:_MOST_SHOWN]:
        evidence += [f"Also, {other.sentence(other_host.name)}.", *other.evidence]
    cause = Cause(
        "hardware",
        headline,
        summary="; ".join([first.sentence(host.name), *first.evidence[:1]]),
        ranks=tuple(dict.fromkeys(rank for each, fault in faults for rank in _ranks(each, fault))),
        hosts=tuple(dict.fromkeys(each.name for each, _ in faults)),
        hint=_HINT,
        evidence=tuple(evidence),
        aftermath=f"What the job saw: {seen.cause.headline}." if seen else None,
        logs=seen.cause.logs if seen else None,
        source="host",
        host_fault=True,
    )
    return Outcome(cause, seen.exit_code if seen else 1)


def hint_before_the_start(reports: Reports) -> str:
    """Return the hint for fatal faults that were found before any rank ran. A broken driver affects every GPU."""
    subjects = [fault.subject for report in reports.values() for fault in report.faults if fault.severity == "fatal"]
    are_gpus = all(subject.startswith("GPU ") for subject in subjects)
    cure = "leave the GPU out with --exclude" if are_gpus else "have the driver repaired"
    return f"run on another host, or {cure}; for a job that needs no GPU, set CUDA_VISIBLE_DEVICES= or add --no-check"


def with_evidence(cause: Cause, reports: Reports) -> Cause:
    """Add the faults that are not fatal to the evidence of a failure."""
    may_be_hardware = cause.kind in _UNEXPLAINED or re.search(r"(?i)cuda|nccl|cublas", cause.summary)
    shown = ("warning", "note") if may_be_hardware else ("warning",)
    lines = [
        f"{_capitalized(fault.sentence(host.name))}."
        for host, report in reports.items()
        for fault in report.faults
        if fault.severity in shown
    ][:_MOST_SHOWN]
    if cause.kind == "hardware" and cause.source != "host":  # A rank's error showed the fault, and names no GPU.
        lines[:0] = _devices_of(cause.ranks, reports)[:_MOST_SHOWN]
    return cause._replace(evidence=(*cause.evidence, *lines))


def warning_text(host: PlannedHost, fault: Fault) -> str:
    """Return the notice for a fault that is found while the job runs."""
    ranks = _ranks(host, fault)
    return f"warning: {fault.sentence(host.name)}" + (f" ({formatting.ranks(ranks)})" if ranks else "")


def _ranks(host: PlannedHost, fault: Fault) -> list[int]:
    return [host.first_rank + local_rank for local_rank in fault.local_ranks if 0 <= local_rank < host.ranks]


def _devices_of(ranks: tuple[int, ...], reports: Reports) -> list[str]:
    return [
        f"Rank {rank} on {host.name} is taken to use {device}"
        for host, report in reports.items()
        for rank in ranks
        if (device := report.devices.get(str(rank - host.first_rank)))
    ]


def _capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]
