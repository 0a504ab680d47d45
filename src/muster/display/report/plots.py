"""Draws line plots as SVG, which takes its colours from the page."""

import html
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from muster import formatting

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 440, 190, 64, 24, 10, 24


class Line(NamedTuple):
    """One line of a plot. `style` is its CSS class."""

    points: Sequence[tuple[float, float]]  # Each is the seconds into the run, and the value.
    style: str = "first"


def plot(title: str, lines: Sequence[Line], seconds: float, label: Callable[[float], str], *, from_zero: bool) -> str:
    """Return a figure whose x axis spans `seconds`, or "" if it has no finite value. `label` formats the y axis."""
    values = [value for line in lines for _, value in line.points if math.isfinite(value)]
    if not values:
        return ""
    low, high = min([*values, 0] if from_zero else values), max(values)
    if high <= low:  # All values are equal, and the axis still needs a range.
        low, high = low if from_zero else low - 0.5, high + max(0.5, abs(high) / 100)

    def x(at: float) -> str:
        return f"{_LEFT + (_WIDTH - _LEFT - _RIGHT) * min(max(at / max(seconds, 1e-3), 0), 1):.1f}"

    def y(value: float) -> str:
        return f"{_TOP + (_HEIGHT - _TOP - _BOTTOM) * (high - value) / (high - low):.1f}"

    parts = []
    for value in (low, (low + high) / 2, high):
        parts.append(f'<path class="grid" d="M{_LEFT} {y(value)}H{_WIDTH - _RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(value)}" dy="4" text-anchor="end">{label(value)}</text>')
    for at in (0, seconds / 2, seconds):
        parts.append(f'<text x="{x(at)}" y="{_HEIGHT - 6}" text-anchor="middle">{formatting.duration(at)}</text>')
    for line in lines:
        # The first point is drawn twice, so that a line of one point shows as a dot.
        places = [f"{x(at)},{y(value)}" for at, value in line.points if math.isfinite(value)]
        parts.append(f'<polyline class="{line.style}" points="{" ".join(places[:1] + places)}"/>')
    if not_finite := sum(not math.isfinite(value) for line in lines for _, value in line.points):
        title += f" ({formatting.count(not_finite, 'value')} not finite)"
    caption = html.escape(title)
    svg = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{caption}">{"".join(parts)}</svg>'
    return f"<figure><figcaption>{caption}</figcaption>{svg}</figure>"
