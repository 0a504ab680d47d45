"""How a run's files travel from the first pod to the user's machine.

While the pod runs, that machine asks for what is new. A pod that has ended can be asked nothing, and it may not write
to the cluster's API, so its last act is to print the run into its log. The kubelet keeps only about 10 MiB of a log,
so there the ranks' output is cut to its end.
"""

import base64
import contextlib
import glob
import json
import os
import re
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from muster.job.model import STDERR, STDOUT
from muster.protocol import codec, events
from muster.protocol.verdict import Verdict
from muster.runs import layout

SCREEN_FILES = {STDOUT: "pod.out", STDERR: "pod.err"}  # What the `muster` command has printed in the first pod.
MOST_IN_LOG = 3 << 20
_MOST_AT_ONCE = 16 << 20
_MOST_UNPACKED = 256 << 20
_OUTPUT = ("pod.*", "attempt-*/rank-*")
_LINE_MARK = "muster-run: "
_NAMES = re.compile(r"pod\.(out|err)|attempt-\d+/(order|rank-\d+\.std(out|err))|(events|history)\.jsonl|latest\.json")


class Piece(NamedTuple):
    """A part of one of the run's files."""

    name: str
    offset: int
    data: bytes


class Update(NamedTuple):
    """What a pod sends at one time."""

    pieces: list[Piece]
    is_whole: bool = True  # False if there is more, which the next request will bring.
    needs_workdir: bool = False


def size(folder: str) -> int:
    """Return the bytes of output in a run."""
    return sum(_sizes(folder, *_OUTPUT).values())


def read_new(folder: str, have: Mapping[str, int], *, is_running: bool) -> Update:
    """Return what the files hold past the offsets in `have`."""
    # Events and order files are measured first, so that all the output which they speak of is there too.
    lines, orders = _sizes(folder, "*.jsonl"), _sizes(folder, "attempt-*/order")
    pieces, room = [], _MOST_AT_ONCE
    for name, end in _sizes(folder, *_OUTPUT).items():
        start = have.get(name, 0)
        pieces.append(_piece(folder, name, start, min(end, start + room)))
        room -= len(pieces[-1].data)
    if room:
        pieces += [_piece(folder, name, have.get(name, 0), end) for name, end in orders.items()]
    for name, end in lines.items():
        piece = _piece(folder, name, have.get(name, 0), end)
        data = piece.data[: piece.data.rfind(b"\n") + 1]
        # With the verdict a reader stops asking, so that comes after everything else.
        is_early = name == layout.EVENTS and (is_running or not room)
        pieces.append(piece._replace(data=_before_last_verdict(data) if is_early else data))
    pieces.append(_piece(folder, layout.LATEST, 0, _MOST_AT_ONCE))
    return Update([piece for piece in pieces if piece.data], is_whole=room > 0)


def to_log_lines(folder: str) -> list[str]:
    """Return a run that has ended as lines of text."""
    sizes = _sizes(folder, *_OUTPUT)
    pieces, room = [], MOST_IN_LOG
    for position, (name, end) in enumerate(sorted(sizes.items(), key=lambda each: each[1])):
        pieces.append(_piece(folder, name, max(end - room // (len(sizes) - position), 0), end))
        room -= len(pieces[-1].data)
    cut = {os.path.dirname(piece.name) for piece in pieces if piece.offset}
    for name, end in _sizes(folder, "attempt-*/order", "*.jsonl", layout.LATEST).items():
        if not name.endswith("/order") or os.path.dirname(name) not in cut:
            pieces.append(_piece(folder, name, 0, end))
    text = base64.b64encode(pack(Update(pieces))).decode()
    return [_LINE_MARK + text[start : start + 8000] for start in range(0, len(text), 8000)]


def from_log(log: str) -> Update | None:
    """Return the run that `to_log_lines` put in a container's log, or None if the log does not hold all of it."""
    text = "".join(line.removeprefix(_LINE_MARK) for line in log.split("\n") if line.startswith(_LINE_MARK))
    try:
        return unpack(base64.b64decode(text))
    except ValueError:
        return None


def verdict_in_log(log: str) -> Verdict | None:
    """Return the verdict that every pod prints at its end, if the log has it."""
    found = (codec.from_log_line(line) for line in reversed(log.split("\n")))
    return next((each for each in found if isinstance(each, Verdict)), None)


def pack(update: Update) -> bytes:
    """Return an update as bytes: a line of JSON, and then the pieces' data, all compressed."""
    header = [[(each.name, each.offset, len(each.data)) for each in update.pieces], *update[1:]]
    return zlib.compress(b"".join([json.dumps(header).encode(), b"\n", *(each.data for each in update.pieces)]))


def unpack(packed: bytes) -> Update:
    """Reverse `pack`. Raise `ValueError` for anything else, and for a name that is not one of a run's files."""
    try:
        stream = zlib.decompressobj()
        header, _, data = stream.decompress(packed, _MOST_UNPACKED).partition(b"\n")
        listed, is_whole, needs_workdir = json.loads(header)
        pieces, start = [], 0
        for name, offset, length in listed:
            pieces.append(Piece(name, int(offset), data[start : start + length]))
            start += length
        if stream.eof and all(_NAMES.fullmatch(piece.name) for piece in pieces):
            return Update(pieces, is_whole, needs_workdir)
    except (zlib.error, TypeError):
        pass
    raise ValueError("not a run")


def _sizes(folder: str, *patterns: str) -> dict[str, int]:
    names = (name for pattern in patterns for name in sorted(glob.glob(pattern, root_dir=folder)))
    return {name: os.path.getsize(os.path.join(folder, name)) for name in names if _NAMES.fullmatch(name)}


def _piece(folder: str, name: str, start: int, end: int) -> Piece:
    with contextlib.suppress(FileNotFoundError), open(os.path.join(folder, name), "rb") as file:
        file.seek(start)
        return Piece(name, start, file.read(max(end - start, 0)))
    return Piece(name, start, b"")


def _before_last_verdict(data: bytes) -> bytes:
    """Cut lines of events at a verdict, unless another coordinator has opened the run since."""
    lines = data.splitlines(keepends=True)
    for position in reversed(range(len(lines))):
        with contextlib.suppress(codec.Malformed):
            event = getattr(codec.decode(lines[position]), "event", None)
            if isinstance(event, Verdict | events.RunOpened):
                return b"".join(lines[:position]) if isinstance(event, Verdict) else data
    return data
