"""The one place that makes a verdict, so that its status always agrees with its cause and its exit code.

Other code works out an `Outcome`: the coordinator from the ranks' evidence, a scheduler from its own records, and a
reader from a run that was cut short.
"""

from typing import Literal, NamedTuple

from muster import formatting
from muster.protocol.events import Stalled
from muster.protocol.verdict import Cause, FailedAttempt, Verdict


class Outcome(NamedTuple):
    """Why a job did not succeed. Where an outcome is optional, None stands for a success."""

    cause: Cause
    exit_code: int | None  # None if it is not known whether the job succeeded.
    may_be_running: bool = False  # Muster has only lost sight of the job.


def unexplained(text: str, exit_code: int | None = 1) -> Outcome:
    """Return the outcome of a job whose cause is not known. `text` says what is known."""
    return Outcome(Cause("unknown", text, text), exit_code)


def stall_cause(stalled: Stalled) -> Cause:
    """Return the cause for the verdict of a job that is still running, and is stalled."""
    seconds = f"{stalled.seconds:g}s" if stalled.seconds < 120 else formatting.duration(stalled.seconds)
    first, *rest = stalled.lines or ("",)
    lines = (f"no progress for {seconds}: {first}", *rest)
    text = "; ".join(lines)
    return Cause("hang", text, text, stalled.ranks, stalled.hosts, evidence=lines)


def ended(
    run: str, outcome: Outcome | None, attempts: int, seconds: float, earlier: tuple[FailedAttempt, ...] = ()
) -> Verdict:
    """Return the verdict of a job that has ended."""
    if outcome is None:
        return Verdict(run, "succeeded", 0, attempts, seconds, earlier=earlier)
    return Verdict(run, _status(outcome), outcome.exit_code, attempts, seconds, outcome.cause, earlier)


def still_running(
    run: str,
    attempts: int,
    seconds: float,
    *,
    stall: Cause | None,
    earlier: tuple[FailedAttempt, ...] = (),
    waiting: str | None = None,
) -> Verdict:
    """Return the verdict so far of a job that has not ended. `waiting` says why it is in a scheduler's queue."""
    return Verdict(run, "running", None, attempts, seconds, stall, earlier, waiting=waiting)


def revised(verdict: Verdict, outcome: Outcome) -> Verdict:
    """Return the verdict with a better explanation, which came from outside the job's own evidence."""
    return verdict._replace(status=_status(outcome), exit_code=outcome.exit_code, cause=outcome.cause)


def exit_code(verdict: Verdict) -> int:
    """Return the code with which the command exits. Only a success gives 0."""
    return 0 if verdict.status == "succeeded" else verdict.exit_code or 1


def _status(outcome: Outcome) -> Literal["failed", "stopped"]:
    was_asked_to_stop = outcome.cause.kind in ("interrupted", "preempted")
    is_unknown = outcome.exit_code is None or outcome.may_be_running
    return "stopped" if was_asked_to_stop or is_unknown else "failed"
