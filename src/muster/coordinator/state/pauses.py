"""A coordinator that was paused, as when its laptop slept. Its hosts end their ranks, which is no fault of theirs."""

from muster import formatting
from muster.coordinator.state.restarts import RunHistory
from muster.job.model import Job
from muster.protocol import events
from muster.protocol.verdict import Cause, FailedAttempt, Verdict


class CoordinatorPauses:
    """Follows the recorded events, so that it can give such an attempt its true cause, and start the job again."""

    def __init__(self, job: Job, history: RunHistory, now: float) -> None:
        self._restarts_left = job.max_restarts
        self._failed_attempts = {each.attempt: each for each in history.failed_attempts}
        self._paused_for = 0.0  # The length of the pause that cost this attempt a host.
        self._attempt, self._began = 0, now
        self._step: int | None = None
        self._has_used_restart = False

    def on_host_left(self, paused_for: float) -> None:
        """Note that a host left because the coordinator was silent for this long."""
        self._paused_for = paused_for

    def add(self, event: events.Event, now: float) -> None:
        """Take in an event that the coordinator has recorded or observed."""
        match event:
            case events.Planned(attempt):
                self._attempt, self._began = attempt, now
                self._paused_for, self._step, self._has_used_restart = 0.0, None, False
            case events.Retrying(_, left):
                self._restarts_left, self._has_used_restart = left, True
            case FailedAttempt(attempt):
                self._failed_attempts[attempt] = event
            case events.Heartbeat(ranks):
                steps = [self._step, *(each.step for each in ranks)]
                self._step = max((step for step in steps if step is not None), default=None)

    def true_cause(self, verdict: Verdict, host_timeout: float) -> Cause | None:
        """Return the pause as a cause, if the verdict blames a host for it."""
        if not (self._paused_for and verdict.cause and verdict.cause.source == "host"):
            return None
        text = f"Muster's own process, the coordinator, was paused for {formatting.duration(self._paused_for)}"
        evidence = (
            "That happens when its machine sleeps, or when the process is stopped.",
            f"Hosts end their ranks after {formatting.duration(host_timeout)} without a word from it, and did so.",
        )
        hint = "start the job from a machine that stays awake, or raise --host-timeout"
        return Cause("setup", text, text, hint=hint, evidence=evidence, source="muster", transient=True)

    def retry(self, cause: Cause, seconds: float, now: float) -> tuple[int, RunHistory] | None:
        """Return the restarts that are left after one more, and the job's history, if it may start again."""
        left = self._restarts_left if self._has_used_restart else self._restarts_left - 1
        if left < 0 or self._attempt < 1:
            return None
        failed = FailedAttempt(self._attempt, cause._replace(evidence=()), now - self._began, self._step)
        self._failed_attempts[self._attempt] = failed
        return left, RunHistory(self._attempt, seconds, tuple(self._failed_attempts.values()), self._paused_for)
