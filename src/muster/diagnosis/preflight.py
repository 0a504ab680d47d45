"""Turns the findings of preflight into warnings, or into a refusal to start.

Hosts often report the same finding. It is shown once, with the names of those hosts.
"""

from muster import formatting
from muster.diagnosis.verdict import Outcome
from muster.protocol.events import ENV_VAR_FACT, Finding
from muster.protocol.verdict import Cause

Grouped = dict[Finding, list[int]]  # The hosts that reported each finding.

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


def unreachable(text: str, name: str, *, is_only_host: bool) -> Finding:
    """Return the finding for a host that could not be reached. `text` is the error of ssh or srun."""
    hint = next((hint for fragment, hint in _SSH_HINTS.items() if fragment in text.lower()), "")
    if "ssh" in text or "login" in text:
        hint = hint or "check that `ssh HOST true` works from here"
    if is_only_host:
        localhost = f"if {name} is this machine, write localhost instead"
        hint = f"{hint}; {localhost}" if hint else localhost
    # The host's name is taken out, so that the same fault on many hosts is one finding.
    text = text.replace(f"host {name} ", "the host ").replace(f"hostname {name}", "its name").replace(f"@{name}:", ":")
    return Finding("fatal", f"cannot reach {name}: {text}" if is_only_host else f"not reached: {text}", hint)


def differences(facts: dict[int, dict[str, str]], names: list[str]) -> Grouped:
    """Return a warning for each fact that differs between hosts, such as torch's version.

    Each warning names the hosts in its own text, so its list of hosts is empty.
    """
    values: dict[str, dict[str, list[str]]] = {}
    for host, known in sorted(facts.items()):
        for subject, value in known.items():
            values.setdefault(subject, {}).setdefault(value, []).append(names[host])
    found: Grouped = {}
    for subject, groups in values.items():
        if len(groups) > 1 and subject.startswith(ENV_VAR_FACT):
            found[_differing_env_var(subject.removeprefix(ENV_VAR_FACT), groups)] = []
        elif len(groups) > 1:
            is_file = subject.endswith(".py")
            parts = [
                f"{'one version' if is_file else value} on {formatting.listing(hosts, 4)}"
                for value, hosts in groups.items()
            ]
            parts[1:] = [side.replace("one version", "another") for side in parts[1:]]
            hint = "--sync ships this machine's copy" if is_file else "ranks that differ can hang, or fail obscurely"
            found[Finding("warning", f"{subject} differs between hosts: {'; '.join(parts[:4])}", hint)] = []
    return found


def _differing_env_var(name: str, hosts_by_digest: dict[str, list[str]]) -> Finding:
    """Return the warning for an environment variable that differs. It shows no value, since one may be a secret."""
    parts = [f"on {formatting.listing(hosts, 4)}" for digest, hosts in hosts_by_digest.items() if digest]
    parts = [f"one value {parts[0]}", *(f"another {side}" for side in parts[1:3])]
    if "" in hosts_by_digest:
        parts.append(f"none on {formatting.listing(hosts_by_digest[''], 4)}")
    text = f"the script reads {name}, which differs between hosts: it has {', '.join(parts)}"
    return Finding("warning", text, f"`--env {name}=VALUE` gives every rank the same")


def describe(grouped: Grouped, names: list[str]) -> list[list[str]]:
    """Return the lines that show each finding."""
    described = []
    for finding, hosts in list(grouped.items())[:_MOST_SHOWN]:
        where = f"{formatting.listing([names[host] for host in sorted(hosts)])}: " if hosts and len(names) > 1 else ""
        lines = [where + finding.text, *(f"  {line}" for line in finding.evidence.splitlines())]
        described.append([*lines, f"  hint: {finding.hint}"] if finding.hint else lines)
    if len(grouped) > _MOST_SHOWN:
        described.append([f"and {len(grouped) - _MOST_SHOWN} more; the run's events.jsonl has them all"])
    return described


def warnings(grouped: Grouped, names: list[str], *, with_unlikely: bool) -> list[str]:
    """Return the text of each warning. `with_unlikely` includes those that healthy jobs often get too."""
    uncertain = {
        finding: hosts
        for finding, hosts in grouped.items()
        if finding.severity == "warning" and (with_unlikely or not finding.is_doubt)
    }
    return ["warning: " + "\n".join(lines) for lines in describe(uncertain, names)]


def refusal(grouped: Grouped, names: list[str]) -> Outcome | None:
    """Return the outcome of a job that must not start, or None if all the findings are warnings."""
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


def with_matching_warnings(cause: Cause, grouped: Grouped, names: list[str]) -> Cause:
    """Add to `cause` the preflight warnings that predicted it, and their hosts.

    The first host to fail stops the rest, but every host that had the same warning would have failed too.
    """
    text = "\n".join([cause.summary, *cause.evidence]).lower()
    matching = {
        finding: hosts
        for finding, hosts in grouped.items()
        if any(map(text.__contains__, finding.foretells.splitlines()))
    }
    # With one host, a warning adds something only if it was not shown and the error does not repeat it.
    if len(names) == 1:
        matching = {
            each: hosts
            for each, hosts in matching.items()
            if each.is_doubt and each.text.lower().partition(" in ")[0] not in text
        }
    if not matching or cause.kind == "check":
        return cause
    hosts = [names[host] for host in sorted({host for hosts in matching.values() for host in hosts})]
    warned = [f"Before the start, preflight found: {lines[0]}" for lines in describe(matching, names)]
    return cause._replace(hosts=tuple(dict.fromkeys([*hosts, *cause.hosts])), evidence=(*cause.evidence, *warned))
