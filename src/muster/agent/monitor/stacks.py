"""A close look at one rank: its stack, collectives and workers, or the best that can be had if it does not answer."""

import ctypes
import os
import time
from collections.abc import Callable
from typing import Any

from muster.agent.connection import Uplink
from muster.agent.monitor import workers
from muster.agent.monitor.activity import SILENT, Track
from muster.agent.monitor.hook_server import Link
from muster.protocol import codec
from muster.protocol.commands import AskStacks
from muster.protocol.stacks import Frame, ProcessGroup, Stack, Worker
from muster.rank import ipc
from muster.system import procfs
from muster.system.event_loop import Loop, Timer

_LONG_SILENT = 10.0  # a rank that has run no Python for this long is not making progress, whatever the others do
_DUMP_WAIT = 0.2
_WORKER_WAIT = 0.5
_MOST_WORKERS = 64
_MOST_FILES = 16
_AWAIT_A_TASK = ("/connection.py", "/queues.py", "/synchronize.py", "/selectors.py")
_TGKILL = {"x86_64": 234, "aarch64": 131, "ppc64le": 250}
_QUESTIONS = {
    "stack": ipc.STACK,
    "collectives": ipc.COLLECTIVES,
    "history": ipc.HISTORY,
}  # each includes those before it


class Looker:
    """`sees_only_a_shell` is for a task or a command, whose Python processes are not expected to have this hook."""

    def __init__(
        self, loop: Loop, uplink: Uplink, track: Track, send: Callable[[Stack], object], *, sees_only_a_shell: bool
    ) -> None:
        self._loop, self._uplink, self._track, self._send = loop, uplink, track, send
        self._sees_only_a_shell = sees_only_a_shell
        self._timer: Timer | None = None  # while a look is under way
        self._due = 0.0
        self._question = ipc.STACK
        self._stalled = False
        self._partial: Stack | None = None  # the frames, while the collectives or the workers are still to come
        self._has_groups = False
        self._workers: dict[int, tuple[Frame, ...] | None] = {}  # those that were asked, with their answers
        self._waiters: list[Callable[[Stack], object]] = []

    def look(self, ask: AskStacks, then: Callable[[Stack], object] | None = None) -> None:
        """Sends one `Stack` within the patience. Questions that overlap share an answer."""
        track, link, question = self._track, self._track.link, _QUESTIONS[ask.detail]
        wait = ask.patience - _DUMP_WAIT
        self._stalled |= ask.stalled
        self._waiters += [then] if then else []
        order = list(_QUESTIONS.values())
        if self._timer and (order.index(question) <= order.index(self._question) or not link):
            if time.monotonic() + wait < self._due:
                self._after(wait, self._on_late)
            return
        self._question, self._partial, self._has_groups = question, None, False
        is_silent = link is not None and link.silence > SILENT and question == ipc.STACK
        if link is None or track.exiting or track.state in ("T", "t") or is_silent:
            self._make_do()
        elif not self._dump():
            link.ask(question)
            self._after(wait, self._on_late)

    def on_report(self, link: Link, report: tuple[Any, ...]) -> None:
        match report:
            case ("stack", fields, _) if link.pid in self._workers:
                stack = self._build(fields)
                self._workers[link.pid] = stack.frames
                if self._partial and stack.saving and not stack.frames[-1].file.endswith(_AWAIT_A_TASK):
                    self._partial = self._partial._replace(saving=True)
            case ("stack", fields, question) if self._timer and question == self._question and self._is_own(link):
                self._partial, self._has_groups = self._build(fields), question == ipc.STACK
                self._ask_workers(link)
            case ("groups", groups) if self._partial:
                groups = codec.build(tuple[ProcessGroup, ...], self._uplink.secrets.hide(groups))
                self._partial, self._has_groups = self._partial._replace(groups=groups), True
            case ("timed-out", fields) if link is self._track.link:
                self._send(self._build(fields)._replace(gave_up=True))
        if self._partial and self._has_groups:
            if None not in self._workers.values():
                self._finish(self._partial)
            elif self._due > time.monotonic() + _WORKER_WAIT:
                self._after(_WORKER_WAIT, self._on_late)

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._partial, self._stalled, self._workers, self._waiters = None, None, False, {}, []

    def _is_own(self, link: Link) -> bool:
        """A worker may answer after the look that asked it has ended."""
        return not link.is_worker or link is self._track.link

    def _ask_workers(self, own: Link) -> None:
        """Whoever waits for this look is about to signal the rank, and one of its workers may be saving."""
        if self._partial and (self._waiters or (not self._partial.blocked and self._question != ipc.STACK)):
            for link in [link for link in self._track.links if link.is_worker and link is not own][:_MOST_WORKERS]:
                self._workers[link.pid] = () if link.silence > SILENT else None
                link.ask(ipc.STACK)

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
        # Native code that catches every signal shows in the neighbour of ours.
        is_ours = not board.is_dump_signal_taken and not procfs.catches(link.pid, ipc.DUMP_SIGNAL - 1)
        if self._track.exiting or not is_ours or not procfs.catches(link.pid, ipc.DUMP_SIGNAL):
            return False
        board.clear_dump()
        ctypes.CDLL(None).syscall(call, link.pid, link.thread, ipc.DUMP_SIGNAL)
        self._after(_DUMP_WAIT, lambda: self._make_do(board.dumped_stack()))
        return True

    def _make_do(self, dumped: tuple[Frame, ...] = ()) -> None:
        track = self._track
        linked = track.link is not None
        known = track.position if linked and not track.exiting and not dumped else []
        stack = self._build({"frames": [codec.plain(Frame(*each)) for each in dumped or known]})
        # pickle and safetensors hold the GIL while they write.
        may_be_saving = linked and bool(stack.writing) and not track.exiting and stack.state not in ("T", "t")
        age = time.monotonic() - track.position_at if known else None
        self._finish(stack._replace(silent=linked, age=age, saving=may_be_saving))

    def _finish(self, stack: Stack) -> None:
        if self._question != ipc.STACK and not stack.blocked and not self._sees_only_a_shell:
            stack = self._with_workers(stack)
        waiters = self._waiters
        self.cancel()
        self._send(stack)
        for waiter in waiters:
            waiter(stack)

    def _with_workers(self, stack: Stack) -> Stack:
        track, link = self._track, self._track.link
        if not track.rank.pid:
            return stack
        statuses = ((pid, frames or (), procfs.status(pid)) for pid, frames in self._workers.items())
        asked = [Worker(pid, procfs.name(pid), frames, each.state) for pid, frames, each in statuses if each]
        others = workers.without_hook(track.rank.pid, [each.pid for each in track.links])
        running = [each for each in others if each.state not in ("T", "t")]
        if link is None and track.has_had_a_hook:
            unseen = running[-1:]
        elif link and link.in_group:  # its collectives can be counted, whatever its children do
            unseen = []
        else:
            unseen = [each for each in running if procfs.is_python(each.pid) or (link and each.state == "R")]
        below = set(procfs.family(track.pid, of_all_threads=True)[1:]) if track.pid else set()
        found = [*track.workers.dead(track.rank.pid), *asked, *(each for each in others if each.pid in below)]
        return stack._replace(workers=tuple(found[:_MOST_WORKERS]), unseen=unseen[0].name if unseen else "")

    def _build(self, fields: dict[str, Any]) -> Stack:
        track, hide = self._track, self._uplink.secrets.hide
        known = {
            "rank": track.rank.number,
            "stage": track.stage,
            "state": track.state,
            "busy": track.busy,
            "step": track.rank.board.step,
            "metrics": {hide(name): value for name, value in track.rank.board.metrics.items()},
            "metrics_step": track.rank.board.metrics_step,
            "writing": procfs.open_for_writing(track.pid)[-_MOST_FILES:] if track.pid else [],
        }
        stack: Stack = codec.build(Stack, hide(fields | known))
        return stack
