"""The coordinator's record of the hardware checks that it has asked for during one attempt."""

from collections.abc import Iterable

from muster.coordinator.state.actions import Action, Send
from muster.protocol.commands import CheckHealth
from muster.protocol.hardware import HealthReport

HEALTH_WAIT = 8.0  # An agent gives its own check 5 s, and then answers with what it has.


class HealthChecks:
    """Hosts are known by the numbers of their connections."""

    def __init__(self) -> None:
        self.awaited: set[int] = set()
        self.reports: dict[int, HealthReport] = {}
        self._shown: set[str] = set()

    def ask(self, hosts: Iterable[int], *, ranks_have_ended: bool) -> list[Action]:
        """Ask these hosts to check their hardware."""
        self.awaited = set(hosts)
        return [Send(host, CheckHealth(ranks_have_ended)) for host in sorted(self.awaited)]

    def add(self, host: int, report: HealthReport) -> None:
        """Take in a report. An answer replaces what the host has said before, unless that was fatal."""
        earlier = self.reports.get(host, HealthReport())
        if report.is_answer:
            self.awaited.discard(host)
            if report.is_fatal or not earlier.is_fatal:
                self.reports[host] = report
        else:
            self.reports[host] = earlier._replace(faults=(*earlier.faults, *report.faults))

    def is_new(self, text: str) -> bool:
        """Return whether this notice has yet to be shown in this attempt, and count it as shown."""
        is_new = text not in self._shown
        self._shown.add(text)
        return is_new
