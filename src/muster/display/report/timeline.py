"""Divides a run's time into starting, useful work, stalls, pauses in a debugger and repeated steps."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from muster.protocol import events
from muster.protocol.debugger import Paused, Resumed
from muster.protocol.verdict import FailedAttempt, Verdict
from muster.runs.metrics import Point

Kind = Literal["queued", "starting", "setup", "useful", "redone", "stalled", "paused", "stopping"]

_CAN_BE_PAUSED: tuple[Kind, ...] = ("starting", "setup", "useful", "redone", "stalled")
_LEAST_GAP = 0.1  # Each step in a debugger is a new pause. Those that are closer than this are shown as one.
_MILESTONES: dict[type, str] = {
    events.Arrived: "reaching the hosts",
    events.Checked: "preflight",
    events.StoreOpened: "choosing addresses, and a task's setup",
    events.Started: "preloading, and starting the ranks",
}


class Span(NamedTuple):
    """A stretch of a run's time that was spent in one way."""

    kind: Kind
    begin: float
    end: float
    attempt: int


class _Mark(NamedTuple):
    """The start of a span."""

    at: float
    kind: Kind
    attempt: int


def spans(entries: Sequence[events.Entry], history: Sequence[Point], began: float, ended: float) -> list[Span]:
    """Return spans that cover the run from `began` to `ended`, without overlap."""
    timeline = _Timeline(history, began)
    for entry in entries:
        timeline.add(entry)
    marks = sorted(timeline.marks, key=lambda mark: mark.at)
    for since, until in _paused_times(entries, ended):
        marks = _relabelled(marks, since, until, dict.fromkeys(_CAN_BE_PAUSED, "paused"))
    for failed, since, until in _lost_times(entries):
        # What seemed useful made no progress or, after the restart, was done again.
        restarted = next((mark.at for mark in marks if mark.attempt > failed), until)
        marks = _relabelled(marks, since, min(restarted, until), {"useful": "stalled"})
        marks = _relabelled(marks, since, until, {"useful": "redone"})
    ends = [mark.at for mark in marks[1:]] + [ended]
    found = (Span(mark.kind, mark.at, min(end, ended), mark.attempt) for mark, end in zip(marks, ends, strict=True))
    return [span for span in found if span.end > span.begin]


def _lost_times(entries: Sequence[events.Entry]) -> list[tuple[int, float, float]]:
    """Return each failed attempt, with the time that the verdict charges it: from its last progress until recovery."""
    since: dict[int, float] = {}
    costs: dict[int, float] = {}
    for at, _, event, _ in entries:
        if isinstance(event, FailedAttempt):
            since.setdefault(event.attempt, at - event.cost)  # Its first record is charged up to that moment.
            costs[event.attempt] = event.cost
        elif isinstance(event, Verdict):
            costs |= {each.attempt: each.cost for each in event.earlier}
    return [(attempt, at, at + costs[attempt]) for attempt, at in since.items()]


def _paused_times(entries: Sequence[events.Entry], ended: float) -> list[tuple[float, float]]:
    """Return the start and end of each time during which any rank was at a debugger's prompt."""
    paused: set[int] = set()
    edges: list[float] = []  # Starts and ends, in turn.
    for at, _, event, _ in entries:
        was_paused = bool(paused)
        match event:
            case Paused(rank):
                paused.add(rank)
            case Resumed(rank):
                paused.discard(rank)
            case events.NestedJob():
                paused = {each.rank for each in event.paused if event.live}
            case events.Planned() | Verdict():
                paused.clear()
        if paused and not was_paused and edges and at - edges[-1] < _LEAST_GAP:
            edges.pop()
        elif bool(paused) != was_paused:
            edges.append(at)
    return list(zip(edges[::2], [*edges[1::2], ended], strict=False))


def _relabelled(marks: list[_Mark], since: float, until: float, new_kinds: Mapping[Kind, Kind]) -> list[_Mark]:
    """Return the marks with the kinds between these two times replaced."""
    cuts = [mark._replace(at=at) for at in (since, until) for mark in [m for m in marks if m.at <= at][-1:]]
    return [
        mark._replace(kind=new_kinds.get(mark.kind, mark.kind)) if since <= mark.at < until else mark
        for mark in sorted([*marks, *cuts], key=lambda mark: mark.at)
    ]


