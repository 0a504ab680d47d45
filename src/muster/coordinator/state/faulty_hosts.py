"""What follows from the hosts' reports on their hardware: notices, and leaving a faulty host out of the job."""

from muster.coordinator.state.actions import Action, say
from muster.coordinator.state.attempt import Attempt
from muster.coordinator.state.hosts import Hosts
from muster.diagnosis import hardware
from muster.diagnosis.verdict import Outcome
from muster.protocol.events import PlannedHost
from muster.protocol.hardware import HealthReport
from muster.protocol.verdict import Cause


def on_spares_report(hosts: Hosts, spare: int, report: HealthReport, now: float) -> list[Action]:
    """Retire a spare that has a fatal fault. The job itself goes on."""
    name = hosts.name(spare)
    if outcome := hardware.fatal_outcome({PlannedHost(name, 0, 0): report}, None):
        return [say(f"the spare {name} is retired: {outcome.cause.summary}"), *hosts.retire(spare, outcome, now)]
    return []


def notices(attempt: Attempt, host: int, report: HealthReport, *, is_about_a_stall: bool) -> list[Action]:
    """Show the faults that are not fatal. Any of them may explain a stall, but otherwise only warnings matter."""
    health, planned = attempt.health, attempt.hosts[attempt.places[host]]
    faults = [fault for fault in report.faults if is_about_a_stall or fault.severity == "warning"]
    texts = [hardware.warning_text(planned, fault) for fault in faults]
    if is_about_a_stall and not health.awaited and not any(each.faults for each in health.reports.values()):
        texts.append("the hosts have checked their GPUs and InfiniBand ports, and found no fault")
    return [say(text) for text in texts if health.is_new(text)]


def retire(attempt: Attempt, hosts: Hosts, outcome: Outcome, now: float) -> tuple[list[Action], str | None]:
    """Leave hosts with a hardware fault out of the next attempt. Also return why there can be none, if that is so."""
    actions: list[Action] = []
    for host, persists in _faulty(attempt, outcome.cause).items():
        if not hosts.is_needed(host):
            continue
        if hosts.can_replace(host, is_unusable=persists):
            actions += hosts.retire(host, outcome, now)
        elif persists:
            return actions, f"the fault stays until {hosts.name(host)} is repaired, and no spare can replace that host"
    return actions, None


def _faulty(attempt: Attempt, cause: Cause) -> dict[int, bool]:
    """Return the hosts that have a fatal hardware fault, each with whether the fault persists."""
    faulty = {
        host: any(fault.persists for fault in report.faults if fault.severity == "fatal")
        for host, report in attempt.health.reports.items()
        if report.is_fatal and host in attempt.places
    }
    places = set(attempt.evidence.ranks.places_of(cause.ranks))
    if cause.kind == "hardware" and not faulty and len(places) == 1:  # Only a rank's error has shown the fault.
        faulty[attempt.hosts[places.pop()].stream or 0] = False
    return faulty
