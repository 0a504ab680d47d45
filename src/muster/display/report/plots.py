"""Draws line plots as SVG, which takes its colours from the page."""

import html
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from muster import formatting

_WIDTH, _HEIGHT, _RIGHT, _TOP, _BOTTOM = 440, 190, 28, 10, 24
_CHARACTER_WIDTH = 7  # Of the labels' font, rounded up.
_MOST_TICKS = 5
_TIME_TICKS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, *(3600 * hours for hours in (1, 2, 3, 6, 12, 24)))


class Line(NamedTuple):
    """One line of a plot. `style` is its CSS class."""

    points: Sequence[tuple[float, float]]
    style: str = "first"


class Axis(NamedTuple):
    """The range of an axis, and the label of each tick."""

    low: float
    high: float
    ticks: dict[float, str]

    def share(self, value: float) -> float:
        """Return how far along the axis a value lies, from 0 to 1."""
        return min(max((value / 2 - self.low / 2) / (self.high / 2 - self.low / 2), 0), 1)  # Halves cannot overflow.


def time_axis(seconds: float) -> Axis:
    """Return an axis from the start of the run to its end."""
    least = seconds / _MOST_TICKS
    gap: float = next((gap for gap in _TIME_TICKS if gap >= least >= 0.5), 0)
    gap = gap or (86400 * _round_gap(least / 86400) if least > 1 else max(_round_gap(least), 0.1))
    return Axis(0, seconds, {at: formatting.duration(at) for at in _multiples(gap, 0, seconds)})


def step_axis(first: int, last: int) -> Axis:
    """Return an axis over these steps. It starts at 0, unless the run resumed far from there."""
    low, high = 0 if 0 <= first <= last / 4 else first, max(last, first + 1)
    gap = max(_round_gap((high - low) / (_MOST_TICKS - 1)), 1)
    return Axis(low, high, {step: f"{step:,.0f}" for step in _multiples(gap, low, high)})


def value_axis(values: Sequence[float], *, from_zero: bool, unit: str = "") -> Axis:
    """Return an axis that holds the values, and ends at round numbers. One constant value is shown beside 0."""
    low, high = min(values), max(values)
    if from_zero or math.isclose(low, high, rel_tol=1e-9):
        low, high = min(low, 0), max(high, 0)
    if high - low < 1e-300:
        high = low + 1
    gap = _round_gap(high / (_MOST_TICKS - 1) - low / (_MOST_TICKS - 1))
    if max(-low, high) < 1e300:
        low, high = math.floor(low / gap) * gap, math.ceil(high / gap) * gap
    digits = max(math.floor(math.log10(max(-low, high))) - math.floor(math.log10(gap)) + 1, 4)
    return Axis(low, high, {value: f"{value:.{digits}g}{unit}" for value in _multiples(gap, low, high)})


def _round_gap(least: float) -> float:
    """Return the first of 1, 2, 5, 10, 20 and so on, at any power of ten, that is not below `least`."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least * (1 - 1e-9))


def _multiples(gap: float, low: float, high: float) -> list[float]:
    return [index * gap for index in range(math.ceil(low / gap - 1e-6), math.floor(high / gap + 1e-6) + 1)]


def plot(title: str, lines: Sequence[Line], across: Axis, up: Callable[[Sequence[float]], Axis]) -> str:
    """Return a figure, or "" if it has no point. `up` makes the y axis. A value that is not finite is a red mark."""
    if not (points := [point for line in lines for point in line.points]):
        return ""
    y_axis = up([value for _, value in points if math.isfinite(value)] or [0])
    left = 10 + _CHARACTER_WIDTH * max([5, *map(len, y_axis.ticks.values())])

    def x(at: float) -> str:
        return f"{left + (_WIDTH - left - _RIGHT) * across.share(at):.1f}"

    def y(value: float) -> str:
        return f"{_HEIGHT - _BOTTOM - (_HEIGHT - _TOP - _BOTTOM) * y_axis.share(value):.1f}"

    parts = []
    for value, label in y_axis.ticks.items():
        parts.append(f'<path class="grid" d="M{left} {y(value)}H{_WIDTH - _RIGHT}"/>')
        parts.append(f'<text x="{left - 6}" y="{y(value)}" dy="4" text-anchor="end">{label}</text>')
    for at, label in across.ticks.items():
        anchor = "end" if float(x(at)) + _CHARACTER_WIDTH * len(label) / 2 > _WIDTH else "middle"
        parts.append(f'<text x="{x(at)}" y="{_HEIGHT - 6}" text-anchor="{anchor}">{label}</text>')
    for line in lines:
        # The first point is drawn twice, so that a line of one point shows as a dot.
        places = [f"{x(at)},{y(value)}" for at, value in line.points if math.isfinite(value)]
        parts.append(f'<polyline class="{line.style}" points="{" ".join(places[:1] + places)}"/>')
    if marks := "".join(f"M{x(at)} {_TOP}v8" for at, value in points if not math.isfinite(value)):
        parts.append(f'<path class="not-finite" d="{marks}"/>')
        title += " (not finite at the red marks)"
    caption = html.escape(title)
    svg = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{caption}">{"".join(parts)}</svg>'
    return f"<figure><figcaption>{caption}</figcaption>{svg}</figure>"
