"""The time before the first attempt, in which hosts report their ranks and findings, and test each other's addresses.

It lasts until every host has reported, even when one has already failed, so that all findings are shown at once.
"""

from muster import formatting
from muster.coordinator.state import addresses
from muster.coordinator.state.actions import Action, Send, say
from muster.diagnosis import hardware, preflight
from muster.diagnosis.verdict import Outcome
from muster.job.hostfile import MAX_SLOTS
from muster.job.plan import Plan
from muster.protocol import commands, events
from muster.protocol.events import Finding
from muster.protocol.hardware import HealthReport


class Startup:
    """Collects the reports of hosts that Muster has started itself. Hosts are known by their connections' numbers."""

    def __init__(self, plan: Plan, count: int) -> None:
        self.names = [host.name.rpartition("@")[2] for host in plan.hosts]
        self.names += [f"node {index}" for index in range(len(self.names), count)]
        self.arrived: dict[int, events.Arrived] = {}
        self.addresses: dict[int, str] = {}
        self.findings: preflight.Grouped = {}
        self.faulty: dict[int, HealthReport] = {}  # These hosts have a fatal hardware fault.
        self._plan = plan
        self._expected = set(range(count))  # Hosts that join late are not among these.
        self._facts: dict[int, dict[str, str]] = {}
        self._steps: dict[int, str] = {}
        self._lost: dict[int, Finding] = {}
        self._unarrived, self._unchecked = set(range(count)), set(range(count))
        self._probes: dict[int, commands.Probe] | None = None  # None until every host has arrived.
        self._unprobed: set[int] = set()
        self._reached: dict[int, tuple[events.ProbeResult, ...]] = {}

    @property
    def is_complete(self) -> bool:
        return not (self._unchecked or self._unprobed)

    @property
    def usable(self) -> set[int]:
        """The hosts that can run ranks."""
        return self.arrived.keys() - self._lost.keys() - self.faulty.keys()

    def add(self, host: int | None, event: events.Event) -> list[Action]:
        """Take in one event, and return what follows from it."""
        actions = self._on_event(host, event)
        if not self._unarrived and self._probes is None:
            self._probes = self._choose_probes()
            self._unprobed = set(self._probes)
            actions += [Send(index, probe) for index, probe in self._probes.items()]
        if self.is_complete:
            self._conclude()
        return actions

    def refusal(self) -> Outcome | None:
        """Return why the job must not start, if it must not."""
        if self.faulty and not self._can_do_without_lost():
            return self.hardware_outcome(*sorted(self.faulty))
        return preflight.refusal(self.findings, self.names)

    def hardware_outcome(self, *hosts: int) -> Outcome:
        """Return the outcome for hosts that were found faulty before they ran any rank."""
        reports = {events.PlannedHost(self.names[host], 0, 0, stream=host): self.faulty[host] for host in hosts}
        outcome = hardware.fatal_outcome(reports, None)
        assert outcome
        return outcome._replace(cause=outcome.cause._replace(hint=hardware.hint_before_the_start(reports)))

    def describe_wait(self, seconds: float) -> list[Action]:
        """Name the hosts that hold up the start. Until a host's agent runs, its engine gives such notices."""
        hosts_by_step: dict[str, list[str]] = {}
        for host in sorted(self._unchecked | self._unarrived | self._unprobed):
            step = "trying the other hosts' addresses" if host in self._unprobed else self._steps.get(host)
            if step:
                hosts_by_step.setdefault(step, []).append(self.names[host])
        waited = formatting.duration(seconds)
        return [
            say(f"still starting after {waited}: {formatting.listing(names)} has not finished {step}")
            for step, names in list(hosts_by_step.items())[:3]
        ]

    def _on_event(self, host: int | None, event: events.Event) -> list[Action]:
        if host is None:
            return []
        match event:
            case events.Preparing(step):
                self._steps[host] = formatting.shorten(step, 300)
            case events.Arrived() if host in self._unarrived and 0 < event.ranks <= MAX_SLOTS:
                self._unarrived.remove(host)
                self.arrived[host] = event
                if host == 0 and self._names_itself():
                    self.names[0] = event.name
            case events.Checked(found, facts) if host in self._unchecked:
                self._facts[host] = facts
                if host not in self.arrived and all(finding.severity == "warning" for finding in found):
                    found = (Finding("fatal", "its agent reported out of turn"),)
                return self._on_checked(host, found)
            case events.Probed(reached) if host in self._unprobed:
                self._unprobed.remove(host)
                self._reached[host] = reached
            case events.HostLost(text):
                return self._on_lost(host, text)
            case HealthReport():
                self._on_health_report(host, event)
        return []

    def _names_itself(self) -> bool:
        """Return whether the first host is called by the name that it reports."""
        return self.names[0] == "localhost"

    def _on_checked(self, host: int, found: tuple[Finding, ...]) -> list[Action]:
        self._unchecked.discard(host)
        self._unarrived.discard(host)
        for finding in found:
            self.findings.setdefault(finding, []).append(host)
        return []

    def _on_health_report(self, host: int, report: HealthReport) -> None:
        if report.is_fatal:  # Whatever else the host would report no longer matters.
            self.faulty[host] = report
            self._on_checked(host, ())
            return
        for fault in report.faults:
            finding = Finding("warning", fault.sentence(self.names[host]), is_doubt=fault.severity == "note")
            self.findings.setdefault(finding._replace(evidence="\n".join(fault.evidence)), [])

    def _on_lost(self, host: int, text: str) -> list[Action]:
        is_only_host = len(self.names) == 1 and not self._plan.hosts[0].local
        self._lost[host] = finding = preflight.unreachable(text, self.names[host], is_only_host=is_only_host)
        self._unprobed.discard(host)
        return self._on_checked(host, () if self._can_do_without_lost() else (finding,))

    def _can_do_without_lost(self) -> bool:
        fewest, _ = self._plan.host_range
        # `muster check` is asked about all of the hosts, spares included.
        left = self._expected - self._lost.keys() - self.faulty.keys()
        return len(left) >= fewest and self._plan.job.check != "only"

    def _choose_probes(self) -> dict[int, commands.Probe]:
        targets = {
            host: arrived.target for host, arrived in self.arrived.items() if arrived.target and host not in self._lost
        }
        machines = {arrived.machine for arrived in self.arrived.values()}
        return addresses.probes(targets, self._plan.master.address) if len(targets) > 1 and len(machines) > 1 else {}

    def _conclude(self) -> None:
        for host, finding in self._lost.items():
            if self._can_do_without_lost():
                finding = finding._replace(severity="warning", text=f"{finding.text}; going on without it")
            if host not in self.findings.setdefault(finding, []):
                self.findings[finding].append(host)
        if self._can_do_without_lost():
            for host in self.faulty:
                cause = self.hardware_outcome(host).cause
                text = f"{cause.headline}; going on without that host"
                self.findings[Finding("warning", text, evidence="\n".join(cause.evidence))] = []
        if self._probes:
            job = self._plan.job
            is_fatal = job.check != "never" and job.supervision.needs_network
            self.addresses, problems = addresses.choose(self.arrived, self._probes, self._reached, self.names)
            for host, finding in problems:
                self.findings.setdefault(finding if is_fatal else finding._replace(severity="warning"), []).append(host)
        self.findings |= preflight.differences(self._facts, self.names)


