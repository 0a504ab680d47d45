"""Ending an attempt's processes: the ranks first, then whatever they started, and at the deadline all by force."""

import signal
import time
from collections.abc import Callable

from muster import words
from muster.agent import processes, procfs
from muster.agent.loop import Loop, Timer
from muster.agent.ranks import Rank

_LEFTOVER_NOTICE = 0.5  # helpers such as multiprocessing's resource tracker are gone by then
LEFTOVER_GRACE = 2.0


class Shutdown:
    def __init__(
        self,
        loop: Loop,
        ranks: list[Rank],
        spared: Callable[[], list[int]],
        notify: Callable[[str], None],
        on_done: Callable[[], object],
    ) -> None:
        """`spared` gives the agent's own helpers, which outlive an attempt."""
        self._loop, self._ranks, self._spared = loop, ranks, spared
        self._notify, self._on_done = notify, on_done
        self._signal: int | None = None
        self._deadline = float("inf")
        self._timers: list[Timer] = []
        self._swept = False

    def ask(self, number: int | None, grace: float) -> None:
        """As `events.Stop`. A later call can bring the deadline forward, but never put it back."""
        if number and (self._signal is None or number == signal.SIGKILL):
            self._signal = number
            self._signal_ranks(number)
        if time.monotonic() + grace < self._deadline:
            self._deadline = time.monotonic() + grace
            if number:
                self._after(grace, self._kill)
            else:
                self._after(min(grace, _LEFTOVER_NOTICE), lambda: self._name_leftovers(grace))
                self._after(grace, self._end_leftovers)
        self.review()

    def review(self) -> None:
        """Call when any child has ended: under a subreaper, the last process of a tree is always one."""
        if any(rank.pid for rank in self._ranks):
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

    def _signal_ranks(self, number: int) -> None:
        for rank in self._ranks:
            if rank.pid and (not rank.dying or number == signal.SIGKILL):
                rank.signalled = True
                # Where the handler is only should_stop's, the process would have died of this signal.
                relaying = number in (signal.SIGTERM, signal.SIGUSR1) and rank.board.relaying_pid
                if relaying and (relaying == rank.pid or relaying in self._left()):
                    processes.send([relaying], signal.SIGKILL)
                processes.send([-rank.pid], number)

    def _name_leftovers(self, grace: float) -> None:
        if left := self._left():
            self._notify(
                f"every rank has finished, but left running: {_names(left)}. "
                f"Waiting up to {words.duration(grace)} before ending that; Ctrl-C ends it now"
            )

    def _end_leftovers(self) -> None:
        self._deadline = float("inf")
        self.ask(signal.SIGTERM, LEFTOVER_GRACE)

    def _kill(self, since: float | None = None) -> None:
        late = [rank.number for rank in self._ranks if rank.pid]
        if late and since is None and self._signal != signal.SIGKILL:
            self._notify(f"killing {words.ranks(late)}, still running at the end of the grace")
        since = since or time.monotonic()
        self._signal_ranks(signal.SIGKILL)
        processes.send(left := self._left(), signal.SIGKILL)
        if time.monotonic() - since < processes.KILL_WAIT:
            self._after(0.05, lambda: self._kill(since))  # again, for what was being forked just now
            self.review()
        else:
            self._notify(f"SIGKILL did not end {_names(left)}: it is stuck in the kernel, or belongs to another user")
            self._finish()

    def _left(self) -> list[int]:
        return processes.descendants(self._spared())

    def _after(self, seconds: float, callback: Callable[[], object]) -> None:
        self._timers.append(self._loop.after(seconds, callback))

    def _finish(self) -> None:
        for timer in self._timers:
            timer.cancel()
        self._on_done()


def _names(pids: list[int]) -> str:
    return words.listing([processes.describe(pid) for pid in pids])
