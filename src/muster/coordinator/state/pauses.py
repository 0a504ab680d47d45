"""Hosts end their ranks when the coordinator falls silent. If it was only paused, that is no fault of theirs."""

from muster import formatting
from muster.coordinator.state.restarts import Past
from muster.job.model import Job
from muster.protocol import events
from muster.protocol.verdict import Cause, FailedAttempt, Verdict


class Pauses:
    """Follows the events that the coordinator records, to put the right cause in the verdict and to start again."""

    def __init__(self, job: Job, past: Past, now: float) -> None:
        self._restarts_left, self._setbacks = job.max_restarts, {each.attempt: each for each in past.setbacks}
        self._seconds = 0.0  # of the pause that cost this attempt a host
        self._attempt, self._began = 0, now
        self._step: int | None = None
        self._is_charged = False  # this attempt has used a restart

    def on_host_left(self, seconds: float) -> None:
        self._seconds = seconds

    def add(self, event: events.Event, now: float) -> None:
        match event:
            case events.Planned(attempt):
                self._attempt, self._began, self._seconds, self._step, self._is_charged = attempt, now, 0.0, None, False
            case events.Retrying(_, left):
                self._restarts_left, self._is_charged = left, True
            case FailedAttempt(attempt):
                self._setbacks[attempt] = event
            case events.Heartbeat(ranks):
                steps = [self._step, *(each.step for each in ranks)]
                self._step = max((step for step in steps if step is not None), default=None)

    def cause(self, verdict: Verdict, host_timeout: float) -> Cause | None:
        """The true one, if the verdict blames a host for a pause."""
        if not (self._seconds and verdict.cause and verdict.cause.source == "host"):
            return None
        text = f"Muster's own process, the coordinator, was paused for {formatting.duration(self._seconds)}"
        evidence = (
            "That happens when its machine sleeps, or when the process is stopped.",
            f"Hosts end their ranks after {formatting.duration(host_timeout)} without a word from it, and did so.",
        )
        hint = "start the job from a machine that stays awake, or raise --host-timeout"
        return Cause("setup", text, text, hint=hint, evidence=evidence, source="muster", transient=True)

    def retry(self, cause: Cause, seconds: float, now: float) -> tuple[int, Past] | None:
        """The restarts that are then left and the job's past, if it may start again."""
        left = self._restarts_left - (not self._is_charged)
        if left < 0 or self._attempt < 1:
            return None
        setback = FailedAttempt(self._attempt, cause._replace(evidence=()), now - self._began, self._step)
        self._setbacks[self._attempt] = setback
        return left, Past(self._attempt, seconds, tuple(self._setbacks.values()), self._seconds)
