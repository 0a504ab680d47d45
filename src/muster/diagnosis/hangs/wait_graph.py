"""Works out which ranks wait for which, from one stack of every rank.

PyTorch matches the collectives of a process group by their order, so a group and a sequence number identify one
collective. torch's flight recorder gives each rank's latest numbers. A rank whose latest number is lower than a
collective's has not entered it. Where the flight recorder has nothing, as for `init_process_group`, `send` and `recv`,
the call at the top of the stack is used instead.

On a GPU a call only puts the collective in a queue, and the rank stops at some later line that needs the result. So
every rank may have entered a collective that one GPU never reaches. NCCL's `send` and `recv` name their peer.

`culprits` and `mismatched` only choose the wording of a report, so they may guess. `deadlocked` and `abandoned` end a
job, so they are true only when that is certain: anything unknown is assumed to let the job go on.
"""

import collections
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from muster import formatting
from muster.protocol.stacks import Collective, ProcessGroup, Stack

_WRAPPERS = ("wrapper", "<lambda>", "inner", "__init__")
_DDP_CHECK = "_verify_param_shape_across_processes"
_CONNECTING = ("init_process_group", "new_group")
_UNNUMBERED = (*_CONNECTING, "send", "recv", "monitored_barrier", "destroy_process_group")
# In these collectives, some ranks can exchange their data, and even return, before the others have entered.
_ROOTED = ("broadcast", "gather", "scatter", "reduce")


class CollectiveId(NamedTuple):
    """Identifies one collective by its process group and its sequence number."""

    group: str
    ranks: Sequence[int]  # The group's ranks. It is empty for a group of all ranks.
    number: int


class Wait(NamedTuple):
    """The call in which a rank waits. `collective` is None if the flight recorder does not number that call."""

    name: str
    collective: CollectiveId | None = None
    size: str = ""
    on_device: bool = False
    transfers: tuple[tuple[str, int], ...] = ()  # For `send` and `recv` on a GPU: each one's name and peer.


def call_of(stack: Stack) -> str | None:
    """Return the name of the `torch.distributed` function that the rank is inside, if any."""
    names = []
    for frame in reversed(stack.frames):
        if "/torch/distributed/" not in frame.file:
            break
        if frame.function not in _WRAPPERS:
            names.append((frame.file.endswith("distributed_c10d.py"), frame.function))
    return max(reversed(names), key=lambda name: name[0])[1] if names else None


def wait_of(stack: Stack) -> Wait | None:
    """Return the call in which the rank waits, or None if it is not known to be waiting."""
    if stack.age is not None or stack.state in ("T", "t") or stack.stage in ("exited", "starting"):
        return None
    call = call_of(stack)
    if recorded := _recorded_wait(stack, call):
        return recorded
    if call is None:
        return Wait("a collective", on_device=True) if stack.gave_up and stack.on_device else None
    is_at_work = stack.busy and not stack.blocked and call.startswith(("save", "load", "write", "_", "<"))
    return None if is_at_work else Wait(call, on_device=stack.on_device)


def _recorded_wait(stack: Stack, call: str | None) -> Wait | None:
    """Return the unfinished call that the rank waits for, among those that the flight recorder shows.

    An asynchronous collective may be unfinished while its rank does other work. On a GPU, though, any line may be
    waiting for it, and the oldest holds up the rest.
    """
    unfinished = _unfinished(stack)
    on_device = [wait for wait in unfinished if wait.on_device]
    if on_device and len(on_device) == len(unfinished) and call not in _CONNECTING:
        return on_device[0]
    if unfinished and call not in _UNNUMBERED and (call or _is_in_a_wait(stack)):
        return next((wait for wait in unfinished if wait.name == call), unfinished[0])
    return on_device[0] if on_device and not call else None


def _unfinished(stack: Stack) -> list[Wait]:
    """Return the rank's oldest unfinished collective in each process group, and its unfinished transfers.

    Those on a GPU come last, in the order in which they were called.
    """
    found = []
    for group in stack.groups:
        if each := next((each for each in group.recent if each.unfinished), None):
            collective = CollectiveId(group.name, _ranks_of(group), each.number)
            found.append(
                (each.on_device, each.at * each.on_device, Wait(each.name, collective, each.size, each.on_device))
            )
        if group.transfers:
            transfers = tuple(sorted((each.name, each.peer) for each in group.transfers))
            found.append((True, group.transfers[0].at, Wait(_name_of(transfers), None, "", True, transfers)))
    return [wait for *_, wait in sorted(found, key=lambda each: each[:2])]


