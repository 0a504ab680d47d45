"""Asking ranks to write a checkpoint and stop, as on preemption.

All ranks must see `should_stop()` turn true at the same call, or they would save different steps. So each host first
holds its ranks at their next call, and reports how many calls they have made. The call after the highest count is the
agreed one. `rank/hook/progress_page.py` has the ranks' side, and `transitions.Save` has the states.

In a script that never calls `should_stop()`, Trainer and Lightning are asked in the same way, through a count of their
own. `rank/steps/saving.py` has their side.
"""

import signal
from collections.abc import Mapping

from muster import formatting
from muster.coordinator.state.hang_detector import HangDetector
from muster.coordinator.state.transitions import SAVES, Save, State, Trigger
from muster.job.model import SAVE_GRACE, Job
from muster.protocol import commands, events
from muster.protocol.commands import Command

HOLD_WAIT = 5.0
_NOTICE_INTERVAL = 60.0
_REPORT_DELAY = 3.0  # Agents report once a second, so within this time it is not known whether a rank is saving.


class GracefulStop:
    """One request for a checkpoint.

    SIGTERM and `muster stop` end the attempt whatever the script does, and have `ends_attempt`. SIGUSR1 only asks for
    a checkpoint, and the script may go on. `agreed_call` is that of an earlier request, which stands, or else 0.
    `nested_job_saves` is for a task or command that has launched a job which calls `should_stop()`.
    """

    def __init__(
        self,
        job: Job,
        number: int,
        hosts: Mapping[int, str],
        hang_detector: HangDetector,
        now: float,
        *,
        agreed_call: int,
        ends_attempt: bool,
        nested_job_saves: bool,
    ) -> None:
        self.ends_attempt, self.agreed_call = ends_attempt, agreed_call
        self.due: float | None = now + HOLD_WAIT
        self.deadline = now + job.save_grace
        self._state = State(SAVES)
        self._job, self._signal, self._ranks, self._nested_job_saves = job, number, hang_detector, nested_job_saves
        self._began = self._agreed_at = self._noticed_at = now
        self._unreported = dict(hosts)
        self._most_calls = self._most_trainer_calls = 0
        self._has_other_trainer = False

    @property
    def uses_should_stop(self) -> bool:
        return self._state.value is Save.SAVING

    def is_under_way(self, now: float, *, has_failed: bool) -> bool:
        """Return whether some rank is saving or about to, so that nothing else may stop the attempt."""
        if not self._ranks.has_live_ranks:
            return False
        if self._state.value is not Save.SAVING:
            return self._state.value is Save.AGREEING
        if now >= self.deadline:
            return False
        if self._ranks.is_saving or now - self._agreed_at < _REPORT_DELAY:
            return True
        # A checkpoint may take long. A job that is stuck, and so never comes to its next call, must not.
        last_work = max(self._ranks.moved_at, self._agreed_at)
        return self.ends_attempt and now - last_work < self._job.grace(failed=has_failed)

    def give_up(self) -> None:
        """Stop waiting for a checkpoint, because the ranks are stuck or have run out of time."""
        self._state.fire(Trigger.GIVE_UP)
        self.due = None

    def on_calls_reported(self, host: int, held: events.ShouldStopHeld, now: float) -> list[Command | events.Notice]:
        """Take in the most calls that a rank of this host has made."""
        if self._state.value is not Save.AGREEING:
            return []
        self._unreported.pop(host, None)
        self._most_calls = max(self._most_calls, held.calls)
        self._most_trainer_calls = max(self._most_trainer_calls, held.trainer_calls)
        self._has_other_trainer |= held.has_other_trainer
        return [] if self._unreported else self._agree(now)

    def tick(self, now: float) -> list[Command | events.Notice]:
        """Act on `due`."""
        if self._state.value is Save.AGREEING:
            return self._wait_for_hosts(now)
        if self._asks_trainers and self._has_training_ended(now):
            self.give_up()
            text = "training has ended, so no step is left at which to save; stopping on SIGTERM"
            return [events.Notice(text), commands.Stop(signal.SIGTERM, self._job.grace(failed=False))]
        waited = formatting.duration(now - self._began)
        if not self.is_under_way(now, has_failed=False):
            self.give_up()
            text = f"ranks have not stopped after {waited}; --shutdown-timeout sets that limit"
            return [events.Notice(text), commands.Stop(signal.SIGTERM, self._job.grace(failed=True))]
        self.due = min(now + 1, self.deadline)
        if now - self._noticed_at < _NOTICE_INTERVAL:
            return []
        self._noticed_at, left = now, formatting.duration(self.deadline - now)
        return [events.Notice(f"still waiting for ranks to save after {waited}; they have {left} more")]

    @property
    def _asks_trainers(self) -> bool:
        return self._most_trainer_calls > 0 and not self._most_calls and not self._has_other_trainer

    def _has_training_ended(self, now: float) -> bool:
        """Return whether the trainers had taken their last step when they were asked."""
        is_known = now - self._agreed_at >= _REPORT_DELAY and not self._ranks.has_ended_ranks
        return is_known and not self._ranks.is_listening

    def _wait_for_hosts(self, now: float) -> list[Command | events.Notice]:
        """Keep waiting, because a host that has not answered may be past any call that the others would choose."""
        if not (self._most_calls or self._most_trainer_calls or self._ranks.is_listening):
            return self._agree(now)
        names = formatting.listing(list(self._unreported.values()))
        if now < self.deadline:
            self.due = min(now + _NOTICE_INTERVAL, self.deadline)
            return [events.Notice(f"waiting for {names} to answer, so that all ranks stop at one step")]
        self.give_up()
        notice = events.Notice(f"{names} did not answer, so no rank is asked to save")
        if self.ends_attempt:
            return [notice, commands.Stop(signal.SIGTERM, self._job.grace(failed=True))]
        return [notice, commands.StopAtCall(0)]

    def _agree(self, now: float) -> list[Command | events.Notice]:
        self._agreed_at, self.deadline, self.due = now, now + self._job.save_grace, None
        self.agreed_call = self.agreed_call or self._most_calls + 1
        stop_at = commands.StopAtCall(self.agreed_call)
        if self._asks_trainers:
            return self._ask_trainers(stop_at._replace(trainer_call=self._most_trainer_calls + 1), now)
        if not self._most_calls:
            self._state.fire(Trigger.NO_CALLS_SEEN)
            return self._send_signal(stop_at)
        self._state.fire(Trigger.CALL_AGREED)
        if self.ends_attempt:
            self.due = min(now + 1, self.deadline)
        text = "asking all ranks to save a checkpoint and stop: should_stop() returns true from its next call on"
        return [events.Notice(text), stop_at]

    def _ask_trainers(self, stop_at: commands.StopAtCall, now: float) -> list[Command | events.Notice]:
        """After SIGUSR1 the trainers go on. They may not be requeued, and may yet finish before the time limit."""
        if not self.ends_attempt:
            self._state.fire(Trigger.NO_CALLS_SEEN)
            return [events.Notice("asking the trainer to write a checkpoint at its next step, and to go on"), stop_at]
        self._state.fire(Trigger.CALL_AGREED)
        self.due = min(now + 1, self.deadline)
        text = "asking the trainer to write a checkpoint at its next step, and to stop"
        return [events.Notice(text), stop_at._replace(trainer_stops=True)]

    def _send_signal(self, stop_at: commands.StopAtCall) -> list[Command | events.Notice]:
        if not self.ends_attempt:
            return [stop_at, commands.ForwardSignal(self._signal)]
        grace = self._job.grace(failed=False)
        if self._nested_job_saves and self._job.shutdown_timeout is None:
            grace += SAVE_GRACE  # That job sees whether it is saving or stuck, and keeps its own limits.
        stop = commands.Stop(self._signal, grace)
        if self._job.supervision.defers_to_launches:  # Each launch says for itself how long its ranks have.
            return [stop_at, stop]
        text = f"stopping on {formatting.signal_name(self._signal)}: ranks have {formatting.duration(grace)}"
        return [events.Notice(text), stop_at, stop]
