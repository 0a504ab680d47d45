"""Read a rank's collectives from torch's flight recorder. This is private API of torch.

Nothing here imports torch, or fails when part of that API is missing. Without the flight recorder, a hang is explained
from stacks alone. `recorder_dumps.py` knows how each version of torch gives its records.
"""

from __future__ import annotations

import sys

from . import recorder_dumps
from .exceptions import call_or_default
from .recorder_dumps import world as _world

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SITE_FRAMES = 4
_MAX_RECENT = 8  # how many of a group's latest collectives are reported, and how many of its oldest unfinished ones
# The collectives in which every rank must pass the same number of elements, of the same type.
_EQUAL_SIZES = ("all_reduce", "broadcast", "reduce", "_all_gather_base", "_reduce_scatter_base")


def counters() -> tuple[int, bool]:
    """Return a count that rises whenever a collective starts or ends, and whether one is unfinished.

    It takes 0.1 ms.
    """
    total, unfinished = 0, False
    for statuses in recorder_dumps.counters().values():
        for status in statuses.values():
            entered, completed = int(status["last_enqueued_collective"]), int(status["last_completed_collective"])
            total += max(entered, 0) + max(completed, 0)
            unfinished |= entered > max(completed, 0)
    return total, unfinished


def sequence_number() -> int:
    """Return the sum of all process groups' sequence numbers. Unlike the recorder, they count gloo's send and recv."""
    return sum(_sequence_of(group) or 0 for group in list(getattr(_world(), "pg_names", ())))


def has_default_group() -> bool:
    """Return whether this process is in a process group now."""
    return getattr(_world(), "_default_pg", None) is not None


def timeouts() -> list[Any]:
    """Return the timeout of each process group's backends, as timedeltas."""
    backends = (group._get_backend(kind) for group in list(_world().pg_names) for kind in group._device_types)
    return [backend.options._timeout for backend in backends]


def has_ever_joined() -> bool:
    """Return whether this process has ever been in a process group. `destroy_process_group` leaves `_backend` set."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    return has_default_group() or getattr(c10d, "_backend", None) not in (None, "undefined")


def groups(history: int = 0) -> list[dict[str, Any]]:
    """Return the fields of a `ProcessGroup` for each process group about which something is known.

    Each group includes the call sites of its last `history` collectives. Reading a full recorder takes 0.1 s.
    """
    world = _world()
    if not has_default_group() or [str(world.default_pg.rank()), str(world.default_pg.size())] != _launched_as:
        return []  # the script has numbered its ranks itself, so the agent would misread these numbers
    records = (history and call_or_default(recorder_dumps.entries_with_stacks, {})) or recorder_dumps.entries()
    histories = {backend: _by_group(entries) for backend, entries in records.items()}
    found = []
    for group, name in list(world.pg_names.items()):
        ranks = list(world.pg_group_ranks.get(group, ()))
        members = _members(sorted(ranks), world.default_pg.size())
        is_new = _sequence_of(group) == 0  # if so, gloo's entries under its name belong to a group that was destroyed
        for backend, by_group in histories.items():
            if not (is_new or by_group or recorder_dumps.is_on()):
                continue
            entries = by_group.get(name, [])
            if backend == "gloo":
                fields = _describe_group([] if is_new else [each for each in entries if not each["is_p2p"]], history)
            else:
                fields = _describe_device_group(entries, ranks, history, is_new=is_new)
            # A group may have several backends, and each numbers its collectives separately.
            found.append({"name": name if backend == "gloo" else f"{name}/{backend}", **members, **fields})
    return found


def groups_at_timeout(history: int) -> list[dict[str, Any]]:
    """Return `groups(history)` with the latest collective marked unfinished, since gloo retires one that timed out."""
    found = groups(history)
    max((group["recent"][-1] for group in found if group["recent"]), key=lambda each: each["at"])["unfinished"] = True
    return found


def _describe_group(collectives: list[dict[str, Any]], history: int) -> dict[str, Any]:
    return {"recent": _recent_collectives(collectives), **(_call_sites(collectives[-history:]) if history else {})}


def _describe_device_group(
    entries: list[dict[str, Any]], ranks: list[int], history: int, *, is_new: bool
) -> dict[str, Any]:
    """Describe a group's collectives on a GPU, and its unfinished sends and receives.

    `ranks` holds the members' global ranks, in the group's order. `is_new` means that it has made no collective call.
    """
    collectives, transfers, is_numbered = _settle(entries)
    if is_new and collectives:
        return {}  # the entries belong to a group of this name that was destroyed
    described = (_describe_transfer(entry, ranks) for entry in transfers)
    # Only the oldest with each peer is kept, since the others wait behind it.
    oldest = {(each["name"], each["peer"]): each for each in reversed(list(filter(None, described)))}
    pending = sorted(oldest.values(), key=lambda each: each["at"])[:_MAX_RECENT]
    fields = _describe_group(collectives, history) if is_numbered else {"is_numbered": False}
    return {**fields, "transfers": pending}


def _settle(entries: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], list[dict[str, Any]], bool]:
    """Return NCCL's collectives, its unfinished transfers, and whether the ranks' sequence numbers can be compared.

    ProcessGroupNCCL records each part of a coalesced call, and then the whole, and retires only the whole. The whole of
    a `batch_isend_irecv` is not marked as point-to-point, and repeats the number of the last collective. In old
    versions it takes a number of its own, so that the stages of a pipeline count differently.
    """
    collectives: dict[int, dict[str, Any]] = {}
    transfers: list[dict[str, Any]] = []
    batch, is_numbered = 0, True  # `batch` counts the last transfers, which a `coalesced` entry may close
    for index, entry in enumerate(entries):
        is_done, number = entry["retired"] or entry.get("state") == "completed", entry["collective_seq_id"]
        if entry["is_p2p"]:
            is_same_batch = index > 0 and entries[index - 1].get("p2p_seq_id") == entry.get("p2p_seq_id")
            batch = batch + 1 if is_same_batch else 1
            transfers.append(entry)
            if is_done:  # transfers with one peer finish in order
                transfers, batch = [each for each in transfers if each["profiling_name"] != entry["profiling_name"]], 0
        elif entry["profiling_name"].endswith(":coalesced") and (index == 0 or entries[index - 1]["is_p2p"]):
            is_numbered &= index <= batch or entries[index - batch - 1]["collective_seq_id"] == number
            transfers, batch = transfers[: len(transfers) - batch * is_done], 0
        else:
            collectives[number], batch = {**entry, "retired": is_done}, 0
            if is_done:
                transfers = []  # those that were captured in a CUDA graph are never retired
    # A group's collectives finish in order.
    last_done = max((number for number, each in collectives.items() if each["retired"]), default=0)
    return [{**each, "retired": number <= last_done} for number, each in collectives.items()], transfers, is_numbered


def _describe_transfer(entry: dict[str, Any], ranks: list[int]) -> dict[str, Any] | None:
    """Describe an entry named like `nccl:send 0->1` or `nccl:recv 1<-0`, whose numbers are ranks within the group."""
    name, _, route = entry["profiling_name"].partition(":")[2].partition(" ")
    peer = route.replace("<-", "->").partition("->")[2]
    if not peer.isdecimal() or int(peer) >= len(ranks):
        return None
    return {"name": name, "peer": ranks[int(peer)], "at": entry["time_created_ns"]}


def _recent_collectives(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Describe the oldest unfinished collectives and the latest ones."""
    unfinished = [entry for entry in entries[:-_MAX_RECENT] if not entry["retired"]]
    return [_describe_collective(entry) for entry in [*unfinished[:_MAX_RECENT], *entries[-_MAX_RECENT:]]]


