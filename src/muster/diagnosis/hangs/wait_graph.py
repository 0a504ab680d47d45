"""Who waits for whom, from one look at every rank.

Collectives of a group are matched by their order, so the group and a number name one. A rank whose count in that group
is lower never entered it. Where the flight recorder has nothing to say, the call at the top of a stack has to do.

`culprits` and `mismatched` only choose words, and so may guess. `deadlocked` and `abandoned` end a job, and so take
everything that is not known in the job's favour.
"""

import collections
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from muster.protocol.stacks import Collective, ProcessGroup, Stack

_PLUMBING = ("wrapper", "<lambda>", "inner", "__init__")
_WITHOUT_NUMBER = ("init_process_group", "new_group", "send", "recv", "monitored_barrier", "destroy_process_group")
# In these, some members can exchange their data, and even leave, before the others have come.
_ROOTED = ("broadcast", "gather", "scatter", "reduce")


class Slot(NamedTuple):
    """A place in a group's order of collectives."""

    group: str
    ranks: Sequence[int]  # none stands for all
    number: int


class Wait(NamedTuple):
    name: str
    slot: Slot | None = None
    size: str = ""
    on_device: bool = False


def call_of(stack: Stack) -> str | None:
    """The function of torch.distributed that the rank is inside."""
    names = []
    for frame in reversed(stack.frames):
        if "/torch/distributed/" not in frame.file:
            break
        if frame.function not in _PLUMBING:
            names.append((frame.file.endswith("distributed_c10d.py"), frame.function))
    return max(reversed(names), key=lambda name: name[0])[1] if names else None


def wait_of(stack: Stack) -> Wait | None:
    if stack.age is not None or stack.state in ("T", "t") or stack.stage in ("exited", "starting"):
        return None
    call, unfinished = call_of(stack), _unfinished(stack)
    # A collective may be under way while its rank does something else, but any line may wait for a GPU.
    if unfinished and call not in _WITHOUT_NUMBER and (call or unfinished[0].on_device or _is_in_a_wait(stack)):
        return next((wait for wait in unfinished if wait.name == call), unfinished[0])
    return Wait(call) if call and not (stack.busy and call.startswith(("save", "load", "write", "_", "<"))) else None


def _unfinished(stack: Stack) -> list[Wait]:
    """The oldest in each group."""
    oldest = ((group, next((each for each in group.recent if each.unfinished), None)) for group in stack.groups)
    return [
        Wait(each.name, Slot(group.name, _ranks_of(group), each.number), each.size, each.on_device)
        for group, each in oldest
        if each
    ]


def _ranks_of(group: ProcessGroup) -> Sequence[int]:
    if group.stride > 0 and group.ranks:
        return range(max(group.ranks[0], 0), min(group.ranks[-1], 1 << 24) + 1, group.stride)
    return group.ranks


def _is_in_a_wait(stack: Stack) -> bool:
    if not stack.blocked or call_of(stack) in _WITHOUT_NUMBER:
        return False
    return stack.gave_up or not stack.busy or any(wait.on_device for wait in _unfinished(stack))  # CUDA spins


def _is_blocked(stack: Stack) -> bool:
    """Whether it can do nothing more until one of its collectives ends."""
    return _is_in_a_wait(stack) and not stack.may_time_out


