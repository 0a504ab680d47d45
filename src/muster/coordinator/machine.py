"""Every decision about a job. Events and the time go in, actions come out, and there is no I/O.

    gathering ─► opening ─► running ─► settling ─► stopping ─► done
                    ▲                                  │
                    └─────────── a restart ────────────┘

Gathering waits for each host's findings, and opening for the store's port. Settling is a short wait after the first
sign of failure: for the cause, if only symptoms have been seen, and otherwise for other ranks to hit the same error.
Any phase can go straight to stopping, which ends when every host is clear or lost, or at a deadline.
"""

import signal
from typing import Literal, NamedTuple

from muster.agent import events
from muster.agent.events import Command, Event
from muster.diagnosis import findings
from muster.diagnosis.evidence import Evidence
from muster.job.model import Job
from muster.job.plan import Placement

SAME_ERROR_WAIT = 0.3
CAUSE_WAIT = 3.0
STOP_MARGIN = 10.0  # beyond the grace, for an agent to kill, reap and send its last output
REPEAT_INTERVAL = 0.2  # wrappers such as `uv run` pass on a Ctrl-C that we also got ourselves
STACK_INTERVAL = 1.0


class Send(NamedTuple):
    host: int
    command: Command


class Record(NamedTuple):
    event: Event


Action = Send | Record


