"""Everything that Muster takes from torch's private API: the flight recorder's account of a rank's collectives.

Nothing here imports torch, or fails when a piece is missing. Without an answer, stalls are explained by stacks alone.
"""

from __future__ import annotations

import _thread
import os
import sys

from .exceptions import attempt

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# A group may have both backends, and each numbers its own collectives. So they go by different names.
_RECORDERS = {"": "_dump_fr_trace_json", "/nccl": "_dump_nccl_trace_json"}
_SWITCHES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_SITE_FRAMES = 4
_KEPT = 8  # of each group's latest collectives, and of its oldest unfinished ones
# Those in which every rank must give the same number of elements, of the same type.
_EQUAL_SIZES = ("all_reduce", "broadcast", "reduce", "_all_gather_base", "_reduce_scatter_base")


def counters() -> tuple[int, bool]:
    """A number that changes as each collective starts or ends, and whether one is unfinished. It takes 0.1 ms."""
    total, unfinished = 0, False
    for record in _records(entries=False).values():
        for status in record.get("pg_status", {}).values():
            entered, completed = int(status["last_enqueued_collective"]), int(status["last_completed_collective"])
            total += max(entered, 0) + max(completed, 0)
            unfinished |= entered > max(completed, 0)
    return total, unfinished


def sequence() -> int:
    """Unlike the recorder, this counts gloo's sends and receives."""
    return sum(_sequence_of(group) or 0 for group in list(getattr(_world(), "pg_names", ())))


def has_world() -> bool:
    return getattr(_world(), "_default_pg", None) is not None


def timeouts() -> list[Any]:
    """Return each group's, as a timedelta."""
    backends = (group._get_backend(kind) for group in list(_world().pg_names) for kind in group._device_types)
    return [backend.options._timeout for backend in backends]


def has_ever_joined() -> bool:
    """`destroy_process_group` leaves the name of the backend behind."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    return has_world() or getattr(c10d, "_backend", None) not in (None, "undefined")


def groups(history: int = 0) -> list[dict[str, Any]]:
    """With the fields of `events.Group`, leaving out those of which nothing is known. A full recorder takes 0.1 s.

    Each group says where its last `history` collectives were called from.
    """
    world = _world()
    if not has_world() or [str(world.default_pg.rank()), str(world.default_pg.size())] != _launched_as:
        return []  # a script that numbers its ranks itself means other ranks by these numbers
    records = (history and attempt(_records_with_stacks, {})) or _records(entries=True)
    histories = {suffix: _by_group(record.get("entries", [])) for suffix, record in records.items()}
    is_on = all(os.environ.get(name) != "0" for name in _SWITCHES)
    found = []
    for group, name in list(world.pg_names.items()):
        members = _members(list(world.pg_group_ranks.get(group, ())), world.default_pg.size())
        is_new = _sequence_of(group) == 0  # entries under its name are those of a group that was destroyed
        for suffix, by_group in histories.items():
            if is_new or by_group or is_on:
                entries = [] if is_new else by_group.get(name, [])
                calls = _call_sites(entries[-history:]) if history else {}
                found.append({"name": name + suffix, "recent": _recent(entries), **members, **calls})
    return found


def groups_at_timeout(history: int) -> list[dict[str, Any]]:
    """gloo retires a collective that timed out as if it had finished."""
    found = groups(history)
    max((group["recent"][-1] for group in found if group["recent"]), key=lambda each: each["at"])["unfinished"] = True
    return found


def _recent(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    unfinished = [entry for entry in entries[:-_KEPT] if not entry["retired"]]
    return [_collective(entry) for entry in [*unfinished[:_KEPT], *entries[-_KEPT:]]]


def _collective(entry: dict[str, Any]) -> dict[str, Any]:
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
        # The last of these shows which line of the script led there, when a library made the call.
        innermost_own = [frame for frame in outside_torch if "-packages/" not in frame[0]][:1]
        key = _collective(entry)["name"], *dict.fromkeys(outside_torch[:_SITE_FRAMES] + innermost_own)
        by_number[entry["collective_seq_id"]] = sites.setdefault(key, len(sites))
    described = [
        {"name": name, "frames": [{"file": each[0], "line": each[1], "function": each[2]} for each in frames[::-1]]}
        for name, *frames in sites
    ]
    is_whole = bool(by_number) and max(by_number) - min(by_number) + 1 == len(by_number)
    return {"sites": described, "history": list(by_number.values())} if is_whole else {}


def _members(ranks: list[int], size: int) -> dict[str, Any]:
    """Listed in full by every rank, the groups of a large job would take the square of its size."""
    if len(ranks) >= size:
        return {}
    ranks.sort()
    if len(ranks) > 2 and ranks == list(range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0])):
        return {"ranks": [ranks[0], ranks[-1]], "stride": ranks[1] - ranks[0]}
    return {"ranks": ranks}


def _by_group(entries: list[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    found: dict[str, list[dict[str, Any]]] = {}
    for entry in entries:
        own = found.setdefault(entry["process_group"][0], [])
        if own and own[-1]["pg_id"] != entry["pg_id"]:
            own.clear()  # they belong to an earlier group of this name
        if not entry["is_p2p"]:
            own.append(entry)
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


def note_place(rank: str | None, size: str | None) -> None:
    """Note the rank and world size by which the agent knows this process."""
    _launched_as[:] = rank, size


def _world() -> Any:
    return getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)


def _records(*, entries: bool) -> dict[str, dict[str, Any]]:
    native, json = sys.modules.get("torch._C._distributed_c10d"), sys.modules.get("json")
    if json is None or not has_world():
        return {}
    dumps = {suffix: getattr(native, name, None) for suffix, name in _RECORDERS.items()}
    return {suffix: json.loads(dump(entries)) for suffix, dump in dumps.items() if dump}


def _records_with_stacks() -> dict[str, dict[str, Any]]:
    """Only the pickled form has the Python stacks."""
    import pickle

    native = sys.modules.get("torch._C._distributed_c10d")
    dumps = {suffix: getattr(native, name[: -len("_json")], None) for suffix, name in _RECORDERS.items()}
    torch, own_thread = vars(sys.modules["torch"]), _thread.get_ident()
    import_lazily = torch.get("__getattr__")

    def refuse_own_thread(name: str) -> Any:
        """The dump asks whether torch has `_inductor`, and that question would import it, for seconds."""
        if _thread.get_ident() == own_thread or import_lazily is None:
            raise AttributeError(name)
        return import_lazily(name)

    torch["__getattr__"] = refuse_own_thread
    try:
        return {suffix: pickle.loads(dump()) for suffix, dump in dumps.items() if dump}
    finally:
        torch["__getattr__"] = import_lazily
        if import_lazily is None:
            del torch["__getattr__"]
