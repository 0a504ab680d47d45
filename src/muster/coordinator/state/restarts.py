"""Whether another attempt is worth making, and what each failed one cost."""

import re
from typing import NamedTuple

from muster.job.model import Job
from muster.protocol.stacks import Error
from muster.protocol.verdict import Cause, FailedAttempt


class Failed(NamedTuple):
    cause: Cause
    error: Error | None
    step: int | None  # the highest that any rank reported
    host: int | None  # if the culprits were all on one


class Past(NamedTuple):
    """What a run had been through before this coordinator took it up."""

    attempts: int = 0
    seconds: float = 0.0  # since it first began
    setbacks: tuple[FailedAttempt, ...] = ()
    idle: float = 0.0  # since its last work


NO_PAST = Past()


class Decision(NamedTuple):
    refusal: str | None = None  # why there is no next attempt; empty where that needs no saying
    retire: int | None = None


class Recovery:
    def __init__(self, job: Job, past: Past, now: float) -> None:
        self._job = job
        self.restarts = 0
        self.setbacks = list(past.setbacks)
        self._last: Failed | None = None
        self._behind: tuple[float, int | None] | None = None  # when work stopped, and the step to get back to
        if past.setbacks:
            self._behind = now - past.idle, past.setbacks[-1].step
            self._charge(now)

    @property
    def left(self) -> int:
        return self._job.max_restarts - self.restarts

    def decide(self, failed: Failed, *, has_spare: bool) -> Decision:
        last, self._last = self._last, failed
        if failed.cause.kind in ("check", "interrupted", "preempted") or not self._job.max_restarts:
            return Decision("")
        if self._job.is_command:  # it runs once, and its launches restart themselves
            return Decision("")
        if self.left <= 0:
            return Decision("no restart was left")
        again = last is not None and last.host == failed.host
        # Under torchrun, --max-restarts is a number of tries, whatever the error.
        hopeless = None if self._job.dialect == "torchrun" else _why_hopeless(failed, last)
        may_be_the_host = again or failed.cause.host_fault or (hopeless and not (last and _repeats(failed, last)))
        if has_spare and failed.host is not None and may_be_the_host:
            return Decision(retire=failed.host)
        return Decision(hopeless)

    def note(self, setback: FailedAttempt, stopped_at: float, step: int | None, now: float) -> list[FailedAttempt]:
        """An attempt has failed, and the time runs from its last work. Gives the setbacks that are new or changed."""
        changed = [self._charge(stopped_at)] if self._behind else []
        self.setbacks.append(setback)
        self._behind = stopped_at, step
        return [*changed, self._charge(now)]

    def on_start(self, now: float) -> None:
        if self._behind:
            self._charge(now)

    def on_movement(self, step: int | None, now: float) -> list[FailedAttempt]:
        """Gives the setback once it is paid for: the job moves again or, if it reports steps, is back where it was."""
        if self._behind:
            setback = self._charge(now)
            if self._behind[1] is None or (step is not None and step >= self._behind[1]):
                self._behind = None
                return [setback]
        return []

    def _charge(self, now: float) -> FailedAttempt:
        assert self._behind
        last = self.setbacks[-1]
        self.setbacks[-1] = last._replace(cost=max(last.cost, now - self._behind[0]))
        return self.setbacks[-1]


def _why_hopeless(failed: Failed, last: Failed | None) -> str | None:
    if failed.cause.transient is False:
        is_missing = failed.error is not None and failed.error.type == "ModuleNotFoundError"
        return f"a {'missing module' if is_missing else 'syntax error'} would stop the next attempt too"
    if (
        last
        and _repeats(failed, last)
        and (failed.step is None or (last.step is not None and failed.step <= last.step))
    ):
        steps = "with no step reported" if failed.step is None else f"and got no further than step {last.step}"
        return f"it failed twice with the same error at {failed.cause.where}, {steps}"
    return None


def _repeats(failed: Failed, last: Failed) -> bool:
    def essence(each: Failed) -> object:
        text = each.error and (each.error.type, re.sub(r"0x[0-9a-f]+", "", each.error.message.partition("\n")[0]))
        return each.cause.kind, each.cause.where, text

    return failed.cause.where is not None and not failed.cause.transient and essence(failed) == essence(last)
