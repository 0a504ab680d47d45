"""Collect one rank's stack, collectives and workers.

The rank's hook is asked first. If it cannot answer, as when native code holds the GIL, a signal makes faulthandler dump
the stack. If that is not safe either, the stack from the last sample is used.
"""

import ctypes
import os
import time
from collections.abc import Callable
from typing import Any

from muster.agent.connection import Uplink
from muster.agent.monitor.activity import UNRESPONSIVE_AFTER, RankActivity, processes_without_hook
from muster.agent.monitor.hook_server import HookConnection
from muster.protocol import codec
from muster.protocol.commands import AskStacks
from muster.protocol.stacks import Frame, ProcessGroup, Stack, Worker
from muster.rank import ipc
from muster.system import procfs
from muster.system.event_loop import Loop, Timer

_STUCK_AFTER = 10.0  # a rank that has run no Python for this many seconds is stuck, whatever the others do
_DUMP_WAIT = 0.2
_WORKER_WAIT = 0.5
_MAX_WORKERS = 64
_MAX_FILES = 16
_IDLE_WORKER_FILES = ("/connection.py", "/queues.py", "/synchronize.py", "/selectors.py")
_TGKILL = {"x86_64": 234, "aarch64": 131, "ppc64le": 250}  # the number of that system call
# The answer to each request includes the answers to those before it.
_REQUESTS = {"stack": ipc.STACK, "collectives": ipc.COLLECTIVES, "history": ipc.HISTORY}


