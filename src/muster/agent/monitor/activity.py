"""What the agent knows about one rank and its workers, from the hook, the progress page and /proc."""

import collections
import os
import signal
import time
from collections.abc import Callable, Collection
from typing import Literal, Protocol

from muster.agent.monitor.hook_server import HookConnection, HookServer
from muster.agent.monitor.progress_page import ProgressPage
from muster.agent.rank_process import Progress, Rank
from muster.protocol.stacks import Error, OomKill, Worker
from muster.rank import ipc
from muster.system import procfs

UNRESPONSIVE_AFTER = 1.0  # seconds without an answer; a thread that only runs Python gives up the GIL every 5 ms
_BUSY_CORE_FRACTION = 0.04  # torch's idle threads use a tenth of this
_MIN_CPU_SECONDS = 0.025  # the kernel counts user and system time in 10 ms ticks, and both may tick at once

_MAX_DEATHS = 4
_RECOVERED_AFTER = 2.0  # a rank that makes progress this many seconds after a worker died has recovered


class MonitoredRank(Protocol):
    """A rank that can be monitored: one that the agent started, or an own rank (see `own_ranks.py`)."""

    number: int
    pid: int | None
    has_started: bool
    page: ProgressPage

    @property
    def progress(self) -> Progress: ...

    def refresh_nested_job(self) -> None: ...


class RankActivity:
    """The latest samples of one rank: whether it is computing, waiting in a collective or exiting, and where."""

    def __init__(
        self,
        rank: MonitoredRank,
        local_rank: int,
        hooks: HookServer,
        warm_parent_pid: Callable[[], int | None],
        workers: "DeadWorkers",
    ) -> None:
        self.rank, self.workers = rank, workers
        self._local_rank, self._hooks, self._warm_parent_pid = local_rank, hooks, warm_parent_pid
        self.collectives: dict[int, int] = {}  # the count of collectives in each process, by pid
        self.waiting = self.busy = self.exiting = False
        self.connecting = self.compiling = False
        self.replays = self._replays_reported = 0  # of CUDA graphs
        self.has_had_a_hook = self.trains_alone = False
        self.samples = self.waits = 0  # since the last heartbeat
        self.doing: collections.Counter[str] = collections.Counter()  # what those samples found it doing
        self._step_reported: int | None = None
        self.has_reported_loss = False  # that it is not finite
        self.position: list[tuple[str, int, str]] = []
        self.position_at = 0.0
        self.hook_cpu = 0.0
        self._cpu, self._cpu_below, self._cpu_at = 0.0, 0.0, time.monotonic()
        self._was_runnable = False

    @property
    def link(self) -> HookConnection | None:
        return self._hooks.link(self._local_rank)

    @property
    def links(self) -> list[HookConnection]:
        return self._hooks.links(self._local_rank)

    @property
    def pid(self) -> int | None:
        """The process to watch: the rank's Python, even behind a wrapper, or the warm parent until the rank starts."""
        link = self.link
        return link.pid if link else self.rank.pid if self.rank.has_started else self._warm_parent_pid()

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
    def progress_count(self) -> int:
        """A number that rises with each collective and each call of `muster.progress`."""
        return sum(self.collectives.values()) + self.rank.page.reports

    @property
    def is_responsive(self) -> bool:
        return (link := self.link) is not None and link.unanswered_for < UNRESPONSIVE_AFTER

    def take_work(self) -> bool:
        """Return whether the rank is compiling, or has taken a step or replayed a CUDA graph since the last call.

        Steps that Muster found by itself are left out of `progress_count`. Otherwise using the CPU would no longer
        count as progress, and a long evaluation in a script that knows nothing of Muster would be a stall.

        Autotuning waits for the GPU, and so spins for ever behind a collective that is stuck. That is not work.
        """
        has_replayed, self._replays_reported = self.replays != self._replays_reported, self.replays
        step, self._step_reported = self._step_reported, self.rank.page.step
        return has_replayed or step != self._step_reported or (self.compiling and self.busy and not self.waiting)

    def take_activities(self) -> dict[str, int]:
        """Return what the samples since the last call found the rank doing, unless it only stands for other ranks."""
        doing, self.doing = self.doing, collections.Counter()
        stands_for_others = isinstance(self.rank, Rank) and (self.rank.own_progress or self.rank.nested_job)
        return {} if stands_for_others else dict(doing)

    def measure_cpu(self, pid: int, table: Callable[[], procfs.ProcessTable]) -> None:
        """Update `busy` from the CPU time that the rank has used since the last call.

        Listing all processes is expensive, so descendants are counted only for an idle rank that reports no progress,
        or that waits for a compiler.
        """
        now, status = time.monotonic(), procfs.status(pid)
        if status is None:
            self.busy = False
            return
        enough = max(_BUSY_CORE_FRACTION * (now - self._cpu_at), _MIN_CPU_SECONDS)
        own = status.cpu - self.hook_cpu
        worked, runnable = own - self._cpu > enough, status.state == "R"
        self._cpu, self._cpu_at = own, now
        if not worked and (self.compiling or not self.progress_count):
            others = [table().statuses[each] for each in table().below(self.rank.pid or pid) if each != pid]
            before, self._cpu_below = self._cpu_below, sum(each.cpu for each in others)
            worked = self._cpu_below - before > enough
            runnable = runnable or any(each.state == "R" for each in others)
        # A rank that is starved of CPU stays runnable. A rank that polls for a file is runnable in only a few samples.
        self.busy = worked or (runnable and self._was_runnable)
        self._was_runnable = runnable


