"""A run's measurements: the latest of every rank, and a history of the job's."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import NamedTuple

from muster.protocol import codec
from muster.protocol.events import RankUsage
from muster.runs import layout


class Point(NamedTuple):
    at: float
    attempt: int
    moved: bool = False  # the attempt has made a collective call, or reported progress
    step: int | None = None
    rate: float | None = None  # steps a second
    metrics: dict[str, str] = {}  # noqa: RUF012
    memory: int = 0  # of the largest rank
    shared: int = 0


class Reading(NamedTuple):
    gauge: RankUsage
    step: int | None = None
    rate: float | None = None
    waiting: bool = False
    busy: bool = False


class Latest(NamedTuple):
    job: Point
    ranks: tuple[Reading, ...] = ()


def encode(record: Point | Latest) -> bytes:
    return json.dumps(codec.plain(record), separators=(",", ":")).encode()


def read_latest(folder: str) -> Latest | None:
    with contextlib.suppress(OSError, ValueError), open(os.path.join(folder, layout.LATEST), "rb") as file:
        latest: Latest = codec.build(Latest, json.load(file))
        return latest
    return None


def read_history(folder: str) -> Iterator[Point]:
    with contextlib.suppress(OSError), open(os.path.join(folder, layout.HISTORY), "rb") as file:
        for line in file:
            with contextlib.suppress(ValueError):
                yield codec.build(Point, json.loads(line))
