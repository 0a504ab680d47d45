"""Follows the process groups that a script forms by itself: their failures, and their stalls. No I/O.

These ranks are the script's to start and stop, so a failure of theirs ends nothing here. It explains the script's
own failure, if that follows.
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
    def __init__(self, job: Job, host: str) -> None:
        self._job, self._host = (
            job._replace(supervision=RANKS),
            host,
        )  # so that `HangDetector` takes these for ordinary ranks
        self._records: dict[int, GroupRecord] = {}
        self._watches: dict[int, HangDetector] = {}  # of the groups that have a live rank
        self._uncertain: set[int] = set()

    @property
    def due(self) -> float | None:
        return min((watch.due for watch in self._watches.values()), default=None)

    @property
    def any_live(self) -> bool:
        return bool(self._watches)

    def add(self, event: GroupEvent, now: float) -> list[Conclusion]:
        if isinstance(event, events.GroupJoined):
            self._join(event, now)
            return []
        record, watch = self._records.get(event.group), self._watches.get(event.group)
        if not (record and watch):
            return []
        if isinstance(event, events.GroupLeft):
            found = watch.add(0, record.leave(event.exited, now), now)
            if not record.live:
                del self._watches[event.group]
                found += [] if record.has_failed else watch.close(now)
            return found
        if isinstance(event, events.GroupRaised):
            record.evidence.add(0, event.raised, now)
            return []
        news = event.pulse if isinstance(event, events.GroupHeartbeat) else event.stack
        record.evidence.add(0, news, now)
        return self._addressed(event.group, watch.add(0, news, now))

    def review(self, now: float) -> list[Conclusion]:
        found = []
        for group, watch in self._watches.items():
            # Ending the script would end its other groups too, and a rank that is not seen may be at work.
            is_whole = not self._records[group].unseen and group not in self._uncertain
            watch.may_end_deadlock = is_whole and len(self._watches) == 1
            if now >= watch.due:
                found += self._addressed(group, watch.review(now))
        return found

    def explain(self, failure: Failure, run: str, now: float) -> Outcome | None:
        return own_ranks.explain(list(self._records.values()), failure, run, now)

    def _join(self, event: events.GroupJoined, now: float) -> None:
        if event.group not in self._records:
            record = self._records[event.group] = GroupRecord(self._job.folder, self._host, event.size)
            self._watches[event.group] = HangDetector(self._job, record.evidence.ranks, now)
        self._records[event.group].join(event.rank)
        if not event.is_certain:
            self._uncertain.add(event.group)

    @staticmethod
    def _addressed(group: int, found: list[Conclusion]) -> list[Conclusion]:
        return [each._replace(group=group) if isinstance(each, commands.AskStacks) else each for each in found]
