"""Why ranks that are in `init_process_group` can never meet."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from muster import formatting
from muster.protocol.stacks import PendingRendezvous, Stack

_LOOPBACK = ("localhost", "127.", "::1", "[::1]")


class Disagreement(NamedTuple):
    ranks: list[int]
    text: str
    hint: str


def disagreement(stacks: Mapping[int, Stack], size: int, hosts: int) -> Disagreement | None:
    """Return what is wrong, or None if the ranks may only be waiting for one that is late."""
    asked = {rank: stack.rendezvous for rank, stack in sorted(stacks.items()) if stack.rendezvous}
    if unserved := [rank for rank, each in asked.items() if each.is_unserved]:
        port, given = asked[unserved[0]].port, asked[unserved[0]].given_port
        verb = "connect" if unserved[1:] else "connects"
        text = (
            f"{formatting.ranks(unserved)} {verb} to port {port}, which nobody serves: the TCPStore is on port {given}"
        )
        hint = (
            f"let the script use the MASTER_PORT that it is given, or launch with --master-port {port} or `muster run`"
        )
        return Disagreement(unserved, text, hint)
    # A script may form several groups, so ranks at different places are at fault only if no other could come.
    return _misnumbered(asked, size) or (_apart(asked, hosts) if len(asked) == size else None)


def _misnumbered(asked: dict[int, PendingRendezvous], size: int) -> Disagreement | None:
    if len({(each.address, each.port) for each in asked.values()}) != 1:
        return None
    if len(sizes := _sides(asked, lambda each: each.size)) > 1:
        told = "; ".join(f"{formatting.ranks(ranks)} gave {value}" for value, ranks in sizes[:4])
        hint = "give init_process_group the WORLD_SIZE that the launcher sets, or no world_size at all"
        return Disagreement(_odd(sizes, size), f"the ranks disagree on the world size: {told}", hint)
    if twice := [(value, ranks) for value, ranks in _sides(asked, lambda each: each.rank) if ranks[1:]]:
        claimed, ranks = twice[0]
        text = f"{formatting.ranks(ranks)} {'all' if ranks[2:] else 'both'} claim to be rank {claimed}"
        hint = "give init_process_group the RANK that the launcher sets; `muster deepspeed` also passes --local_rank"
        return Disagreement([rank for rank in ranks if rank != claimed], text, hint)
    if (expected := next(iter(asked.values())).size) > size:
        text = f"the ranks wait for a world size of {expected}, and the job has {formatting.count(size, 'rank')}"
        hint = f"unless other processes are to join, start {expected} ranks, or use the launcher's WORLD_SIZE"
        return Disagreement(list(asked), text, hint)
    return None


def _apart(asked: dict[int, PendingRendezvous], hosts: int) -> Disagreement | None:
    places = _sides(asked, lambda each: ":".join(filter(None, [each.address, each.port])))
    hint = "let every rank use the MASTER_ADDR and MASTER_PORT that it is given"
    # One host may go by several addresses, so only ports and files are compared.
    is_split = len({each.port or each.address for each in asked.values()}) > 1
    if is_split and any(asked[ranks[0]].size > len(ranks) for _, ranks in places):
        told = "; ".join(f"{formatting.ranks(ranks)} at {place}" for place, ranks in places[:4])
        odd = [rank for rank, each in asked.items() if each.port != each.given_port] or list(asked)
        return Disagreement(odd, f"the ranks wait at different ports or files: {told}", hint)
    if hosts > 1 and all(each.address.startswith(_LOOPBACK) and each.size == len(asked) for each in asked.values()):
        text = f"the ranks meet at {asked[0].address}, which is another machine for each of the {hosts} hosts"
        return Disagreement(list(asked), text, hint)
    return None


def _sides(
    asked: dict[int, PendingRendezvous], key: Callable[[PendingRendezvous], object]
) -> list[tuple[object, list[int]]]:
    sides: dict[object, list[int]] = {}
    for rank, each in asked.items():
        sides.setdefault(key(each), []).append(rank)
    return list(sides.items())


def _odd(sides: list[tuple[object, list[int]]], expected: object) -> list[int]:
    return sorted(rank for value, ranks in sides if value != expected for rank in ranks)
