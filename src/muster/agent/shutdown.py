"""Shut an attempt down: signal the ranks, then whatever they started, and at the deadline kill everything.

Each rank's stack is taken before the rank is signalled, so that the verdict can say where it was. If SIGTERM would kill
a rank in the middle of saving a checkpoint, the signal is held back until the save ends or the shutdown timeout runs
out.
"""

import functools
import signal
import time
from collections.abc import Callable

from muster import formatting
from muster.agent.monitor.heartbeats import RankMonitor
from muster.agent.rank_process import Rank
from muster.protocol.commands import AskStacks
from muster.protocol.stacks import Stack
from muster.system import processes, procfs
from muster.system.event_loop import Loop, Timer

LEFTOVER_GRACE = 2.0
_LEFTOVER_NOTICE = 0.5  # seconds; helpers such as multiprocessing's resource tracker have exited by then
_STACK_REQUEST = AskStacks(patience=0.5, detail="stack")
_STACK_INTERVAL = 0.05
_RELAYED = (signal.SIGTERM, signal.SIGUSR1)  # a process that calls should_stop catches these, and relays them


class Shutdown:
    """The shutdown of one attempt's processes. `spared` returns the agent's own helpers, which outlive an attempt."""

    def __init__(
        self,
        loop: Loop,
        ranks: list[Rank],
        monitor: RankMonitor,
        spared: Callable[[], list[int]],
        notify: Callable[[str], None],
        on_done: Callable[[], object],
        on_unkillable: Callable[[str], object],
    ) -> None:
        self._loop, self._ranks, self._monitor, self._spared = loop, ranks, monitor, spared
        self._notify, self._on_done, self._on_unkillable = notify, on_done, on_unkillable
        self.deadline = float("inf")
        self._signal: int | None = None
        self._signalled_at = 0.0
        self._timers: list[Timer] = []
        self._awaiting_signal: set[int] = set()  # the local ranks whose signal is being held back
        self._announced: set[int] = set()  # the ranks already named in a notice that they are saving
        self._has_signalled_leftovers = self._is_stuck = self._is_done = False

    def request(self, number: int | None, grace: float) -> None:
        """Carry out a `commands.Stop`. A later call can make the deadline earlier, but never later."""
        now = time.monotonic()
        if now + grace < self.deadline:
            self.deadline = now + grace
            if number:
                self._after(grace, self._kill)
            else:
                self._after(min(grace, _LEFTOVER_NOTICE), lambda: self._announce_leftovers(grace))
                self._after(grace, self._end_leftovers)
        if number == signal.SIGKILL:
            self._signal = number
            self._kill_ranks()
        elif number and self._signal is None:
            self._signal, self._signalled_at = number, now
            asked = [index for index, rank in enumerate(self._ranks) if rank.pid and not rank.dying]
            self._awaiting_signal = set(asked)
            for index in asked:
                self._ranks[index].signalled = True
                # Make it wait in should_stop, where it is certainly not saving.
                if self._relaying_pids(self._ranks[index]) and self._ranks[index].page.calls:
                    self._ranks[index].page.hold()
            self._request_stacks(asked)
        self.check()

    def on_exit_handlers_done(self, local_rank: int) -> None:
        """Send a held signal to a rank that has failed meanwhile, since unloading torch would delay the restart."""
        if local_rank in self._awaiting_signal and self._ranks[local_rank].dying and self._signal == signal.SIGTERM:
            self._send_signal(local_rank)

    def check(self) -> None:
        """Finish if no process is left, or signal the leftovers once the ranks have exited.

        Call this whenever a child has exited. Under a subreaper, the last process of a tree is always a child.
        """
        if self._is_done or any(rank.pid for rank in self._ranks):
            return
        if not (left := self._remaining_processes()):
            self._finish()
        elif self._signal and not self._has_signalled_leftovers:
            # This waits until the ranks have exited, because a rank may need its own helper process in order to save.
            self._has_signalled_leftovers = True
            if self._signal == signal.SIGKILL:
                processes.send(left, signal.SIGKILL)
                return
            # A nested job may be saving, and shuts down its own ranks, helpers and streams, so only its coordinator is
            # signalled. Coordinators are found by process name, because the rank's record of its nested job would miss
            # a joined job's followers, and jobs that a wrapper script started.
            jobs = [pid for pid in left if procfs.name(pid) == processes.COORDINATOR]
            processes.send([*jobs, *processes.descendants([*self._spared(), *jobs])], signal.SIGTERM)

    def _request_stacks(self, local_ranks: list[int]) -> None:
        """Collect these ranks' stacks before signalling any, since one rank's exit would change the others' stacks."""
        stacks: dict[int, Stack] = {}

        def on_stack(local_rank: int, stack: Stack) -> None:
            stacks[local_rank] = stack
            if len(stacks) == len(local_ranks):
                self._signal_or_wait(stacks)

        for local_rank in local_ranks:
            self._monitor.request_stack(local_rank, _STACK_REQUEST, functools.partial(on_stack, local_rank))

    def _signal_or_wait(self, stacks: dict[int, Stack]) -> None:
        """Signal the ranks that can be stopped now, and check the others again shortly."""
        live = {index: stack for index, stack in stacks.items() if self._ranks[index].pid}
        waited_for = [index for index, stack in live.items() if self._needs_time(index, stack)]
        for index in sorted(live.keys() - waited_for):
            self._send_signal(index)
        if saving := {live[index].rank for index in waited_for if live[index].saving} - self._announced:
            self._announced |= saving
            left = formatting.duration(max(self.deadline - time.monotonic(), 0))
            self._notify(f"waiting up to {left} for {formatting.ranks(sorted(saving))} to finish saving")
        if waited_for:
            self._after(_STACK_INTERVAL, lambda: self._request_stacks(waited_for))

    def _send_signal(self, local_rank: int) -> None:
        assert self._signal
        rank = self._ranks[local_rank]
        self._awaiting_signal.discard(local_rank)
        # A process whose only handler is should_stop's would otherwise have died of this signal, so kill it.
        processes.send(self._relaying_pids(rank), signal.SIGKILL)
        processes.send([-rank.pid] if rank.pid else [], self._signal)

    def _needs_time(self, local_rank: int, stack: Stack) -> bool:
        """Return whether to hold the signal back, because the rank is saving or has yet to reach `should_stop`."""
        activity = self._monitor.activities[local_rank]
        if self._signal not in _RELAYED or not activity.link or stack.state in ("T", "t"):
            return False
        if not self._relaying_pids(self._ranks[local_rank]):
            return stack.saving and not procfs.catches(activity.link.pid, self._signal)
        if not self._ranks[local_rank].page.calls:  # only its trainer relays the signal
            return stack.saving
        is_between_steps = bool(stack.frames) and stack.frames[-1].function == "should_stop"
        return stack.saving or not (is_between_steps or stack.blocked or (activity.waiting and activity.is_responsive))

    def _relaying_pids(self, rank: Rank) -> list[int]:
        """Return the rank's live processes that would survive the signal only because they call `should_stop`."""
        pids = rank.page.relaying_pids if self._signal in _RELAYED else []
        descendants = set(self._remaining_processes()) if set(pids) - {rank.pid} else {rank.pid}
        return [pid for pid in pids if pid in descendants and procfs.is_alive(pid)]

    def _kill_ranks(self) -> None:
        for rank in self._ranks:
            if rank.pid:
                rank.signalled = True
                processes.send([-rank.pid], signal.SIGKILL)

    def _announce_leftovers(self, grace: float) -> None:
        if left := self._remaining_processes():
            self._notify(
                f"every rank has finished, but the job left running: {_names(left)}. "
                f"Waiting up to {formatting.duration(grace)} before sending SIGTERM; press Ctrl-C to stop now"
            )

    def _end_leftovers(self) -> None:
        self.deadline = float("inf")
        self.request(signal.SIGTERM, LEFTOVER_GRACE)

    def _kill(self, since: float | None = None) -> None:
        """Send SIGKILL to everything that is left, and repeat until nothing is.

        `since` is the time of the first SIGKILL.
        """
        late = [rank for rank in self._ranks if rank.pid]
        if late and since is None and self._signal != signal.SIGKILL:
            names = formatting.ranks([rank.number for rank in late])
            waited = formatting.duration(round(self.deadline - self._signalled_at, 1))
            self._notify(
                f"{names} did not exit within {waited} of being asked to stop (--shutdown-timeout); sending SIGKILL"
            )
            for rank in late:
                rank.out_of_grace = True
        since = since or time.monotonic()
        self._kill_ranks()
        processes.send(left := self._remaining_processes(), signal.SIGKILL)
        if left and not self._is_stuck and time.monotonic() - since > processes.KILL_WAIT:
            if not any(map(processes.may_signal, left)):
                self._notify(f"cannot kill {_names(left)}, which belongs to another user")
                self._finish()
                return
            self._is_stuck = True
            self._on_unkillable(f"SIGKILL did not end {_names(left)}, which is stuck in the kernel")
        # Repeat, in case a process was being forked.
        self._after(1 if self._is_stuck else 0.05, lambda: self._kill(since))
        self.check()

    def _remaining_processes(self) -> list[int]:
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
