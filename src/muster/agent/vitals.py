"""Watching this host's ranks from outside: a cheap sample a few times a second, summed up in pulses."""

import functools
import random
import time
from collections.abc import Callable
from typing import Any

from muster.agent import procfs
from muster.agent.assignment import Assignment
from muster.agent.events import AskStacks, Pulse, Stack, Vitals
from muster.agent.hooks import Hooks
from muster.agent.looks import Looker
from muster.agent.loop import Loop
from muster.agent.ranks import Rank
from muster.agent.store import Store
from muster.agent.tracks import Track, Watched
from muster.agent.uplink import Uplink
from muster.rank import ipc

_SAMPLES_A_PULSE = 4


class Watcher:
    def __init__(
        self,
        loop: Loop,
        uplink: Uplink,
        assignment: Assignment,
        ranks: list[Rank],
        hooks: Hooks,
        period: float,
        preloader: Callable[[], int | None],
        send: Callable[[Pulse | Stack], object] | None = None,
    ) -> None:
        self._loop, self._uplink, self._assignment, self._period = loop, uplink, assignment, period
        self._hooks, self._preloader, self._send = hooks, preloader, send or uplink.send
        self._tracks: dict[int, Track] = {}
        self._lookers: dict[int, Looker] = {}
        for local_rank, rank in enumerate(ranks):
            self.add(local_rank, rank)
        self.store: Store | None = None
        self._rounds = 0
        self._moved = False
        self._schedule()

    def add(self, local_rank: int, rank: Watched) -> None:
        track = self._tracks[local_rank] = Track(rank, local_rank, self._hooks, self._preloader)
        self._lookers[local_rank] = Looker(self._loop, self._uplink, track, self._send)

    def remove(self, local_rank: int) -> None:
        del self._tracks[local_rank]
        self._lookers.pop(local_rank).cancel()

    def close(self) -> None:
        self._timer.cancel()
        for looker in self._lookers.values():
            looker.cancel()

    def look(self, ask: AskStacks) -> None:
        for looker in self._lookers.values():
            looker.look(ask)

    def on_report(self, local_rank: int, report: tuple[Any, ...]) -> None:
        track = self._tracks[local_rank]
        match report:
            case ("hello", *_):
                track.exiting, track.position = False, []
            case ("exiting",):
                track.exiting = True
                track.waiting = False
            case ("sample", collectives, waiting, position, hook_cpu):
                track.collectives, track.waiting, track.hook_cpu = collectives, waiting, hook_cpu
                track.samples, track.waits = track.samples + 1, track.waits + waiting
                if position:
                    track.position, track.position_at = position, time.monotonic()
                if not self._moved and track.moves:
                    self._moved = True
                    self._pulse()  # at once, since a restart is timed to this
            case _:
                self._lookers[local_rank].on_report(report)

    def _schedule(self) -> None:
        # At uneven times, or samples could fall in step with the training loop.
        self._timer = self._loop.after(self._period / _SAMPLES_A_PULSE * random.uniform(0.6, 1.4), self._sample)

    def _sample(self) -> None:
        self._schedule()
        self._rounds += 1
        turn = self._rounds % _SAMPLES_A_PULSE
        if turn == 0:
            self._pulse()
        for track in self._tracks.values():
            if (link := track.link) and not link.silence:
                link.ask(ipc.POSITION if turn == 1 or not track.position else ipc.SAMPLE)

    def _pulse(self) -> None:
        table = functools.cache(procfs.Table)
        on_gpu = functools.cache(lambda: self._assignment.hardware.any_at_work(self._assignment.gpus()))
        found = []
        for track in self._tracks.values():
            if pid := track.pid:
                track.measure_cpu(pid, table)
                track.rank.review_inner()
                moves, progress = track.moves, track.rank.progress
                inner = track.rank.inner if isinstance(track.rank, Rank) else None
                vitals = Vitals(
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
                )
                found.append(vitals)
                track.samples = track.waits = 0
        self._send(Pulse(tuple(found), store_starting=bool(self.store and self.store.is_starting())))
