"""Watching this host's ranks from outside: a cheap sample a few times a second, and a close look when asked."""

import ctypes
import functools
import os
import random
import time
from collections.abc import Callable
from typing import Any

from muster.agent import codec, procfs
from muster.agent.assignment import Assignment
from muster.agent.events import AskStacks, Frame, Group, Pulse, Stack, Vitals
from muster.agent.hooks import Hooks, Link
from muster.agent.loop import Loop
from muster.agent.rank import packets
from muster.agent.ranks import Rank
from muster.agent.uplink import Uplink

_SAMPLES_A_PULSE = 4
_BUSY = 0.04  # of a core; torch's idle threads take a tenth of that
_SILENT = 1.0  # seconds without an answer; a thread that only runs Python gives up the GIL every 5 ms
_LONG_SILENT = 10.0
_DUMP_WAIT = 0.2
_TGKILL = {"x86_64": 234, "aarch64": 131, "ppc64le": 250}


class _Track:
    """What is known of one rank."""

    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self.collectives = 0
        self.waiting = self.busy = self.exiting = False
        self.samples = self.waits = 0
        self.position: list[tuple[str, int, str]] = []
        self.position_at = 0.0
        self.cpu = (0.0, 0.0, time.monotonic())  # its own, its descendants', and when
        self.moves = 0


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
    ) -> None:
        self._loop, self._uplink, self._assignment, self._hooks = loop, uplink, assignment, hooks
        self._period, self._preloader = period, preloader
        self._tracks = [_Track(rank) for rank in ranks]
        self._looks: dict[int, Stack | None] = {}  # those under way, by local rank, with what has come so far
        self._rounds = 0
        self._moved = False
        self._schedule()

    def close(self) -> None:
        self._timer.cancel()
        self._looks.clear()

    def on_report(self, local_rank: int, report: tuple[Any, ...]) -> None:
        track = self._tracks[local_rank]
        match report:
            case ("hello", *_):
                track.exiting = False
            case ("exiting",):
                track.exiting = True
            case ("sample", collectives, waiting, position):
                track.collectives, track.waiting = collectives, waiting
                track.samples, track.waits = track.samples + 1, track.waits + waiting
                if position:
                    track.position, track.position_at = position, time.monotonic()
                if not self._moved and (collectives or track.rank.board.reports):
                    self._moved = True
                    self._pulse()  # at once, since a restart is timed to this
            case ("stack", frames, joining, alone) if local_rank in self._looks:
                built = codec.build(tuple[Frame, ...], self._uplink.secrets.hide(frames))
                self._looks[local_rank] = self._stack(local_rank, built)._replace(joining=joining, alone=alone)
            case ("groups", groups) if stack := self._looks.get(local_rank):
                del self._looks[local_rank]
                self._uplink.send(stack._replace(groups=codec.build(tuple[Group, ...], groups)))
            case ("timed-out", frames, groups):
                stack = self._stack(local_rank, codec.build(tuple[Frame, ...], self._uplink.secrets.hide(frames)))
                self._uplink.send(stack._replace(groups=codec.build(tuple[Group, ...], groups), gave_up=True))

    def look(self, ask: AskStacks) -> None:
        """Sends one `Stack` for each rank, within the patience."""
        for local_rank, track in enumerate(self._tracks):
            if local_rank in self._looks:
                continue
            link = self._hooks.link(local_rank)
            self._looks[local_rank] = None
            if link is None or self._state(local_rank) in "Tt" or track.exiting:
                self._give_up_on(local_rank, ask)
            elif link.silence > _SILENT and self._dump(local_rank, ask):
                continue
            else:
                link.ask(packets.LOOK)
                self._loop.after(ask.patience - _DUMP_WAIT, functools.partial(self._on_late, local_rank, ask))

    def _on_late(self, local_rank: int, ask: AskStacks) -> None:
        if local_rank in self._looks and (self._looks[local_rank] or not self._dump(local_rank, ask)):
            self._give_up_on(local_rank, ask)

    def _dump(self, local_rank: int, ask: AskStacks) -> bool:
        """Have faulthandler write the stack of a rank that cannot answer, if it is not making progress.

        The signal goes to the hook's own thread, which is waiting for the GIL. The script's threads never see it, so
        it cuts no sleep short.
        """
        link, call = self._hooks.link(local_rank), _TGKILL.get(os.uname().machine)
        if not (link and call and link.silence > (_SILENT if ask.stalled else _LONG_SILENT)):
            return False
        if not (link.thread and procfs.catches(link.pid, packets.DUMP_SIGNAL)):
            return False
        board = self._tracks[local_rank].rank.board
        board.clear_dump()
        ctypes.CDLL(None).syscall(call, link.pid, link.thread, packets.DUMP_SIGNAL)

        def read() -> None:
            if local_rank in self._looks:
                self._give_up_on(local_rank, ask, board.dumped_stack())

        self._loop.after(_DUMP_WAIT, read)
        return True

    def _give_up_on(self, local_rank: int, ask: AskStacks, dumped: tuple[Frame, ...] = ()) -> None:
        track = self._tracks[local_rank]
        stack = self._looks.pop(local_rank)
        if stack is None:
            known = track.position if track.rank.pid and not track.exiting else []
            stack = self._stack(local_rank, dumped or tuple(Frame(*each) for each in known))
            age = time.monotonic() - track.position_at if known and not dumped else None
            stack = stack._replace(silent=self._hooks.link(local_rank) is not None, age=age)
        self._uplink.send(stack)

    def _stack(self, local_rank: int, frames: tuple[Frame, ...]) -> Stack:
        track = self._tracks[local_rank]
        rank = track.rank
        stage = "exiting" if track.exiting else "running"
        return Stack(
            rank.number,
            frames,
            stage=stage if rank.pid else "exited" if rank.has_started else "starting",  # type: ignore[arg-type]
            state=self._state(local_rank),
            busy=track.busy,
            step=rank.board.step,
            metrics=rank.board.metrics,
        )

    def _pid(self, local_rank: int) -> int | None:
        """Behind a wrapper, the Python that it started."""
        rank, link = self._tracks[local_rank].rank, self._hooks.link(local_rank)
        return link.pid if link else rank.pid if rank.has_started else self._preloader()

    def _state(self, local_rank: int) -> str:
        pid = self._pid(local_rank)
        status = procfs.status(pid) if pid else None
        return status.state if status else "X"

    def _schedule(self) -> None:
        # At uneven times, or samples could fall in step with the training loop.
        self._timer = self._loop.after(self._period / _SAMPLES_A_PULSE * random.uniform(0.6, 1.4), self._sample)

    def _sample(self) -> None:
        self._schedule()
        self._rounds += 1
        last = self._rounds % _SAMPLES_A_PULSE == 0
        if last:
            self._pulse()
        for link in filter(None, map(self._hooks.link, range(len(self._tracks)))):
            if not link.silence:
                link.ask(packets.POSITION if self._rounds % _SAMPLES_A_PULSE == 1 else packets.SAMPLE)

    def _pulse(self) -> None:
        table = functools.cache(procfs.Table)
        on_gpu = functools.cache(lambda: self._assignment.hardware.any_at_work(self._assignment.gpus()))
        found = []
        for local_rank, track in enumerate(self._tracks):
            if pid := self._pid(local_rank):
                moves = track.collectives + track.rank.board.reports
                track.busy = self._uses_cpu(track, pid, table if moves == track.moves else None)
                busy = track.busy or (not moves and on_gpu())
                waiting = track.waiting and _answers(self._hooks.link(local_rank))
                board = track.rank.board
                found.append(
                    Vitals(
                        track.rank.number, moves, waiting, busy, track.samples, track.waits, board.step, board.was_told
                    )
                )
                track.moves, track.samples, track.waits = moves, 0, 0
        self._uplink.send(Pulse(tuple(found)))

    def _uses_cpu(self, track: _Track, pid: int, table: Callable[[], procfs.Table] | None) -> bool:
        """Listing all processes is dear, so its descendants count only when it is idle itself, and has not moved."""
        now, status = time.monotonic(), procfs.status(pid)
        own, below, then = track.cpu
        enough = max(_BUSY * (now - then), 0.015)
        if status is None:
            return False
        busy = status.cpu - own > enough or status.state == "R"
        if not busy and table:
            others = [table().statuses[each] for each in table().below(track.rank.pid or pid) if each != pid]
            before, below = below, sum(each.cpu for each in others)
            busy = below - before > enough or any(each.state == "R" for each in others)
        track.cpu = status.cpu, below, now
        return busy


def _answers(link: Link | None) -> bool:
    return link is not None and link.silence < _SILENT