class StackCollector:
    """Collects the stack of one rank on request.

    `sees_only_a_shell` is for a task or a command, whose Python processes are not expected to have this hook.
    """

    def __init__(
        self,
        loop: Loop,
        uplink: Uplink,
        activity: RankActivity,
        send: Callable[[Stack], object],
        *,
        sees_only_a_shell: bool,
    ) -> None:
        self._loop, self._uplink, self._activity, self._send = loop, uplink, activity, send
        self._sees_only_a_shell = sees_only_a_shell
        self._timer: Timer | None = None  # set while a request is in progress
        self._due = 0.0
        self._request = ipc.STACK
        self._stalled = False
        self._partial: Stack | None = None  # the frames, while the collectives or the workers are still to come
        self._has_groups = False
        self._workers: dict[int, tuple[Frame, ...] | None] = {}  # the workers that were asked; None until they answer
        self._callbacks: list[Callable[[Stack], object]] = []

    def collect(self, ask: AskStacks, callback: Callable[[Stack], object] | None = None) -> None:
        """Send one `Stack` within `ask.patience` seconds, and pass it to `callback`. Overlapping requests share it."""
        activity, link, request = self._activity, self._activity.link, _REQUESTS[ask.detail]
        wait = ask.patience - _DUMP_WAIT
        self._stalled |= ask.stalled
        self._callbacks += [callback] if callback else []
        order = list(_REQUESTS.values())
        if self._timer and (order.index(request) <= order.index(self._request) or not link):
            if time.monotonic() + wait < self._due:
                self._after(wait, self._on_timeout)
            return
        self._request, self._partial, self._has_groups = request, None, False
        is_unresponsive = link is not None and link.unanswered_for > UNRESPONSIVE_AFTER and request == ipc.STACK
        if link is None or activity.exiting or activity.state in ("T", "t") or is_unresponsive:
            self._finish_without_hook()
        elif not self._request_dump():
            link.ask(request)
            self._after(wait, self._on_timeout)

    def on_report(self, link: HookConnection, report: tuple[Any, ...]) -> None:
        """Handle one part of a hook's answer, and finish once all parts have arrived."""
        match report:
            case ("stack", fields, _) if link.pid in self._workers:
                stack = self._build(fields)
                self._workers[link.pid] = stack.frames
                if self._partial and stack.saving and not stack.frames[-1].file.endswith(_IDLE_WORKER_FILES):
                    self._partial = self._partial._replace(saving=True)
            case ("stack", fields, request) if self._timer and request == self._request and self._is_own(link):
                self._partial, self._has_groups = self._build(fields), request == ipc.STACK
                self._ask_workers(link)
            case ("groups", groups) if self._partial:
                groups = codec.build(tuple[ProcessGroup, ...], self._uplink.secrets.hide(groups))
                self._partial, self._has_groups = self._partial._replace(groups=groups), True
            case ("timed-out", fields) if link is self._activity.link:
                self._send(self._build(fields)._replace(gave_up=True))
        if self._partial and self._has_groups:
            if None not in self._workers.values():
                self._finish(self._partial)
            elif self._due > time.monotonic() + _WORKER_WAIT:
                self._after(_WORKER_WAIT, self._on_timeout)

    def cancel(self) -> None:
        """Abandon the request in progress."""
        if self._timer:
            self._timer.cancel()
        self._timer, self._partial, self._stalled, self._workers, self._callbacks = None, None, False, {}, []

    def _is_own(self, link: HookConnection) -> bool:
        """Return whether a connection represents the rank. A worker may answer after the request to it has ended."""
        return not link.is_worker or link is self._activity.link

    def _ask_workers(self, own: HookConnection) -> None:
        """Ask the rank's workers for their stacks, if those can matter.

        They do if the rank may be waiting for a worker. They also do if there is a callback, because its owner is about
        to signal the rank, and a worker may be saving a checkpoint.
        """
        if self._partial and (self._callbacks or (not self._partial.blocked and self._request != ipc.STACK)):
            for link in [link for link in self._activity.links if link.is_worker and link is not own][:_MAX_WORKERS]:
                self._workers[link.pid] = () if link.unanswered_for > UNRESPONSIVE_AFTER else None
                link.ask(ipc.STACK)

    def _after(self, seconds: float, callback: Callable[[], object]) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._due = self._loop.after(seconds, callback), time.monotonic() + seconds

    def _on_timeout(self) -> None:
        if self._partial:
            self._finish(self._partial)
        elif not self._request_dump():
            self._finish_without_hook()

    def _request_dump(self) -> bool:
        """Have faulthandler dump the stack of a rank that is stuck and cannot answer. Return whether that was done.

        The signal goes to the hook's own thread, which is waiting for the GIL. The script's threads never see the
        signal, so it interrupts none of their sleeps.
        """
        link, call, page = self._activity.link, _TGKILL.get(os.uname().machine), self._activity.rank.page
        if not (link and call and link.unanswered_for > (UNRESPONSIVE_AFTER if self._stalled else _STUCK_AFTER)):
            return False
        # Native code that catches every signal is recognised by its handler for the neighbouring signal.
        is_signal_free = not page.is_dump_signal_taken and not procfs.catches(link.pid, ipc.DUMP_SIGNAL - 1)
        if self._activity.exiting or not is_signal_free or not procfs.catches(link.pid, ipc.DUMP_SIGNAL):
            return False
        page.clear_dump()
        ctypes.CDLL(None).syscall(call, link.pid, link.thread, ipc.DUMP_SIGNAL)
        self._after(_DUMP_WAIT, lambda: self._finish_without_hook(page.dumped_stack()))
        return True

    def _finish_without_hook(self, dumped: tuple[Frame, ...] = ()) -> None:
        """Finish with faulthandler's dump, or else with the stack from the last sample."""
        activity = self._activity
        linked = activity.link is not None
        known = activity.position if linked and not activity.exiting and not dumped else []
        frames = dumped or [Frame(file, line, function) for file, line, function in known]
        stack = self._build({"frames": [codec.plain(frame) for frame in frames]})
        # pickle and safetensors hold the GIL while they write.
        may_be_saving = linked and bool(stack.writing) and not activity.exiting and stack.state not in ("T", "t")
        age = time.monotonic() - activity.position_at if known else None
        self._finish(stack._replace(silent=linked, age=age, saving=may_be_saving))

    def _finish(self, stack: Stack) -> None:
        if self._request != ipc.STACK and not stack.blocked and not self._sees_only_a_shell:
            stack = self._with_workers(stack)
        callbacks = self._callbacks
        self.cancel()
        self._send(stack)
        for callback in callbacks:
            callback(stack)

    def _with_workers(self, stack: Stack) -> Stack:
        """Add the rank's child processes: the dead ones, those that were asked, and those without a hook."""
        activity = self._activity
        if not activity.rank.pid:
            return stack
        statuses = ((pid, frames or (), procfs.status(pid)) for pid, frames in self._workers.items())
        asked = [Worker(pid, procfs.name(pid), frames, each.state) for pid, frames, each in statuses if each]
        others = processes_without_hook(activity.rank.pid, [each.pid for each in activity.links])
        unseen = self._unobserved(others)
        below = set(procfs.process_tree(activity.pid, of_all_threads=True)[1:]) if activity.pid else set()
        found = [*activity.workers.dead(activity.rank.pid), *asked, *(each for each in others if each.pid in below)]
        return stack._replace(workers=tuple(found[:_MAX_WORKERS]), unseen=unseen[0].name if unseen else "")

    def _unobserved(self, without_hook: list[Worker]) -> list[Worker]:
        """Return those processes without a hook in which the training may be going on unseen."""
        link = self._activity.link
        running = [each for each in without_hook if each.state not in ("T", "t")]
        if link is None and self._activity.has_had_a_hook:
            return running[-1:]
        if link and link.in_group:  # the rank's collectives can be counted, whatever its children do
            return []
        return [each for each in running if procfs.is_python(each.pid) or (link and each.state == "R")]

    def _build(self, fields: dict[str, Any]) -> Stack:
        """Return a `Stack` from the hook's fields and what the agent knows, with secrets hidden."""
        activity, hide = self._activity, self._uplink.secrets.hide
        known = {
            "rank": activity.rank.number,
            "stage": activity.stage,
            "state": activity.state,
            "busy": activity.busy,
            "step": activity.rank.page.step,
            "metrics": {hide(name): value for name, value in activity.rank.page.metrics.items()},
            "metrics_step": activity.rank.page.metrics_step,
            "writing": procfs.open_for_writing(activity.pid)[-_MAX_FILES:] if activity.pid else [],
        }
        stack: Stack = codec.build(Stack, hide(fields | known))
        return stack