class Waits:
    """`stacks` are those of ranks that have not finished. Any other rank of the `size` has, or was not heard from."""

    def __init__(self, stacks: Mapping[int, Stack], size: int, finished: Collection[int]) -> None:
        self.stacks = {rank: stacks[rank] for rank in sorted(stacks) if rank not in finished and 0 <= rank < size}
        self.size, self.finished = size, finished
        self.of = {rank: wait for rank, stack in self.stacks.items() if (wait := wait_of(stack))}
        self._recent = {
            (rank, group.name): group.recent for rank, stack in self.stacks.items() for group in stack.groups
        }
        # Thousands of ranks ask these about the same collective.
        self._absent = functools.cache(self._find_absent)
        self._calls = functools.cache(self._find_calls)
        self.sides = functools.cache(self._find_sides)
        self._is_hopeless = functools.cache(self._find_hopeless)
        self._lacks_only_finished = functools.cache(self._find_lacks_only_finished)

    def members(self, slot: Slot | None) -> Sequence[int]:
        if slot is None or not slot.ranks:
            return range(self.size)
        ranks = slot.ranks[: self.size] if isinstance(slot.ranks, range) else slot.ranks
        return [rank for rank in ranks if 0 <= rank < self.size]

    def absent(self, wait: Wait) -> dict[int, bool]:
        """The members that are not known to have entered it, and for each whether it is known not to have."""
        return self._absent(wait.slot or wait.name)

    @functools.cached_property
    def clusters(self) -> list[tuple[Wait, list[int]]]:
        """The largest first."""
        found = collections.defaultdict(list)
        for rank, wait in self.of.items():
            found[wait].append(rank)
        return sorted(found.items(), key=lambda cluster: -len(cluster[1]))

    @functools.cached_property
    def distinct(self) -> list[Wait]:
        """One wait for each collective, though ranks may differ about what it is."""
        found: dict[Slot | str, Wait] = {}
        for wait, _ in self.clusters:
            found.setdefault(wait.slot or wait.name, wait)
        return list(found.values())

    def culprits(self) -> list[int]:
        """Those that others wait for, and that wait for nobody. Failing that, those that differ from most."""
        if needed := {rank for wait in self.distinct for rank in self.absent(wait)} - self.of.keys():
            # A finished rank may have done its part, and so is blamed only when nobody else can be.
            return sorted(needed.difference(self.finished) or needed)
        if odd := self.mismatched():
            return odd
        if not self.clusters:
            return [rank for rank, stack in self.stacks.items() if stack.state in ("T", "t", "D")] or list(self.stacks)
        return sorted(rank for _, ranks in self.clusters[1:] for rank in ranks) or self.clusters[0][1]

    def mismatched(self) -> list[int]:
        """The smaller sides of the first collective that has several; all sides, if none is the largest."""
        for wait in self.distinct:
            if wait.slot and len(sides := sorted(self.sides(wait.slot).values(), key=len)) > 1:
                odd = sides[:-1] if len(sides[-1]) > len(sides[-2]) else sides
                return sorted(rank for side in odd for rank in side)
        return []

    def deadlocked(self) -> bool:
        """Every rank that has not finished is blocked in a collective, and none of those can ever complete."""
        if not self.of or not self._all_wait:
            return False
        return all(
            self.of[rank].slot and stack.alone and _is_blocked(stack) and self._all(stack, self._is_hopeless)
            for rank, stack in self.stacks.items()
        )

    def abandoned(self) -> list[int]:
        """The ranks that are blocked for lack of a finished one, and of nobody else."""
        return [rank for rank in self.of if self._is_abandoned(rank)] if self.finished else []

    def _is_abandoned(self, rank: int) -> bool:
        stack = self.stacks[rank]
        if self.of[rank].slot is None:
            return stack.joining and not stack.busy and not stack.may_time_out
        if not _is_blocked(stack) or stack.frames[0].file.endswith("/threading.py"):  # the script may not need that one
            return False
        # The script's own `work.wait()` may be for a message, which the recorder does not show.
        is_for_a_collective = "/torch/" in stack.frames[-1].file or self._all_wait
        return is_for_a_collective and self._all(stack, self._lacks_only_finished)

    @staticmethod
    def _all(stack: Stack, test: Callable[[Slot], bool]) -> bool:
        """Nothing shows which of its unfinished collectives a rank is blocked in."""
        return all(wait.slot and test(wait.slot) for wait in _unfinished(stack))

    @property
    def _all_wait(self) -> bool:
        return len(self.of) + len(self.finished) >= self.size

    @functools.cached_property
    def _all_numbered(self) -> bool:
        """A rank gives its groups only if torch numbers it as the launcher does."""
        return sum(bool(stack.groups) for stack in self.stacks.values()) + len(self.finished) >= self.size

    def _find_hopeless(self, slot: Slot) -> bool:
        sides = self.sides(slot)
        if len({name for name, _ in sides}) > 1:
            return True
        return not self._may_be_flowing(slot) and (len(sides) > 1 or any(self._absent(slot).values()))

    def _find_lacks_only_finished(self, slot: Slot) -> bool:
        absent = self._absent(slot)
        if not absent or self._may_be_flowing(slot) or (slot.ranks and not self._all_numbered):
            return False
        return all(rank in self.finished for rank in absent)

    def _may_be_flowing(self, slot: Slot) -> bool:
        return sum(call.unfinished and call.name in _ROOTED for call in self._calls(slot).values()) > 1

    def _find_absent(self, key: Slot | str) -> dict[int, bool]:
        if isinstance(key, Slot):
            known = ((rank, self._recent.get((rank, key.group))) for rank in self.members(key))
            return {
                rank: recent is not None for rank, recent in known if not (recent and recent[-1].number >= key.number)
            }
        placed = {rank for rank, stack in self.stacks.items() if stack.frames and stack.age is None}
        absent = (rank for rank in range(self.size) if self.of.get(rank) != Wait(key))
        return {rank: key == "init_process_group" and rank in placed for rank in absent}

    def _find_calls(self, slot: Slot) -> dict[int, Collective]:
        """NCCL records each part of a coalesced collective under one number, and then the whole."""
        return {
            rank: each
            for rank in self.members(slot)
            for each in self._recent.get((rank, slot.group), ())
            if each.number == slot.number
        }

    def _find_sides(self, slot: Slot) -> dict[tuple[str, str], list[int]]:
        """The members by the name and size of what they called. More than one side is a mismatch."""
        sides = collections.defaultdict(list)
        for rank, call in self._calls(slot).items():
            sides[call.name, call.size].append(rank)
        return sides
