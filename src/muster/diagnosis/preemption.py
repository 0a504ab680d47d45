"""A request to stop, and whether it is why the attempt ended."""

import signal

from muster import formatting
from muster.diagnosis import tracebacks
from muster.diagnosis.failures import Failure
from muster.diagnosis.rank_outcomes import Ranks
from muster.diagnosis.verdict import Outcome
from muster.protocol.events import Interrupted
from muster.protocol.verdict import Cause

# A script may catch a warning, save, and train on to its end. One that is still there after this long has done that.
_SOON = 120.0


class Request:
    """A `firm` one ends the attempt. Any other is a warning."""

    def __init__(self, event: Interrupted, now: float, *, firm: bool) -> None:
        self.firm = firm
        self.catchers: set[int] = set()
        self._event, self._at = event, now
        self._ended_soon = True

    @property
    def _description(self) -> str:
        by_others = {"command": "`muster stop` asked for it", "screen-lost": "the muster command itself was killed"}
        return by_others.get(self._event.by, f"received {formatting.signal_name(self._event.signal)}")

    def on_exit(self, now: float) -> None:
        self._ended_soon = now - self._at < _SOON

    def explains(self, ranks: Ranks, culprit: Failure | None, *, cooperative: bool) -> bool:
        if self.firm and not cooperative:
            return True
        if culprit and not self._is_obedience(culprit):
            return False
        if any(exited.told for exited in ranks.exited.values()):
            return True
        if len(ranks.finished) == ranks.size:  # without having been told, unless by the signal itself
            return len(self.catchers) == ranks.size and self._ended_soon
        return self.firm or (self._ended_soon and not self.catchers.isdisjoint([*ranks.finished, *ranks.failures]))

    def outcome(self, ranks: Ranks, mishap: Outcome | None, *, cooperative: bool) -> Outcome:
        text, is_signal = self._description, self._event.by == "signal"
        ran_out = any(each.out_of_grace for each in ranks.exited.values())
        hint = "if ranks need longer to save, raise --shutdown-timeout" if ran_out else None
        if cooperative and not mishap and not any(each.told for each in ranks.exited.values()):
            hint = "if a step takes that long, raise --shutdown-timeout"
            aftermath: str | None = "No rank came to its next call of should_stop() in time, so none was told to save."
        else:
            aftermath = _aftermath(ranks, mishap)
        cause = Cause(
            "preempted" if is_signal else "interrupted",
            f"preempted: {text}" if is_signal else text,
            text,
            hint=hint,
            aftermath=aftermath,
            saved=_has_saved(ranks),
            source="request",
        )
        return Outcome(cause, 128 + self._event.signal)

    def spoiled_by(self, outcome: Outcome) -> Outcome:
        note = f"This came after ranks had been asked to save ({self._description}): the save may not be whole."
        aftermath = " ".join(filter(None, [note, outcome.cause.aftermath]))
        return outcome._replace(cause=outcome.cause._replace(aftermath=aftermath))

    def _is_obedience(self, failure: Failure) -> bool:
        """Leaving with a code of its own, or by the signal itself, is a way of doing as asked."""
        exited = failure.exited
        if failure.error or exited is None:
            return False
        asked = exited.told or exited.rank in self.catchers
        return exited.status == -self._event.signal or (asked and exited.status > 0)


def _has_saved(ranks: Ranks) -> bool:
    if ranks.inner:  # a task has, if the jobs that it launched have
        return all(job.saved for job in ranks.inner.values())
    exits = ranks.exited.values()
    return 0 < ranks.size == sum(each.told and each.status >= 0 and each.rank not in ranks.raised for each in exits)


def _aftermath(ranks: Ranks, mishap: Outcome | None) -> str | None:
    if ranks.inner and _has_saved(ranks):
        return "The ranks that it launched stopped through should_stop()."
    if any(job.listens and not job.saved for job in ranks.inner.values()):
        return "The ranks that it launched did not all stop through should_stop(), so a save may not be whole."
    exits = ranks.exited.values()
    raised = {rank: each.error for rank, each in ranks.raised.items() if not tracebacks.is_symptom(each.error)}
    left = [each for each in exits if each.status >= 0 and each.rank not in ranks.raised]
    told = [each.rank for each in left if each.told]
    killed = [each.rank for each in exits if each.status == -signal.SIGKILL]
    others = [each.rank for each in left if not each.told and each.signalled]
    sentences = [f"{formatting.ranks(told)} stopped through should_stop()"] * bool(told)
    sentences += [f"{formatting.ranks(others)} handled the signal and exited"] * bool(others)
    if raised:
        summary = formatting.shorten(tracebacks.summary(next(iter(raised.values()))), 120)
        sentences.append(f"{formatting.ranks(list(raised))} then raised {summary}")
    sentences += [f"{formatting.ranks(killed)} had to be killed, so a save may not be whole"] * bool(killed)
    sentences += [f"then {mishap.cause.headline}"] if mishap else []
    return " ".join(f"{sentence[0].upper()}{sentence[1:]}." for sentence in sentences) or None