def _name_of(transfers: tuple[tuple[str, int], ...]) -> str:
    """Name transfers with their peers, as in "recv from rank 1 and send to rank 3"."""
    peers = {words: [peer for name, peer in transfers if words.startswith(name)] for words in ("recv from", "send to")}
    return " and ".join(f"{words} {formatting.ranks(ranks)}" for words, ranks in peers.items() if ranks)


def _ranks_of(group: ProcessGroup) -> Sequence[int]:
    if group.stride > 0 and group.ranks:
        return range(max(group.ranks[0], 0), min(group.ranks[-1], 1 << 24) + 1, group.stride)
    return group.ranks


def _is_in_a_wait(stack: Stack) -> bool:
    if not stack.blocked or call_of(stack) in _UNNUMBERED:
        return False
    # A wait for CUDA spins.
    return stack.gave_up or not stack.busy or any(wait.on_device for wait in _unfinished(stack))


def _is_blocked(stack: Stack) -> bool:
    """Return whether the rank can do nothing more until one of its collectives completes."""
    return _is_in_a_wait(stack) and not stack.may_time_out


class WaitGraph:
    """Who waits for whom among `size` ranks. A rank with no stack has either `finished` or not answered."""

    def __init__(self, stacks: Mapping[int, Stack], size: int, finished: Collection[int]) -> None:
        self.stacks = {rank: stacks[rank] for rank in sorted(stacks) if rank not in finished and 0 <= rank < size}
        self.size, self.finished = size, finished
        self.waiting = {rank: wait for rank, stack in self.stacks.items() if (wait := wait_of(stack))}
        self._recent = {
            (rank, group.name): group.recent
            for rank, stack in self.stacks.items()
            for group in stack.groups
            if group.is_numbered
        }
        # These are cached, because thousands of ranks may wait in the same collective.
        self._absent = functools.cache(self._find_absent)
        self._calls = functools.cache(self._find_calls)
        self.variants = functools.cache(self._find_variants)
        self._can_never_complete = functools.cache(self._find_can_never_complete)
        self._lacks_only_finished = functools.cache(self._find_lacks_only_finished)

    def members(self, collective: CollectiveId | None) -> Sequence[int]:
        """Return the ranks that take part in a collective. With None, return all ranks."""
        if collective is None or not collective.ranks:
            return range(self.size)
        ranks = collective.ranks[: self.size] if isinstance(collective.ranks, range) else collective.ranks
        return [rank for rank in ranks if 0 <= rank < self.size]

    def absent(self, wait: Wait) -> dict[int, bool]:
        """Return the members that are not known to have entered the call, each with whether it certainly has not."""
        if wait.transfers:
            # One part of a batch may have finished long ago, so its peer is never certain to be missing.
            return {peer: False for name, peer in wait.transfers if 0 <= peer < self.size}
        return self._absent(wait.collective or wait.name)

    @functools.cached_property
    def clusters(self) -> list[tuple[Wait, list[int]]]:
        """The waiting ranks, grouped by what they wait in, with the largest group first."""
        found = collections.defaultdict(list)
        for rank, wait in self.waiting.items():
            found[wait].append(rank)
        return sorted(found.items(), key=lambda cluster: -len(cluster[1]))

    @functools.cached_property
    def distinct(self) -> list[Wait]:
        """One wait for each collective, even if its ranks disagree about its name or size."""
        found: dict[CollectiveId | str, Wait] = {}
        for wait, _ in self.clusters:
            found.setdefault(wait.collective or wait.name, wait)
        return list(found.values())

    def culprits(self) -> list[int]:
        """Return the ranks that others wait for and that wait for nobody, or else those that differ from most.

        On GPUs, return none if nothing sets a rank apart.
        """
        gave_up = {rank for rank, stack in self.stacks.items() if stack.gave_up}
        if needed := {rank for wait in self.distinct for rank in self.absent(wait)} - self.waiting.keys() - gave_up:
            # A finished rank may have done its part, and so is blamed only when nobody else can be.
            return self._most_suspect(needed.difference(self.finished) or needed)
        if minority := self.mismatched():
            return minority
        if not self.clusters:
            stopped = [rank for rank, stack in self.stacks.items() if stack.state in ("T", "t", "D")]
            return stopped or ([] if self.may_wait_unseen else list(self.stacks))
        if self.all_entered:
            return self.not_started()
        if self._lacks_evidence:
            return []
        return sorted(rank for _, ranks in self.clusters[1:] for rank in ranks) or self.clusters[0][1]

    def _most_suspect(self, needed: set[int]) -> list[int]:
        """Prefer the ranks that are known to be elsewhere. One that holds the GIL has no records, and may wait too."""
        stacks = [self.stacks[rank] for rank in needed if rank in self.stacks]
        certain = {rank for wait in self.distinct for rank, known in self.absent(wait).items() if known}
        peers = {peer for wait in self.distinct for _, peer in wait.transfers}
        if not any(each.rank in certain or (each.rank in peers and each.groups) for each in stacks):
            return sorted(needed)
        unknown = {each.rank for each in stacks if each.silent and each.state not in ("T", "t", "D")}
        return sorted(needed - unknown or needed)

    @property
    def may_wait_unseen(self) -> bool:
        """Whether ranks may be waiting for each other on their GPUs, where the flight recorder does not show it."""
        stacks = self.stacks.values()
        is_hidden = any(each.on_device or not all(group.is_numbered for group in each.groups) for each in stacks)
        return self.size > 1 and is_hidden

    @functools.cached_property
    def all_entered(self) -> bool:
        """Whether ranks wait only on GPUs, in matching calls that every rank concerned has made."""
        if not self.waiting or not all(wait.on_device for wait in self.distinct) or self.mismatched() or self.crossed:
            return False
        transfers = {
            (rank, each.name, each.peer)
            for rank, stack in self.stacks.items()
            for group in stack.groups
            for each in group.transfers
        }
        is_paired = all(
            (peer, "send" if name == "recv" else "recv", rank) in transfers
            for rank, wait in self.waiting.items()
            for name, peer in wait.transfers
        )
        others = [wait for wait in self.distinct if not wait.transfers]
        is_known = all(wait.collective or wait.name in _CONNECTING or wait.name == _DDP_CHECK for wait in others)
        return is_paired and is_known and not any(map(self.absent, others))

    @functools.cached_property
    def crossed(self) -> bool:
        """Whether two ranks have queued the same two collectives on their GPUs in opposite orders."""
        pairs = {
            (wait.collective, later.collective)
            for rank, wait in self.waiting.items()
            for later in _unfinished(self.stacks[rank])
            if wait.on_device and later.on_device and wait.collective and later.collective and later != wait
        }
        return any((second, first) in pairs for first, second in pairs)

    def not_started(self) -> list[int]:
        """Return the ranks whose GPU has not begun the collective that it is to run next, although another GPU has."""
        found = []
        for wait, ranks in self.clusters:
            calls = self._calls(wait.collective) if wait.collective else {}
            if any(call.started for call in calls.values()):
                found += [rank for rank in ranks if rank in calls and not calls[rank].started]
        return sorted(found)

    @property
    def _lacks_evidence(self) -> bool:
        """Whether all waits are on GPUs, and the records show no rank that has left out or reordered a call."""
        waits = self.distinct
        is_any_missing = any(wait.transfers or any(self.absent(wait).values()) for wait in waits)
        return all(wait.on_device for wait in waits) and not is_any_missing and not self.crossed

    def involves_device(self, ranks: Collection[int]) -> bool:
        """Return whether what is known about the wait of any of these ranks concerns a GPU."""
        stacks = [self.stacks[rank] for rank in ranks]
        return any(each.on_device or any(wait.on_device for wait in _unfinished(each)) for each in stacks)

    def mismatched(self) -> list[int]:
        """Return the minority in the first collective that ranks called differently. In a tie, return all its ranks."""
        for wait in self.distinct:
            if wait.collective and len(variants := sorted(self.variants(wait.collective).values(), key=len)) > 1:
                minority = variants[:-1] if len(variants[-1]) > len(variants[-2]) else variants
                return sorted(rank for ranks in minority for rank in ranks)
        return []

    def deadlocked(self) -> bool:
        """Return whether every unfinished rank is blocked in a collective, and none of those can ever complete."""
        if not self.waiting or not self._all_wait:
            return False
        return all(
            self.waiting[rank].collective
            and stack.alone
            and _is_blocked(stack)
            and self._all_unfinished(stack, self._can_never_complete)
            for rank, stack in self.stacks.items()
        )

    def abandoned(self) -> list[int]:
        """Return the ranks that are blocked only because they wait for a rank that has finished."""
        return [rank for rank in self.waiting if self._is_abandoned(rank)] if self.finished else []

    def _is_abandoned(self, rank: int) -> bool:
        stack = self.stacks[rank]
        if self.waiting[rank].collective is None:
            return stack.joining and (stack.on_device or not stack.busy) and not stack.may_time_out
        # The script may be able to finish without that thread.
        if not _is_blocked(stack) or stack.frames[0].file.endswith("/threading.py"):
            return False
        # The script's own `work.wait()` may be for a `send` or `recv`, which the flight recorder does not show.
        is_for_a_collective = "/torch/" in stack.frames[-1].file or self._all_wait
        return is_for_a_collective and self._all_unfinished(stack, self._lacks_only_finished)

    @staticmethod
    def _all_unfinished(stack: Stack, test: Callable[[CollectiveId], bool]) -> bool:
        """Apply `test` to all of a rank's unfinished collectives, since nothing shows which one it is blocked in."""
        return all(wait.collective and test(wait.collective) for wait in _unfinished(stack))

    @property
    def _all_wait(self) -> bool:
        return len(self.waiting) + len(self.finished) >= self.size

    @functools.cached_property
    def _all_numbered(self) -> bool:
        """Whether every rank reported its groups, which it does only if its torch rank equals its RANK."""
        return sum(bool(stack.groups) for stack in self.stacks.values()) + len(self.finished) >= self.size

    def _find_can_never_complete(self, collective: CollectiveId) -> bool:
        variants = self.variants(collective)
        if len({name for name, _ in variants}) > 1:
            return True
        return not self._may_be_transferring(collective) and (
            len(variants) > 1 or any(self._absent(collective).values())
        )

    def _find_lacks_only_finished(self, collective: CollectiveId) -> bool:
        absent = self._absent(collective)
        if not absent or self._may_be_transferring(collective) or (collective.ranks and not self._all_numbered):
            return False
        return all(rank in self.finished for rank in absent)

    def _may_be_transferring(self, collective: CollectiveId) -> bool:
        return sum(call.unfinished and call.name in _ROOTED for call in self._calls(collective).values()) > 1

    def _find_absent(self, key: CollectiveId | str) -> dict[int, bool]:
        if isinstance(key, CollectiveId):
            known = ((rank, self._recent.get((rank, key.group))) for rank in self.members(key))
            return {
                rank: recent is not None for rank, recent in known if not (recent and recent[-1].number >= key.number)
            }
        located = {rank for rank, stack in self.stacks.items() if stack.frames and stack.age is None}
        present = {rank for rank, wait in self.waiting.items() if wait.name == key and not wait.collective}
        absent = (rank for rank in range(self.size) if rank not in present)
        return {rank: key == "init_process_group" and rank in located for rank in absent}

    def _find_calls(self, collective: CollectiveId) -> dict[int, Collective]:
        """Return each member's record of a collective."""
        return {
            rank: each
            for rank in self.members(collective)
            for each in self._recent.get((rank, collective.group), ())
            if each.number == collective.number
        }

    def _find_variants(self, collective: CollectiveId) -> dict[tuple[str, str], list[int]]:
        """Group the members by the name and size of what they called. More than one variant is a mismatch."""
        variants = collections.defaultdict(list)
        for rank, call in self._calls(collective).items():
            variants[call.name, call.size].append(rank)
        return variants
