"""Chooses the part of a run's logs that fits in the report: the start and the end of each log."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from muster import formatting
from muster.protocol.verdict import Verdict
from muster.runs import layout
from muster.runs.reader import Run

MOST_BYTES = 4 << 20
MOST_LINES = 30_000
_MOST_BYTES_PER_LOG = 256 << 10
_LEAST_BYTES_PER_LOG = 4 << 10


class Excerpt(NamedTuple):
    """The lines that are shown of one log."""

    attempt: int
    rank: int
    stream: int
    lines: list[str]


class _Log(NamedTuple):
    """One stream of one rank, on disk."""

    attempt: int
    rank: int
    stream: int
    path: str


def excerpts(run: Run, verdict: Verdict) -> tuple[list[Excerpt], int]:
    """Return the excerpts, and the number of logs that did not fit.

    The culprits' logs get room first, then rank 0's.
    """
    causes = {each.attempt: each.cause for each in verdict.earlier} | {verdict.attempts: verdict.cause}
    culprits = {(attempt, rank) for attempt, cause in causes.items() if cause for rank in cause.ranks[:4]}
    logs = sorted(
        _logs(run), key=lambda log: ((log.attempt, log.rank) not in culprits, log.rank > 0, -log.attempt, log.rank)
    )
    found, room, lines_left = [], MOST_BYTES, MOST_LINES
    for index, (attempt, rank, stream, path) in enumerate(logs):
        if room <= 0 or lines_left <= 0:
            break
        shares = 8 if rank == 0 or (attempt, rank) in culprits else len(logs) - index
        size = min(max(room // shares, _LEAST_BYTES_PER_LOG), _MOST_BYTES_PER_LOG)
        lines = _start_and_end(path, size, max(lines_left // shares, 20))
        room, lines_left = room - sum(map(len, lines)), lines_left - len(lines)
        found.append(Excerpt(attempt, rank, stream, lines))
    return sorted(found), len(logs) - len(found)


def _logs(run: Run) -> Iterator[_Log]:
    for part in (run, *run.followers()):
        for attempt, rank, stream in part.logs():
            yield _Log(attempt, rank, stream, os.path.join(part.folder, layout.log_file(attempt, rank, stream)))


def _start_and_end(path: str, size: int, most_lines: int) -> list[str]:
    """Return the first and last lines of a log, in about `size` bytes.

    A line that would be cut in two is dropped, because half of a secret would not be recognized and redacted.
    """
    with open(path, "rb") as log:
        total = os.fstat(log.fileno()).st_size
        if total <= size:
            head, tail = log.read(size), b""
        else:
            head = log.read(size // 4)
            head = head[: max(head.rfind(b"\n"), head.rfind(b"\r"), 0)]
            log.seek(total - 3 * size // 4)
            tail = b"".join(re.split(rb"[\r\n]", log.read(size), maxsplit=1)[1:])
    first, last = _lines(head), _lines(tail)
    if total <= size and len(first) <= most_lines:
        return first
    gap = f"[... the middle of this log of {total:,} bytes is left out ...]"
    return [*first[: most_lines // 4], gap, *(last if total > size else first)[-3 * most_lines // 4 :]]


def _lines(data: bytes) -> list[str]:
    """Split output into lines, keeping only the last state of a progress bar."""
    text = re.sub(r"\x1b\[[\d;?]*[A-Za-z]", "", data.decode(errors="replace")).removesuffix("\n")
    return [formatting.printable(line.rstrip("\r").rpartition("\r")[2]) for line in text.split("\n")] if text else []
