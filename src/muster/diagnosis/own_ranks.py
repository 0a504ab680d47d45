"""Explains a script's failure by its own ranks: those that it started itself, as with `mp.spawn`."""

import signal

from muster.diagnosis import tracebacks
from muster.diagnosis.failures import Failure
from muster.diagnosis.first_cause import Evidence
from muster.diagnosis.verdict import Outcome
from muster.protocol import events

_KILLS = (-signal.SIGTERM, -signal.SIGKILL, -signal.SIGINT)
# A parent raises these only because a child failed.
_CHILD_FAILED_ERRORS = ("ProcessExitedException", "ChildFailedError", "CalledProcessError")
_HANDLED_AFTER = 5.0  # A script that raises this many seconds after its ranks ended had handled their failure.


class GroupRecord:
    """What happened to the ranks of one process group. They all count as ranks of host 0."""

    def __init__(self, folder: str, host: str, size: int) -> None:
        self.evidence = Evidence(folder, (events.PlannedHost(host, 0, size),))
        self.unseen = self.evidence.ranks.unseen = set(range(size))
        self.live: set[int] = set()
        self.changed_at = 0.0

    @property
    def has_failed(self) -> bool:
        return bool(self.evidence.ranks.failures)

    @property
    def was_cut_short(self) -> bool:
        return bool(self.live) or any(exited.status for exited in self.evidence.ranks.exited.values())

    def join(self, rank: int) -> None:
        """Record that a rank has called `init_process_group`."""
        self.unseen.discard(rank)
        self.live.add(rank)

    def leave(self, exited: events.Exited, now: float) -> events.Exited:
        """Record a rank's exit. Return the exit, marked as `signalled` if it only followed another rank's failure."""
        # When one rank fails, their parent kills the others. The failed one may be a rank that never joined.
        is_consequence = self.evidence.has_cause or bool(self.unseen)
        if exited.status == -signal.SIGTERM:
            is_consequence |= self.has_failed
        if exited.status in _KILLS and is_consequence and not (exited.memory and not self.evidence.has_cause):
            exited = exited._replace(signalled=True)
        self.live.discard(exited.rank)
        self.changed_at = now
        self.evidence.add(0, exited, now)
        return exited


def explain(groups: list[GroupRecord], failure: Failure, run: str, now: float) -> Outcome | None:
    """Return the outcome that the own ranks give, or None if the script's own `failure` explains more."""
    for group in reversed(groups):
        if group.has_failed:
            return _explain_by_group(group, failure, run, now)
        if not group.was_cut_short:
            return None  # This group finished, so the script had recovered from the failure of any earlier one.
    return None


def _explain_by_group(group: GroupRecord, failure: Failure, run: str, now: float) -> Outcome | None:
    error = tracebacks.unwrap(failure.error)[0] if failure.error else None
    reports_a_child = error is not None and error.type in _CHILD_FAILED_ERRORS
    culprit = group.evidence.culprit
    if error and not reports_a_child and not tracebacks.is_symptom(error):
        was_handled = not group.live and now - group.changed_at > _HANDLED_AFTER
        if was_handled or culprit is None or _was_killed(culprit):
            return None
    outcome = group.evidence.outcome()
    if outcome is None or (outcome.cause.kind == "unknown" and reports_a_child):
        return None
    cause = outcome.cause._replace(logs=f"muster logs {run}")
    if cause.kind == "exit":  # The ranks share one stderr, so its last lines may be another rank's.
        cause = cause._replace(evidence=())
    if cause.kind == "signal" and culprit and _was_killed(culprit):
        cause = cause._replace(hint="the script that started it may have sent that signal")
    return Outcome(cause, failure.exit_code)


def _was_killed(failure: Failure) -> bool:
    exited = failure.exited
    return failure.error is None and exited is not None and exited.status in _KILLS and not exited.memory
