"""A run's measurements: the latest for every rank, and a history for the job. The field names are stored on disk."""

import contextlib
import json
import os
from collections.abc import Iterator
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


def read_history(folder: str) -> Iterator[Point]:
    """Yield a run's points in order, skipping lines that cannot be read."""
    with contextlib.suppress(OSError), open(os.path.join(folder, layout.HISTORY), "rb") as file:
        for line in file:
            with contextlib.suppress(ValueError):
                yield codec.build(Point, json.loads(line))
