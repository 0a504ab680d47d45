"""Watching this host's ranks from outside: a cheap sample a few times a second, summed up in pulses."""

import functools
import random
import time
from collections.abc import Callable
from typing import Any

from muster.agent.connection import Uplink
from muster.agent.host_setup import Assignment
from muster.agent.monitor.activity import Track, Watched
from muster.agent.monitor.hook_server import Hooks, Link
from muster.agent.monitor.oom import MemoryWatch
from muster.agent.monitor.stacks import Looker
from muster.agent.monitor.workers import Workers
from muster.agent.rank_process import Rank
from muster.agent.tcp_store import Store
from muster.protocol import codec
from muster.protocol.commands import AskStacks
from muster.protocol.events import Heartbeat, Raised, RankStatus
from muster.protocol.stacks import Error, Stack
from muster.rank import ipc
from muster.system import procfs
from muster.system.event_loop import Loop

_SAMPLES_A_PULSE = 4


class Watcher:
    def __init__(
        self,
        loop: Loop,
        uplink: Uplink,
        assignment: Assignment,
        ranks: list[Rank],
        hooks: Hooks,
        memory: MemoryWatch,
        period: float,
        preloader: Callable[[], int | None],
        send: Callable[[Heartbeat | Stack], object] | None = None,
    ) -> None:
        self._loop, self._uplink, self._assignment, self._period = loop, uplink, assignment, period
        self._hooks, self._preloader, self._send = hooks, preloader, send or uplink.send
        self._memory = memory
        self.tracks: dict[int, Track] = {}
        self._last_moves: dict[int, int] = {}
        self._lookers: dict[int, Looker] = {}
        for local_rank, rank in enumerate(ranks):
            self.add(local_rank, rank)
        self.store: Store | None = None
        self._rounds = 0
        self._moved = False
        self._schedule()

    def add(self, local_rank: int, rank: Watched) -> None:
        workers = Workers(self._memory.recent_kill)
        track = self.tracks[local_rank] = Track(rank, local_rank, self._hooks, self._preloader, workers)
        is_shell = isinstance(rank, Rank) and rank.task is not None
        self._lookers[local_rank] = Looker(self._loop, self._uplink, track, self._send, sees_only_a_shell=is_shell)

    def remove(self, local_rank: int) -> None:
        del self.tracks[local_rank]
        self._lookers.pop(local_rank).cancel()

    def close(self) -> None:
        self._timer.cancel()
        for looker in self._lookers.values():
            looker.cancel()

    def look(self, ask: AskStacks) -> None:
        for looker in self._lookers.values():
            looker.look(ask)

    def look_at(self, local_rank: int, ask: AskStacks, then: Callable[[Stack], object]) -> None:
        self._lookers[local_rank].look(ask, then)

    def on_report(self, local_rank: int, link: Link, report: tuple[Any, ...]) -> None:
        track = self.tracks[local_rank]
        match report:
            case ("hello", *_) if not link.is_worker:
                track.exiting, track.position, track.has_had_a_hook = False, [], True
            case ("exiting", trains_alone) if not link.is_worker:
                track.exiting, track.waiting = True, False
                track.trains_alone = trains_alone
            case ("exiting", _):
                link.in_group = False
            case ("child-died", pid, name, status):
                track.workers.on_death(pid, self._uplink.secrets.hide(name), status=status)
            case ("raised", described, *_):
                error = codec.build(Error, self._uplink.secrets.hide(described))
                track.workers.on_death(link.pid, procfs.name(link.pid), error=error)
            case ("sample", sample):
                self._on_sample(track, link, sample)
            case _:
                self._lookers[local_rank].on_report(link, report)

    def read_raised(self, local_rank: int, report: tuple[Any, ...]) -> Raised:
        """Return the event for a report of the rank's own exception."""
        track = self.tracks[local_rank]
        _, error, final, earlier = self._uplink.secrets.hide(list(report))
        raised: Raised = codec.build(Raised, {"rank": track.rank.number, "error": error, "earlier": earlier})
        return raised._replace(final=final, workers=track.workers.dead(track.rank.pid))

    def _on_sample(self, track: Track, link: Link, sample: dict[str, Any]) -> None:
        link.in_group = sample["in_group"]
        if sample["collectives"]:
            track.collectives[link.pid] = sample["collectives"]
        if link is track.link:
            track.waiting, track.hook_cpu = sample["waiting"], sample["hook_cpu"]
            track.samples, track.waits = track.samples + 1, track.waits + track.waiting
            if sample["position"]:
                track.position, track.position_at = sample["position"], time.monotonic()
                track.trains_alone = sample["trains_alone"]
        if not self._moved and track.moves:
            self._moved = True
            self._pulse()  # at once, since a restart is timed to this

    def _schedule(self) -> None:
        # At uneven times, or samples could fall in step with the training loop.
        self._timer = self._loop.after(self._period / _SAMPLES_A_PULSE * random.uniform(0.6, 1.4), self._sample)

    def _sample(self) -> None:
        self._schedule()
        self._rounds += 1
        turn = self._rounds % _SAMPLES_A_PULSE
        if turn == 0:
            self._pulse()
        for track in self.tracks.values():
            if (link := track.link) and not link.silence:
                link.ask(ipc.POSITION if turn == 1 or not track.position else ipc.SAMPLE)
            # A rank that is in a process group does its own training, so its DataLoader workers are left alone.
            if turn == 1 and not (link and link.in_group and not link.is_worker):
                for worker in track.links:
                    if worker.is_worker and not worker.silence:
                        worker.ask(ipc.SAMPLE)

    def _pulse(self) -> None:
        table = functools.cache(procfs.Table)
        on_gpu = functools.cache(lambda: self._assignment.hardware.any_at_work(self._assignment.gpus()))
        found = []
        for local_rank, track in self.tracks.items():
            if pid := track.pid:
                track.measure_cpu(pid, table)
                track.rank.review_inner()
                moves, progress = track.moves, track.rank.progress
                if moves != self._last_moves.get(local_rank, 0):
                    self._last_moves[local_rank] = moves
                    track.workers.on_progress()
                inner = track.rank.inner if isinstance(track.rank, Rank) else None
                vitals = RankStatus(
                    track.rank.number,
                    moves,
                    waiting=track.waiting and track.answers,
                    # A job that a task launched has a watch of its own, which sees more.
                    busy=track.busy or bool(inner and inner.live) or (not moves and on_gpu()),
                    samples=track.samples,
                    waits=track.waits,
                    step=progress.step,
                    told=progress.told,
                    listens=progress.listens,
                    trains_alone=track.trains_alone,
                )
                found.append(vitals)
                track.samples = track.waits = 0
        is_store_starting = bool(self.store and self.store.is_starting())
        self._send(Heartbeat(tuple(found), is_store_starting, self._uplink.take_congestion()))
