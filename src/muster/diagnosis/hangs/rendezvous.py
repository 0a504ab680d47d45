"""Explains why ranks that wait in `init_process_group` can never finish the rendezvous.

A rendezvous completes when `world_size` processes with distinct ranks have connected to the same TCPStore. Each rank's
hook reports the arguments that it called with, and this module compares them.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from muster import formatting
from muster.protocol.stacks import PendingRendezvous, Stack

_LOOPBACK = ("localhost", "127.", "::1", "[::1]")


class Disagreement(NamedTuple):
    """What is wrong with a rendezvous, the ranks at fault, and the next step."""

    ranks: list[int]
    text: str
    hint: str


def disagreement(stacks: Mapping[int, Stack], size: int, hosts: int) -> Disagreement | None:
    """Return what is wrong with the rendezvous, or None if the ranks may only be waiting for one that is late."""
    pending = {rank: stack.rendezvous for rank, stack in sorted(stacks.items()) if stack.rendezvous}
    if unserved := [rank for rank, each in pending.items() if each.is_unserved]:
        port, given = pending[unserved[0]].port, pending[unserved[0]].given_port
        verb = "connect" if unserved[1:] else "connects"
        text = (
            f"{formatting.ranks(unserved)} {verb} to port {port}, which nobody serves: the TCPStore is on port {given}"
        )
        hint = (
            f"let the script use the MASTER_PORT that it is given, or launch with --master-port {port} or `muster run`"
        )
        return Disagreement(unserved, text, hint)
    # A script may form several groups, so different endpoints are a fault only once every rank is waiting.
    return _wrong_rank_or_size(pending, size) or (
        _different_endpoints(pending, hosts) if len(pending) == size else None
    )


def _wrong_rank_or_size(pending: dict[int, PendingRendezvous], size: int) -> Disagreement | None:
    if len({(each.address, each.port) for each in pending.values()}) != 1:
        return None
    if len(sizes := _group_by(pending, lambda each: each.size)) > 1:
        details = "; ".join(f"{formatting.ranks(ranks)} gave {value}" for value, ranks in sizes[:4])
        hint = "give init_process_group the WORLD_SIZE that the launcher sets, or no world_size at all"
        return Disagreement(_ranks_without(sizes, size), f"the ranks disagree on the world size: {details}", hint)
    if duplicates := [(value, ranks) for value, ranks in _group_by(pending, lambda each: each.rank) if ranks[1:]]:
        claimed, ranks = duplicates[0]
        text = f"{formatting.ranks(ranks)} {'all' if ranks[2:] else 'both'} claim to be rank {claimed}"
        hint = "give init_process_group the RANK that the launcher sets; `muster deepspeed` also passes --local_rank"
        return Disagreement([rank for rank in ranks if rank != claimed], text, hint)
    if (expected := next(iter(pending.values())).size) > size:
        text = f"the ranks wait for a world size of {expected}, and the job has {formatting.count(size, 'rank')}"
        hint = f"unless other processes are to join, start {expected} ranks, or use the launcher's WORLD_SIZE"
        return Disagreement(list(pending), text, hint)
    return None


def _different_endpoints(pending: dict[int, PendingRendezvous], hosts: int) -> Disagreement | None:
    endpoints = _group_by(pending, lambda each: ":".join(filter(None, [each.address, each.port])))
    hint = "let every rank use the MASTER_ADDR and MASTER_PORT that it is given"
    # One host may have several addresses, so only ports and files are compared.
    is_split = len({each.port or each.address for each in pending.values()}) > 1
    if is_split and any(pending[ranks[0]].size > len(ranks) for _, ranks in endpoints):
        details = "; ".join(f"{formatting.ranks(ranks)} at {endpoint}" for endpoint, ranks in endpoints[:4])
        culprits = [rank for rank, each in pending.items() if each.port != each.given_port] or list(pending)
        return Disagreement(culprits, f"the ranks wait at different ports or files: {details}", hint)
    if hosts > 1 and all(each.address.startswith(_LOOPBACK) and each.size == len(pending) for each in pending.values()):
        text = (
            f"the rendezvous address is {pending[0].address}, which is a different machine on each of the {hosts} hosts"
        )
        return Disagreement(list(pending), text, hint)
    return None


def _group_by(
    pending: dict[int, PendingRendezvous], key: Callable[[PendingRendezvous], object]
) -> list[tuple[object, list[int]]]:
    groups: dict[object, list[int]] = {}
    for rank, each in pending.items():
        groups.setdefault(key(each), []).append(rank)
    return list(groups.items())


def _ranks_without(groups: list[tuple[object, list[int]]], expected: object) -> list[int]:
    return sorted(rank for value, ranks in groups if value != expected for rank in ranks)
