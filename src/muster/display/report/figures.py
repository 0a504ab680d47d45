"""Turns a run's history into the report's plots of metrics, speed and memory, by time and by step."""

import functools
import itertools
from collections.abc import Callable, Sequence

from muster.display.report import plots
from muster.display.report.plots import Axis, Line
from muster.runs.metrics import Point, step_changes

_MOST_METRICS = 8
# Steps are sampled, so a rate over less than this would be mostly noise. One over more would blur a sudden change.
_RATE_SECONDS, _RATE_STEPS = 1.9, 8

Position = Callable[[Point], float | None]


def by_time(history: Sequence[Point], began: float, seconds: float, clean: Callable[[str], str]) -> str:
    """Return the figures over the run's time. `clean` makes a metric's name fit to be shown."""
    return _figures(history, lambda point: point.at - began, plots.time_axis(seconds), clean)


def by_step(history: Sequence[Point], clean: Callable[[str], str]) -> str:
    """Return the figures over the steps, or "" if the run has none."""
    steps = [point.step for point in history if point.step is not None]
    return _figures(history, lambda point: point.step, plots.step_axis(min(steps), max(steps)), clean) if steps else ""


def _figures(history: Sequence[Point], position: Position, across: Axis, clean: Callable[[str], str]) -> str:
    attempts = [list(points) for _, points in itertools.groupby(history, key=lambda point: point.attempt)]

    def lines(value: Callable[[Point], float | None], style: str = "first") -> list[Line]:
        """Return a line for each attempt."""
        pairs = (((position(point), value(point)) for point in points) for points in attempts)
        return [Line([(x, y) for x, y in each if x is not None and y is not None], style) for each in pairs]

    def figure(title: str, found: list[Line], *, from_zero: bool, unit: str = "") -> str:
        return plots.plot(title, found, across, functools.partial(plots.value_axis, from_zero=from_zero, unit=unit))

    names = dict.fromkeys(
        name for point in history for name, text in point.metrics.items() if _number(text) is not None
    )
    figures = [
        figure(clean(name), lines(functools.partial(_metric, name)), from_zero=False)
        for name in sorted(names, key=lambda name: "loss" not in name.lower())[:_MOST_METRICS]
    ]
    rates = [[(position(point) or 0, rate) for point, rate in step_rates(each)] for each in step_changes(history)]
    figures.append(figure("steps a second", list(map(Line, rates)), from_zero=True))
    scale, unit = (2**30, " GiB") if any(point.memory >= 2**30 for point in history) else (2**20, " MiB")
    memory = lines(lambda point: point.memory / scale or None) + lines(
        lambda point: point.shared / scale or None, "second"
    )
    figures.append(figure("memory of the largest rank, and its shared part", memory, from_zero=True, unit=unit))
    return "".join(figures)


def step_rates(changes: Sequence[Point]) -> list[tuple[Point, float]]:
    """Divide a stretch of rising steps into short parts, and return both ends of each with its steps a second."""
    found: list[tuple[Point, float]] = []
    start = changes[0]
    for point in changes[1:]:
        steps, seconds = (point.step or 0) - (start.step or 0), point.step_at - start.step_at
        is_enough = seconds >= _RATE_SECONDS and (steps >= _RATE_STEPS or seconds >= _RATE_STEPS * _RATE_SECONDS)
        if is_enough or (point is changes[-1] and seconds > 0 and not found):
            found += [(start, steps / seconds), (point, steps / seconds)]
            start = point
    return found


def _metric(name: str, point: Point) -> float | None:
    return _number(point.metrics.get(name, ""))


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None
