"""Finds the collective at which ranks began to make different calls.

Collectives are matched only by their order. A rank that skips one therefore goes on, with its calls paired with the
wrong calls of the others, and the job hangs much later at a line that is not at fault. The flight recorder's history
shows where the ranks diverged.
"""

import collections
from collections.abc import Mapping
from typing import NamedTuple

from muster import formatting
from muster.diagnosis import tracebacks
from muster.protocol.stacks import CallSite, ProcessGroup, Stack

# Scripts often call these from one line on the root rank, and from another line on the rest.
_ROOTED = ("broadcast", "gather", "scatter", "reduce")


class _History(NamedTuple):
    """The recent calls of ranks that all made the same ones."""

    ranks: list[int]
    calls: dict[int, CallSite]  # By sequence number.


def explain(stacks: Mapping[int, Stack], folder: str) -> list[str]:
    """Describe the first process group in which some ranks made fewer calls from some line than the others."""
    by_group: dict[str, dict[ProcessGroup, list[int]]] = collections.defaultdict(dict)
    for rank, stack in sorted(stacks.items()):
        for group in stack.groups:
            if group.history and group.recent and max(group.history) < len(group.sites) and min(group.history) >= 0:
                last = group.recent[-1]._replace(size="", unfinished=False)
                by_group[group.name].setdefault(group._replace(recent=(last,)), []).append(rank)
    for views in by_group.values():
        (usual, majority), *others = sorted(views.items(), key=lambda view: -len(view[1]))
        for group, ranks in reversed(others[-8:]):
            if lines := _compare(_history(ranks, group), _history(majority, usual), folder):
                return lines
    return []


def _history(ranks: list[int], group: ProcessGroup) -> _History:
    first = group.recent[-1].number - len(group.history) + 1
    return _History(ranks, {number: group.sites[index] for number, index in enumerate(group.history, first)})


def _compare(minority: _History, majority: _History, folder: str) -> list[str]:
    """Say where two histories diverge, and which call one of them has fewer of. Return nothing if neither has."""
    histories = minority, majority
    start = max(min(minority.calls), min(majority.calls))
    counts = [collections.Counter(site for at, site in each.calls.items() if at >= start) for each in histories]

    def differ(first: CallSite, second: CallSite) -> bool:
        is_one_branch_each = first not in counts[1] and second not in counts[0]
        return first.name != second.name or (first != second and not is_one_branch_each and first.name not in _ROOTED)

    shared = (at for at in minority.calls if at in majority.calls)
    diverged = next((at for at in shared if differ(minority.calls[at], majority.calls[at])), None)
    if diverged is None:
        return []
    sites = minority.calls[diverged], majority.calls[diverged]
    lines = []
    # A history's last call is the one that its ranks wait in, and the report already shows that.
    if diverged < min(max(minority.calls), max(majority.calls)):
        when = "at or before" if 1 < start >= diverged - 1 else "at"
        lines.append(
            f"the ranks diverged {when} collective #{diverged}: "
            f"{formatting.ranks(minority.ranks)} called {sites[0].name} at {_location(sites[0], sites[1], folder)}, "
            f"and {formatting.ranks(majority.ranks)} called {sites[1].name} at {_location(sites[1], sites[0], folder)}"
        )
    # The skipped call is the one that the other ranks made at that point.
    for fewer, more in ((0, 1), (1, 0)):
        skipped = sites[more]
        made, expected = counts[fewer][skipped], counts[more][skipped]
        if made < expected and (lines or expected > 1):
            calls = f"{formatting.count(made, 'call')} of {skipped.name} at {_location(skipped, sites[fewer], folder)}"
            since = f" since #{start}" if start > 1 else ""
            others = f"{formatting.ranks(histories[more].ranks)} made {expected}"
            return [*lines, f"{formatting.ranks(histories[fewer].ranks)} made {calls}{since}, and {others}"]
    return []


def _location(site: CallSite, other: CallSite, folder: str) -> str:
    """Return a line that tells `site` from `other`, since both calls may go through the same helper function."""
    frame = tracebacks.user_frame(tuple(each for each in site.frames if each not in other.frames) or site.frames)
    return tracebacks.location(frame, folder) if frame else "a place in native code"
