"""Chooses how many ranks a host runs, and on which GPUs.

A slot in `--include` or `--exclude` is a physical GPU id. CUDA_VISIBLE_DEVICES always limits the slots, and gives their
order. A hostfile's `slots=N` is only a count. Without GPUs the same rules hold, and the slots stand for CPU ranks.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from muster import formatting
from muster.errors import UsageError
from muster.job.plan import Host

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
HIP_VISIBLE_DEVICES = "HIP_VISIBLE_DEVICES"

# Returns the UUID of each GPU, by physical id. It is a function because asking the driver is slow, and often needless.
Gpus = Callable[[], Sequence[str]]


class Share(NamedTuple):
    """One host's part of a job."""

    ranks: int
    visible_devices: str | None  # The CUDA_VISIBLE_DEVICES that the ranks get. None leaves it unset.
    variable: str = VISIBLE_DEVICES  # The name under which they get it.


def visible(visible_devices: str | None, gpus: Gpus) -> list[str]:
    """Return the GPUs that CUDA shows for this CUDA_VISIBLE_DEVICES. Like CUDA, stop at the first invalid entry."""
    if visible_devices is None:
        return [str(index) for index in range(len(gpus()))]
    entries = []
    for entry in map(str.strip, visible_devices.split(",")):
        numbered = entry.isdecimal() and (not gpus() or int(entry) < len(gpus()))
        named = entry.startswith("GPU-") and (not gpus() or "" in gpus() or physical(entry, gpus) != entry)
        if not (numbered or named or entry.startswith("MIG-")):
            break
        entries.append(entry)
    return entries


def physical(entry: str, gpus: Gpus) -> str:
    """Return the physical id of the GPU that an entry of CUDA_VISIBLE_DEVICES names."""
    if entry.startswith("GPU-"):
        return next((str(index) for index, uuid in enumerate(gpus()) if uuid.startswith(entry)), entry)
    return entry


def choose_share(host: Host, ranks: int | None, visible_devices: str | None, gpus: Gpus, *, narrow: bool) -> Share:
    """Return the host's number of ranks and their CUDA_VISIBLE_DEVICES.

    With `narrow`, as under deepspeed, CUDA_VISIBLE_DEVICES lists only the GPUs that have a rank.
    """
    if host.include or host.exclude:
        slots = _included(host, visible_devices, gpus) if host.include else _not_excluded(host, visible_devices, gpus)
        return Share(len(slots) if ranks is None else ranks, ",".join(slots))
    if ranks is None:
        ranks = host.slots or len(visible(visible_devices, gpus)) or 1
    if not narrow:
        return Share(ranks, visible_devices)
    if visible_devices is None:
        return Share(ranks, ",".join(map(str, range(ranks))))
    return Share(ranks, ",".join(visible(visible_devices, gpus)[:ranks]) or visible_devices)


def _included(host: Host, visible_devices: str | None, gpus: Gpus) -> list[str]:
    if host.slots is not None and len(host.include) > host.slots:
        raise UsageError(
            f"--include names {len(host.include)} slots on {host.name}: {','.join(host.include)}",
            evidence=f"{host.source} gives {host.name} {formatting.count(host.slots, 'slot')}",
            hint="name fewer, or raise slots= there",
        )
    if visible_devices is None and not gpus():
        return sorted(host.include, key=lambda slot: (len(slot), slot))
    available = visible(visible_devices, gpus)
    named = _match("--include", host.include, available, host, visible_devices, gpus)
    return [slot for slot in available if slot in named]


def _not_excluded(host: Host, visible_devices: str | None, gpus: Gpus) -> list[str]:
    no_devices = visible_devices is None and not gpus()
    available = (
        [str(slot) for slot in range(host.slots or 1)] if no_devices else visible(visible_devices, gpus)[: host.slots]
    )
    named = _match("--exclude", host.exclude, available, host, visible_devices, gpus)
    return [slot for slot in available if slot not in named]


def _match(
    flag: str, slots: Sequence[str], available: list[str], host: Host, visible_devices: str | None, gpus: Gpus
) -> set[str]:
    """Return the entries of `available` that the slots name, by id or by UUID. Raise if a slot names none."""
    entries = {physical(entry, gpus): entry for entry in available}
    for slot in slots:
        if physical(slot, gpus) in entries:
            continue
        if visible_devices is not None and physical(slot, gpus) not in (
            physical(entry, gpus) for entry in visible(visible_devices, gpus)
        ):
            allowed = f"only {', '.join(available)}" if available else "none"
            raise UsageError(
                f"{flag} names slot {slot} on {host.name}, which is outside {VISIBLE_DEVICES}={visible_devices}",
                evidence=f"{flag} takes physical GPU ids; {VISIBLE_DEVICES} allows {allowed}",
                hint=f"name only those, or unset {VISIBLE_DEVICES}",
            )
        if host.slots is not None and len(available) == host.slots:
            origin = f"according to {host.source}"
        else:
            origin = "which are its GPUs" if gpus() else "since it has no GPU, and no slots= in a hostfile"
        raise UsageError(
            f"{flag} names the unknown slot {slot} on {host.name}",
            evidence=f"{host.name} has slots {', '.join(available)}, {origin}",
            hint="name only those",
        )
    return {entries[physical(slot, gpus)] for slot in slots}
