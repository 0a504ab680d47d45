"""Which hosts take part in the next attempt, as spares replace hosts that are lost, and as others join or leave.

Hosts are known by the numbers of their connections, which never change.
"""

from collections.abc import Callable, Iterable

from muster import formatting
from muster.coordinator.state.actions import Action, Send, say
from muster.coordinator.state.startup import RendezvousStartup, Startup
from muster.diagnosis.verdict import Outcome
from muster.job.plan import Plan
from muster.protocol import events
from muster.protocol.verdict import Verdict

VerdictOf = Callable[[Outcome, float], Verdict]


def hosts_for(plan: Plan, verdict_of: VerdictOf) -> "Hosts":
    """Return the object that follows the plan's hosts. `verdict_of` makes the verdict of a host that is dismissed."""
    if plan.rendezvous:
        late_host_timeout = plan.rendezvous.timeout if plan.takes_late_hosts else None
        return RendezvousHosts(plan, RendezvousStartup(plan, plan.rendezvous.max_hosts), verdict_of, late_host_timeout)
    return Hosts(plan, Startup(plan, len(plan.hosts)), verdict_of)


class Hosts:
    """The hosts of a job whose agents Muster has started itself."""

    may_be_retired = True  # A host that keeps failing can be replaced by a spare.
    late_host_timeout: float | None = None  # How long to wait for more hosts. With None, no host can join.

    def __init__(self, plan: Plan, startup: Startup, verdict_of: VerdictOf) -> None:
        self.startup = startup
        self.connected = set(range(len(plan.hosts)))
        self.members: list[int] = []  # These are in the current attempt, in the order of their ranks.
        self.spares: list[int] = []
        self._dropped: set[int] = set()  # These members are not to be in the next attempt.
        self._retired: set[int] = set()
        self._fewest, self._most = plan.host_range
        self._verdict_of = verdict_of
        self._is_ordered_by_name = plan.rendezvous is not None and plan.rendezvous.node_rank is None  # As c10d does.

    def name(self, host: int) -> str:
        """Return the host's name, for messages."""
        return self.startup.names[host]

    @property
    def available(self) -> int:
        """The number of hosts that the next attempt could use."""
        return len(self.members) - len(self._dropped) + len(self.spares)

    @property
    def are_enough(self) -> bool:
        return self.available >= self._fewest

    @property
    def has_spare(self) -> bool:
        return self.available > len(self.members)

    @property
    def has_room(self) -> bool:
        return len(self.members) < self._most

    @property
    def spare_names(self) -> tuple[str, ...]:
        return tuple(map(self.name, self.spares))

    @property
    def shortage(self) -> str:
        """The message for a job that has too few hosts."""
        return f"the job needs {formatting.count(self._fewest, 'host')}, and has {self.available} left"

    @property
    def own_runs(self) -> dict[int, str] | None:
        """The run in which each host keeps its ranks' logs, or None if all logs are in the coordinator's run."""
        return None

    def can_spare(self, host: int) -> bool:
        """Return whether enough hosts would be left without this one."""
        return self.available - (host not in self._dropped) >= self._fewest

    def is_needed(self, host: int) -> bool:
        """Return whether the next attempt must wait for the host's old processes. A retired host's do not matter."""
        return host in self.connected and host not in self._retired

    def can_replace(self, host: int, *, is_unusable: bool) -> bool:
        """Return whether the job can start again without a host that has a hardware fault."""
        may_wait_for_another = is_unusable and self.late_host_timeout is not None
        return not self.is_coordinators(host) and (self.can_spare(host) or may_wait_for_another)

    def retire(self, host: int, outcome: Outcome, now: float) -> list[Action]:
        """Leave a host that has a hardware fault out of all later attempts."""
        self._retired.add(host)
        self.drop(host)
        return []

    def that_check_health(self, hosts: Iterable[int]) -> list[int]:
        """Return those of the hosts that are connected, and have hardware which they can check."""
        return [host for host in hosts if host in self.connected and self.startup.arrived[host].checks_health]

    def is_coordinators(self, host: int) -> bool:
        """Return whether the coordinator ends with this host."""
        return False

    def has_keyboard(self, host: int | None) -> bool:
        """Return whether a person may have typed a SIGINT that came from this host. None is the coordinator itself."""
        return host is None

    def enrol(self, usable: Iterable[int]) -> None:
        """Choose the members of the first attempt. The remaining hosts are spares."""
        hosts = sorted(usable)
        self.members, self.spares = hosts[: self._most], hosts[self._most :]
        self._order_members()

    def drop(self, host: int) -> None:
        """Leave the host out of all later attempts."""
        if host in self.spares:
            self.spares.remove(host)
        elif host in self.members:
            self._dropped.add(host)

    def lose(self, host: int) -> None:
        """Note that the host's connection has ended."""
        self.connected.discard(host)
        self.drop(host)

    def dismiss(self, host: int, outcome: Outcome, now: float) -> list[Action]:
        """Send a host that runs no rank a verdict of its own, which ends its connection."""
        actions: list[Action] = [Send(host, self._verdict_of(outcome, now))] if host in self.connected else []
        self.lose(host)
        return actions

    def on_outsiders_event(self, host: int, event: events.Event, now: float) -> list[Action]:
        """Take in an event of a host that is not in the current attempt."""
        if isinstance(event, events.HostLost | events.InternalError) and host in self.spares:
            self.drop(host)
            return [say(f"the spare {self.name(host)} is gone: {event.text}")]
        return []

    def regroup(self) -> list[Action]:
        """Choose the members of the next attempt. Except under c10d, the hosts that stay keep their ranks."""
        actions: list[Action] = []
        for host in [host for host in self.members if host in self._dropped]:
            name = f"{self.name(host)}, which is at fault" if host in self.connected else self.name(host)
            if self.spares:
                self.members[self.members.index(host)] = spare = self.spares.pop(0)
                actions.append(say(f"{self.name(spare)} replaces {name}"))
            else:
                self.members.remove(host)
                actions.append(say(f"going on without {name}"))
        self._dropped.clear()
        while self.spares and self.has_room:
            self.members.append(self.spares.pop(0))
        self._order_members()
        return actions

    def _order_members(self) -> None:
        if self._is_ordered_by_name:
            self.members.sort(key=self.name)

    def planned(self, attempt: int) -> events.Planned:
        """Number the members' ranks for an attempt."""
        hosts, first_rank = [], 0
        for host in self.members:
            arrived, address = self.startup.arrived[host], self.startup.addresses.get(host, "")
            hosts.append(events.PlannedHost(self.name(host), first_rank, arrived.ranks, arrived.devices, address, host))
            first_rank += arrived.ranks
        return events.Planned(attempt, tuple(hosts), self.spare_names)