class RendezvousStartup(Startup):
    """Collects the reports of hosts that join a rendezvous, whose number is not known until it is complete."""

    def __init__(self, plan: Plan, count: int) -> None:
        super().__init__(plan, count)
        self.runs: dict[int, str] = {}  # Each host keeps its ranks' logs in a run of its own.
        self._is_open = True
        self._has_conflict = False  # Hosts that disagree about the job will never all arrive.
        self._late: set[int] = set()  # These joined after the rendezvous was complete, and are not checked yet.

    @property
    def is_complete(self) -> bool:
        return self._has_conflict or (not self._is_open and super().is_complete)

    def add_late(self, host: int, event: events.Event) -> tuple[bool, Outcome | None]:
        """Take in an event of a host that joins late. Return whether it is now checked, and why it cannot run if so."""
        match event:
            case events.Joined(name, run, address):
                self.names += [""] * (host + 1 - len(self.names))
                self.names[host], self.runs[host], self.addresses[host] = name, run, address
                self._late.add(host)
            case events.Arrived() if host in self._late and 0 < event.ranks <= MAX_SLOTS:
                self.arrived[host] = event
            case events.Checked(found) if host in self._late:
                self._late.remove(host)
                refusal = preflight.refusal({finding: [host] for finding in found}, self.names)
                return refusal is not None or host in self.arrived, refusal
            case HealthReport() if host in self._late and event.is_fatal:
                self._late.remove(host)
                self.faulty[host] = event
                return True, self.hardware_outcome(host)
            case events.HostLost():
                self._late.discard(host)
        return False, None

    def _on_event(self, host: int | None, event: events.Event) -> list[Action]:
        if host is not None and self._is_late(host, event):
            self.add_late(host, event)
            return []
        match event:
            case events.Checked(found) if host is None:
                self.findings |= {finding: [] for finding in found}
                self._has_conflict = True
            case events.RendezvousComplete(count):
                self._is_open = False
                absent = set(range(count, len(self.names)))
                del self.names[count:]
                self._expected -= absent
                self._unarrived -= absent
                self._unchecked -= absent
            case events.Joined(name, run, address, our_address) if host is not None:
                self.names[host], self.runs[host], self.addresses[host] = name, run, address
                if not our_address.startswith("127."):
                    self.addresses[0] = our_address
            case _:
                return super()._on_event(host, event)
        return []

    def _is_late(self, host: int, event: events.Event) -> bool:
        return host in self._late or (isinstance(event, events.Joined) and not self._is_open)

    def _names_itself(self) -> bool:
        return True

    def _on_checked(self, host: int, found: tuple[Finding, ...]) -> list[Action]:
        super()._on_checked(host, found)
        certain = [finding.text for finding in found if finding.severity != "warning"]
        if not (certain and self._is_open):
            return []
        return [
            say(f"the job cannot start: {self.names[host]}: {certain[0]}. Waiting for the other hosts, to tell them")
        ]

    def _can_do_without_lost(self) -> bool:
        return 0 not in self.faulty and super()._can_do_without_lost()  # The leader cannot be left out.

    def _choose_probes(self) -> dict[int, commands.Probe]:
        return {}  # Each host has shown a working address by connecting.

    def _conclude(self) -> None:
        if not self._has_conflict:
            super()._conclude()
