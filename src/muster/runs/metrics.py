"""A run's measurements: the latest for every rank, and a history for the job. The field names are stored on disk."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from muster.protocol import codec
from muster.protocol.events import RankUsage
from muster.runs import layout


class Point(NamedTuple):
    """The job's measurements at one time."""

    at: float
    attempt: int
    moved: bool = False  # The attempt has made a collective call, or reported progress.
    step: int | None = None
    rate: float | None = None  # In steps a second.
    metrics: dict[str, str] = {}  # noqa: RUF012
    memory: int = 0  # The resident bytes of the largest rank.
    shared: int = 0  # The part of that which is shared with other processes.
    total: int | None = None  # The step at which training will end.
    is_counted: bool = False  # `step` only counts the optimizer's steps, and so starts from 0 in every attempt.
    step_age: float = 0.0  # The seconds since `step` was first seen.

    @property
    def step_at(self) -> float:
        return self.at - self.step_age


class Reading(NamedTuple):
    """One rank's latest measurements."""

    gauge: RankUsage  # The CPU, memory and GPU that it uses.
    step: int | None = None
    rate: float | None = None
    waiting: bool = False
    busy: bool = False
    # Its own last metrics, once it has exited.
    metrics: dict[str, str] = {}  # noqa: RUF012


class Latest(NamedTuple):
    """The contents of `latest.json`, which `muster top` shows."""

    job: Point
    ranks: tuple[Reading, ...] = ()


def encode(record: Point | Latest) -> bytes:
    """Return a record as one line of JSON."""
    return json.dumps(codec.plain(record), separators=(",", ":")).encode()


def read_latest(folder: str) -> Latest | None:
    """Return a run's latest measurements, or None if it has none that can be read."""
    with contextlib.suppress(OSError, ValueError), open(os.path.join(folder, layout.LATEST), "rb") as file:
        latest: Latest = codec.build(Latest, json.load(file))
        return latest
    return None


def step_changes(history: Iterable[Point]) -> Iterator[list[Point]]:
    """Yield the first point of each step, in a list for each stretch over which the steps can be subtracted.

    A stretch ends with its attempt, at a step that goes back, and where reported steps replace counted ones.
    """
    stretch: list[Point] = []
    for point in history:
        if point.step is None:
            continue
        last = stretch[-1] if stretch else point
        if (point.attempt, point.is_counted) != (last.attempt, last.is_counted) or point.step < (last.step or 0):
            yield stretch
            stretch = []
        if not stretch or point.step != last.step:
            stretch.append(point)
    if stretch:
        yield stretch


def read_history(folder: str) -> Iterator[Point]:
    """Yield a run's points in order, skipping lines that cannot be read."""
    with contextlib.suppress(OSError), open(os.path.join(folder, layout.HISTORY), "rb") as file:
        for line in file:
            with contextlib.suppress(ValueError):
                yield codec.build(Point, json.loads(line))
