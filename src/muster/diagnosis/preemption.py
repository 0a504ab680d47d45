"""Decides whether a request to stop is why an attempt ended, and says whether the ranks saved a checkpoint.

The request is a signal, as on preemption, or `muster stop`. Any SIGTERM or SIGUSR1 has the kind "preempted", but only a
scheduler knows who sent it, so the headline says no more than that the signal arrived.
"""

import signal

from muster import formatting
from muster.diagnosis import tracebacks
from muster.diagnosis.failures import Failure
from muster.diagnosis.rank_outcomes import RankOutcomes
from muster.diagnosis.verdict import Outcome
from muster.protocol.events import Interrupted
from muster.protocol.verdict import Cause

# A script may handle SIGUSR1, save a checkpoint and train on to its end. One that still runs after this many seconds is
# taken to have done that.
_SOON = 120.0


class StopRequest:
    """One request to stop, and how the ranks answered it.

    SIGTERM and `muster stop` always end the attempt (`is_final`). SIGUSR1 only asks for a checkpoint, and the script
    may go on.
    """

    def __init__(self, event: Interrupted, now: float, *, is_final: bool) -> None:
        self.is_final = is_final
        self.handled_by: set[int] = set()  # The ranks that have a handler for the signal, and were sent it.
        self.asked_trainers = False  # The ranks were to stop through Trainer or Lightning, not `should_stop()`.
        self._event, self._at = event, now
        self._ended_soon = True

    @property
    def _description(self) -> str:
        other_sources = {"command": "`muster stop` asked for it", "screen-lost": "the muster command itself was killed"}
        return other_sources.get(self._event.by, f"received {formatting.signal_name(self._event.signal)}")

    def on_exit(self, now: float) -> None:
        """Record that a rank has exited."""
        self._ended_soon = now - self._at < _SOON

    def explains(self, ranks: RankOutcomes, culprit: Failure | None, *, uses_should_stop: bool) -> bool:
        """Return whether the attempt ended because of this request, and not by finishing or failing."""
        if self.is_final and not uses_should_stop:
            return True
        if culprit and not self._exited_as_asked(culprit):
            return False
        if any(exited.told for exited in ranks.exited.values()):
            return True
        if len(ranks.finished) == ranks.size:  # `should_stop()` told no rank, so only the signal can have.
            return len(self.handled_by) == ranks.size and self._ended_soon
        return self.is_final or (
            self._ended_soon and not self.handled_by.isdisjoint([*ranks.finished, *ranks.failures])
        )

    def outcome(self, ranks: RankOutcomes, later_failure: Outcome | None, *, uses_should_stop: bool) -> Outcome:
        """Return the outcome of an attempt that this request ended."""
        text, is_signal = self._description, self._event.by == "signal"
        ran_out = any(each.out_of_grace for each in ranks.exited.values())
        hint = "if ranks need longer to save, raise --shutdown-timeout" if ran_out else None
        if uses_should_stop and not later_failure and not any(each.told for each in ranks.exited.values()):
            hint = "if a step takes that long, raise --shutdown-timeout"
            aftermath: str | None = "No rank came to its next call of should_stop() in time, so none was told to save."
            if self.asked_trainers:
                aftermath = "The trainer came to no further step, so it was not told to save."
        else:
            aftermath = _aftermath(ranks, later_failure)
        cause = Cause(
            "preempted" if is_signal else "interrupted",
            text,
            text,
            hint=hint,
            aftermath=aftermath,
            saved=_has_saved(ranks),
            source="request",
            trainer_saved=_has_trainer_saved(ranks),
        )
        return Outcome(cause, 128 + self._event.signal)

    def note_interrupted_save(self, outcome: Outcome) -> Outcome:
        """Add to a rank's failure that it happened while a checkpoint was being saved."""
        note = f"This came after ranks had been asked to save ({self._description}): the checkpoint may be incomplete."
        aftermath = " ".join(filter(None, [note, outcome.cause.aftermath]))
        return outcome._replace(cause=outcome.cause._replace(aftermath=aftermath))

    def _exited_as_asked(self, failure: Failure) -> bool:
        """Return whether the rank died of the signal itself, or chose its own exit code when asked to stop."""
        exited = failure.exited
        if failure.error or exited is None:
            return False
        asked = exited.told or exited.rank in self.handled_by
        return exited.status == -self._event.signal or (asked and exited.status > 0)


def _has_saved(ranks: RankOutcomes) -> bool:
    """Return whether every rank stopped through `should_stop()` and exited by itself."""
    if ranks.nested_jobs:  # A task has saved if the jobs that it launched have.
        return all(job.saved for job in ranks.nested_jobs.values())
    return _all_exited_as_told(ranks) and not _has_trainer_saved(ranks)


def _has_trainer_saved(ranks: RankOutcomes) -> bool:
    """Return whether every rank's Trainer or Lightning wrote its checkpoint and ended the script."""
    if ranks.nested_jobs:
        return all(job.trainer_saved for job in ranks.nested_jobs.values())
    return _all_exited_as_told(ranks) and all(each.told_trainer for each in ranks.exited.values())


def _all_exited_as_told(ranks: RankOutcomes) -> bool:
    exits = ranks.exited.values()
    return 0 < ranks.size == sum(each.told and each.status >= 0 and each.rank not in ranks.raised for each in exits)


def _aftermath(ranks: RankOutcomes, later_failure: Outcome | None) -> str | None:
    """Say how the ranks ended after the request."""
    if _has_trainer_saved(ranks) and not later_failure:
        steps = [each.step for each in ranks.exited.values() if each.step is not None]
        when = f" at step {max(steps)}" if steps else ""
        return f"The trainer wrote a checkpoint{when}. The script's code after training did not run."
    if ranks.nested_jobs and _has_saved(ranks):
        return "The ranks that it launched stopped through should_stop()."
    if any(job.listens and not job.saved for job in ranks.nested_jobs.values()):
        return "The ranks that it launched did not all stop through should_stop(), so a checkpoint may be incomplete."
    sentences = _clean_exits(ranks)
    if raised := {rank: each.error for rank, each in ranks.raised.items() if not tracebacks.is_symptom(each.error)}:
        summary = formatting.shorten(tracebacks.summary(next(iter(raised.values()))), 120)
        sentences.append(f"{formatting.ranks(list(raised))} then raised {summary}")
    if killed := [each.rank for each in ranks.exited.values() if each.status == -signal.SIGKILL]:
        sentences.append(f"{formatting.ranks(killed)} had to be killed, so a checkpoint may be incomplete")
    if later_failure:
        sentences.append(f"then {later_failure.cause.headline}")
    return formatting.sentences(sentences) or None


def _clean_exits(ranks: RankOutcomes) -> list[str]:
    """Say which ranks exited by themselves, with no exception."""
    exits = [each for each in ranks.exited.values() if each.status >= 0 and each.rank not in ranks.raised]
    sentences = []
    if through_should_stop := [each.rank for each in exits if each.told and not each.told_trainer]:
        sentences.append(f"{formatting.ranks(through_should_stop)} stopped through should_stop()")
    if through_a_handler := [each.rank for each in exits if each.signalled and not each.told]:
        sentences.append(f"{formatting.ranks(through_a_handler)} handled the signal and exited")
    return sentences
