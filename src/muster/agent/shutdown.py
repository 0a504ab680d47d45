"""Ending an attempt's processes: the ranks first, then whatever they started, and at the deadline all by force.

Each rank's stack is taken before it is signalled. The verdict can then say where it was, and a rank that SIGTERM would
end in the middle of a save gets the signal only once it has left the save, or its grace has run out.
"""

import functools
import signal
import time
from collections.abc import Callable

from muster import formatting
from muster.agent.monitor.heartbeats import Watcher
from muster.agent.rank_process import Rank
from muster.protocol.commands import AskStacks
from muster.protocol.stacks import Stack
from muster.system import processes, procfs
from muster.system.event_loop import Loop, Timer

LEFTOVER_GRACE = 2.0
_LEFTOVER_NOTICE = 0.5  # helpers such as multiprocessing's resource tracker are gone by then
_LAST_LOOK = AskStacks(patience=0.5, detail="stack")
_LOOK_INTERVAL = 0.05
_RELAYED = (signal.SIGTERM, signal.SIGUSR1)


class Shutdown:
    def __init__(
        self,
        loop: Loop,
        ranks: list[Rank],
        watcher: Watcher,
        spared: Callable[[], list[int]],
        notify: Callable[[str], None],
        on_done: Callable[[], object],
        on_unkillable: Callable[[str], object],
    ) -> None:
        """`spared` gives the agent's own helpers, which outlive an attempt."""
        self._loop, self._ranks, self._watcher, self._spared = loop, ranks, watcher, spared
        self._notify, self._on_done, self._on_unkillable = notify, on_done, on_unkillable
        self.deadline = float("inf")
        self._signal: int | None = None
        self._timers: list[Timer] = []
        self._announced: set[int] = set()  # the ranks that were said to be saving
        self._swept = self._is_stuck = self._is_done = False

    def ask(self, number: int | None, grace: float) -> None:
        """As `events.Stop`. A later call can bring the deadline forward, but never put it back."""
        if time.monotonic() + grace < self.deadline:
            self.deadline = time.monotonic() + grace
            if number:
                self._after(grace, self._kill)
            else:
                self._after(min(grace, _LEFTOVER_NOTICE), lambda: self._name_leftovers(grace))
                self._after(grace, self._end_leftovers)
        if number == signal.SIGKILL:
            self._signal = number
            self._kill_ranks()
        elif number and self._signal is None:
            self._signal = number
            asked = [index for index, rank in enumerate(self._ranks) if rank.pid and not rank.dying]
            for index in asked:
                self._ranks[index].signalled = True
                if self._relaying(self._ranks[index]):  # it will wait in should_stop, which is known to be no save
                    self._ranks[index].board.hold()
            self._look_at(asked)
        self.review()

    def review(self) -> None:
        """Call when any child has ended: under a subreaper, the last process of a tree is always one."""
        if self._is_done or any(rank.pid for rank in self._ranks):
            return
        if not (left := self._left()):
            self._finish()
        elif self._signal and not self._swept:
            # Not before the ranks have gone: one may need a helper of its own in order to save.
            self._swept = True
            if self._signal == signal.SIGKILL:
                processes.send(left, signal.SIGKILL)
                return
            # A job that a task launched may be saving, and ends its own ranks, helpers and streams.
            # `Launched` would miss some: a joined job's followers, and jobs that a wrapper script started.
            jobs = [pid for pid in left if procfs.name(pid) == processes.COORDINATOR]
            processes.send([*jobs, *processes.descendants([*self._spared(), *jobs])], signal.SIGTERM)

    def _look_at(self, local_ranks: list[int]) -> None:
        """Signal them together once all have answered, since one's end would change what the others show."""
        stacks: dict[int, Stack] = {}

        def on_stack(local_rank: int, stack: Stack) -> None:
            stacks[local_rank] = stack
            if len(stacks) == len(local_ranks):
                self._signal_or_wait(stacks)

        for local_rank in local_ranks:
            self._watcher.look_at(local_rank, _LAST_LOOK, functools.partial(on_stack, local_rank))

    def _signal_or_wait(self, stacks: dict[int, Stack]) -> None:
        assert self._signal
        live = {index: stack for index, stack in stacks.items() if self._ranks[index].pid}
        waited_for = [index for index, stack in live.items() if self._needs_time(index, stack)]
        for rank in (self._ranks[index] for index in live if index not in waited_for):
            # Where the handler is only should_stop's, the process would have died of this signal.
            processes.send(self._relaying(rank), signal.SIGKILL)
            processes.send([-rank.pid] if rank.pid else [], self._signal)
        if saving := {live[index].rank for index in waited_for if live[index].saving} - self._announced:
            self._announced |= saving
            left = formatting.duration(max(self.deadline - time.monotonic(), 0))
            self._notify(f"waiting up to {left} for {formatting.ranks(sorted(saving))} to finish saving")
        if waited_for:
            self._after(_LOOK_INTERVAL, lambda: self._look_at(waited_for))

    def _needs_time(self, local_rank: int, stack: Stack) -> bool:
        track = self._watcher.tracks[local_rank]
        if self._signal not in _RELAYED or not track.link or stack.state in ("T", "t"):
            return False
        if not self._relaying(self._ranks[local_rank]):
            return stack.saving and not procfs.catches(track.link.pid, self._signal)
        is_between_steps = bool(stack.frames) and stack.frames[-1].function == "should_stop"
        return stack.saving or not (is_between_steps or stack.blocked or (track.waiting and track.answers))

    def _relaying(self, rank: Rank) -> list[int]:
        pids = rank.board.relaying_pids if self._signal in _RELAYED else []
        ours = set(self._left()) if set(pids) - {rank.pid} else {rank.pid}
        return [pid for pid in pids if pid in ours and procfs.is_alive(pid)]

    def _kill_ranks(self) -> None:
        for rank in self._ranks:
            if rank.pid:
                rank.signalled = True
                processes.send([-rank.pid], signal.SIGKILL)

    def _name_leftovers(self, grace: float) -> None:
        if left := self._left():
            self._notify(
                f"every rank has finished, but left running: {_names(left)}. "
                f"Waiting up to {formatting.duration(grace)} before ending that; Ctrl-C ends it now"
            )

    def _end_leftovers(self) -> None:
        self.deadline = float("inf")
        self.ask(signal.SIGTERM, LEFTOVER_GRACE)

    def _kill(self, since: float | None = None) -> None:
        late = [rank for rank in self._ranks if rank.pid]
        if late and since is None and self._signal != signal.SIGKILL:
            numbers = [rank.number for rank in late]
            self._notify(f"killing {formatting.ranks(numbers)}, still running at the end of the grace")
            for rank in late:
                rank.out_of_grace = True
        since = since or time.monotonic()
        self._kill_ranks()
        processes.send(left := self._left(), signal.SIGKILL)
        if left and not self._is_stuck and time.monotonic() - since > processes.KILL_WAIT:
            if not any(map(processes.may_signal, left)):
                self._notify(f"cannot end {_names(left)}, which belongs to another user")
                self._finish()
                return
            self._is_stuck = True
            self._on_unkillable(f"SIGKILL did not end {_names(left)}, which is stuck in the kernel")
        self._after(1 if self._is_stuck else 0.05, lambda: self._kill(since))  # again, for what was being forked
        self.review()

    def _left(self) -> list[int]:
        return processes.descendants(self._spared())

    def _after(self, seconds: float, callback: Callable[[], object]) -> None:
        self._timers.append(self._loop.after(seconds, callback))

    def _finish(self) -> None:
        self._is_done = True
        for timer in self._timers:
            timer.cancel()
        self._on_done()


def _names(pids: list[int]) -> str:
    return formatting.listing([processes.describe(pid) for pid in pids])
