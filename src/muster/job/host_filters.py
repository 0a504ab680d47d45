"""Applies `--include` and `--exclude`, whose syntax is `host[:slot,slot][@host...]`.

Only the hosts are chosen here. Each host checks its own slots, in `devices.py`.
"""

import re

from muster import formatting
from muster.errors import UsageError
from muster.job.plan import Host


def select_hosts(hosts: tuple[Host, ...], include: str, exclude: str, aliases: set[str]) -> tuple[Host, ...]:
    """Return the hosts that the filters leave.

    `aliases` are this machine's names, and any of them matches any other.
    """
    if include and exclude:
        raise UsageError("--include and --exclude cannot be used together", hint="keep one of them")
    if include:
        chosen = _parse("--include", include, hosts, aliases)
        hosts = tuple(host._replace(include=chosen[host.name]) for host in hosts if host.name in chosen)
    elif exclude:
        chosen = _parse("--exclude", exclude, hosts, aliases)
        hosts = tuple(host._replace(exclude=chosen.get(host.name, ())) for host in hosts if chosen.get(host.name) != ())
    hosts = tuple(host for host in hosts if host.slots != 0)
    if not hosts:
        cause = f"--exclude {exclude} leaves no host" if exclude else "every host has slots=0"
        raise UsageError(cause, hint="leave at least one slot to run on")
    return hosts


def _parse(flag: str, text: str, hosts: tuple[Host, ...], aliases: set[str]) -> dict[str, tuple[str, ...]]:
    """Return the slots of each host that the filter names. An empty tuple means the whole host."""
    names = {alias: host.name for host in hosts if host.name.rpartition("@")[2].lower() in aliases for alias in aliases}
    names |= {host.name.rpartition("@")[2].lower(): host.name for host in hosts}
    users = {host.name.rpartition("@")[0] for host in hosts}
    chosen: dict[str, tuple[str, ...]] = {}
    for part in filter(None, map(str.strip, text.split("@"))):
        name, _, slot_list = (part, "", "") if part.lower() in names else part.partition(":")
        if name.lower() not in names:
            if part in users:  # This is the first half of user@host.
                continue
            raise _unknown_host(flag, name, hosts)
        host = names[name.lower()]
        slots = tuple(_slot(flag, text, slot.strip()) for slot in slot_list.split(",")) if slot_list else ()
        whole = not slots or chosen.get(host) == ()
        chosen[host] = () if whole else tuple(dict.fromkeys(chosen.get(host, ()) + slots))
    if not chosen:
        raise _unknown_host(flag, text, hosts)
    return chosen


def _slot(flag: str, text: str, slot: str) -> str:
    if re.fullmatch(r"[0-9]{1,6}", slot):
        return str(int(slot))
    if slot.startswith(("GPU-", "MIG-")):
        return slot
    raise UsageError(f"{flag} {text}: {slot!r} is not a slot", hint="list device ids one by one, as in HOST:0,1,2")


def _unknown_host(flag: str, name: str, hosts: tuple[Host, ...]) -> UsageError:
    known = [host.name + (f" ({formatting.count(host.slots, 'slot')})" if host.slots else "") for host in hosts]
    source = hosts[0].source
    return UsageError(
        f"{flag} names the unknown host {name!r}",
        evidence=f"{source} lists: {formatting.listing(known, 20)}"
        if source
        else "no hostfile was given, so the only host is localhost, and its slots are its visible GPUs",
        hint="name one of those" if source else "write localhost:SLOT, or list the hosts with --hostfile FILE",
    )
