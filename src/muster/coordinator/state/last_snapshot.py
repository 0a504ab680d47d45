"""When a job fails for good, have the hosts write its last snapshot as a save."""

import re
from collections.abc import Collection

from muster.coordinator.state.actions import Action, Send, say
from muster.protocol.snapshots import SnapshotId, SnapshotsHeld, SnapshotWritten, WriteSnapshot
from muster.protocol.verdict import Cause

_NOT_FINITE = re.compile(r"\b(nans?|inf|infinite|(non|not)[- ]?finite)\b", re.IGNORECASE)


class LastSnapshot:
    """Knows which snapshots the hosts hold, and which of them may be corrupt. Hosts are known by their connections."""

    def __init__(self) -> None:
        self._reports: dict[int, SnapshotsHeld] = {}
        self._distrusted: dict[SnapshotId, str] = {}
        self._awaited: dict[SnapshotId, set[int]] = {}

    @property
    def is_being_written(self) -> bool:
        return bool(self._awaited)

    def on_report(self, host: int, report: SnapshotsHeld) -> None:
        """Take in what a host holds at the end of an attempt."""
        self._reports[host] = report

    def on_attempt_ended(self, cause: Cause) -> None:
        """Distrust the snapshots that exist now, if the attempt may have corrupted them."""
        if cause.kind == "hardware":
            reason = "the faulty hardware may have corrupted it"
        elif not all(each.loss_was_finite for each in self._reports.values()) or cause.kind == "not-finite":
            reason = "the loss was not finite"
        elif cause.kind == "exception" and _speaks_of_nan(cause.summary):
            reason = "the exception speaks of a value that is not finite"
        else:
            return
        for report in self._reports.values():
            self._distrusted |= {held.snapshot: reason for held in report.held}

    def write(self, connected: Collection[int]) -> list[Action]:
        """Ask for the newest snapshot of each series that the remaining hosts have whole."""
        holders: dict[tuple[SnapshotId, int], dict[int, list[int]]] = {}
        for host in sorted(self._reports.keys() & connected):
            for held in self._reports[host].held:
                for part in held.parts:
                    holders.setdefault((held.snapshot, held.ranks), {}).setdefault(part, []).append(host)
        whole = {snapshot: parts for (snapshot, ranks), parts in holders.items() if len(parts) == ranks}
        actions: list[Action] = []
        for snapshot in {snapshot.series: snapshot for snapshot in sorted(whole)}.values():
            if reason := self._distrusted.get(snapshot):
                actions.append(say(f"the snapshot of step {snapshot.step} is not saved, because {reason}"))
            else:
                actions += self._ask(snapshot, whole[snapshot])
        return actions

    def on_written(self, host: int, written: SnapshotWritten) -> list[Action]:
        """Take in a host's answer, and say how it went once that is known."""
        if host not in (awaited := self._awaited.get(written.snapshot, set())):
            return []
        if written.problem:
            return self._fail(written.snapshot, written.problem)
        awaited.remove(host)
        if awaited:
            return []
        del self._awaited[written.snapshot]
        return [say(f"the last snapshot is saved in {written.path}")]

    def give_up(self, reason: str, host: int | None = None) -> list[Action]:
        """Stop waiting for the snapshots that need this host, or for all."""
        failed = [snapshot for snapshot, hosts in self._awaited.items() if host is None or host in hosts]
        return [action for snapshot in failed for action in self._fail(snapshot, reason)]

    def _ask(self, snapshot: SnapshotId, holders: dict[int, list[int]]) -> list[Action]:
        shares: dict[int, list[int]] = {}
        for part, hosts in sorted(holders.items()):
            shares.setdefault(min(hosts, key=lambda host: len(shares.get(host, ()))), []).append(part)
        self._awaited[snapshot] = set(shares)
        notice = say(f"the job has failed; writing the snapshot of step {snapshot.step} as a save")
        return [notice, *(Send(host, WriteSnapshot(snapshot, tuple(parts))) for host, parts in shares.items())]

    def _fail(self, snapshot: SnapshotId, reason: str) -> list[Action]:
        del self._awaited[snapshot]
        return [say(f"the snapshot of step {snapshot.step} is not saved: {reason}")]


def _speaks_of_nan(message: str) -> bool:
    """Return whether an error is about NaN. A path such as data/nan-tw/a.bin says nothing of that, but NaN/Inf does."""
    words = (word for word in message.split() if not re.search(r"/[^/.]*[/.]\w", word))
    return bool(_NOT_FINITE.search(" ".join(words)))
