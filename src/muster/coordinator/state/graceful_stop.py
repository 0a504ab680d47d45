"""Asking ranks to save and stop, as on preemption. `rank/hook/progress_page.py` has the protocol. No I/O."""

import signal
from collections.abc import Mapping

from muster import formatting
from muster.coordinator.state.hang_detector import Watch
from muster.job.model import SAVE_GRACE, Job
from muster.protocol import commands, events
from muster.protocol.commands import Command

HOLD_WAIT = 5.0
_NOTICE_INTERVAL = 60.0
_UNTIL_TOLD_IS_KNOWN = 3.0  # agents report once a second


class Saving:
    """A `firm` request ends the attempt whatever the script does. Any other is only a warning, which it may outlive."""

    def __init__(
        self,
        job: Job,
        number: int,
        hosts: Mapping[int, str],
        watch: Watch,
        now: float,
        call: int,
        *,
        firm: bool,
        inner_listens: bool,
    ) -> None:
        """`call` is the one at which an earlier request made should_stop true, which stands; else 0.

        `inner_listens` is for a task, if a job that it launched calls should_stop.
        """
        self.number, self.firm, self.call = number, firm, call
        self.due: float | None = now + HOLD_WAIT
        self.cooperative = False  # the script calls should_stop
        self.deadline = now + job.save_grace
        self._job, self._watch, self._inner_listens = job, watch, inner_listens
        self._began = self._decided_at = self._noticed_at = now
        self._unheard: dict[int, str] | None = dict(hosts)
        self._calls = 0
        self._is_over = False

    @property
    def holding(self) -> bool:
        return self._unheard is not None

    def is_under_way(self, now: float, *, has_failed: bool) -> bool:
        """Return whether some rank is saving or about to, so that nothing else may stop the attempt."""
        if self._is_over or not self._watch.has_live_ranks:
            return False
        if self.holding:
            return True
        if not self.cooperative or now >= self.deadline:
            return False
        if self._watch.is_saving or now - self._decided_at < _UNTIL_TOLD_IS_KNOWN:
            return True
        # A save may take long. What must not is a job that is stuck, and so never comes to its next call.
        last_work = max(self._watch.moved_at, self._decided_at)
        return self.firm and now - last_work < self._job.grace(failed=has_failed)

    def give_up(self) -> None:
        """The ranks are proved to be waiting for something that cannot come."""
        self._is_over = True

    def heard(self, host: int, calls: int, now: float) -> list[Command | events.Notice]:
        if self._unheard is None:
            return []
        self._unheard.pop(host, None)
        self._calls = max(self._calls, calls)
        return [] if self._unheard else self._decide(now)

    def tick(self, now: float) -> list[Command | events.Notice]:
        if self._unheard is not None:
            return self._wait_for_hosts(list(self._unheard.values()), now)
        waited = formatting.duration(now - self._began)
        if not self.is_under_way(now, has_failed=False):
            self.due, self._is_over = None, True
            text = f"ranks have not stopped after {waited}; --shutdown-timeout sets that limit"
            return [events.Notice(text), commands.Stop(signal.SIGTERM, self._job.grace(failed=True))]
        self.due = min(now + 1, self.deadline)
        if now - self._noticed_at < _NOTICE_INTERVAL:
            return []
        self._noticed_at = now
        text = (
            f"still waiting for ranks to save after {waited}; they have {formatting.duration(self.deadline - now)} more"
        )
        return [events.Notice(text)]

    def _wait_for_hosts(self, names: list[str], now: float) -> list[Command | events.Notice]:
        """A host that has not answered may be past any call that the others would choose."""
        if not (self._calls or self._watch.is_listening):
            return self._decide(now)
        if now < self.deadline:
            self.due = min(now + _NOTICE_INTERVAL, self.deadline)
            return [
                events.Notice(f"waiting for {formatting.listing(names)} to answer, so that all ranks stop at one step")
            ]
        self._unheard, self.due, self._is_over = None, None, True
        notice = events.Notice(f"{formatting.listing(names)} did not answer, so no rank is asked to save")
        return [
            notice,
            commands.Stop(signal.SIGTERM, self._job.grace(failed=True)) if self.firm else commands.StopAtCall(0),
        ]

    def _decide(self, now: float) -> list[Command | events.Notice]:
        self._unheard, self.due = None, None
        self._decided_at, self.deadline = now, now + self._job.save_grace
        self.cooperative = self._calls > 0
        name, grace = formatting.signal_name(self.number), self._job.grace(failed=False)
        self.call = self.call or self._calls + 1
        stop_at = commands.StopAtCall(self.call)
        if self.cooperative:
            self.due = min(now + 1, self.deadline) if self.firm else None
            return [
                events.Notice(f"should_stop() turns true on every rank, at its call number {stop_at.call}"),
                stop_at,
            ]
        if not self.firm:
            return [stop_at, commands.ForwardSignal(self.number)]
        if self._inner_listens and self._job.shutdown_timeout is None:
            grace += SAVE_GRACE  # that job sees whether it is saving or stuck, and keeps its own limits
        if self._job.is_command:  # each launch says for itself how long its ranks have
            return [stop_at, commands.Stop(self.number, grace)]
        return [
            events.Notice(f"stopping on {name}: ranks have {formatting.duration(grace)}"),
            stop_at,
            commands.Stop(self.number, grace),
        ]
