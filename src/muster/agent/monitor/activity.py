"""What an agent knows of one rank, from its hook, its board and the kernel."""

import time
from collections.abc import Callable
from typing import Literal, Protocol

from muster.agent.monitor.hook_server import Hooks, Link
from muster.agent.monitor.progress_page import Board
from muster.agent.monitor.workers import Workers
from muster.agent.rank_process import Progress
from muster.system import procfs

SILENT = 1.0  # seconds without an answer; a thread that only runs Python gives up the GIL every 5 ms
_BUSY = 0.04  # of a core; torch's idle threads take a tenth of that
_LEAST_CPU = 0.025  # the kernel counts user and system time in ticks of 10 ms, and both may turn over at once


class Watched(Protocol):
    """A rank that the agent started, or one of `own_ranks.py`."""

    number: int
    pid: int | None
    has_started: bool
    board: Board

    @property
    def progress(self) -> Progress: ...

    def review_inner(self) -> None: ...


class Track:
    def __init__(
        self, rank: Watched, local_rank: int, hooks: Hooks, preloader: Callable[[], int | None], workers: Workers
    ) -> None:
        self.rank, self.workers = rank, workers
        self._local_rank, self._hooks, self._preloader = local_rank, hooks, preloader
        self.collectives: dict[int, int] = {}  # by process
        self.waiting = self.busy = self.exiting = False
        self.has_had_a_hook = self.trains_alone = False
        self.samples = self.waits = 0  # since the last pulse
        self.position: list[tuple[str, int, str]] = []
        self.position_at = 0.0
        self.hook_cpu = 0.0
        self._cpu, self._cpu_below, self._cpu_at = 0.0, 0.0, time.monotonic()
        self._was_runnable = False

    @property
    def link(self) -> Link | None:
        return self._hooks.link(self._local_rank)

    @property
    def links(self) -> list[Link]:
        return self._hooks.links(self._local_rank)

    @property
    def pid(self) -> int | None:
        """Behind a wrapper, the Python that it started. Before the rank exists, whoever imports its libraries."""
        link = self.link
        return link.pid if link else self.rank.pid if self.rank.has_started else self._preloader()

    @property
    def state(self) -> str:
        status = procfs.status(pid) if (pid := self.pid) else None
        return status.state if status else "X"

    @property
    def stage(self) -> Literal["starting", "running", "exiting", "exited"]:
        if not self.rank.pid:
            return "exited" if self.rank.has_started else "starting"
        return "exiting" if self.exiting and self.link else "running"

    @property
    def moves(self) -> int:
        return sum(self.collectives.values()) + self.rank.board.reports

    @property
    def answers(self) -> bool:
        return (link := self.link) is not None and link.silence < SILENT

    def measure_cpu(self, pid: int, table: Callable[[], procfs.Table]) -> None:
        """Listing all processes is dear, so descendants count only for an idle rank that has no other sign of life."""
        now, status = time.monotonic(), procfs.status(pid)
        if status is None:
            self.busy = False
            return
        enough = max(_BUSY * (now - self._cpu_at), _LEAST_CPU)
        own = status.cpu - self.hook_cpu
        worked, runnable = own - self._cpu > enough, status.state == "R"
        self._cpu, self._cpu_at = own, now
        if not worked and not self.moves:
            others = [table().statuses[each] for each in table().below(self.rank.pid or pid) if each != pid]
            before, self._cpu_below = self._cpu_below, sum(each.cpu for each in others)
            worked = self._cpu_below - before > enough
            runnable = runnable or any(each.state == "R" for each in others)
        # A rank that is starved of CPU stays runnable. One that polls for a file is only caught so now and then.
        self.busy = worked or (runnable and self._was_runnable)
        self._was_runnable = runnable
