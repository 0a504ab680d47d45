"""Finds the ranks that are at fault when collectives do not match, by their order or by their tensors' sizes.

Collectives are matched only by their order. A rank that skips one therefore goes on, with its calls paired with the
wrong calls of the others, and the job hangs much later at a line that is not at fault. `describe_divergence` finds the
collective at which the ranks diverged in the flight recorder's history.

When gloo or NCCL reports a mismatch, the rank that notices need not be the one that differs. `blame_odd_size` groups
the ranks by their call, their line and their tensor's size, and blames those outside the largest group.
"""

import collections
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from muster import formatting
from muster.diagnosis import tracebacks
from muster.diagnosis.failures import Failure
from muster.diagnosis.hangs.wait_graph import call_of, wait_of
from muster.protocol.stacks import CallSite, ProcessGroup, Stack
from muster.protocol.verdict import Cause

# Scripts often call these from one line on the root rank, and from another line on the rest.
_ROOTED = ("broadcast", "gather", "scatter", "reduce")

_TOO_SMALL = "too small for what another rank sent"  # gloo aborts such a rank, so its size is never reported.
_BYTES_PER_ELEMENT = {"double": 8, "long": 8, "float": 4, "int": 4, "half": 2, "bfloat16": 2, "short": 2}


class _History(NamedTuple):
    """The recent calls of ranks that all made the same ones."""

    ranks: list[int]
    calls: dict[int, CallSite]  # By sequence number.


def describe_divergence(stacks: Mapping[int, Stack], folder: str) -> list[str]:
    """Describe the first process group in which some ranks made fewer calls from some line than the others."""
    by_group: dict[str, dict[ProcessGroup, list[int]]] = collections.defaultdict(dict)
    for rank, stack in sorted(stacks.items()):
        for group in stack.groups:
            if group.history and group.recent and max(group.history) < len(group.sites) and min(group.history) >= 0:
                last = group.recent[-1]._replace(size="", unfinished=False, started=False, at=0)
                by_group[group.name].setdefault(group._replace(recent=(last,), transfers=()), []).append(rank)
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


class _Call(NamedTuple):
    """The collective that a rank was in."""

    name: str | None
    where: str
    size: str  # As in "4 x float". It is empty if it is not known.


def blame_odd_size(
    cause: Cause,
    stacks: Mapping[int, Stack],
    failures: Mapping[int, Failure],
    world_size: int,
    folder: str,
    hosts_of: Callable[[list[int]], tuple[str, ...]],
) -> Cause:
    """Add each rank's call to `cause`, and blame the ranks whose tensor size differs from the majority's."""
    by_call: dict[_Call, list[int]] = {}
    for rank, stack in sorted(stacks.items()):
        if frame := tracebacks.user_frame(stack.frames):
            call = _Call(call_of(stack), tracebacks.location(frame, folder), _tensor_size(stack, failures.get(rank)))
            by_call.setdefault(call, []).append(rank)
    groups = sorted(by_call.items(), key=lambda group: len(group[1]))
    lines = [_describe_call(call, ranks) for call, ranks in groups[:6]]
    sizes = {rank: call.size for call, ranks in groups for rank in ranks if call.size}
    if not (odd := _ranks_with_another_size(sizes, world_size)):
        if _TOO_SMALL in sizes.values():
            cause = cause._replace(headline=f"{cause.headline}, as the ranks' collectives did not match")
        return cause._replace(evidence=(*cause.evidence, *lines))
    hosts = hosts_of(odd)
    subject = f"{formatting.ranks(odd)} on {formatting.listing(hosts, 3)}"
    text = f"{subject} called a collective with a different tensor size from the other ranks"
    return Cause(
        "mismatch",
        headline=text,
        summary=text,
        ranks=tuple(odd),
        hosts=hosts,
        where=next(call.where for call, ranks in groups if odd[0] in ranks),
        hint=cause.hint,
        evidence=(*lines, f"Then {cause.headline}:", *cause.evidence),
    )


def _describe_call(call: _Call, ranks: list[int]) -> str:
    text = f"{formatting.ranks(ranks).capitalize()} {'was' if len(ranks) == 1 else 'were'}"
    if call.name:
        text += f" in {call.name}"
    text += f" at {call.where}"
    if call.size == _TOO_SMALL:
        return f"{text}, with a tensor {_TOO_SMALL}."
    return f"{text}, with a tensor of {call.size}." if call.size else f"{text}."


def _tensor_size(stack: Stack, failure: Failure | None) -> str:
    if failure is None:
        wait = wait_of(stack)
        return wait.size if wait else ""
    if failure.error and failure.error.size:
        return failure.error.size
    return _TOO_SMALL if failure.exited and "op.preamble.length <= op.nbytes" in failure.exited.tail else ""


def _ranks_with_another_size(sizes: dict[int, str], world_size: int) -> list[int]:
    """Return the ranks that do not have the most common size, or none if no size is the most common.

    A rank that gloo aborted is counted with the smallest size that is known.
    """
    known = sorted(set(sizes.values()) - {_TOO_SMALL}, key=_bytes)
    if len(known) < 2 and len(sizes) < world_size:
        return []
    by_size: dict[str, list[int]] = {}
    for rank, size in sizes.items():
        by_size.setdefault(known[0] if size == _TOO_SMALL and len(known) > 1 else size, []).append(rank)
    *others, majority = sorted(by_size.values(), key=len)
    if not others or len(others[-1]) == len(majority):
        return []
    return sorted(rank for ranks in others for rank in ranks)


def _bytes(size: str) -> int:
    found = re.fullmatch(r"(\d{1,19}) x (\w+)", size)
    return int(found[1]) * _BYTES_PER_ELEMENT.get(found[2], 1) if found else 0