def _describe_collective(entry: dict[str, Any]) -> dict[str, Any]:
    backend, _, name = entry["profiling_name"].partition(":")
    size = ""
    if name in _EQUAL_SIZES and len(entry["input_sizes"]) == 1:
        elements = 1
        for extent in entry["input_sizes"][0]:
            elements *= extent
        size = f"{elements} x {entry['input_dtypes'][0].lower()}"
    return {
        "number": entry["collective_seq_id"],
        "name": name.replace("all_reduce_barrier", "barrier").strip("_"),
        "size": size,
        "at": entry["time_created_ns"],
        "unfinished": not entry["retired"],
        "on_device": backend != "gloo",
        "started": entry.get("state") == "started",
    }


def _call_sites(entries: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the `sites` and `history` of a `ProcessGroup`."""
    sites: dict[tuple[Any, ...], int] = {}
    by_number = {}
    for entry in entries:
        frames = [(each["filename"], each["line"], each["name"]) for each in entry.get("frames", ())]
        outside_torch = [frame for frame in frames if "/torch/" not in frame[0] and "/rank/steps/" not in frame[0]]
        # If a library called the collective, this frame shows which line of the script led there.
        innermost_own = [frame for frame in outside_torch if "-packages/" not in frame[0]][:1]
        key = _describe_collective(entry)["name"], *dict.fromkeys(outside_torch[:_SITE_FRAMES] + innermost_own)
        by_number[entry["collective_seq_id"]] = sites.setdefault(key, len(sites))
    described = [
        {"name": name, "frames": [{"file": each[0], "line": each[1], "function": each[2]} for each in frames[::-1]]}
        for name, *frames in sites
    ]
    has_no_gaps = bool(by_number) and max(by_number) - min(by_number) + 1 == len(by_number)
    return {"sites": described, "history": list(by_number.values())} if has_no_gaps else {}


def _members(ranks: list[int], size: int) -> dict[str, Any]:
    """Describe a group's sorted ranks compactly: not at all for the whole world, and as a range where possible.

    If every rank listed every member, the reports of a large job would grow with the square of its size.
    """
    if len(ranks) >= size:
        return {}
    if len(ranks) > 2 and ranks == list(range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0])):
        return {"ranks": [ranks[0], ranks[-1]], "stride": ranks[1] - ranks[0]}
    return {"ranks": ranks}


def _by_group(entries: list[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    """Sort the recorder's entries by process group name."""
    found: dict[str, list[dict[str, Any]]] = {}
    for entry in entries:
        group_entries = found.setdefault(entry["process_group"][0], [])
        if group_entries and group_entries[-1]["pg_id"] != entry["pg_id"]:
            group_entries.clear()  # they belong to an earlier group of this name
        group_entries.append(entry)
    return found


def _sequence_of(group: Any) -> int | None:
    try:
        if type(group).__module__.startswith("torch.distributed"):
            backends = {group._get_backend(device) for device in group._device_types}
            return sum(backend._get_sequence_number_for_group() for backend in backends) if backends else None
    except Exception:
        pass
    return None


_launched_as: list[str | None] = []


def set_launch_rank(rank: str | None, size: str | None) -> None:
    """Record the rank and world size by which the agent knows this process."""
    _launched_as[:] = rank, size
