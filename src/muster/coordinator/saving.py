"""Asking ranks to save and stop, as on preemption. `rank/hook/progress_page.py` has the protocol. No I/O."""

import signal
from collections.abc import Iterable

from muster import words
from muster.agent import events
from muster.agent.events import Command
from muster.coordinator.watch import Watch
from muster.job.model import Job

HOLD_WAIT = 5.0
SAVE_GRACE = 600.0


class Saving:
    """A `firm` request ends the attempt whatever the script does. Any other is only a warning, which it may outlive."""

    def __init__(
        self, job: Job, number: int, hosts: Iterable[int], now: float, call: int, *, firm: bool, inner_listens: bool
    ) -> None:
        """`call` is the one at which an earlier request made should_stop true, which stands; else 0.

        `inner_listens` is for a task, if a job that it launched calls should_stop.
        """
        self.number, self.firm, self.call = number, firm, call
        self.due: float | None = now + HOLD_WAIT
        self.cooperative = False  # the script calls should_stop
        self._job, self._began, self._inner_listens = job, now, inner_listens
        self._unheard: set[int] | None = set(hosts)
        self._calls = 0

    @property
    def holding(self) -> bool:
        return self._unheard is not None

    def heard(self, host: int, calls: int, now: float) -> list[Command | events.Notice]:
        if self._unheard is None:
            return []
        self._unheard.discard(host)
        self._calls = max(self._calls, calls)
        return [] if self._unheard else self._decide(now)

    def tick(self, watch: Watch, now: float) -> list[Command | events.Notice]:
        if self.holding:
            return self._decide(now)
        grace = self._job.grace(failed=False)
        # A save may take long. What must not is a job that is stuck, and so never comes to its next call.
        at_work = watch.is_saving or now - watch.moved_at < grace
        if self._job.shutdown_timeout is None and at_work and now - self._began < SAVE_GRACE:
            self.due = min(now + grace, self._began + SAVE_GRACE)
            return []
        self.due = None
        text = f"ranks have not stopped after {words.duration(now - self._began)}; --shutdown-timeout sets that limit"
        return [events.Notice(text), events.Stop(signal.SIGTERM, self._job.grace(failed=True))]

    def _decide(self, now: float) -> list[Command | events.Notice]:
        self._unheard, self.due = None, None
        self.cooperative = self._calls > 0
        name, grace = words.signal_name(self.number), self._job.grace(failed=False)
        self.call = self.call or self._calls + 1
        stop_at = events.StopAt(self.call)
        if self.cooperative:
            self.due = now + grace if self.firm else None
            return [
                events.Notice(f"should_stop() turns true on every rank, at its call number {stop_at.call}"),
                stop_at,
            ]
        if not self.firm:
            return [stop_at, events.Warn(self.number)]
        if self._inner_listens and self._job.shutdown_timeout is None:
            grace += SAVE_GRACE  # that job sees whether it is saving or stuck, and keeps its own limits
        if self._job.is_command:  # each launch says for itself how long its ranks have
            return [stop_at, events.Stop(self.number, grace)]
        return [
            events.Notice(f"stopping on {name}: ranks have {words.duration(grace)}"),
            stop_at,
            events.Stop(self.number, grace),
        ]
