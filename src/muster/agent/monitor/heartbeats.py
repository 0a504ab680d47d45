"""Monitor this host's ranks: take a cheap sample a few times a second, and summarise the samples in heartbeats.

The coordinator's hang detector works from these heartbeats, and asks for stacks when they show no progress.
"""

import functools
import random
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from muster.agent.connection import Uplink
from muster.agent.host_setup import HostSetup
from muster.agent.monitor.activity import DeadWorkers, MonitoredRank, RankActivity
from muster.agent.monitor.hook_server import HookConnection, HookServer
from muster.agent.monitor.oom import MemoryMonitor
from muster.agent.monitor.stacks import StackCollector
from muster.agent.rank_process import Rank
from muster.agent.tcp_store import TCPStoreServer
from muster.protocol import codec
from muster.protocol.commands import AskStacks
from muster.protocol.events import Heartbeat, Imported, LossNotFinite, Raised, RankStatus
from muster.protocol.stacks import Error, Stack
from muster.rank import ipc
from muster.system import procfs
from muster.system.event_loop import Loop

if TYPE_CHECKING:
    from muster.agent.monitor.profiler import Profiler

_SAMPLES_PER_HEARTBEAT = 4


class RankMonitor:
    """Samples a set of ranks, sends a `Heartbeat` every `period` seconds, and collects stacks on request.

    Heartbeats and stacks go to `send`, which is by default the stream to the coordinator.
    """

    def __init__(
        self,
        loop: Loop,
        uplink: Uplink,
        setup: HostSetup,
        ranks: list[Rank],
        hooks: HookServer,
        memory: MemoryMonitor,
        period: float,
        warm_parent_pid: Callable[[], int | None],
        send: Callable[[Heartbeat | Stack], object] | None = None,
    ) -> None:
        self._loop, self._uplink, self._setup, self._period = loop, uplink, setup, period
        self._hooks, self._warm_parent_pid, self._send = hooks, warm_parent_pid, send or uplink.send
        self._memory = memory
        self.activities: dict[int, RankActivity] = {}
        self._profiler: Profiler | None = None
        self._last_progress: dict[int, int] = {}
        self._collectors: dict[int, StackCollector] = {}
        for local_rank, rank in enumerate(ranks):
            self.add(local_rank, rank)
        self.store: TCPStoreServer | None = None
        self._rounds = 0
        self._has_seen_progress = False
        self._schedule()

    @property
    def profiler(self) -> "Profiler":
        """The server of `muster profile`, which is loaded at the first request, so that it costs a launch nothing."""
        from muster.agent.monitor.profiler import Profiler

        self._profiler = self._profiler or Profiler(self._loop, self._uplink, self.activities)
        return self._profiler

    def add(self, local_rank: int, rank: MonitoredRank) -> None:
        """Start monitoring a rank."""
        workers = DeadWorkers(self._memory.recent_kill)
        activity = self.activities[local_rank] = RankActivity(
            rank, local_rank, self._hooks, self._warm_parent_pid, workers
        )
        is_shell = isinstance(rank, Rank) and rank.task is not None
        self._collectors[local_rank] = StackCollector(
            self._loop, self._uplink, activity, self._send, sees_only_a_shell=is_shell
        )

    def remove(self, local_rank: int) -> None:
        del self.activities[local_rank]
        self._collectors.pop(local_rank).cancel()

    def close(self) -> None:
        """Stop sampling, and cancel any request for stacks."""
        self._timer.cancel()
        if self._profiler:
            self._profiler.close()
        for collector in self._collectors.values():
            collector.cancel()

    def request_stacks(self, ask: AskStacks) -> None:
        """Collect every rank's stack, and send each to the coordinator."""
        for collector in self._collectors.values():
            collector.collect(ask)

    def request_stack(self, local_rank: int, ask: AskStacks, callback: Callable[[Stack], object]) -> None:
        """Collect one rank's stack, send it to the coordinator, and also pass it to `callback`."""
        self._collectors[local_rank].collect(ask, callback)

    def on_report(self, local_rank: int, link: HookConnection, report: tuple[Any, ...]) -> None:
        """Handle a report from the hook of a rank, or of one of its workers."""
        activity = self.activities[local_rank]
        match report:
            case ("hello", *_) if not link.is_worker:
                activity.exiting, activity.position, activity.has_had_a_hook = False, [], True
                activity.connecting = activity.compiling = False
            case ("exiting", trains_alone) if not link.is_worker:
                activity.exiting, activity.waiting = True, False
                activity.trains_alone = trains_alone
            case ("exiting", _):
                link.in_group = False
            case ("child-died", pid, name, status):
                activity.workers.on_death(pid, self._uplink.secrets.hide(name), status=status)
            case ("raised", described, *_):
                error = codec.build(Error, self._uplink.secrets.hide(described))
                activity.workers.on_death(link.pid, procfs.name(link.pid), error=error)
            case ("imported", fields):
                self._uplink.send(codec.build(Imported, fields))
            case ("profile-sample" | "profile-trace", *_):
                self.profiler.on_report(local_rank, report)
            case ("sample", sample):
                self._on_sample(activity, link, sample)
            case _:
                self._collectors[local_rank].on_report(link, report)

    def report_losses(self) -> None:
        """Tell the coordinator of each rank whose loss has stopped being finite. Call this before reporting an exit."""
        for activity in self.activities.values():
            if not activity.has_reported_loss and (found := activity.rank.page.first_not_finite_loss):
                activity.has_reported_loss = True
                self._uplink.send(LossNotFinite(activity.rank.number, *found))

    def read_raised(self, local_rank: int, report: tuple[Any, ...]) -> Raised:
        """Return the event for a report of the rank's own exception."""
        activity = self.activities[local_rank]
        _, error, final, earlier = self._uplink.secrets.hide(list(report))
        raised: Raised = codec.build(Raised, {"rank": activity.rank.number, "error": error, "earlier": earlier})
        return raised._replace(final=final, workers=activity.workers.dead(activity.rank.pid))

    def _on_sample(self, activity: RankActivity, link: HookConnection, sample: dict[str, Any]) -> None:
        link.in_group = sample["in_group"]
        if sample["collectives"]:
            activity.collectives[link.pid] = sample["collectives"]
        if link is activity.link:
            activity.waiting, activity.hook_cpu = sample["waiting"], sample["hook_cpu"]
            activity.connecting, activity.replays = sample["connecting"], sample["replays"]
            activity.samples, activity.waits = activity.samples + 1, activity.waits + activity.waiting
            activity.doing["compiling" if activity.compiling else sample["activity"]] += 1
            if sample["position"]:
                activity.position, activity.position_at = sample["position"], time.monotonic()
                activity.trains_alone, activity.compiling = sample["trains_alone"], sample["compiling"]
        if not self._has_seen_progress and activity.progress_count:
            self._has_seen_progress = True
            self._send_heartbeat()  # at once, because the duration of a restart is measured up to this heartbeat

    def _schedule(self) -> None:
        # The interval is random, because regular samples could always hit the same point of the training loop.
        self._timer = self._loop.after(self._period / _SAMPLES_PER_HEARTBEAT * random.uniform(0.6, 1.4), self._sample)

    def _sample(self) -> None:
        self._schedule()
        self.report_losses()
        self._rounds += 1
        turn = self._rounds % _SAMPLES_PER_HEARTBEAT
        if turn == 0:
            self._send_heartbeat()
        for activity in self.activities.values():
            if (link := activity.link) and not link.unanswered_for:
                link.ask(ipc.POSITION if turn == 1 or not activity.position else ipc.SAMPLE)
            # A rank that is in a process group does its own training, so its DataLoader workers are left alone.
            if turn == 1 and not (link and link.in_group and not link.is_worker):
                for worker in activity.links:
                    if worker.is_worker and not worker.unanswered_for:
                        worker.ask(ipc.SAMPLE)

    def _send_heartbeat(self) -> None:
        table = functools.cache(procfs.ProcessTable)
        is_gpu_busy = functools.cache(self._setup.is_gpu_busy)
        found = []
        for local_rank, activity in self.activities.items():
            if pid := activity.pid:
                activity.measure_cpu(pid, table)
                activity.rank.refresh_nested_job()
                progress_count, progress = activity.progress_count, activity.rank.progress
                if progress_count != self._last_progress.get(local_rank, 0):
                    self._last_progress[local_rank] = progress_count
                    activity.workers.on_progress()
                inner = activity.rank.nested_job if isinstance(activity.rank, Rank) else None
                status = RankStatus(
                    activity.rank.number,
                    progress_count,
                    waiting=activity.waiting and activity.is_responsive,
                    # A nested job has its own hang detector, which sees more than this one.
                    busy=activity.busy or bool(inner and inner.live) or (not progress_count and is_gpu_busy()),
                    samples=activity.samples,
                    waits=activity.waits,
                    step=progress.step,
                    told=progress.told,
                    listens=progress.listens,
                    trains_alone=activity.trains_alone,
                    working=activity.take_work(),
                    total=progress.total,
                    is_counted=progress.is_counted,
                    trainer_saves=progress.trainer_saves,
                    activities=activity.take_activities(),
                )
                # NCCL spins while it waits for the other ranks to connect.
                found.append(status._replace(busy=False) if status.waiting and activity.connecting else status)
                activity.samples = activity.waits = 0
        is_store_starting = bool(self.store and self.store.is_starting())
        self._send(Heartbeat(tuple(found), is_store_starting, self._uplink.take_congestion()))
