"""Watches the process groups that a script forms by itself, as with `mp.spawn`, for failures and stalls.

The script starts and stops these ranks, so a failure of one does not end the job. It explains the script's own failure,
if that follows. There is no I/O here.
"""

from muster.coordinator.state.hang_detector import Conclusion, HangDetector
from muster.diagnosis import own_ranks
from muster.diagnosis.failures import Failure
from muster.diagnosis.own_ranks import GroupRecord
from muster.diagnosis.verdict import Outcome
from muster.job.conventions import RANKS
from muster.job.model import Job
from muster.protocol import commands, events

GroupEvent = events.GroupJoined | events.GroupRaised | events.GroupLeft | events.GroupHeartbeat | events.NestedStack


class OwnGroups:
    """Keeps a record and a hang detector for each process group of one script."""

    def __init__(self, job: Job, host: str) -> None:
        self._job = job._replace(supervision=RANKS)  # The hang detector is to treat these as ordinary ranks.
        self._host = host
        self._records: dict[int, GroupRecord] = {}
        self._detectors: dict[int, HangDetector] = {}  # For the groups that have a live rank.
        self._uncertain: set[int] = set()  # Groups whose ranks may really belong to several groups.

    @property
    def due(self) -> float | None:
        return min((detector.due for detector in self._detectors.values()), default=None)

    @property
    def any_live(self) -> bool:
        return bool(self._detectors)

    def add(self, event: GroupEvent, now: float) -> list[Conclusion]:
        """Take in one event about an own rank, and return what follows from it."""
        if isinstance(event, events.GroupJoined):
            self._join(event, now)
            return []
        record, detector = self._records.get(event.group), self._detectors.get(event.group)
        if not (record and detector):
            return []
        if isinstance(event, events.GroupLeft):
            found = detector.add(0, record.leave(event.exited, now), now)
            if not record.live:
                del self._detectors[event.group]
                found += [] if record.has_failed else detector.close(now)
            return found
        if isinstance(event, events.GroupRaised):
            record.evidence.add(0, event.raised, now)
            return []
        report = event.pulse if isinstance(event, events.GroupHeartbeat) else event.stack
        record.evidence.add(0, report, now)
        return self._for_group(event.group, detector.add(0, report, now))

    def review(self, now: float) -> list[Conclusion]:
        """Check the timers of the groups that are due, and return what follows."""
        found = []
        for group, detector in self._detectors.items():
            # Ending the script would end its other groups too, and a rank that Muster has not seen may be working.
            is_fully_seen = not self._records[group].unseen and group not in self._uncertain
            detector.may_end_deadlock = is_fully_seen and len(self._detectors) == 1
            if now >= detector.due:
                found += self._for_group(group, detector.review(now))
        return found

    def on_pause(self, now: float) -> None:
        """Take note that a rank is paused in a debugger."""
        for detector in self._detectors.values():
            detector.on_pause(now)

    def explain(self, failure: Failure, run: str, now: float) -> Outcome | None:
        """Return the outcome that the own ranks give, or None if the script's own `failure` explains more."""
        return own_ranks.explain(list(self._records.values()), failure, run, now)

    def _join(self, event: events.GroupJoined, now: float) -> None:
        if event.group not in self._records:
            record = self._records[event.group] = GroupRecord(self._job.folder, self._host, event.size)
            self._detectors[event.group] = HangDetector(self._job, record.evidence.ranks, now)
        self._records[event.group].join(event.rank)
        if not event.is_certain:
            self._uncertain.add(event.group)

    @staticmethod
    def _for_group(group: int, found: list[Conclusion]) -> list[Conclusion]:
        """Address each request for stacks to this group's ranks, and not to the script that started them."""
        return [each._replace(group=group) if isinstance(each, commands.AskStacks) else each for each in found]
