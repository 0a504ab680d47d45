"""Whether another attempt is worth making, and how much training time each failed attempt cost."""

import re
from typing import NamedTuple

from muster.job.model import Job
from muster.protocol.stacks import Error
from muster.protocol.verdict import Cause, FailedAttempt


class Failure(NamedTuple):
    """What the restart policy is told of an attempt that failed."""

    cause: Cause
    error: Error | None
    step: int | None  # The highest that any rank reported.
    host: int | None  # The host of the culprits, if all were on one.


class RunHistory(NamedTuple):
    """What a run had been through before this coordinator took it up, as after a requeue."""

    attempts: int = 0
    seconds: float = 0.0  # Since the run first began.
    failed_attempts: tuple[FailedAttempt, ...] = ()
    idle: float = 0.0  # Since its ranks last made progress.

    @property
    def may_have_left_ranks(self) -> bool:
        """Whether the last attempt ended with a host out of reach, so that its ranks were not seen to end."""
        return bool(self.failed_attempts) and self.failed_attempts[-1].cause.kind in ("host-lost", "unknown")


NO_HISTORY = RunHistory()


class Decision(NamedTuple):
    """Whether to start again, and without which host."""

    refusal: str | None = None  # Why there is no next attempt. It is empty where that needs no saying.
    retire: int | None = None


class _LostWork(NamedTuple):
    since: float  # When the ranks last made progress.
    step: int | None  # The step that training must reach again.


class RestartPolicy:
    """Decides on restarts, and charges each failed attempt with the time until training is back where it was."""

    def __init__(self, job: Job, history: RunHistory, now: float) -> None:
        self.used = 0
        self.failed_attempts = list(history.failed_attempts)
        self._job = job
        self._last: Failure | None = None
        self._lost: _LostWork | None = None
        if history.failed_attempts:
            self._lost = _LostWork(now - history.idle, history.failed_attempts[-1].step)
            self._charge(now)

    @property
    def left(self) -> int:
        return self._job.max_restarts - self.used

    def decide(self, failure: Failure, *, has_spare: bool) -> Decision:
        """Decide what follows an attempt that failed."""
        job, last, self._last = self._job, self._last, failure
        was_ended = failure.cause.kind in ("check", "interrupted", "preempted")
        if was_ended or not job.max_restarts or job.supervision.defers_to_launches:
            return Decision("")
        if failure.cause.kind == "not-finite":
            return Decision("a restart would probably come to the same loss, or load weights that are not finite")
        if self.left <= 0:
            return Decision("no restart was left")
        hopeless = None if job.conventions.retries_any_error else _why_hopeless(failure, last)
        is_same_host = last is not None and last.host == failure.host
        # An error that a restart cannot cure, such as a missing module, may still be absent from another host.
        is_new_and_hopeless = hopeless and not (last and _repeats(failure, last))
        if has_spare and failure.host is not None and (is_same_host or failure.cause.host_fault or is_new_and_hopeless):
            return Decision(retire=failure.host)
        return Decision(hopeless)

    def add_failed_attempt(self, failed: FailedAttempt, last_work: float, now: float) -> list[FailedAttempt]:
        """Start charging this attempt from its last progress. Return the failed attempts that are new or changed."""
        changed = [self._charge(last_work)] if self._lost else []
        self.failed_attempts.append(failed)
        self._lost = _LostWork(last_work, failed.step)
        return [*changed, self._charge(now)]

    def on_start(self, now: float) -> None:
        """Note that a host has started its ranks."""
        if self._lost:
            self._charge(now)

    def on_progress(self, step: int | None, now: float) -> list[FailedAttempt]:
        """Return the failed attempt, with its lost time, once training is back at the step where it failed.

        For a script that reports no steps, that is at its first progress.
        """
        if not self._lost:
            return []
        failed = self._charge(now)
        if self._lost.step is not None and (step is None or step < self._lost.step):
            return []
        self._lost = None
        return [failed]

    def _charge(self, now: float) -> FailedAttempt:
        assert self._lost
        last = self.failed_attempts[-1]
        self.failed_attempts[-1] = last._replace(cost=max(last.cost, now - self._lost.since))
        return self.failed_attempts[-1]


def _why_hopeless(failure: Failure, last: Failure | None) -> str | None:
    """Say why the next attempt would fail in the same way, if it would."""
    if failure.cause.transient is False:
        is_missing = failure.error is not None and failure.error.type == "ModuleNotFoundError"
        return f"a {'missing module' if is_missing else 'syntax error'} would stop the next attempt too"
    if not last or not _repeats(failure, last):
        return None
    twice = f"it failed twice with the same error at {failure.cause.where}"
    if failure.step is None:
        return f"{twice}, with no step reported"
    if last.step is not None and failure.step <= last.step:
        return f"{twice}, and got no further than step {last.step}"
    return None


def _repeats(failure: Failure, last: Failure) -> bool:
    """Return whether two attempts failed with the same error on the same line, memory addresses aside."""

    def identity(each: Failure) -> object:
        text = each.error and (each.error.type, re.sub(r"0x[0-9a-f]+", "", each.error.message.partition("\n")[0]))
        return each.cause.kind, each.cause.where, text

    return failure.cause.where is not None and not failure.cause.transient and identity(failure) == identity(last)
