"""Finding a run and reading it back."""

import contextlib
import glob
import json
import os
import re
import socket
import time
from collections.abc import Callable, Iterator
from typing import BinaryIO

from muster import words
from muster.agent import codec, events, network
from muster.agent.wire import CHUNK
from muster.errors import MusterError, UsageError
from muster.job.model import STDERR, STDOUT
from muster.runs import endpoint, layout

_HEARTBEAT_PATIENCE = 60.0  # covers a network disk's cache, and some difference between hosts' clocks


def find_run(name: str | None, *, prefer_live: bool = False) -> "Run":
    """By its full name or its folder, else the newest with that `--name` or script; without a name, the newest."""
    home = layout.runs_folder()
    for folder in [os.path.join(home, name), name] if name else []:
        if os.path.isfile(os.path.join(folder, layout.CREATED)):
            return Run(folder)
    created = {}
    with contextlib.suppress(OSError):
        for run in os.listdir(home):
            with contextlib.suppress(OSError):
                created[run] = os.stat(os.path.join(home, run, layout.CREATED)).st_mtime_ns
    runs = sorted(created, key=lambda run: (created[run], len(run), run), reverse=True)
    if not runs:
        raise UsageError(f"there are no runs in {home}", hint="start one with `muster run`, or set MUSTER_HOME")
    pattern = rf"\d{{4}}-\d{{4}}-{re.escape(layout.safe_name(name))}(\+\d+)?" if name else ".*"
    if found := [os.path.join(home, run) for run in runs if re.fullmatch(pattern, run)]:
        live = (Run(run) for run in found if prefer_live and os.path.exists(os.path.join(run, layout.ALIVE)))
        return next(filter(Run.is_alive, live), None) or Run(found[0])
    raise UsageError(f"no run is named {name!r} in {home}", evidence=f"the newest are: {words.listing(runs)}")


def unexplained_end(run: str, attempts: int, seconds: float, text: str) -> events.Verdict:
    return events.Verdict(run, "failed", 1, attempts, seconds, events.Cause("unknown", text, text))


class Run:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.name = os.path.basename(os.path.abspath(folder))
        self.opened: events.Opened | None = None
        self.plans: dict[int, events.Planned] = {}
        self.recorded: events.Verdict | None = None
        self._began = self._last = 0.0
        self._load()

    def entries(self) -> Iterator[events.Entry]:
        try:
            with open(os.path.join(self.folder, layout.EVENTS), "rb") as log:
                for line in log:
                    if b'"format"' in line:
                        self._check_format(line)
                    with contextlib.suppress(codec.Malformed):  # cut short by a kill, or from a later version
                        if isinstance(entry := codec.decode(line), events.Entry):
                            yield entry
        except FileNotFoundError:
            return
        except OSError as error:
            raise MusterError(f"cannot read the run in {self.folder}: {error.strerror}") from None

    def _check_format(self, line: bytes) -> None:
        with contextlib.suppress(ValueError, TypeError, KeyError):
            if (number := json.loads(line)["format"]) > layout.FORMAT:
                raise MusterError(
                    f"the run {self.name} has format {number}, and this Muster reads up to {layout.FORMAT}",
                    hint="upgrade Muster",
                )

    def is_alive(self) -> bool:
        if self.recorded:
            return False
        if self.opened and self.opened.machine == network.machine():
            connection = endpoint.connect(self.opened.endpoint, self.opened.pid)
            if connection:
                connection.close()
            return connection is not None
        try:
            return time.time() - os.stat(os.path.join(self.folder, layout.ALIVE)).st_mtime < _HEARTBEAT_PATIENCE
        except OSError:
            return False

    def connect(self, command: str) -> socket.socket:
        """To the coordinator of a live run."""
        if connection := self.opened and endpoint.connect(self.opened.endpoint, self.opened.pid):
            return connection
        raise MusterError(f"{self.name} was started on another machine", hint=f"run `muster {command}` there")

    def verdict(self) -> events.Verdict:
        attempts = max([1, *self.plans])
        if self.is_alive():
            return events.Verdict(self.name, "running", None, attempts, time.time() - self._began)
        if self.recorded is None:
            self._load()  # it may have ended just now
        text = "the run holds no verdict: its coordinator was killed, its host went down, or its disk was full"
        return self.recorded or unexplained_end(self.name, attempts, self._last - self._began, text)

    def logged_ranks(self) -> dict[int, int]:
        """How many ranks each attempt had. The logs can outlast the events that say so, as on a disk that filled."""
        sizes = {attempt: sum(host.ranks for host in plan.hosts) for attempt, plan in self.plans.items()}
        for path in glob.glob("attempt-*/rank-*", root_dir=self.folder):
            if found := re.fullmatch(r"attempt-(\d+)/rank-(\d+)\.\w+", path):
                sizes[int(found[1])] = max(sizes.get(int(found[1]), 0), int(found[2]) + 1)
        return dict(sorted(sizes.items()))

    def output(self, attempt: int, size: int, wanted: Callable[[int], bool]) -> Iterator[events.Output]:
        """The wanted ranks' output, in the order in which it arrived."""
        offsets: dict[tuple[int, int], int] = {}
        with contextlib.suppress(FileNotFoundError), self._open(layout.order_file(attempt)) as order:
            while len(piece := order.read(layout.PIECE.size)) == layout.PIECE.size:
                rank, stream, length = layout.PIECE.unpack(piece)
                if wanted(rank):
                    yield from self._read(attempt, rank, stream, offsets, length)
        # Whatever the order file missed.
        for rank in filter(wanted, range(size)):
            for stream in (STDOUT, STDERR):
                yield from self._read(attempt, rank, stream, offsets, 1 << 62)
                yield events.Output(rank, stream, b"")

    def _read(
        self, attempt: int, rank: int, stream: int, offsets: dict[tuple[int, int], int], length: int
    ) -> Iterator[events.Output]:
        with contextlib.suppress(FileNotFoundError), self._open(layout.log_file(attempt, rank, stream)) as log:
            log.seek(offsets.get((rank, stream), 0))
            while length and (data := log.read(min(length, 16 * CHUNK))):
                length -= len(data)
                offsets[rank, stream] = log.tell()
                yield events.Output(rank, stream, data)

    def _open(self, name: str) -> BinaryIO:
        return open(os.path.join(self.folder, name), "rb")

    def _load(self) -> None:
        for at, _, event in self.entries():
            self._last = at
            if isinstance(event, events.Opened):
                self.opened, self.recorded, self._began = event, None, at
            elif isinstance(event, events.Planned):
                self.plans[event.attempt] = event
            elif isinstance(event, events.Verdict):
                self.recorded = event
