"""Where a run's time went."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from muster.protocol import events
from muster.protocol.verdict import Verdict
from muster.runs.metrics import Point

Kind = Literal["queued", "starting", "setup", "useful", "redone", "stalled", "stopping"]

_MILESTONES: dict[type, str] = {
    events.Arrived: "reaching the hosts",
    events.Checked: "preflight",
    events.StoreOpened: "choosing addresses, and a task's setup",
    events.Started: "preloading, and starting the ranks",
}


class Span(NamedTuple):
    kind: Kind
    begin: float
    end: float
    attempt: int


def spans(entries: Sequence[events.Entry], history: Sequence[Point], began: float, ended: float) -> list[Span]:
    """They cover the run without overlap. An attempt that reports no steps and makes no collective call is useful
    from the start of its ranks, since nothing says otherwise."""
    marks: list[tuple[float, Kind, int]] = [(began, "queued", 0)]
    attempt, working, reached = 0, began, None
    kind: Kind = "starting"
    has_started = is_ending = False
    members: set[int | None] = set()
    for at, host, event in entries:
        match event:
            case events.RunOpened():
                marks.append((at, "starting", attempt + 1))
            case events.Planned():
                attempt, has_started, is_ending = event.attempt, False, False
                members = {place if each.stream is None else each.stream for place, each in enumerate(event.hosts)}
                marks.append((at, "starting", attempt))
            case events.Started() if not has_started:
                has_started = True
                own = [point for point in history if point.attempt == attempt and point.at >= at - 0.01]
                working = next((point.at for point in own if point.moved), at)
                kind = "useful" if attempt else "setup"
                steps = [point for point in own if point.step is not None]
                if reached is not None and steps and (steps[0].step or 0) < reached:
                    marks.append((working, "redone", attempt))
                    working = next((point.at for point in steps if (point.step or 0) >= reached), own[-1].at)
                marks.append((working, kind, attempt))
                reached = max([reached or 0, *(point.step or 0 for point in steps)]) if steps else reached
            case events.Stalled(seconds) if not is_ending:
                marks.append((max(at - seconds, marks[-1][0] if marks[-1][0] <= at else began), "stalled", attempt))
            case events.StallEnded() if not is_ending:
                marks.append((at, kind, attempt))
            case events.HostLost() if host not in members:  # a spare
                pass
            case events.Raised(final=True) | events.HostLost() | events.Exited() if not is_ending:
                if not isinstance(event, events.Exited) or event.status:
                    is_ending = True
                    marks = [mark for mark in marks if mark[0] <= at] + [(at, "stopping", attempt)]
            case Verdict():
                marks.append((at, "queued", attempt))
    marks.sort(key=lambda mark: mark[0])
    ends = [at for at, _, _ in marks[1:]] + [ended]
    found = (Span(kind, at, min(end, ended), number) for (at, kind, number), end in zip(marks, ends, strict=True))
    return [span for span in found if span.end > span.begin]


def start_up(entries: Sequence[events.Entry], history: Sequence[Point]) -> list[tuple[str, float]]:
    """The parts of the time to the first step. Each ends when the last host has got that far."""
    reached: dict[str, float] = {}
    attempt = 0
    for at, _, event in entries:
        if isinstance(event, events.Planned):
            if attempt:
                break
            attempt = event.attempt
        elif type(event) in _MILESTONES and (attempt or not isinstance(event, events.Started | events.StoreOpened)):
            name = _MILESTONES[type(event)]
            if attempt or _MILESTONES[events.StoreOpened] not in reached:
                reached[name] = at
        if isinstance(event, events.Planned) and not attempt:
            reached[_MILESTONES[events.StoreOpened]] = at  # a setup begins
    if moved := next((point.at for point in history if point.moved and point.attempt == attempt), None):
        reached["the script, until its first collective or step"] = moved
    parts, before = [], entries[0].at if entries else 0.0
    for name, at in reached.items():
        parts.append((name, max(at - before, 0)))
        before = max(at, before)
    return parts
