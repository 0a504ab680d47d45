"""Hosts that come and go once a job is under way: spares, latecomers, and those that are lost or leave. No I/O."""

from collections.abc import Callable

from muster import formatting
from muster.coordinator.state.actions import Action, Send, say
from muster.coordinator.state.roster import Roster
from muster.coordinator.state.startup import Gathering
from muster.diagnosis.preflight import Outcome
from muster.job.model import Job
from muster.protocol import events
from muster.protocol.verdict import Verdict


class Membership:
    def __init__(self, job: Job, gathering: Gathering, verdict_of: Callable[[Outcome, float], Verdict]) -> None:
        self.roster = Roster(job)
        self.connected = set(range(len(job.hosts)))
        self._gathering, self._names, self._verdict_of = gathering, gathering.names, verdict_of

    def on_bystanders_event(self, host: int, event: events.Event, now: float) -> list[Action]:
        """A spare, or a host that has come late."""
        roster = self.roster
        if isinstance(event, events.HostLost | events.InternalError) and host in roster.reserve:
            roster.drop(host)
            return [say(f"the spare {self._names[host]} is gone: {event.text}")]
        if (problem := self._gathering.add_late(host, event)) is None:
            return []
        if problem:
            return [say(f"{self._names[host]} cannot join: {problem.cause.summary}"), *self.dismiss(host, problem, now)]
        roster.admit(host)
        return [say(f"{self._names[host]} has joined" + ", and stands by" * (roster.has_spare and not roster.has_room))]

    def lose(self, host: int) -> None:
        self.connected.discard(host)
        self.roster.drop(host)

    def dismiss(self, host: int, outcome: Outcome, now: float) -> list[Action]:
        """The host, which has no rank running, gets a verdict of its own and is hung up on."""
        actions: list[Action] = [Send(host, self._verdict_of(outcome, now))] if host in self.connected else []
        self.lose(host)
        return actions

    def regroup(self) -> list[Action]:
        actions: list[Action] = []
        for left, came in self.roster.regroup():
            if left is not None:
                name = self._names[left] + ", which is at fault" * (left in self.connected)
                text = f"going on without {name}" if came is None else f"{self._names[came]} replaces {name}"
                actions.append(say(text))
        return actions

    def plan(self, attempt: int) -> events.Planned:
        hosts, first_rank = [], 0
        for index in self.roster.members:
            arrived, address = self._gathering.arrived[index], self._gathering.addresses.get(index, "")
            hosts.append(
                events.PlannedHost(self._names[index], first_rank, arrived.ranks, arrived.devices, address, index)
            )
            first_rank += arrived.ranks
        return events.Planned(attempt, tuple(hosts), self.standing_by)

    @property
    def standing_by(self) -> tuple[str, ...]:
        return tuple(self._names[index] for index in self.roster.reserve)

    @property
    def shortage(self) -> str:
        return f"the job needs {formatting.count(self.roster.least, 'host')}, and has {self.roster.available} left"
