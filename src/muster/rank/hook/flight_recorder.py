"""Read a rank's collectives from torch's flight recorder. This is private API of torch.

Nothing here imports torch, or fails when part of that API is missing. Without the flight recorder, a hang is explained
from stacks alone.
"""

from __future__ import annotations

import _thread
import os
import sys

from .exceptions import call_or_default

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The function that dumps each recorder, by the suffix that is added to a process group's name. A group may have both
# backends, and each backend numbers its collectives separately.
_RECORDERS = {"": "_dump_fr_trace_json", "/nccl": "_dump_nccl_trace_json"}
_BUFFER_SIZE_ENV_VARS = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_SITE_FRAMES = 4
_MAX_RECENT = 8  # how many of a group's latest collectives are reported, and how many of its oldest unfinished ones
# The collectives in which every rank must pass the same number of elements, of the same type.
_EQUAL_SIZES = ("all_reduce", "broadcast", "reduce", "_all_gather_base", "_reduce_scatter_base")


def counters() -> tuple[int, bool]:
    """Return a count that rises whenever a collective starts or ends, and whether one is unfinished.

    It takes 0.1 ms.
    """
    total, unfinished = 0, False
    for record in _dump_recorders(entries=False).values():
        for status in record.get("pg_status", {}).values():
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
    """Return the fields of an `events.Group` for each process group about which something is known.

    Each group includes the call sites of its last `history` collectives. Reading a full recorder takes 0.1 s.
    """
    world = _world()
    if not has_default_group() or [str(world.default_pg.rank()), str(world.default_pg.size())] != _launched_as:
        return []  # the script has numbered its ranks itself, so the agent would misread these numbers
    records = (history and call_or_default(_dump_recorders_with_stacks, {})) or _dump_recorders(entries=True)
    histories = {suffix: _by_group(record.get("entries", [])) for suffix, record in records.items()}
    is_on = all(os.environ.get(name) != "0" for name in _BUFFER_SIZE_ENV_VARS)
    found = []
    for group, name in list(world.pg_names.items()):
        members = _members(list(world.pg_group_ranks.get(group, ())), world.default_pg.size())
        is_new = _sequence_of(group) == 0  # if so, the entries under its name belong to a group that was destroyed
        for suffix, by_group in histories.items():
            if is_new or by_group or is_on:
                entries = [] if is_new else by_group.get(name, [])
                calls = _call_sites(entries[-history:]) if history else {}
                found.append({"name": name + suffix, "recent": _recent_collectives(entries), **members, **calls})
    return found


def groups_at_timeout(history: int) -> list[dict[str, Any]]:
    """Return `groups(history)` with the latest collective marked unfinished, since gloo retires one that timed out."""
    found = groups(history)
    max((group["recent"][-1] for group in found if group["recent"]), key=lambda each: each["at"])["unfinished"] = True
    return found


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
    }


def _call_sites(entries: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the `sites` and `history` of an `events.Group`."""
    sites: dict[tuple[Any, ...], int] = {}
    by_number = {}
    for entry in entries:
        frames = [(each["filename"], each["line"], each["name"]) for each in entry.get("frames", ())]
        outside_torch = [frame for frame in frames if "/torch/" not in frame[0]]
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
    """Describe a group's ranks compactly: not at all for the whole world, and as a range where possible.

    If every rank listed every member, the reports of a large job would grow with the square of its size.
    """
    if len(ranks) >= size:
        return {}
    ranks.sort()
    if len(ranks) > 2 and ranks == list(range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0])):
        return {"ranks": [ranks[0], ranks[-1]], "stride": ranks[1] - ranks[0]}
    return {"ranks": ranks}


def _by_group(entries: list[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    """Sort the recorder's entries by process group name, leaving out point-to-point operations."""
    found: dict[str, list[dict[str, Any]]] = {}
    for entry in entries:
        group_entries = found.setdefault(entry["process_group"][0], [])
        if group_entries and group_entries[-1]["pg_id"] != entry["pg_id"]:
            group_entries.clear()  # they belong to an earlier group of this name
        if not entry["is_p2p"]:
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


def _world() -> Any:
    return getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)


def _dump_recorders(*, entries: bool) -> dict[str, dict[str, Any]]:
    """Return each recorder's contents. Without `entries`, they hold only the groups' counters."""
    native, json = sys.modules.get("torch._C._distributed_c10d"), sys.modules.get("json")
    if json is None or not has_default_group():
        return {}
    dumps = {suffix: getattr(native, name, None) for suffix, name in _RECORDERS.items()}
    return {suffix: json.loads(dump(entries)) for suffix, dump in dumps.items() if dump}


def _dump_recorders_with_stacks() -> dict[str, dict[str, Any]]:
    """Return each recorder's contents with Python stacks, which only the pickled dump includes."""
    import pickle

    native = sys.modules.get("torch._C._distributed_c10d")
    dumps = {suffix: getattr(native, name[: -len("_json")], None) for suffix, name in _RECORDERS.items()}
    torch, own_thread = vars(sys.modules["torch"]), _thread.get_ident()
    import_lazily = torch.get("__getattr__")

    def getattr_without_import(name: str) -> Any:
        """Skip lazy imports in the hook's thread.

        The dump looks up `torch._inductor`, which takes seconds to import.
        """
        if _thread.get_ident() == own_thread or import_lazily is None:
            raise AttributeError(name)
        return import_lazily(name)

    torch["__getattr__"] = getattr_without_import
    try:
        return {suffix: pickle.loads(dump()) for suffix, dump in dumps.items() if dump}
    finally:
        torch["__getattr__"] = import_lazily
        if import_lazily is None:
            del torch["__getattr__"]
