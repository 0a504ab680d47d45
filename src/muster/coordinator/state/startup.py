"""The time before the first attempt: hosts arrive, report what they found, and try each other's addresses.

It goes on until every host has been heard, even when one has already failed, so that all findings are told at once.
"""

from typing import Literal

from muster import formatting
from muster.coordinator.state import addresses
from muster.coordinator.state.actions import Action, Send, say
from muster.diagnosis import preflight
from muster.job.hostfile import MAX_SLOTS
from muster.job.model import Job
from muster.protocol import commands, events
from muster.protocol.events import Finding

FIRST_NOTICE, NOTICE_INTERVAL = 15.0, 60.0


class Gathering:
    def __init__(self, job: Job) -> None:
        count = job.join.most if job.join else len(job.hosts)
        self.names = [host.name.rpartition("@")[2] for host in job.hosts]
        self.names += [f"node {index}" for index in range(len(self.names), count)]
        self.arrived: dict[int, events.Arrived] = {}
        self.addresses: dict[int, str] = {}
        self.runs: dict[int, str] = {}  # in a joined job, each host's own
        self.findings: preflight.Grouped = {}
        self._job = job
        self._facts: dict[int, dict[str, str]] = {}
        self._open = job.join is not None  # more hosts may join
        self._unarrived = set(range(count))
        self._unchecked = set(range(count))
        self._probes: dict[int, commands.Probe] | None = None
        self._reached: dict[int, tuple[events.ProbeResult, ...]] = {}
        self._unprobed: set[int] = set()
        self._conflict = False
        self._lost: dict[int, Finding] = {}
        self._late: set[int] = set()
        self._steps: dict[int, str] = {}

    @property
    def complete(self) -> bool:
        return self._conflict or not (self._open or self._unchecked or self._unprobed)

    @property
    def usable(self) -> set[int]:
        return self.arrived.keys() - self._lost.keys()

    def tell_of_wait(self, seconds: float) -> list[Action]:
        """Name the hosts that hold up the start. Until an agent runs, its engine says what is awaited."""
        hosts_by_step: dict[str, list[str]] = {}
        for host in sorted(self._unchecked | self._unarrived | self._unprobed):
            step = "trying the other hosts' addresses" if host in self._unprobed else self._steps.get(host)
            if step:
                hosts_by_step.setdefault(step, []).append(self.names[host])
        return [
            say(
                f"still starting after {formatting.duration(seconds)}: {formatting.listing(names)} "
                f"has not finished {step}"
            )
            for step, names in list(hosts_by_step.items())[:3]
        ]

    def add_late(self, host: int, event: events.Event) -> preflight.Outcome | Literal[False] | None:
        """For a host that joins a job under way: None until it is checked, and then what is wrong, if anything."""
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
                return refusal or (False if host in self.arrived else None)
            case events.HostLost():
                self._late.discard(host)
        return None

    def add(self, host: int | None, event: events.Event) -> list[Action]:
        actions: list[Action] = []
        match event:
            case events.Checked(found) if host is None:  # hosts that disagree will never all arrive
                self.findings |= {finding: [] for finding in found}
                self._conflict = True
            case events.Preparing(step) if host is not None:
                self._steps[host] = formatting.shorten(step, 300)
            case events.RendezvousComplete(count):
                self._open = False
                absent = set(range(count, len(self.names)))
                del self.names[count:]
                self._unarrived -= absent
                self._unchecked -= absent
            case events.Joined() | events.Arrived() | events.Checked() | events.HostLost() if host is not None and (
                host in self._late or (isinstance(event, events.Joined) and not self._open)
            ):
                self.add_late(host, event)
            case events.Joined(name, run, address, our_address) if host is not None:
                self.names[host], self.runs[host], self.addresses[host] = name, run, address
                if not our_address.startswith("127."):
                    self.addresses[0] = our_address
            case events.Arrived() if host in self._unarrived and 0 < event.ranks <= MAX_SLOTS:
                self._unarrived.remove(host)
                self.arrived[host] = event
                if host == 0 and (self._job.join or self.names[0] == "localhost"):
                    self.names[0] = event.name
            case events.Checked(found, facts) if host in self._unchecked:
                self._facts[host] = facts
                if host not in self.arrived and all(finding.severity == "warning" for finding in found):
                    found = (Finding("fatal", "its agent reported out of turn"),)
                actions += self._close(host, found)
            case events.Probed(reached) if host in self._unprobed:
                self._unprobed.remove(host)
                self._reached[host] = reached
            case events.HostLost(text) if host is not None:
                lone = len(self.names) == 1 and not self._job.hosts[0].local
                self._lost[host] = finding = preflight.unreachable(text, self.names[host], lone=lone)
                actions += self._close(host, () if self._can_do_without() else (finding,))
                self._unprobed.discard(host)
        if not self._unarrived and self._probes is None:
            actions += self._probe()
        if self.complete and not self._conflict:
            self._conclude()
        return actions

    def _can_do_without(self) -> bool:
        """The hosts that have been lost so far. `muster check` is asked about all of them."""
        return len(self.names) - len(self._lost) >= self._job.host_range[0] and self._job.check != "only"

    def _close(self, host: int, found: tuple[Finding, ...]) -> list[Action]:
        self._unchecked.discard(host)
        self._unarrived.discard(host)
        for finding in found:
            self.findings.setdefault(finding, []).append(host)
        certain = [finding.text for finding in found if finding.severity != "warning"]
        if not (certain and self._open):
            return []
        text = f"the job cannot start: {self.names[host]}: {certain[0]}. Waiting for the other hosts, to tell them"
        return [say(text)]

    def _probe(self) -> list[Action]:
        targets = {
            host: arrived.target for host, arrived in self.arrived.items() if arrived.target and host not in self._lost
        }
        machines = {arrived.machine for arrived in self.arrived.values()}
        if self._job.join or len(targets) < 2 or len(machines) == 1:
            self._probes = {}
        else:
            self._probes = addresses.probes(targets, self._job.meeting.address)
        self._unprobed = set(self._probes)
        return [Send(host, probe) for host, probe in self._probes.items()]

    def _conclude(self) -> None:
        for host, finding in self._lost.items():
            if self._can_do_without():
                finding = finding._replace(severity="warning", text=f"{finding.text}; going on without it")
            if host not in self.findings.setdefault(finding, []):
                self.findings[finding].append(host)
        if self._probes:
            self.addresses, problems = addresses.choose(self.arrived, self._probes, self._reached, self.names)
            for host, finding in problems:
                excused = self._job.check == "never" or self._job.script is not None  # a task may not communicate
                self.findings.setdefault(finding._replace(severity="warning") if excused else finding, []).append(host)
        self.findings |= preflight.differences(self._facts, self.names)