class DeadWorkers:
    """The recent deaths among the processes that a rank started, such as DataLoader workers."""

    def __init__(self, recent_kill: Callable[[], OomKill | None]) -> None:
        self._recent_kill = recent_kill
        self._deaths: dict[int, tuple[Worker, float]] = {}

    def on_death(self, pid: int, name: str, *, status: int | None = None, error: Error | None = None) -> None:
        """Record a death. A worker reports its own exception, and its parent reports the exit status later."""
        memory = self._recent_kill() if status == -signal.SIGKILL else None
        known, at = self._deaths.get(pid, (Worker(pid, name or "python", memory=memory), time.monotonic()))
        self._deaths[pid] = known._replace(status=known.status or status, error=known.error or error), at
        for oldest in list(self._deaths)[:-_MAX_DEATHS]:
            del self._deaths[oldest]

    def on_progress(self) -> None:
        """Forget the deaths that the rank has evidently recovered from."""
        now = time.monotonic()
        self._deaths = {pid: (worker, at) for pid, (worker, at) in self._deaths.items() if now - at < _RECOVERED_AFTER}

    def dead(self, rank_pid: int | None) -> tuple[Worker, ...]:
        """Return the dead workers, oldest first, including those that the rank has not reaped yet."""
        for pid in procfs.process_tree(rank_pid, of_all_threads=True)[1:] if rank_pid else ():
            status = procfs.status(pid)
            if status and status.state == "Z" and os.WIFSIGNALED(status.wait_status):
                number = os.WTERMSIG(status.wait_status)
                if -number not in ipc.DELIBERATE_EXIT_CODES:
                    self.on_death(pid, procfs.name(pid), status=-number)
        return tuple(worker._replace(age=time.monotonic() - at) for worker, at in self._deaths.values())


def processes_without_hook(rank_pid: int, hooked: Collection[int]) -> list[Worker]:
    """Return the live processes of a rank that cannot be asked for a stack."""
    statuses = (
        (pid, procfs.status(pid)) for pid in procfs.process_tree(rank_pid, of_all_threads=True) if pid not in hooked
    )
    return [Worker(pid, procfs.name(pid), state=each.state) for pid, each in statuses if each and each.state != "Z"]
