"""Explains the failure of a script by what happened to the ranks that it started itself."""

import signal

from muster.diagnosis import tracebacks
from muster.diagnosis.failures import Failure
from muster.diagnosis.first_cause import Evidence
from muster.diagnosis.verdict import Outcome
from muster.protocol import events

_KILLS = (-signal.SIGTERM, -signal.SIGKILL, -signal.SIGINT)
# A parent raises these only because a child failed.
_RELAYS = ("ProcessExitedException", "ChildFailedError", "CalledProcessError")
_WENT_ON = 5.0  # a script that raises its own error this long after its ranks ended had handled their failure


class GroupRecord:
    """What became of the ranks of one process group. They are all taken for ranks of host 0."""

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
        self.unseen.discard(rank)
        self.live.add(rank)

    def leave(self, exited: events.Exited, now: float) -> events.Exited:
        """Add a rank's exit, and return it as it was understood."""
        # When one rank fails, whoever started them kills the others. A rank that never joined may be that one.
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
    """Return the outcome that the own ranks give, or None if `failure`, the script's own, says more."""
    error = tracebacks.unwrap(failure.error)[0] if failure.error else None
    has_own_error = error is not None and error.type not in _RELAYS and not tracebacks.is_symptom(error)
    for group in reversed(groups):
        if not group.has_failed:
            if group.was_cut_short:
                continue
            return None  # this group finished, and so makes up for any before it
        culprit = group.evidence.culprit
        if has_own_error and not group.live and now - group.changed_at > _WENT_ON:
            return None
        if has_own_error and (culprit is None or _was_killed(culprit)):
            return None
        outcome = group.evidence.outcome()
        if outcome is None or (outcome.cause.kind == "unknown" and error and error.type in _RELAYS):
            return None
        cause = outcome.cause._replace(logs=f"muster logs {run}")
        if cause.kind == "exit":  # its own last words cannot be told from the other ranks'
            cause = cause._replace(evidence=())
        if cause.kind == "signal" and culprit and _was_killed(culprit):
            cause = cause._replace(hint="the script that started it may have sent that signal")
        return Outcome(cause, failure.exit_code)
    return None


def _was_killed(failure: Failure) -> bool:
    exited = failure.exited
    return failure.error is None and exited is not None and exited.status in _KILLS and not exited.memory
