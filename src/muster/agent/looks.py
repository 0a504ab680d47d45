"""A close look at one rank: its stack and its collectives, or the best that can be had if it does not answer."""

import ctypes
import os
import time
from collections.abc import Callable, Iterable
from typing import Any

from muster.agent import codec, procfs
from muster.agent.events import AskStacks, Frame, Group, Stack
from muster.agent.loop import Loop, Timer
from muster.agent.tracks import SILENT, Track
from muster.agent.uplink import Uplink
from muster.rank import ipc

_LONG_SILENT = 10.0  # a rank that has run no Python for this long is not making progress, whatever the others do
_DUMP_WAIT = 0.2
_TGKILL = {"x86_64": 234, "aarch64": 131, "ppc64le": 250}


class Looker:
    def __init__(self, loop: Loop, uplink: Uplink, track: Track, send: Callable[[Stack], object]) -> None:
        self._loop, self._uplink, self._track, self._send = loop, uplink, track, send
        self._timer: Timer | None = None  # while a look is under way
        self._due = 0.0
        self._stalled = False
        self._partial: Stack | None = None  # the frames, while the collectives are still to come

    def look(self, ask: AskStacks) -> None:
        """Sends one `Stack` within the patience. Questions that overlap share an answer."""
        track, link = self._track, self._track.link
        wait = ask.patience - _DUMP_WAIT
        self._stalled |= ask.stalled
        if self._timer:
            if time.monotonic() + wait < self._due:
                self._after(wait, self._on_late)
        elif link is None or track.exiting or track.state in ("T", "t"):
            self._make_do()
        elif not self._dump():
            link.ask(ipc.LOOK)
            self._after(wait, self._on_late)

    def on_report(self, report: tuple[Any, ...]) -> None:
        match report:
            case ("stack", frames, joining, alone) if self._timer:
                self._partial = self._stack(codec.build(tuple[Frame, ...], frames))._replace(
                    joining=joining, alone=alone
                )
            case ("groups", groups) if self._partial:
                self._finish(self._partial._replace(groups=codec.build(tuple[Group, ...], groups)))
            case ("timed-out", frames, groups):
                stack = self._stack(codec.build(tuple[Frame, ...], frames))
                self._send(stack._replace(groups=codec.build(tuple[Group, ...], groups), gave_up=True))

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._partial, self._stalled = None, None, False

    def _after(self, seconds: float, callback: Callable[[], object]) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._due = self._loop.after(seconds, callback), time.monotonic() + seconds

    def _on_late(self) -> None:
        if self._partial:
            self._finish(self._partial)
        elif not self._dump():
            self._make_do()

    def _dump(self) -> bool:
        """Have faulthandler write the stack of a rank that cannot answer, if it is not making progress.

        The signal goes to the hook's own thread, which is waiting for the GIL. The script's threads never see it, so
        it cuts no sleep short.
        """
        link, call, board = self._track.link, _TGKILL.get(os.uname().machine), self._track.rank.board
        if not (link and call and link.silence > (SILENT if self._stalled else _LONG_SILENT)):
            return False
        if self._track.exiting or not procfs.catches(link.pid, ipc.DUMP_SIGNAL):
            return False
        board.clear_dump()
        ctypes.CDLL(None).syscall(call, link.pid, link.thread, ipc.DUMP_SIGNAL)
        self._after(_DUMP_WAIT, lambda: self._make_do(board.dumped_stack()))
        return True

    def _make_do(self, dumped: tuple[Frame, ...] = ()) -> None:
        track = self._track
        linked = track.link is not None
        known = track.position if linked and not track.exiting and not dumped else []
        stack = self._stack(dumped or (Frame(*each) for each in known))
        self._finish(stack._replace(silent=linked, age=time.monotonic() - track.position_at if known else None))

    def _finish(self, stack: Stack) -> None:
        self.cancel()
        self._send(stack)

    def _stack(self, frames: Iterable[Frame]) -> Stack:
        track, hide = self._track, self._uplink.secrets.hide
        return Stack(
            track.rank.number,
            tuple(Frame(*map(hide, frame)) for frame in frames),
            stage=track.stage,
            state=track.state,
            busy=track.busy,
            step=track.rank.board.step,
            metrics={hide(name): hide(value) for name, value in track.rank.board.metrics.items()},
            metrics_step=track.rank.board.metrics_step,
        )
