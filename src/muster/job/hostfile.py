"""Parses hostfiles and `--hosts`, in the formats of DeepSpeed, Open MPI and MPICH."""

import re

from muster.errors import UsageError
from muster.job.plan import Host

MAX_BYTES = 4 << 20
MAX_SLOTS = 4096

# A name cannot begin with a dash, or ssh would take it for an option.
_NAME = r"(?:\w[\w.@$+-]*@)?(?:\w[\w.-]*|\[[0-9a-f:.]+(?:%\w+)?\]|[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*)"
_ENTRY = (
    rf"(?P<name>{_NAME})(?:\s*:\s*(?P<short>\d+)|[\s,;]+slots\s*=\s*(?P<long>\d+)(?![\w.]).*|[\s,;]+(?P<bare>\d+))?"
)


def read_hostfile(path: str) -> tuple[Host, ...]:
    """Read a hostfile, and raise `UsageError` if it cannot be used."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(
            f"cannot read the hostfile {path}: {error.strerror}",
            hint="check the path, or leave the flag out to run on this machine",
        ) from None
    except UnicodeError:
        raise UsageError(f"the hostfile {path} is not UTF-8 text", hint="save it as UTF-8") from None
    if len(text) > MAX_BYTES:
        raise UsageError(f"the hostfile {path} is larger than {MAX_BYTES >> 20} MiB", hint="check the path")
    return parse_hostfile(text, path)


def parse_hostfile(text: str, path: str) -> tuple[Host, ...]:
    """Return the hosts in a hostfile's text. `path` is only for error messages."""
    entries = [(f"{path}:{number}", line.partition("#")[0]) for number, line in enumerate(text.split("\n"), 1)]
    return _hosts(entries, f"the hostfile {path}")


def parse_host_list(text: str) -> tuple[Host, ...]:
    """Return the hosts in the value of `--hosts`, such as "a:2,b:2"."""
    return _hosts([("--hosts", entry) for entry in text.split(",")], "--hosts")


def _hosts(entries: list[tuple[str, str]], source: str) -> tuple[Host, ...]:
    hosts: dict[str, tuple[str, Host]] = {}
    for where, entry in entries:
        entry = entry.strip().rstrip(",; \t")
        if not entry:
            continue
        host = _host(entry, where, source)
        if host.name.lower() in hosts:
            raise UsageError(
                f"{where}: {host.name} is listed twice",
                evidence=f"first at {hosts[host.name.lower()][0]}",
                hint=f"list it once, with its number of ranks: {host.name}:2",
            )
        hosts[host.name.lower()] = where, host
    if not hosts:
        raise UsageError(f"{source} names no host", hint="write one such as: localhost slots=2")
    return tuple(host for _, host in hosts.values())


def _host(entry: str, where: str, source: str) -> Host:
    match = re.fullmatch(_ENTRY, entry, re.IGNORECASE) if len(entry) < 1000 else None
    if not match:
        if re.search(r"\w\[\d", entry[:255]):
            raise UsageError(f"{where}: {entry[:80]!r} is a range of hosts", hint="list them one by one")
        name = re.match(_NAME, entry[:255], re.IGNORECASE)
        slots = re.search(r"[\s=:](\d{1,4})\b", entry)
        raise UsageError(
            f"{where}: cannot read {entry[:80]!r} as a host",
            hint=f"write it as: {name[0] if name else 'HOST'} slots={slots[1] if slots else 'N'}",
        )
    number = match["short"] or match["long"] or match["bare"]
    if number and int(number) > MAX_SLOTS:
        raise UsageError(
            f"{where}: {number} slots are more than the limit of {MAX_SLOTS}",
            hint="the number is the host's count of ranks; an ssh port belongs in ~/.ssh/config",
        )
    return Host(match["name"], int(number) if number else None, source=source)
