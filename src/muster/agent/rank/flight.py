"""Everything that Muster takes from torch's private API: the flight recorder's account of a rank's collectives.

Nothing here imports torch, or fails when a piece is missing. Without an answer, stalls are explained by stacks alone.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_KEPT = 8  # of each group's latest collectives, and of its oldest unfinished ones
# Those in which every rank must give the same number of elements, of the same type.
_EQUAL_SIZES = ("all_reduce", "broadcast", "reduce", "_all_gather_base", "_reduce_scatter_base")


def counters() -> tuple[int, bool]:
    """A number that changes as each collective starts or ends, and whether one is unfinished. It takes 0.1 ms."""
    total, unfinished = 0, False
    for record in _records(entries=False):
        for status in record.get("pg_status", {}).values():
            entered, completed = int(status["last_enqueued_collective"]), int(status["last_completed_collective"])
            total += max(entered, 0) + max(completed, 0)
            unfinished |= entered > max(completed, 0)
    return total, unfinished


def sequence() -> int:
    """Unlike the recorder, this counts gloo's sends and receives."""
    total = 0
    for group in list(getattr(_world(), "pg_names", ())):
        try:
            if type(group).__module__.startswith("torch.distributed"):
                total += group._get_sequence_number_for_group()
        except Exception:
            continue
    return total


def groups() -> list[dict[str, Any]]:
    """With the fields of `events.Group`. It takes 0.1 s once the recorder is full."""
    members = _members()
    history: dict[str, list[dict[str, Any]]] = {name: [] for name in members}
    records = _records(entries=True) if members else []
    entries = [entry for record in records for entry in record.get("entries", ())]
    if not entries:
        return []
    for entry in sorted(entries, key=lambda entry: entry["time_created_ns"]):
        if (own := history.get(entry["process_group"][0])) is not None and not entry["is_p2p"]:
            if own and own[-1]["collective_seq_id"] > entry["collective_seq_id"]:
                own.clear()  # they belong to an earlier group of this name
            own.append(entry)
    return [{"name": name, "ranks": members[name], "recent": _recent(own)} for name, own in history.items()]


def groups_at_timeout() -> list[dict[str, Any]]:
    """gloo retires a collective that timed out as if it had finished."""
    found = groups()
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


def _members() -> dict[str, list[int]]:
    """Each group's ranks; none stands for all. Empty if the script numbers its ranks otherwise than the launcher."""
    world = _world()
    default = getattr(world, "default_pg", None)
    if default is None or [str(default.rank()), str(default.size())] != _launched_as:
        return {}
    ranks = {name: list(world.pg_group_ranks.get(group, ())) for group, name in list(world.pg_names.items())}
    return {name: each if len(each) < default.size() else [] for name, each in ranks.items()}


_launched_as: list[str | None] = []


def note_place() -> None:
    """Before the script can change these."""
    _launched_as[:] = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")


def _world() -> Any:
    return getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)


def _records(*, entries: bool) -> list[dict[str, Any]]:
    """NCCL has a recorder of its own."""
    native, json = sys.modules.get("torch._C._distributed_c10d"), sys.modules.get("json")
    if json is None or getattr(_world(), "_default_pg", None) is None:
        return []
    dumps = (getattr(native, name, None) for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json"))
    return [json.loads(dump(entries)) for dump in dumps if dump]
