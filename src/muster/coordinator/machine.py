"""Every decision about a job. Events and the time go in, actions come out, and there is no I/O.

    gathering ─► opening ─► running ─► settling ─► stopping ─► done
                    ▲                                  │
                    └─────────── a restart ────────────┘

Gathering waits for each host's findings, and opening for the store's port. Settling is a short wait after the first
sign of failure: for the cause, if only symptoms have been seen, and otherwise for other ranks to hit the same error.
Any phase can go straight to stopping, which ends when every host is clear or lost, or at a deadline.
"""

import signal
from typing import Literal

from muster import words
from muster.agent import events
from muster.agent.events import Command, Event
from muster.coordinator.actions import Action, Record, Send
from muster.coordinator.gathering import Gathering
from muster.diagnosis import findings
from muster.diagnosis.evidence import Evidence
from muster.job.model import Job
from muster.job.plan import Placement

SAME_ERROR_WAIT = 0.3
CAUSE_WAIT = 3.0
STOP_MARGIN = 10.0  # beyond the grace, for an agent to kill, reap and send its last output
REPEAT_INTERVAL = 0.2  # wrappers such as `uv run` pass on a Ctrl-C that we also got ourselves
STACK_INTERVAL = 1.0


class Machine:
    def __init__(self, job: Job, run: str, now: float, earlier_attempts: int = 0) -> None:
        self.phase: Literal["gathering", "opening", "running", "settling", "stopping", "done"] = "gathering"
        self.deadline: float | None = None  # when `tick` is due
        self._job, self._run, self._began = job, run, now
        # A task's setup comes before the first attempt, and so has the number 0.
        self._earlier_attempts = -1 if job.script and job.script.stage == "setup" else earlier_attempts
        self._restarts = 0
        self._gathering = Gathering(job)
        self._names = self._gathering.names
        self._connected = set(range(len(job.hosts)))
        self._uncleared: set[int] = set()
        self._evidence = Evidence(job.folder, self._names)
        self._interrupted_at: float | None = None
        self._actions: list[Action] = []

    def handle(self, host: int | None, event: events.Message, now: float) -> list[Action]:
        """`host` is None for what did not come from an agent."""
        if self.phase == "done" or not isinstance(event, Event):
            return []
        gathering = self.phase == "gathering"
        if not gathering or not isinstance(event, events.Lost):  # until the start, a loss is one more finding
            self._evidence.add(host, event, now)
        if gathering:
            self._gather(host, event, now)
        match event:
            case events.Joined() if host is not None:
                self._connected.add(host)
            case events.StoreOpened(address, port) if self.phase == "opening" and host == 0:
                self._start(address, port)
            case events.Interrupted():
                self._on_interrupt(event, now, from_agent=host is not None and not self._job.join)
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
            for host in sorted(self._uncleared):
                lost = events.Lost("it did not answer when told to stop")
                self._evidence.add(host, lost, now)
                self._actions.append(Record(events.Notice(f"gave up on {self._names[host]}: {lost.text}")))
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

    def _gather(self, host: int | None, event: Event, now: float) -> None:
        gathering = self._gathering
        self._actions += gathering.add(host, event)
        if not gathering.complete:
            return
        warnings = [Record(events.Notice(text)) for text in findings.warnings(gathering.findings, self._names)]
        if refusal := findings.refusal(gathering.findings, self._names):
            self._evidence.refuse(refusal)
            self._actions += warnings
        elif self._job.check == "only":
            self._actions += [Record(self._planned()), *warnings]
            self._finish(events.Verdict(self._run, "succeeded", 0, 0, now - self._began))
        else:
            self._open()
            self._actions += warnings

    def _planned(self) -> events.Planned:
        hosts, first_rank = [], 0
        for index, name in enumerate(self._names):
            arrived, address = self._gathering.arrived[index], self._gathering.addresses.get(index, "")
            hosts.append(events.PlannedHost(name, first_rank, arrived.ranks, arrived.devices, address))
            first_rank += arrived.ranks
        return events.Planned(self._attempt, tuple(hosts))

    def _open(self) -> None:
        self._evidence.add(None, planned := self._planned(), 0)
        self._actions += [Record(planned), Send(0, events.OpenStore())]
        self.phase, self.deadline = "opening", None

    def _start(self, store_address: str, port: int) -> None:
        hosts = self._planned().hosts
        size = hosts[-1].first_rank + hosts[-1].ranks
        address = self._job.meeting.address or hosts[0].address or store_address
        every = tuple(host.address or "127.0.0.1" for host in hosts) if self._job.script else ()
        for index, host in enumerate(hosts):
            numbers = self._attempt, index, len(hosts), host.first_rank, size
            place = Placement(*numbers, address, port, self._restarts, host.address, every)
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
            grace = self._job.grace(failed=False)
            if self.phase in ("running", "settling"):
                text = f"stopping on {words.signal_name(number)}: ranks have {words.duration(grace)}"
                self._actions.append(Record(events.Notice(text + "; a second Ctrl-C ends them now" * insists)))
            self._stop(number, grace, now)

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
            self._open()
            return
        verdict = self._evidence.verdict(self._run, max(self._attempt, 1), now - self._began)
        if cause := verdict.cause:
            cause = findings.recall(cause, self._gathering.findings, self._names)
            verdict = verdict._replace(cause=cause._replace(logs=cause.logs or self._logs(cause)))
        self._finish(verdict)

    def _logs(self, cause: events.Cause) -> str | None:
        if not cause.ranks or cause.kind == "check":
            return None
        if not self._job.join:
            return f"muster logs {self._run} --rank {cause.ranks[0]}"
        # Each joined host keeps its own ranks' logs.
        index, host = next(
            (i, h) for i, h in enumerate(self._planned().hosts) if cause.ranks[0] < h.first_rank + h.ranks
        )
        return f"muster logs {self._gathering.runs.get(index, self._run)} --rank {cause.ranks[0]} (on {host.name})"

    def _finish(self, verdict: events.Verdict) -> None:
        self._actions.append(Record(verdict))
        self.phase, self.deadline = "done", None

    def _broadcast(self, command: Command) -> None:
        self._actions += [Send(host, command) for host in sorted(self._connected)]

    @property
    def _attempt(self) -> int:
        return self._earlier_attempts + self._restarts + 1
