"""Finds the rank that is at fault when gloo or NCCL reports collectives that do not match.

The rank that notices a mismatch need not be the one that differs. So the ranks are grouped by their call, their line
and their tensor's size, and those outside the largest group are blamed.
"""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from muster import formatting
from muster.diagnosis import tracebacks
from muster.diagnosis.failures import Failure
from muster.diagnosis.hangs.wait_graph import call_of, wait_of
from muster.protocol.stacks import Stack
from muster.protocol.verdict import Cause

_TOO_SMALL = "too small for what another rank sent"  # gloo aborts such a rank, so its size is never reported.
_BYTES_PER_ELEMENT = {"double": 8, "long": 8, "float": 4, "int": 4, "half": 2, "bfloat16": 2, "short": 2}


class _Call(NamedTuple):
    """The collective that a rank was in."""

    name: str | None
    where: str
    size: str  # As in "4 x float". It is empty if it is not known.


def explain(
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
    lines = [_describe(call, ranks) for call, ranks in groups[:6]]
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


def _describe(call: _Call, ranks: list[int]) -> str:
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
