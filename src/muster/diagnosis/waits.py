"""Who waits for whom, from one look at every rank.

Collectives of a group are matched by their order, so the group and a number name one. A rank whose count in that group
is lower never entered it. Where the flight recorder has nothing to say, the call at the top of a stack has to do.
"""

import collections
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from muster.agent.events import Collective, Group, Stack

_PLUMBING = ("wrapper", "<lambda>", "inner", "__init__")
_WITHOUT_NUMBER = ("init_process_group", "new_group", "send", "recv", "monitored_barrier", "destroy_process_group")


class Wait(NamedTuple):
    name: str
    group: Group | None = None  # without its recent collectives
    number: int = 0
    size: str = ""


def call_of(stack: Stack) -> str | None:
    """The function of torch.distributed that the rank is inside."""
    if not stack.frames or "/torch/distributed/" not in stack.frames[-1].file:
        return None
    names = []
    for frame in reversed(stack.frames):
        if "/torch/distributed/" not in frame.file:
            break
        if frame.function not in _PLUMBING:
            names.append((frame.file.endswith("distributed_c10d.py"), frame.function))
    return max(reversed(names), key=lambda name: name[0])[1] if names else None


def _unfinished(stack: Stack) -> list[tuple[Group, Collective]]:
    """The oldest in each group."""
    oldest = ((group, next((each for each in group.recent if each.unfinished), None)) for group in stack.groups)
    return [(group, collective) for group, collective in oldest if collective]


def wait_of(stack: Stack) -> Wait | None:
    if stack.age is not None or stack.state in ("T", "t") or stack.stage in ("exited", "starting"):
        return None
    call, unfinished = call_of(stack), _unfinished(stack)
    if unfinished and call not in _WITHOUT_NUMBER and (call or _seems_blocked(stack, unfinished[0][1])):
        group, collective = next((each for each in unfinished if each[1].name == call), unfinished[0])
        return Wait(collective.name, group._replace(recent=()), collective.number, collective.size)
    return Wait(call) if call and not (stack.busy and call.startswith(("save", "load", "_", "write"))) else None


def _seems_blocked(stack: Stack, collective: Collective) -> bool:
    """A collective may be under way while its rank does something else."""
    if collective.on_device:  # any line may wait for the GPU
        return True
    top = stack.frames[-1] if stack.frames else None
    in_torch = top is not None and "/torch/" in top.file and "/torch/utils/" not in top.file
    return not stack.busy and top is not None and (in_torch or ".wait()" in top.source)


class Waits:
    """`stacks` are those of ranks that have not finished. Any other rank of the `size` has, or was not heard from."""

    def __init__(self, stacks: Mapping[int, Stack], size: int, finished: Collection[int]) -> None:
        self.stacks = {rank: stack for rank, stack in sorted(stacks.items()) if rank not in finished}
        self.size, self.finished = size, finished
        self.of = {rank: wait for rank, stack in self.stacks.items() if (wait := wait_of(stack))}
        self._recent = {
            (rank, group.name): group.recent for rank, stack in self.stacks.items() for group in stack.groups
        }
        self._absent: dict[Wait, list[int]] = {}
        self._sides: dict[Wait, dict[tuple[str, str], list[int]]] = {}

    def members(self, wait: Wait) -> Iterable[int]:
        return (wait.group and wait.group.ranks) or range(self.size)

    def entered(self, rank: int, wait: Wait) -> bool | None:
        """None where nothing shows it."""
        if rank in self.of and self.of[rank] == wait:
            return True
        if wait.group is None:
            stack = self.stacks.get(rank)
            return False if stack and stack.frames and stack.age is None and wait.name == "init_process_group" else None
        recent = self._recent.get((rank, wait.group.name))
        return None if recent is None else bool(recent) and recent[-1].number >= wait.number

    def absent(self, wait: Wait) -> list[int]:
        """The members that are not known to have entered it."""
        if wait not in self._absent:
            self._absent[wait] = [rank for rank in self.members(wait) if not self.entered(rank, wait)]
        return self._absent[wait]

    def sides(self, wait: Wait) -> dict[tuple[str, str], list[int]]:
        """What each member called in this place in the group's order. More than one answer is a mismatch."""
        if wait not in self._sides:
            sides = self._sides[wait] = collections.defaultdict(list)
            for rank in self.members(wait) if wait.group else ():
                for each in self._recent.get((rank, wait.group.name if wait.group else ""), ()):
                    if each.number == wait.number and rank not in sides[each.name, each.size][-1:]:
                        sides[each.name, each.size].append(rank)
        return self._sides[wait]

    def clusters(self) -> list[tuple[Wait, list[int]]]:
        """The largest first."""
        found = collections.defaultdict(list)
        for rank, wait in self.of.items():
            found[wait].append(rank)
        return sorted(found.items(), key=lambda cluster: -len(cluster[1]))

    def culprits(self) -> list[int]:
        """Those that others wait for, and that wait for nobody. Failing that, those that differ from most."""
        clusters = self.clusters()
        needed = {rank for wait, _ in clusters for rank in self.absent(wait)} - self.of.keys()
        if needed:
            # A finished rank may have done its part, and so is blamed only when nobody else can be.
            return sorted(needed.difference(self.finished) or needed)
        if odd := self.mismatched():
            return odd
        if not clusters:
            return [rank for rank, stack in self.stacks.items() if stack.state in ("T", "t", "D")] or list(self.stacks)
        return sorted(rank for _, ranks in clusters[1:] for rank in ranks) or clusters[0][1]

    def mismatched(self) -> list[int]:
        """The smaller sides of the first collective that has several; all sides, if none is the largest."""
        for wait, _ in self.clusters():
            if len(sides := sorted(self.sides(wait).values(), key=len)) > 1:
                return sorted(
                    rank for side in sides[: -1 if len(sides[-1]) > len(sides[-2]) else None] for rank in side
                )
        return []

    def deadlocked(self) -> bool:
        """Every rank that has not finished is blocked in a collective, and none of those can ever complete."""
        if not self.of or len(self.of) + len(self.finished) < self.size:
            return False
        for rank, stack in self.stacks.items():
            if self.of[rank].group is None or not stack.alone:
                return False
            for group, collective in _unfinished(stack):
                wait = Wait(collective.name, group._replace(recent=()), collective.number, collective.size)
                if stack.busy and not collective.on_device:
                    return False
                if not self.absent(wait) and len(self.sides(wait)) == 1:
                    return False  # it is only slow
        return True

    def abandoned(self) -> list[int]:
        """The ranks that are blocked for lack of a finished one, and of nobody else."""
        found: list[int] = []
        for wait, ranks in self.clusters() if self.finished else ():
            if wait.group is None:
                found += [rank for rank in ranks if self.stacks[rank].joining]
            elif (absent := self.absent(wait)) and all(rank in self.finished for rank in absent):
                found += [rank for rank in ranks if self._is_idle_in(rank)]
        return found

    def _is_idle_in(self, rank: int) -> bool:
        stack = self.stacks[rank]
        return not stack.busy or any(collective.on_device for _, collective in _unfinished(stack))
