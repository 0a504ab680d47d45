"""The part of a run's logs that fits in a page: the start and the end of each, with the culprits' first."""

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
_MOST_OF_ONE = 256 << 10
_LEAST_OF_ONE = 4 << 10


class Excerpt(NamedTuple):
    attempt: int
    rank: int
    stream: int
    lines: list[str]


def excerpts(run: Run, verdict: Verdict) -> tuple[list[Excerpt], int]:
    """With the number of logs that found no room."""
    causes = {each.attempt: each.cause for each in verdict.earlier} | {verdict.attempts: verdict.cause}
    culprits = {(attempt, rank) for attempt, cause in causes.items() if cause for rank in cause.ranks[:4]}
    logs = sorted(_logs(run), key=lambda log: (log[:2] not in culprits, log[1] > 0, -log[0], log[1]))
    found, room, lines_left = [], MOST_BYTES, MOST_LINES
    for index, (attempt, rank, stream, path) in enumerate(logs):
        if room <= 0 or lines_left <= 0:
            break
        sharers = 8 if rank == 0 or (attempt, rank) in culprits else len(logs) - index
        size = min(max(room // sharers, _LEAST_OF_ONE), _MOST_OF_ONE)
        lines = _ends(path, size, max(lines_left // sharers, 20))
        room, lines_left = room - sum(map(len, lines)), lines_left - len(lines)
        found.append(Excerpt(attempt, rank, stream, lines))
    return sorted(found), len(logs) - len(found)


def _logs(run: Run) -> Iterator[tuple[int, int, int, str]]:
    for part in (run, *run.followers()):
        for attempt, rank, stream in part.logs():
            yield attempt, rank, stream, os.path.join(part.folder, layout.log_file(attempt, rank, stream))


def _ends(path: str, size: int, most_lines: int) -> list[str]:
    """A line that is cut in two is dropped, since half of a secret would not be known for one."""
    with open(path, "rb") as log:
        whole = os.fstat(log.fileno()).st_size
        if whole <= size:
            head, tail = log.read(size), b""
        else:
            head = log.read(size // 4)
            head = head[: max(head.rfind(b"\n"), head.rfind(b"\r"), 0)]
            log.seek(whole - 3 * size // 4)
            tail = b"".join(re.split(rb"[\r\n]", log.read(size), maxsplit=1)[1:])
    first, last = _lines(head), _lines(tail)
    if whole <= size and len(first) <= most_lines:
        return first
    gap = f"[... the middle of this log of {whole:,} bytes is left out ...]"
    return [*first[: most_lines // 4], gap, *(last if whole > size else first)[-3 * most_lines // 4 :]]


def _lines(data: bytes) -> list[str]:
    """Of a progress bar, only its last drawing."""
    text = re.sub(r"\x1b\[[\d;?]*[A-Za-z]", "", data.decode(errors="replace")).removesuffix("\n")
    return [formatting.printable(line.rstrip("\r").rpartition("\r")[2]) for line in text.split("\n")] if text else []