class RendezvousHosts(Hosts):
    """The hosts of a job whose command was started on each host. Host 0 is the leader, on which this code runs."""

    may_be_retired = False  # Muster did not start the hosts, and leaves their replacement to whatever did.
    startup: RendezvousStartup

    def __init__(
        self, plan: Plan, startup: RendezvousStartup, verdict_of: VerdictOf, late_host_timeout: float | None
    ) -> None:
        super().__init__(plan, startup, verdict_of)
        self.late_host_timeout = late_host_timeout

    @property
    def own_runs(self) -> dict[int, str] | None:
        return self.startup.runs if any(self.startup.runs.values()) else None

    def is_coordinators(self, host: int) -> bool:
        return host == 0

    def has_keyboard(self, host: int | None) -> bool:
        return True

    def retire(self, host: int, outcome: Outcome, now: float) -> list[Action]:
        return self.dismiss(host, outcome, now)  # Its own command then exits, and whatever started it can replace it.

    def on_outsiders_event(self, host: int, event: events.Event, now: float) -> list[Action]:
        if actions := super().on_outsiders_event(host, event, now):
            return actions
        is_checked, refusal = self.startup.add_late(host, event)
        if refusal:
            return [say(f"{self.name(host)} cannot join: {refusal.cause.summary}"), *self.dismiss(host, refusal, now)]
        if not is_checked:
            return []
        self.spares.append(host)
        is_spare = self.has_spare and not self.has_room
        return [say(f"{self.name(host)} has joined, as a spare" if is_spare else f"{self.name(host)} has joined")]
