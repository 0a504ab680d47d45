"""What the coordinator knows of one attempt: its hosts, its evidence, and whether its ranks are making progress."""

from muster.coordinator.state.graceful_stop import GracefulStop
from muster.coordinator.state.hang_detector import Conclusion, HangDetector
from muster.coordinator.state.health import HealthChecks
from muster.coordinator.state.own_ranks import GroupEvent, OwnGroups
from muster.diagnosis import hardware, nested_jobs
from muster.diagnosis.first_cause import Evidence
from muster.diagnosis.not_finite import NotFiniteLoss
from muster.diagnosis.verdict import Outcome
from muster.job.model import Job
from muster.protocol import events
from muster.protocol.debugger import Paused, Resumed


class Attempt:
    """One start of all ranks. One that has no hosts stands for the time before the first attempt, or between two.

    The state machine knows a host by the number of its connection. The evidence knows it by its place in `hosts`.
    """

    def __init__(self, job: Job, number: int, now: float, hosts: tuple[events.PlannedHost, ...] = ()) -> None:
        self.number, self.hosts = number, hosts
        self.places = {host.stream or 0: place for place, host in enumerate(hosts)}
        self.evidence = Evidence(job.folder, hosts)
        self.started_at = self.failed_at = now
        self.hang_detector: HangDetector | None = None  # It exists once the ranks have been started.
        self.own_groups: OwnGroups | None = None
        self.save: GracefulStop | None = None
        self.health = HealthChecks()
        self.loss = NotFiniteLoss()
        self.paused: dict[int, Paused] = {}  # The ranks that are at a debugger's prompt.
        self._job = job

    @property
    def has_failed(self) -> bool:
        return self.evidence.has_cause or self.evidence.has_symptom

    @property
    def nested_jobs(self) -> list[events.NestedJob]:
        """The jobs that the attempt's task or command has launched and that are still running."""
        return [job for job in self.evidence.ranks.nested_jobs.values() if job.live]

    @property
    def due(self) -> float:
        """When the running attempt is next to be reviewed."""
        parts = (self.hang_detector, self.save, self.own_groups, self.loss)
        return min(part.due for part in parts if part and part.due is not None)

    @property
    def health_reports(self) -> hardware.Reports:
        """What the attempt's hosts have reported of their hardware."""
        return {
            self.hosts[place]: self.health.reports[host]
            for host, place in self.places.items()
            if host in self.health.reports
        }

    def blame_hardware(self, seen: Outcome) -> Outcome:
        """Make a fatal hardware fault the cause, if a host has found one, and return the outcome that then holds."""
        is_from_a_check = seen.cause.kind == "hardware" and seen.cause.source == "host"
        outcome = hardware.fatal_outcome(self.health_reports, None if is_from_a_check else seen)
        if outcome:
            self.evidence.revise(outcome)
        return outcome or seen

    def is_saving(self, now: float) -> bool:
        """Return whether ranks are writing a checkpoint that was asked for, or are about to."""
        return self.save is not None and self.save.is_under_way(now, has_failed=self.has_failed)

    def add_group_event(self, place: int | None, event: events.Event, now: float) -> list[Conclusion]:
        """Take in an event about ranks that the script started by itself."""
        # Only a job on one host has such ranks. A host that joined a rendezvous could make the event up.
        if not isinstance(event, GroupEvent) or place != 0 or len(self.hosts) != 1:
            return []
        self.own_groups = self.own_groups or OwnGroups(self._job, self.hosts[0].name)
        return self.own_groups.add(event, now)

    def add_pause(self, place: int, event: Paused | Resumed, now: float) -> None:
        """Take in the start or the end of a pause in a debugger. A host may report only on its own ranks."""
        if event.rank not in self.evidence.ranks.on(place) and not self.own_groups:
            return
        if isinstance(event, Paused):
            self.paused[event.rank] = event
        else:
            self.paused.pop(event.rank, None)
        self.restart_timers(now)

    def restart_timers(self, now: float) -> None:
        """Keep the time until now from counting towards a stall, because a rank has been paused."""
        for part in (self.hang_detector, self.own_groups):
            if part:
                part.on_pause(now)

    def add_loss(self, place: int, report: events.LossNotFinite, now: float) -> None:
        """Take in a loss that is not finite. A host may report only on its own ranks."""
        if report.rank in self.evidence.ranks.on(place) or (self.own_groups and report.rank >= 0):
            self.loss.add(report, self.hosts[place].name, now)

    def look_behind_the_culprit(self, run: str) -> None:
        """Blame the launch or the own rank that made a command or a script fail, not the process that passed it on."""
        if not (failure := self.evidence.culprit):
            return
        launch_failed = failure.exited is not None and failure.exited.inner is not None
        groups = None if launch_failed else self.own_groups
        if groups and (outcome := groups.explain(failure, run, self.failed_at)):
            self.evidence.revise(outcome)
        elif self._job.supervision.defers_to_launches:
            self.evidence.revise(nested_jobs.explain(failure, self.evidence.ranks, run))

    def last_work(self, kind: str) -> float:
        """Return when the ranks last made progress, given the kind of the cause that ended the attempt."""
        stood_still = kind in ("hang", "mismatch", "host-lost")
        return self.hang_detector.moved_at if self.hang_detector and stood_still else self.failed_at
