"""Which hosts take part in the next attempt, and which stand by. Hosts are known by the numbers of their streams."""

from collections.abc import Iterable

from muster.job.model import Job


class Roster:
    def __init__(self, job: Job) -> None:
        self.least, self._most = job.host_range
        self.members: list[int] = []
        self.reserve: list[int] = []
        self._gone: set[int] = set()

    def enrol(self, usable: Iterable[int]) -> None:
        hosts = sorted(usable)
        self.members, self.reserve = hosts[: self._most], hosts[self._most :]

    @property
    def enough(self) -> bool:
        return self.available >= self.least

    @property
    def available(self) -> int:
        return len(self.members) - len(self._gone) + len(self.reserve)

    @property
    def has_spare(self) -> bool:
        return self.available > len(self.members)

    @property
    def has_room(self) -> bool:
        return len(self.members) < self._most

    def can_spare(self, host: int) -> bool:
        return self.available - (host not in self._gone) >= self.least

    def admit(self, host: int) -> None:
        self.reserve.append(host)

    def drop(self, host: int) -> None:
        if host in self.reserve:
            self.reserve.remove(host)
        elif host in self.members:
            self._gone.add(host)

    def regroup(self) -> list[tuple[int | None, int | None]]:
        """Who left and who came. A newcomer takes the place that was left, so that other hosts keep their ranks."""
        changes: list[tuple[int | None, int | None]] = []
        for host in [host for host in self.members if host in self._gone]:
            place = self.members.index(host)
            self.members[place : place + 1] = relief = self.reserve[:1]
            del self.reserve[:1]
            changes.append((host, relief[0] if relief else None))
        self._gone.clear()
        while self.reserve and self.has_room:
            self.members.append(self.reserve.pop(0))
            changes.append((None, self.members[-1]))
        return changes