class Machine:
    def __init__(self, job: Job, run: str, now: float, earlier_attempts: int = 0) -> None:
        self.phase: Literal["gathering", "opening", "running", "settling", "stopping", "done"] = "gathering"
        self.deadline: float | None = None  # when `tick` is due
        self._job, self._run, self._began = job, run, now
        self._earlier_attempts = earlier_attempts
        self._restarts = 0
        self._names = [host.name for host in job.hosts]
        self._arrived: dict[int, events.Arrived] = {}
        self._unchecked = set(range(len(job.hosts)))
        self._findings: findings.Grouped = {}
        self._connected = set(range(len(job.hosts)))
        self._uncleared: set[int] = set()
        self._evidence = Evidence(job.folder, self._names)
        self._interrupted_at: float | None = None
        self._actions: list[Action] = []

    def handle(self, host: int | None, event: Event, now: float) -> list[Action]:
        """`host` is None for what did not come from an agent."""
        if self.phase == "done":
            return []
        self._evidence.add(host, event, now)
        match event:
            case events.Arrived() if host is not None and self.phase == "gathering":
                self._arrived[host] = event
                if self._names[host] == "localhost":
                    self._names[host] = event.name
            case events.Checked() if host in self._unchecked and self.phase == "gathering":
                self._on_checked(host, event)
            case events.StoreOpened(address, port) if self.phase == "opening":
                self._start(address, port)
            case events.Interrupted():
                self._on_interrupt(event, now, from_agent=host is not None)
            case events.Cleared() if host is not None:
                self._uncleared.discard(host)
            case events.Lost() if host is not None:
                self._connected.discard(host)
                self._uncleared.discard(host)
        return self._advance(event, now)

    def tick(self, now: float) -> list[Action]:
        if self.deadline is None or now < self.deadline:
            return []
        self.deadline = None
        if self.phase == "running":
            self._broadcast(events.AskStacks())
        elif self.phase == "settling":
            self._stop(signal.SIGTERM, self._job.grace(failed=True), now)
        elif self.phase == "stopping":
            self._connected -= self._uncleared
            self._uncleared.clear()
        return self._advance(None, now)

    def _advance(self, event: Event | None, now: float) -> list[Action]:
        evidence = self._evidence
        if self.phase not in ("stopping", "done"):
            if evidence.succeeded:
                self._stop(None, self._job.grace(failed=False), now)
            elif evidence.has_cause or evidence.has_symptom:
                self._settle(event, now)
            elif evidence.has_finished_rank and self.deadline is None:
                # The others may be waiting, for half an hour, to meet a rank that has gone.
                self.deadline = now + STACK_INTERVAL
        if self.phase == "stopping" and not self._uncleared:
            self._end_attempt(now)
        actions, self._actions = self._actions, []
        return actions

    def _settle(self, event: Event | None, now: float) -> None:
        evidence = self._evidence
        if not evidence.has_cause:
            wait = CAUSE_WAIT
        elif isinstance(event, events.Exited) and event.status < 0:
            wait = SAME_ERROR_WAIT if self.phase == "settling" and not evidence.has_symptom else 0
        else:
            wait = SAME_ERROR_WAIT if evidence.blames_a_rank else 0
        if not wait or evidence.all_heard:
            self._stop(signal.SIGTERM, self._job.grace(failed=True), now)
        elif self.phase != "settling" or self.deadline is None or now + wait < self.deadline:
            self.phase, self.deadline = "settling", now + wait

    def _on_checked(self, host: int, checked: events.Checked) -> None:
        self._unchecked.remove(host)
        for finding in checked.findings:
            self._findings.setdefault(finding, []).append(self._names[host])
        if self._unchecked:
            return
        count = len(self._names)
        refusal = findings.refusal(self._findings, count)
        if refusal:
            self._evidence.refuse(refusal)
        else:
            self._plan()
        for finding, hosts in self._findings.items():
            if finding.severity == "warning":
                text = "warning: " + "\n".join(findings.describe(finding, hosts, count))
                self._actions.append(Record(events.Notice(text)))

    def _plan(self) -> None:
        hosts, first_rank = [], 0
        for index, name in enumerate(self._names):
            arrived = self._arrived[index]
            hosts.append(events.PlannedHost(name, first_rank, arrived.ranks, arrived.devices))
            first_rank += arrived.ranks
        self._planned = events.Planned(self._attempt, tuple(hosts))
        self._evidence.add(None, self._planned, 0)
        self._actions += [Record(self._planned), Send(0, events.OpenStore())]
        self.phase, self.deadline = "opening", None

    def _start(self, address: str, port: int) -> None:
        hosts = self._planned.hosts
        size = hosts[-1].first_rank + hosts[-1].ranks
        for index, host in enumerate(hosts):
            place = Placement(self._attempt, index, len(hosts), host.first_rank, size, address, port, self._restarts)
            self._actions.append(Send(index, events.Start(place)))
        self.phase = "running"

    def _on_interrupt(self, event: events.Interrupted, now: float, *, from_agent: bool) -> None:
        first = self._interrupted_at
        self._interrupted_at = now if first is None else first
        # Only a person insists: a scheduler's SIGTERM reaches us several times over.
        insists = event.signal == signal.SIGINT and not from_agent
        if insists and ((first is not None and now - first > REPEAT_INTERVAL) or self._evidence.succeeded):
            self._stop(signal.SIGKILL, 0, now)
        elif first is None:
            number = signal.SIGTERM if event.by == "screen-lost" else event.signal
            self._stop(number, self._job.grace(failed=False), now)

    def _stop(self, number: int | None, grace: float, now: float) -> None:
        deadline = now + grace + STOP_MARGIN
        if self.phase != "stopping":
            self.phase, self.deadline, self._uncleared = "stopping", deadline, set(self._connected)
        elif self.deadline is not None:
            self.deadline = min(self.deadline, deadline)
        self._actions += [Send(host, events.Stop(number, grace)) for host in sorted(self._uncleared)]

    def _end_attempt(self, now: float) -> None:
        outcome = self._evidence.outcome()
        restarts_left = self._job.max_restarts - self._restarts
        whole = len(self._connected) == len(self._names) and self._interrupted_at is None
        if outcome and restarts_left > 0 and whole and self._evidence.blames_a_rank:
            self._restarts += 1
            self._actions.append(Record(events.Retrying(outcome.cause, restarts_left - 1)))
            self._evidence = Evidence(self._job.folder, self._names)
            self._plan()
            return
        verdict = events.Verdict(self._run, "succeeded", 0, self._attempt, now - self._began)
        if outcome:
            stopped = outcome.cause.kind == "interrupted"
            verdict = verdict._replace(
                status="stopped" if stopped else "failed", exit_code=outcome.exit_code, cause=outcome.cause
            )
        self._actions.append(Record(verdict))
        self.phase, self.deadline = "done", None

    def _broadcast(self, command: Command) -> None:
        self._actions += [Send(host, command) for host in sorted(self._connected)]

    @property
    def _attempt(self) -> int:
        return self._earlier_attempts + self._restarts + 1
