"""How many ranks a host runs, and on which devices.

A slot is a physical device id. The mask (`CUDA_VISIBLE_DEVICES`) always bounds the slots and gives their order.
A hostfile's `slots=N` is only a count. Without GPUs the same rules hold, and the slots stand for CPU ranks.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from muster import formatting
from muster.errors import UsageError
from muster.job.plan import Host

MASK = "CUDA_VISIBLE_DEVICES"

# The UUID of each GPU, by physical id. It is a function because asking the driver can be slow, and is often not needed.
Gpus = Callable[[], Sequence[str]]


class Share(NamedTuple):
    """One host's part of a job."""

    ranks: int
    mask: str | None  # what the ranks get


def visible(mask: str | None, gpus: Gpus) -> list[str]:
    """The devices that CUDA would show under this mask: it stops reading at the first entry that names none."""
    if mask is None:
        return [str(index) for index in range(len(gpus()))]
    entries = []
    for entry in map(str.strip, mask.split(",")):
        numbered = entry.isdecimal() and (not gpus() or int(entry) < len(gpus()))
        named = entry.startswith("GPU-") and (not any(gpus()) or physical(entry, gpus) != entry)
        if not (numbered or named or entry.startswith("MIG-")):
            break
        entries.append(entry)
    return entries


def physical(entry: str, gpus: Gpus) -> str:
    """The id of the GPU that a mask's entry names."""
    if entry.startswith("GPU-"):
        return next((str(index) for index, uuid in enumerate(gpus()) if uuid.startswith(entry)), entry)
    return entry


def choose_share(host: Host, ranks: int | None, mask: str | None, gpus: Gpus, *, narrow: bool) -> Share:
    """With `narrow`, as under deepspeed, the ranks' mask lists only the slots in use."""
    if host.include or host.exclude:
        slots = _included(host, mask, gpus) if host.include else _not_excluded(host, mask, gpus)
        return Share(len(slots) if ranks is None else ranks, ",".join(slots))
    if ranks is None:
        ranks = host.slots or len(visible(mask, gpus)) or 1
    if not narrow:
        return Share(ranks, mask)
    if mask is None:
        return Share(ranks, ",".join(map(str, range(ranks))))
    return Share(ranks, ",".join(visible(mask, gpus)[:ranks]) or mask)


def _included(host: Host, mask: str | None, gpus: Gpus) -> list[str]:
    if host.slots is not None and len(host.include) > host.slots:
        raise UsageError(
            f"--include names {len(host.include)} slots on {host.name}: {','.join(host.include)}",
            evidence=f"{host.source} gives {host.name} {formatting.count(host.slots, 'slot')}",
            hint="name fewer, or raise slots= there",
        )
    if mask is None and not gpus():
        return sorted(host.include, key=lambda slot: (len(slot), slot))
    pool = visible(mask, gpus)
    named = _match("--include", host.include, pool, host, mask, gpus)
    return [slot for slot in pool if slot in named]


def _not_excluded(host: Host, mask: str | None, gpus: Gpus) -> list[str]:
    no_devices = mask is None and not gpus()
    pool = [str(slot) for slot in range(host.slots or 1)] if no_devices else visible(mask, gpus)[: host.slots]
    named = _match("--exclude", host.exclude, pool, host, mask, gpus)
    return [slot for slot in pool if slot not in named]


def _match(flag: str, slots: Sequence[str], pool: list[str], host: Host, mask: str | None, gpus: Gpus) -> set[str]:
    """The entries of `pool` that the slots name, by id or by UUID."""
    entries = {physical(entry, gpus): entry for entry in pool}
    for slot in slots:
        if physical(slot, gpus) in entries:
            continue
        if mask is not None and physical(slot, gpus) not in (physical(entry, gpus) for entry in visible(mask, gpus)):
            raise UsageError(
                f"{flag} names slot {slot} on {host.name}, which is outside {MASK}={mask}",
                evidence=f"slots are physical device ids, and the mask leaves: {', '.join(pool) or 'none'}",
                hint=f"name only those, or unset {MASK}",
            )
        if host.slots is not None and len(pool) == host.slots:
            origin = host.source
        else:
            origin = "its GPUs" if gpus() else "its having no GPU and no slots= in a hostfile"
        raise UsageError(
            f"{flag} names the unknown slot {slot} on {host.name}",
            evidence=f"{host.name} has slots {', '.join(pool)}, going by {origin}",
            hint="name only those",
        )
    return {entries[physical(slot, gpus)] for slot in slots}
