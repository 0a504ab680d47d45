"""Says what each rank of a stalled job is doing, with one sentence for ranks that do the same."""

import collections
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from muster import formatting
from muster.diagnosis import tracebacks
from muster.diagnosis.hangs.wait_graph import CollectiveId, Wait, WaitGraph
from muster.protocol.stacks import Error, Stack

HostsOf = Callable[[list[int]], tuple[str, ...]]  # Returns the names of the hosts that have these ranks.

_PLURAL = {
    "is": "are", "has": "have", "does": "do", "runs": "run", "sleeps": "sleep", "waits": "wait", "holds": "hold",
}  # fmt: skip
_SINGULAR = {verb: verb for verb in _PLURAL}


class RankDescriber:
    """Describes the ranks of one wait graph. `stuck_exceptions` holds the exceptions that ranks are stuck handling."""

    def __init__(
        self,
        waits: WaitGraph,
        folder: str,
        hosts_of: HostsOf,
        culprits: Collection[int],
        stuck_exceptions: Mapping[int, Error],
    ) -> None:
        self._waits, self._folder, self._hosts_of = waits, folder, hosts_of
        self._culprits, self._stuck_exceptions = set(culprits), stuck_exceptions
        # These are cached, because thousands of ranks may wait in the same collective.
        self._name = functools.cache(self._find_name)
        self._members = functools.cache(lambda collective: formatting.ranks(waits.members(collective)))

    def group(self, ranks: Iterable[int], also_by: Callable[[int], object] = lambda rank: None) -> list[list[int]]:
        """Group ranks that have the same description. The culprits come first, and then the smallest groups."""
        groups = collections.defaultdict(list)
        for rank in sorted(ranks):
            groups[rank in self._culprits, self._predicate(rank, _SINGULAR), also_by(rank)].append(rank)
        return sorted(groups.values(), key=lambda group: (group[0] not in self._culprits, len(group), group[0]))

    def subject(self, ranks: list[int]) -> str:
        """Name ranks with their hosts, as in "ranks 0-3 on node-a"."""
        return f"{formatting.ranks(ranks)} on {formatting.listing(self._hosts_of(ranks), 3)}"

    def sentence(self, ranks: list[int], *, with_hosts: bool = True, already_named: Wait | None = None) -> str:
        """Say what a group of ranks is doing. A collective that is `already_named` is called "it"."""
        subject = self.subject(ranks) if with_hosts else formatting.ranks(ranks)
        verbs = _PLURAL if len(ranks) > 1 else _SINGULAR
        return f"{subject} {self._predicate(ranks[0], verbs, already_named, with_age=True)}"

    def location(self, stack: Stack) -> str:
        """Return the line and function of the user's code that a rank is in, or "" if it has no stack."""
        frame = tracebacks.user_frame(stack.frames)
        return f"{tracebacks.location(frame, self._folder)} in {frame.function}" if frame else ""

    def _predicate(
        self, rank: int, verbs: dict[str, str], already_named: Wait | None = None, *, with_age: bool = False
    ) -> str:
        """Say what a rank is doing. A stack's age differs from rank to rank, so it is left out for grouping."""
        waits, stack = self._waits, self._waits.stacks.get(rank)
        if stack is None or stack.stage == "exited":
            has_exited = stack or rank in waits.finished
            return f"{verbs['has']} exited" if has_exited else f"{verbs['has']} not been heard from"
        wait = waits.waiting.get(rank)
        if error := self._stuck_exceptions.get(rank):
            raised = f"raised {formatting.shorten(tracebacks.summary(error), 200)}"
            if origin := tracebacks.user_frame(error.frames):
                raised += f" at {tracebacks.location(origin, self._folder)}"
            call = f", in {wait.name}" if wait else ""
            return f"{raised}, and {verbs['is']} stuck in clean-up at {self.location(stack)}{call}"
        if wait:
            frame = tracebacks.user_frame(stack.frames)
            where = tracebacks.location(frame, self._folder) if frame else ""
            return f"{'timed out' if stack.gave_up else verbs['waits']} in {self._name(wait)} ({where})"
        activity = self._abnormal_state(stack, verbs, with_age=with_age) or self._activity(stack, verbs)
        if (missed := self._missed.get(rank)) is None:
            return activity
        return f"never entered {'it' if missed == already_named else self._name(missed)}, and {activity}"

    def _abnormal_state(self, stack: Stack, verbs: dict[str, str], *, with_age: bool) -> str | None:
        """Describe a rank that is starting, stopped or exiting, or that gave no current stack."""
        where, last_known = self.location(stack), ""
        if where:
            age = f", {formatting.duration(stack.age)} ago" if with_age and stack.age is not None else ""
            last_known = f"; last known position{age}: {where}"
        if stack.stage == "starting":
            return f"{verbs['has']} not started: libraries are still being imported"
        if stack.state in ("T", "t"):
            return f"{verbs['is']} stopped (state {stack.state}){last_known}"
        if stack.stage == "exiting":
            return f"{verbs['has']} finished the script, but not exited (state {stack.state})"
        if stack.silent and (stack.age is not None or not where):
            return f"{verbs['does']} not answer, as when native code holds the GIL (state {stack.state}){last_known}"
        return None

    def _activity(self, stack: Stack, verbs: dict[str, str]) -> str:
        """Describe a rank that is in the script, and not in a collective."""
        where = self.location(stack)
        is_running = stack.state == "R" if stack.silent else stack.busy
        if stack.state == "D":
            verb = f"{verbs['is']} blocked in the kernel (state D)"
        else:
            verb = verbs["runs" if is_running else "sleeps"]
        if stack.lock:
            return f"{verbs['waits']} for the build lock of a torch extension in {where}{self._library_frame(stack)}"
        if stack.silent:
            return f"{verbs['holds']} the GIL (state {stack.state}) and {verb} in {where}{self._library_frame(stack)}"
        if verb == verbs["sleeps"] and _awaits_a_worker(stack):
            return f"{verbs['waits']} for a DataLoader worker in {where}"
        return f"{verb} in {where}{self._library_frame(stack)}" if where else f"{verb}, with no Python stack to show"

    def _library_frame(self, stack: Stack) -> str:
        """Name the innermost frame, if that is in a library."""
        innermost = stack.frames[-1]
        if innermost == tracebacks.user_frame(stack.frames):
            return ""
        return f", inside {tracebacks.location(innermost, self._folder)} in {innermost.function}"

    @functools.cached_property
    def _missed(self) -> dict[int, Wait]:
        """For each rank, the collective with the most waiters among those that it certainly has not entered."""
        waits = self._waits
        return {rank: wait for wait in reversed(waits.distinct) for rank, known in waits.absent(wait).items() if known}

    def _find_name(self, wait: Wait) -> str:
        """Name a collective, with only as much detail as tells it from the others in the report."""
        if (collective := wait.collective) is None:
            return wait.name
        name = f"{wait.name} #{collective.number}"
        if wait.size and self._size_counts[collective, wait.name] > 1:
            name += f" of {wait.size}"
        if collective.ranks:
            name += f" in the group of {self._members(collective)}"
        if self._group_counts[collective.ranks, collective.number, wait.name] > 1:
            name += f" (group {formatting.shorten(collective.group, 12)})"
        return name

    @functools.cached_property
    def _size_counts(self) -> collections.Counter[tuple[CollectiveId, str]]:
        """With how many different sizes each collective was called."""
        awaited = (wait.collective for wait in self._waits.distinct if wait.collective)
        return collections.Counter((each, name) for each in awaited for name, _ in self._waits.variants(each))

    @functools.cached_property
    def _group_counts(self) -> collections.Counter[tuple[Sequence[int], int, str]]:
        """How many process groups have a collective with the same ranks, number and name."""
        return collections.Counter((each.ranks, each.number, name) for each, name in self._size_counts)


def _awaits_a_worker(stack: Stack) -> bool:
    return any(
        frame.function == "_try_get_data" and frame.file.endswith("torch/utils/data/dataloader.py")
        for frame in stack.frames
    )