class _Timeline:
    """Reads a run's entries in order, and marks each time at which the job changed what it was doing."""

    def __init__(self, history: Sequence[Point], began: float) -> None:
        self.marks = [_Mark(began, "queued", 0)]
        self._history, self._began = history, began
        self._attempt = 0
        self._highest_step: int | None = None  # Of all attempts so far.
        self._working: Kind = "starting"  # What the job goes back to after a stall.
        self._has_started = self._is_ending = False
        self._members: set[int | None] = set()  # The attempt's hosts, without the spares.

    def add(self, entry: events.Entry) -> None:
        """Take in the next entry."""
        at, host, event = entry.at, entry.host, entry.event
        match event:
            case events.RunOpened():
                self.marks.append(_Mark(at, "starting", self._attempt + 1))
            case events.Planned(attempt, hosts):
                self._attempt, self._has_started, self._is_ending = attempt, False, False
                self._members = {index if each.stream is None else each.stream for index, each in enumerate(hosts)}
                self._mark(at, "starting")
            case events.Started() if not self._has_started:
                self._on_started(at)
            case events.Stalled(seconds) if not self._is_ending:
                last = self.marks[-1].at
                self._mark(max(at - seconds, last if last <= at else self._began), "stalled")
            case events.StallEnded() if not self._is_ending:
                self._mark(at, self._working)
            case events.HostLost(fell_silent=fell_silent) if host in self._members:
                if fell_silent and not self._is_ending and self.marks[-1].kind == "useful":
                    self._mark(max(self._last_step_before(at), self.marks[-1].at), "stalled")
                self._on_failure(at)
            case events.Exited() if event.status:
                self._on_failure(at)
            case events.Raised(final=True):
                self._on_failure(at)
            case Verdict():
                self._mark(at, "queued")

    def _mark(self, at: float, kind: Kind) -> None:
        self.marks.append(_Mark(at, kind, self._attempt))

    def _on_started(self, at: float) -> None:
        """Mark where the attempt's useful work begins: at its first progress, and after any repeated steps.

        An attempt that never reports progress counts as useful from the start of its ranks.
        """
        self._has_started = True
        self._working = "useful" if self._attempt else "setup"
        points = [point for point in self._history if point.attempt == self._attempt and point.at >= at - 0.01]
        # Counted steps begin at 0 in every attempt, and so do not show where it resumed.
        steps = [(point.step_at, point.step) for point in points if point.step is not None and not point.is_counted]
        begins = next((point.at for point in points if point.moved), at)
        if self._highest_step is not None and steps and steps[0][1] < self._highest_step:
            self._mark(begins, "redone")
            begins = _time_of_step(steps, self._highest_step) or points[-1].at
        self._mark(begins, self._working)
        if steps:
            self._highest_step = max(self._highest_step or 0, *(step for _, step in steps))

    def _last_step_before(self, at: float) -> float:
        """Return when the attempt's last step was first seen, or `at` if it has no steps."""
        points = [each for each in self._history if each.attempt == self._attempt and each.at <= at]
        last = points[-1].step if points else None
        return next((point.step_at for point in points if last is not None and point.step == last), at)

    def _on_failure(self, at: float) -> None:
        if not self._is_ending:
            self._is_ending = True
            self.marks = [mark for mark in self.marks if mark.at <= at]
            self._mark(at, "stopping")


def _time_of_step(steps: list[tuple[float, int]], wanted: int) -> float | None:
    """Return when a step was reached, between the two samples on either side of it."""
    for (before_at, before), (after_at, after) in itertools.pairwise(steps):
        if before < wanted <= after:
            return before_at + (after_at - before_at) * (wanted - before) / (after - before)
    return None


def start_up(entries: Sequence[events.Entry], history: Sequence[Point]) -> list[tuple[str, float]]:
    """Return the phases before the first step, each with its seconds. A phase ends when the last host finishes it."""
    reached: dict[str, float] = {}
    attempt = 0
    for at, _, event, _ in entries:
        if isinstance(event, events.Planned):
            if attempt:
                break
            attempt = event.attempt
        elif type(event) in _MILESTONES and (attempt or not isinstance(event, events.Started | events.StoreOpened)):
            name = _MILESTONES[type(event)]
            if attempt or _MILESTONES[events.StoreOpened] not in reached:
                reached[name] = at
        if isinstance(event, events.Planned) and not attempt:
            reached[_MILESTONES[events.StoreOpened]] = at  # A task's setup begins.
    if moved := next((point.at for point in history if point.moved and point.attempt == attempt), None):
        reached["the script, until its first collective or step"] = moved
    parts, before = [], entries[0].at if entries else 0.0
    for name, at in reached.items():
        parts.append((name, max(at - before, 0)))
        before = max(at, before)
    return parts
