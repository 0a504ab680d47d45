"""Where ranks began to make different collective calls.

Collectives are matched only by their order. So a rank that skips one goes on, paired with the others' wrong calls,
and the job stops much later, at a line that is not at fault.
"""

import collections
from collections.abc import Mapping

from muster import formatting
from muster.diagnosis import failures, tracebacks
from muster.protocol.stacks import CallSite, ProcessGroup, Stack

# Scripts often call these from one line on the root, and from another on the rest.
_ROOTED = ("broadcast", "gather", "scatter", "reduce")

Calls = dict[int, CallSite]  # by their numbers in the group


def explain(stacks: Mapping[int, Stack], folder: str) -> list[str]:
    """Return lines for the first group in which one side has made fewer calls of some kind than the largest side."""
    sides: dict[str, dict[ProcessGroup, list[int]]] = collections.defaultdict(dict)
    for rank, stack in sorted(stacks.items()):
        for group in stack.groups:
            if group.history and group.recent and max(group.history) < len(group.sites) and min(group.history) >= 0:
                last = group.recent[-1]._replace(size="", unfinished=False)
                sides[group.name].setdefault(group._replace(recent=(last,)), []).append(rank)
    for found in sides.values():
        (most, its_ranks), *others = sorted(found.items(), key=lambda side: -len(side[1]))
        for group, ranks in others[-8:][::-1]:
            if lines := _compare((ranks, _calls(group)), (its_ranks, _calls(most)), folder):
                return lines
    return []


def _calls(group: ProcessGroup) -> Calls:
    first = group.recent[-1].number - len(group.history) + 1
    return {number: group.sites[index] for number, index in enumerate(group.history, first)}


def _compare(odd: tuple[list[int], Calls], rest: tuple[list[int], Calls], folder: str) -> list[str]:
    start = max(min(odd[1]), min(rest[1]))
    counts = [collections.Counter(site for at, site in calls.items() if at >= start) for _, calls in (odd, rest)]

    def differ(first: CallSite, second: CallSite) -> bool:
        is_one_branch_each = first not in counts[1] and second not in counts[0]
        return first.name != second.name or (first != second and not is_one_branch_each and first.name not in _ROOTED)

    parted = next((at for at, site in odd[1].items() if at in rest[1] and differ(site, rest[1][at])), None)
    if parted is None:
        return []
    sites = odd[1][parted], rest[1][parted]
    lines = []
    # Each side's last call is the one that it is waiting in.
    if parted < min(max(odd[1]), max(rest[1])):
        when = f"at or before collective #{parted}" if 1 < start >= parted - 1 else f"at collective #{parted}"
        places = _places(*sites, folder)
        lines.append(
            f"the ranks parted {when}: {formatting.ranks(odd[0])} called {sites[0].name} at {places[0]}, "
            f"and {formatting.ranks(rest[0])} called {sites[1].name} at {places[1]}"
        )
    # The call that one side made in the other's place is the one that the other skipped.
    for fewer, more, site, other in ((0, 1, sites[1], sites[0]), (1, 0, sites[0], sites[1])):
        if counts[fewer][site] < counts[more][site] and (lines or counts[more][site] > 1):
            ranks, since = (odd[0], rest[0]), f" since #{start}" if start > 1 else ""
            made = (
                f"{formatting.count(counts[fewer][site], 'call')} of {site.name} at {_places(site, other, folder)[0]}"
            )
            total = f"{formatting.ranks(ranks[more])} made {counts[more][site]}"
            return [*lines, f"{formatting.ranks(ranks[fewer])} made {made}{since}, and {total}"]
    return []


def _places(first: CallSite, second: CallSite, folder: str) -> list[str]:
    """Return a line of each that tells them apart, since both may go through one helper function."""
    found = []
    for site, other in ((first, second), (second, first)):
        frame = tracebacks.own_frame(tuple(each for each in site.frames if each not in other.frames) or site.frames)
        found.append(failures.place(frame, folder) if frame else "a place in native code")
    return found
