"""Sums up the ranks' profiles: the time in each activity, and the busiest lines. Similar ranks share one summary."""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from muster import formatting
from muster.diagnosis import tracebacks
from muster.protocol.profiles import Activity, RankProfile
from muster.protocol.stacks import Frame

_LABELS: dict[Activity, str] = {
    "data": "waiting for data",
    "collectives": "waiting in collectives",
    "device": "waiting for the device",
    "saving": "saving",
    "evaluating": "evaluating",
    "compiling": "compiling",
    "other": "running other code",
}
_SIMILAR = 0.2  # Ranks are grouped unless their shares of an activity, or of a function, differ by more than this.
_MOST_LINES, _MOST_GROUPS = 6, 8
_LEAST_SHARE = 0.01


class Line(NamedTuple):
    """The innermost line of the user's code in a stack, and the library function in which the time went, if any."""

    frame: Frame
    inside: str


class Group(NamedTuple):
    """Ranks that spend their time alike, with their mean shares of it."""

    ranks: list[int]
    samples: int
    activities: dict[Activity, float]
    lines: list[tuple[Line, float]]  # The busiest comes first.


def summarize(profiles: Iterable[RankProfile]) -> list[Group]:
    """Group the ranks that answered. The smallest group comes first, and of equal ones that which waits least."""
    members: list[tuple[dict[object, float], list[RankProfile]]] = []
    for profile in sorted(profiles, key=lambda each: each.rank):
        if not _seconds(profile):
            continue
        shares = _signature(_group([profile]))
        similar = next((group for first, group in members if _distance(first, shares) <= _SIMILAR), None)
        if similar is None:
            members.append((shares, [profile]))
        else:
            similar.append(profile)
    groups = [_group(group) for _, group in members]
    return sorted(
        groups, key=lambda each: (len(each.ranks), each.activities["collectives"] + each.activities["device"])
    )


def _seconds(profile: RankProfile) -> float:
    return sum(stack.seconds for stack in profile.stacks)


def _group(profiles: list[RankProfile]) -> Group:
    activities = dict.fromkeys(_LABELS, 0.0)
    insides: dict[Frame, dict[str, float]] = collections.defaultdict(lambda: collections.defaultdict(float))
    for profile in profiles:
        total = _seconds(profile) * len(profiles)
        for stack in profile.stacks:
            activities[stack.activity] += stack.seconds / total
            if line := _line_of(tuple(profile.frames[index] for index in stack.frames)):
                insides[line.frame][line.inside] += stack.seconds / total
    lines = [(Line(frame, max(found, key=found.__getitem__)), sum(found.values())) for frame, found in insides.items()]
    lines.sort(key=lambda each: -each[1])
    return Group([each.rank for each in profiles], sum(each.samples for each in profiles), activities, lines)


def _line_of(frames: tuple[Frame, ...]) -> Line | None:
    """Return the line to which a stack's time is charged.

    In a Trainer script that would always be `trainer.train()`, so below a trainer's loop it is a line of the library.
    """
    own = tracebacks.user_frame(frames)
    if own is None:
        return None
    below = frames[len(frames) - frames[::-1].index(own) :]
    if any(each.function in ("_inner_training_loop", "_run_stage") for each in below):
        outside_torch = [each for each in below if "-packages/" in each.file and "/torch/" not in each.file]
        own = outside_torch[-1] if outside_torch else own
    return Line(own, "" if frames[-1] == own else frames[-1].function)


def _signature(group: Group) -> dict[object, float]:
    """Return the shares by which ranks are compared: those of each activity, and of each function."""
    shares: dict[object, float] = collections.defaultdict(float)
    for activity, share in group.activities.items():
        shares[activity] = share
    for line, share in group.lines:
        shares[line.frame.file, line.frame.function] += share
    return shares


def _distance(one: dict[object, float], other: dict[object, float]) -> float:
    return max(abs(one.get(key, 0) - other.get(key, 0)) for key in one.keys() | other.keys())


def _busiest(group: Group) -> list[tuple[Line, float]]:
    return [(line, share) for line, share in group.lines[:_MOST_LINES] if share >= _LEAST_SHARE]


def as_text(groups: list[Group], folder: str, hosts_of: Callable[[Sequence[int]], tuple[str, ...]]) -> list[str]:
    """Return a block of text for each group."""
    blocks = []
    for group in groups[:_MOST_GROUPS]:
        lines = [f"{formatting.ranks(group.ranks)} on {formatting.listing(hosts_of(group.ranks), 3)}:"]
        for activity, share in sorted(group.activities.items(), key=lambda each: -each[1]):
            if share >= _LEAST_SHARE:
                lines.append(f"  {share:4.0%}  {_LABELS[activity]}")
        lines.append("  busiest lines:")
        for (frame, inside), share in _busiest(group):
            heading = f"{tracebacks.location(frame, folder)} in {frame.function}"
            lines.append(
                f"  {share:4.0%}  {heading}, mostly inside {inside}" if inside else f"  {share:4.0%}  {heading}"
            )
            if frame.source:
                lines.append(f"            {formatting.shorten(frame.source, 100)}")
        blocks.append("\n".join(lines))
    if rest := sorted(rank for group in groups[_MOST_GROUPS:] for rank in group.ranks):
        blocks.append(f"Not shown: {formatting.ranks(rest)}. --json has every group.")
    return blocks


def as_json(group: Group, hosts_of: Callable[[Sequence[int]], tuple[str, ...]]) -> dict[str, object]:
    """Return a group as `muster profile --json` prints it."""
    return {
        "ranks": group.ranks,
        "hosts": hosts_of(group.ranks),
        "samples": group.samples,
        "activities": {activity: round(share, 3) for activity, share in group.activities.items()},
        "lines": [
            {**line.frame._asdict(), "inside": line.inside or None, "share": round(share, 3)}
            for line, share in _busiest(group)
        ],
    }
