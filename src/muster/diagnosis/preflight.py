"""What hosts found before the start, with each finding told once."""

from muster import formatting
from muster.diagnosis.verdict import Outcome
from muster.protocol.events import VARIABLE_FACT, Finding
from muster.protocol.verdict import Cause

Grouped = dict[Finding, list[int]]  # the hosts that reported each finding

_MOST_SHOWN = 8

_SSH_HINTS = {
    "host key verification failed": "run `ssh HOST` once, to check and accept its key; Muster never turns that off",
    "permission denied": "`ssh HOST` must work without a prompt: add your key there, or write user@HOST",
    "pam_slurm_adopt": "this cluster allows ssh only into your own allocation",
    "could not resolve": "check the name, or describe the host in ~/.ssh/config",
    "no python of": "install Python there, or name it with --python [HOST=]PATH",
    "open failed": "the jump host cannot reach it: check its name and port there",
    "connect to host": "check that `ssh HOST true` works from here",
    "_exchange_identification": "sshd kept turning logins away: raise MaxStartups on it or on the jump host",
}


def unreachable(text: str, name: str, *, lone: bool) -> Finding:
    hint = next((hint for fragment, hint in _SSH_HINTS.items() if fragment in text.lower()), "")
    if "ssh" in text or "login" in text:
        hint = hint or "check that `ssh HOST true` works from here"
    if lone:
        hint += f"{'; ' * bool(hint)}if {name} is this machine, write localhost instead"
    # Without its name in it, the same fault on many hosts is one finding.
    text = text.replace(f"host {name} ", "the host ").replace(f"hostname {name}", "its name").replace(f"@{name}:", ":")
    return Finding("fatal", f"cannot reach {name}: {text}" if lone else f"not reached: {text}", hint)


def differences(facts: dict[int, dict[str, str]], names: list[str]) -> Grouped:
    """A warning for each fact that hosts give differently. It is filed under no host, since it names them itself."""
    values: dict[str, dict[str, list[str]]] = {}
    for host, known in sorted(facts.items()):
        for subject, value in known.items():
            values.setdefault(subject, {}).setdefault(value, []).append(names[host])
    found: Grouped = {}
    for subject, groups in values.items():
        if len(groups) > 1 and subject.startswith(VARIABLE_FACT):
            found[_differing_variable(subject.removeprefix(VARIABLE_FACT), groups)] = []
        elif len(groups) > 1:
            is_file = subject.endswith(".py")
            sides = [
                f"{'one version' if is_file else value} on {formatting.listing(hosts, 4)}"
                for value, hosts in groups.items()
            ]
            sides[1:] = [side.replace("one version", "another") for side in sides[1:]]
            hint = "--sync ships this machine's copy" if is_file else "ranks that differ can hang, or fail obscurely"
            found[Finding("warning", f"{subject} differs between hosts: {'; '.join(sides[:4])}", hint)] = []
    return found


def _differing_variable(name: str, hosts_by_digest: dict[str, list[str]]) -> Finding:
    """The values may be secrets, so only the hosts are named."""
    sides = [f"on {formatting.listing(hosts, 4)}" for digest, hosts in hosts_by_digest.items() if digest]
    sides = [f"one value {sides[0]}", *(f"another {side}" for side in sides[1:3])]
    if "" in hosts_by_digest:
        sides.append(f"none on {formatting.listing(hosts_by_digest[''], 4)}")
    text = f"the script reads {name}, which differs between hosts: it has {', '.join(sides)}"
    return Finding("warning", text, f"`--env {name}=VALUE` gives every rank the same")


def describe(grouped: Grouped, names: list[str]) -> list[list[str]]:
    """The lines of each finding."""
    described = []
    for finding, hosts in list(grouped.items())[:_MOST_SHOWN]:
        where = f"{formatting.listing([names[host] for host in sorted(hosts)])}: " if hosts and len(names) > 1 else ""
        lines = [where + finding.text, *(f"  {line}" for line in finding.evidence.splitlines())]
        described.append([*lines, f"  hint: {finding.hint}"] if finding.hint else lines)
    if len(grouped) > _MOST_SHOWN:
        described.append([f"and {len(grouped) - _MOST_SHOWN} more; the run's events.jsonl has them all"])
    return described


def warnings(grouped: Grouped, names: list[str], *, with_doubts: bool) -> list[str]:
    uncertain = {
        finding: hosts
        for finding, hosts in grouped.items()
        if finding.severity == "warning" and (with_doubts or not finding.is_doubt)
    }
    return ["warning: " + "\n".join(lines) for lines in describe(uncertain, names)]


def refusal(grouped: Grouped, names: list[str]) -> Outcome | None:
    certain = {finding: hosts for finding, hosts in grouped.items() if finding.severity != "warning"}
    if not certain:
        return None
    first, described = next(iter(certain)), describe(certain, names)
    cause = Cause(
        "check",
        f"{formatting.count(len(certain), 'problem')} found before the start",
        summary="; ".join(lines[0] for lines in described),
        hosts=tuple(names[host] for host in sorted({host for hosts in certain.values() for host in hosts})),
        where=first.where,
        hint=first.hint or None,
        evidence=tuple(line for lines in described for line in lines),
    )
    return Outcome(cause, 2 if any(finding.severity == "wrong" for finding in certain) else 1)


def recall(cause: Cause, grouped: Grouped, names: list[str]) -> Cause:
    """The first host to fail stops the rest, but they would have failed too if the same warning named them."""
    text = "\n".join([cause.summary, *cause.evidence]).lower()
    foretold = {
        finding: hosts
        for finding, hosts in grouped.items()
        if any(map(text.__contains__, finding.foretells.splitlines()))
    }
    if len(names) == 1:  # then only a doubt that the error does not repeat adds anything
        foretold = {
            each: hosts
            for each, hosts in foretold.items()
            if each.is_doubt and each.text.lower().partition(" in ")[0] not in text
        }
    if not foretold or cause.kind == "check":
        return cause
    hosts = [names[host] for host in sorted({host for hosts in foretold.values() for host in hosts})]
    warned = [f"Before the start, preflight found: {lines[0]}" for lines in describe(foretold, names)]
    return cause._replace(hosts=tuple(dict.fromkeys([*hosts, *cause.hosts])), evidence=(*cause.evidence, *warned))
