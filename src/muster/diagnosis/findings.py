"""What hosts found before the start, with each finding told once."""

from muster import words
from muster.agent.events import Cause, Finding
from muster.diagnosis.evidence import Outcome

Grouped = dict[Finding, list[str]]  # the hosts that reported each finding


def describe(finding: Finding, hosts: list[str], host_count: int) -> list[str]:
    where = f"{words.listing(hosts)}: " if host_count > 1 else ""
    lines = [where + finding.text, *(f"  {line}" for line in finding.evidence.splitlines())]
    return [*lines, f"  hint: {finding.hint}"] if finding.hint else lines


def refusal(grouped: Grouped, host_count: int) -> Outcome | None:
    certain = {finding: hosts for finding, hosts in grouped.items() if finding.severity != "warning"}
    if not certain:
        return None
    first = next(iter(certain))
    lines = [line for finding, hosts in certain.items() for line in describe(finding, hosts, host_count)]
    cause = Cause(
        "check",
        "nothing was started",
        summary=lines[0],
        hosts=tuple(dict.fromkeys(host for hosts in certain.values() for host in hosts)),
        hint=first.hint or None,
        evidence=tuple(lines),
    )
    return Outcome(cause, 2 if any(finding.severity == "wrong" for finding in certain) else 1)
