"""Every decision about a job. Events and the time go in, actions come out, and there is no I/O.

    gathering ─► opening ─► running ─► settling ─► stopping ─► done
                    ▲                                  │
                    └────────── regrouping ◄───────────┘

Gathering waits for each host's findings, and says whom it waits for. Opening waits for the store's port. While running,
`Watch` looks for stalls and `Saving` sees a preemption through: while a save that was asked for is under way, the job
stays in that phase whatever else goes wrong. Settling is a short wait after the first sign of failure: for the cause,
if only symptoms have been seen, and otherwise for other ranks to hit the same error. Any phase can go straight to
stopping, which ends when every host is clear or lost, or at a deadline. Regrouping waits, if it must, for old ranks to
have ended, or for enough hosts; `Membership` knows which there are.

A signal that reaches only one host stops the job, unless the job can go on without that host. Then ranks are asked to
save, the host is dismissed, and the rest start again.

Hosts are known here by the numbers of their streams, and to an attempt's evidence by their places in its plan.
"""

import signal
from collections.abc import Iterable
from typing import Literal

from muster import formatting
from muster.coordinator.state import closing
from muster.coordinator.state.actions import Action, Record, Send, say
from muster.coordinator.state.graceful_stop import Saving
from muster.coordinator.state.hang_detector import Watch
from muster.coordinator.state.membership import Membership
from muster.coordinator.state.own_ranks import GroupEvent, OwnGroups
from muster.coordinator.state.restarts import NO_PAST, Failed, Past, Recovery
from muster.coordinator.state.startup import FIRST_NOTICE, NOTICE_INTERVAL, Gathering
from muster.diagnosis import nested_jobs, preflight
from muster.diagnosis.first_cause import Evidence
from muster.job.model import Job
from muster.job.plan import Placement
from muster.protocol import codec, commands, events
from muster.protocol.commands import Command
from muster.protocol.events import Event
from muster.protocol.verdict import Cause, FailedAttempt, Verdict

SAME_ERROR_WAIT = 0.3
CAUSE_WAIT = 3.0
OPEN_WAIT = 120.0
STOP_MARGIN = 10.0  # beyond the grace, for an agent to kill, reap and send its last output
EARLY_STOP_WAIT = 2.0  # no rank has started, and a keeper ends an agent that is stuck once we hang up
UNKILLABLE_WAIT = 120.0  # freeing much pinned memory, or a hung file system, can keep a killed process that long
REPEAT_INTERVAL = 0.2  # wrappers such as `uv run` pass on a Ctrl-C that we also got ourselves
ECHO_INTERVAL = 2.0  # a scheduler's signal reaches us through every process that it was sent to

Phase = Literal["gathering", "opening", "running", "settling", "stopping", "regrouping", "done"]


class Machine:
    def __init__(self, job: Job, run: str, now: float, past: Past = NO_PAST) -> None:
        self.phase: Phase = "gathering"
        self._due: float | None = now + FIRST_NOTICE  # the end of this phase, or its next notice
        self._job, self._run, self._began = job, run, now - past.seconds
        # A task's setup comes before the first attempt, and so has the number 0.
        self._attempt = -1 if job.script and job.script.stage == "setup" else past.attempts
        self._gathering = Gathering(job)
        self._names = self._gathering.names
        self._hosts = Membership(job, self._gathering, self._verdict_of)
        self._roster, self._connected = self._hosts.roster, self._hosts.connected
        self._recovery = Recovery(job, past, now)
        self._uncleared: set[int] = set()
        self._ending_alone: set[int] = set()  # lost hosts whose keepers are still ending their ranks
        self._occupied: dict[int, tuple[str, float]] = {}  # hosts on which SIGKILL did not work: why, and since when
        self._late_signal: events.Interrupted | None = None  # it came when the attempt had ended by itself
        self._plan = events.Planned(0, ())
        self._places: dict[int, int] = {}
        self._evidence = Evidence(job.folder)
        self._watch: Watch | None = None
        self._groups: OwnGroups | None = None
        self._saving: Saving | None = None
        self._started_at = self._failed_at = now
        self._fence = now  # by then, the ranks of every lost host have ended themselves
        self._asked_for_stacks = False
        self._growing = False  # this attempt is being ended to make room for a host
        self._leaving: dict[int, tuple[int, float]] = {}  # hosts that were signalled, with which and when
        self._interrupted_at: float | None = None
        self._signalled: dict[int | None, events.Interrupted] = {}  # whom each request to stop reached
        self._warned: tuple[events.Interrupted, float] | None = None
        self._actions: list[Action] = []

    @property
    def deadline(self) -> float | None:
        """When `tick` is due."""
        if self.phase != "running":
            return self._due
        return min(part.due for part in (self._watch, self._saving, self._groups) if part and part.due is not None)

    def handle(self, host: int | None, event: codec.Message, now: float) -> list[Action]:
        """`host` is None for what did not come from an agent."""
        if self.phase == "done" or not isinstance(event, Event):
            return []
        if isinstance(event, events.Interrupted):
            if event.signal == signal.SIGUSR1 and event.signal not in self._job.stop_signals:
                self._on_warning(event, now)
            elif host is not None and self._may_leave(host):
                self._on_leaving(host, event, now)
            else:
                self._signalled.setdefault(host, event)
                self._on_interrupt(event, now, from_agent=host is not None and not self._job.join)
        elif self.phase == "gathering":
            self._gather(host, event, now)
        elif host is None or host in self._places:
            self._on_members_event(host, event, now)
        else:
            self._actions += self._hosts.on_bystanders_event(host, event, now)
        if host is not None and isinstance(event, events.Joined):
            self._connected.add(host)
        elif host is not None and isinstance(event, events.HostLost):
            self._lose(host, now, is_ending_ranks=event.is_ending_ranks)
        elif host is not None and isinstance(event, events.Cleared):
            self._uncleared.discard(host)
            self._ending_alone.discard(host)
            self._occupied.pop(host, None)
        elif host is not None and isinstance(event, events.Unkillable) and host in self._uncleared:
            self._uncleared.discard(host)
            self._occupied[host] = f"on {self._names[host]}, {event.text}", now
        return self._advance(event, now)

    def tick(self, now: float) -> list[Action]:
        if self.deadline is None or now < self.deadline:
            return []
        self._due = None
        if self.phase == "gathering":
            self._actions += self._gathering.tell_of_wait(now - self._started_at)
            self._due = now + NOTICE_INTERVAL
        elif self.phase == "running":
            assert self._watch
            if self._saving and self._saving.due is not None and now >= self._saving.due:
                self._carry_out(self._saving.tick(now), now)
            self._watch.may_time_out = not self._is_saving(now)
            if self.phase == "running" and self._groups and self._groups.any_live:
                self._watch.excuse(now)
                self._carry_out(self._groups.review(now), now)
            if self.phase == "running" and now >= self._watch.due:
                self._carry_out(self._watch.review(now), now)
        elif self.phase == "settling":
            self._stop(signal.SIGTERM, self._job.grace(failed=True), now)
        elif self.phase == "opening":
            self._give_up_on([self._roster.members[0]], "it did not open the store", now)
        elif self.phase == "stopping":
            self._give_up_on(sorted(self._uncleared), "it did not answer when told to stop", now)
            self._ending_alone.clear()
            # One that was cut off before it was told keeps its ranks for --host-timeout, and then for the grace.
            self._fence = max(self._fence, now - STOP_MARGIN + self._job.host_timeout + 1)
        elif self.phase == "regrouping" and not self._roster.enough:
            self._conclude(now, self._hosts.shortage)
        return self._advance(None, now)

    # Events

    def _gather(self, host: int | None, event: Event, now: float) -> None:
        gathering = self._gathering
        if isinstance(event, events.InternalError):
            self._evidence.add(None, event, now)
        self._actions += gathering.add(host, event)
        if not gathering.complete:
            return
        texts = preflight.warnings(gathering.findings, self._names, with_doubts=self._job.check == "only")
        warnings = [Record(events.Notice(text)) for text in texts]
        self._roster.enrol(gathering.usable)
        if refusal := preflight.refusal(gathering.findings, self._names):
            self._evidence.refuse(refusal)
            self._actions += warnings
        elif self._job.check == "only":
            self._actions += [Record(self._hosts.plan(self._attempt + 1)), *warnings]
            self._finish(Verdict(self._run, "succeeded", 0, 0, now - self._began))
        else:
            self._open(now)
            self._actions += warnings

    def _on_members_event(self, host: int | None, event: Event, now: float) -> None:
        place = None if host is None else self._places[host]
        if self.phase != "regrouping":
            self._evidence.add(place, event, now)
        match event:
            case events.StoreOpened(address, port) if self.phase == "opening" and place == 0:
                self._start(address, port, now)
            case events.Started():
                self._recovery.on_start(now)
            case events.ShouldStopHeld(calls) if self._saving and host is not None and self.phase == "running":
                self._carry_out(self._saving.heard(host, calls, now), now)
        # A joined host could make this up, and only a job of one host has own ranks.
        if isinstance(event, GroupEvent) and place == 0 and len(self._places) == 1:
            self._groups = self._groups or OwnGroups(self._job, self._plan.hosts[0].name)
            found = self._groups.add(event, now)
            self._carry_out(found if self.phase == "running" else [], now)
        if self._watch and place is not None and self.phase == "running":
            self._carry_out(self._watch.add(place, event, now), now)
            if isinstance(event, events.Heartbeat) and self._watch.has_moved and self._watch.moved_at == now:
                self._carry_out(self._recovery.on_movement(self._evidence.step, now), now)

    def _may_leave(self, host: int) -> bool:
        if self.phase == "gathering" or self._interrupted_at is not None or (self._job.join and host == 0):
            return False
        if host in self._leaving or host not in self._places:
            return bool(self._places)
        may_restart = self._recovery.left > 0 or self.phase == "regrouping"
        return may_restart and (self._roster.can_spare(host) or self._job.takes_late_hosts)

    def _on_leaving(self, host: int, event: events.Interrupted, now: float) -> None:
        if host in self._leaving:
            if event.signal == signal.SIGINT and now - self._leaving[host][1] > REPEAT_INTERVAL:
                self._actions.append(Send(host, commands.Stop(signal.SIGKILL, 0)))
            return
        name, outcome = self._names[host], self._departure(host, event.signal)
        if host in self._roster.reserve:
            self._say(f"the spare {name} is gone: it received {formatting.signal_name(event.signal)}")
        if host not in self._places or self.phase == "regrouping":
            self._actions += self._hosts.dismiss(host, outcome, now)
            return
        self._leaving[host] = event.signal, now
        self._roster.drop(host)
        self._say(f"{outcome.cause.summary}: the job is to go on without it")
        # The other hosts were not interrupted, so whatever the signal, theirs is a request to save.
        self._evidence.interrupt(event._replace(signal=signal.SIGTERM), now)
        if self.phase == "running":
            self._ask_to_save(signal.SIGTERM, now, firm=True)
        elif self.phase in ("opening", "settling"):
            self._stop(signal.SIGTERM, self._job.grace(failed=True), now)

    def _departure(self, host: int, number: int) -> preflight.Outcome:
        return closing.departure(self._names[host], self._evidence.ranks.on(self._places.get(host)), number)

    def _verdict_of(self, outcome: preflight.Outcome, now: float) -> Verdict:
        return outcome.verdict(self._run, max(self._attempt, 1), now - self._began)

    def _lose(self, host: int, now: float, *, is_ending_ranks: bool = False) -> None:
        may_have_ranks = self.phase in ("running", "settling") or (self.phase == "stopping" and host in self._uncleared)
        self._hosts.lose(host)
        self._uncleared.discard(host)
        self._occupied.pop(host, None)
        if host in self._places and may_have_ranks:
            self._fence = max(self._fence, now + self._job.grace(failed=True) + 1)
            if self._watch:
                self._watch.lose(self._places[host])
            if is_ending_ranks and (self._saving or self._interrupted_at is not None):
                self._ending_alone.add(host)
                self._say(f"waiting for the ranks on {self._names[host]}, which may be saving, to end")
            if self._saving and self.phase == "running":
                self._carry_out(self._saving.heard(host, 0, now), now)

    def _give_up_on(self, hosts: list[int], why: str, now: float) -> None:
        for host in hosts:
            if host in self._places:
                self._evidence.add(self._places[host], events.HostLost(why), now)
            self._say(f"gave up on {self._names[host]}: {why}")
            self._lose(host, now)

    def _on_interrupt(self, event: events.Interrupted, now: float, *, from_agent: bool) -> None:
        first = self._interrupted_at
        self._interrupted_at = now if first is None else first
        if self.phase == "regrouping":
            self._evidence, self._places = Evidence(self._job.folder), {}
        succeeded = self._evidence.succeeded
        if first is None and (succeeded or self._evidence.has_cause or self._evidence.has_symptom):
            self._late_signal = event
        self._evidence.interrupt(event, now)
        number = signal.SIGTERM if event.by == "screen-lost" else event.signal
        # Only a person insists: a scheduler's SIGTERM reaches us several times over.
        insists = event.signal == signal.SIGINT and not from_agent
        if insists and ((first is not None and now - first > REPEAT_INTERVAL) or succeeded):
            self._stop(signal.SIGKILL, 0, now)
        elif first is None and self.phase == "running" and number in (signal.SIGTERM, signal.SIGUSR1):
            self._ask_to_save(number, now, firm=True)
        elif first is None and self._is_saving(now):
            self._say("stopping once ranks have saved" + "; a second Ctrl-C ends them now" * insists)
            self._ask_to_save(signal.SIGTERM, now, firm=True)
        elif first is None:
            grace = self._job.grace(failed=False)
            launch_says_so = self._job.is_command and any(job.live for job in self._evidence.ranks.inner.values())
            if self.phase in ("running", "settling") and not launch_says_so:
                text = f"stopping on {formatting.signal_name(number)}: ranks have {formatting.duration(grace)}"
                self._say(text + "; a second Ctrl-C ends them now" * insists)
            self._stop(number, grace, now)

    def _on_warning(self, event: events.Interrupted, now: float) -> None:
        if (self._warned and now - self._warned[1] < ECHO_INTERVAL) or (self._saving and self._saving.firm):
            return
        self._warned = event, now
        if self.phase == "running":
            self._evidence.warn(event, now)
            self._ask_to_save(event.signal, now, firm=False)
        else:
            self._say("got SIGUSR1 while no rank runs; should_stop() will be true from its first call")

    def _ask_to_save(self, number: int, now: float, *, firm: bool) -> None:
        if self._saving and self._saving.firm:
            return
        assert self._watch
        hosts = {host: self._names[host] for host in self._places if host in self._connected}
        listens = any(job.live and job.listens for job in self._evidence.ranks.inner.values())
        call = self._saving.call if self._saving else 0
        self._saving = Saving(self._job, number, hosts, self._watch, now, call, firm=firm, inner_listens=listens)
        self._broadcast(commands.HoldShouldStop())

    def _carry_out(self, conclusions: Iterable[object], now: float) -> None:
        for each in conclusions:
            if isinstance(each, Cause):
                self._evidence.refuse(preflight.Outcome(each, 1))
                if self._saving:
                    self._saving.give_up()
            elif isinstance(each, commands.Stop):
                self._stop(each.signal, each.grace, now)
            elif isinstance(each, Command):
                self._evidence.cooperative |= bool(self._saving and self._saving.cooperative)
                self._broadcast(each)
            elif isinstance(each, Event):
                self._actions.append(Record(each))

    # Phases

    def _advance(self, event: Event | None, now: float) -> list[Action]:
        evidence = self._evidence
        if self.phase in ("gathering", "opening", "running", "settling"):
            if evidence.all_finished:
                self._stop(None, self._job.grace(failed=False), now)
            elif evidence.has_cause or evidence.has_symptom:
                self._settle(event, now)
            elif self.phase == "running" and self._roster.has_room and self._roster.reserve and not self._saving:
                self._grow(now)
        if self.phase == "stopping" and not self._uncleared and not self._ending_alone:
            self._end_attempt(now)
        if self.phase == "regrouping":
            self._regroup(now)
        actions, self._actions = self._actions, []
        return actions

    def _settle(self, event: Event | None, now: float) -> None:
        evidence = self._evidence
        if self._is_saving(now):
            return
        if not evidence.has_cause or (evidence.wants_stacks and evidence.blames_a_rank):
            wait = CAUSE_WAIT if not evidence.has_cause else 1.0
        elif isinstance(event, events.Exited) and event.status < 0:
            wait = SAME_ERROR_WAIT if self.phase == "settling" and not evidence.has_symptom else 0
        else:
            wait = SAME_ERROR_WAIT if evidence.blames_a_rank else 0
        if self.phase != "settling":
            self._failed_at = now
        if not wait or (evidence.all_heard and not evidence.awaits_stacks):
            self._stop(signal.SIGTERM, self._job.grace(failed=True), now)
            return
        wants_history = evidence.wants_stacks or not evidence.has_cause
        if wants_history and not self._asked_for_stacks:
            self._asked_for_stacks = True
            self._broadcast(commands.AskStacks(min(wait, 2.5) - 0.1, stalled=evidence.wants_stacks, detail="history"))
        elif self.phase != "settling":  # where the others are now says more than where they will be when stopped
            self._broadcast(commands.AskStacks(0.5, detail="stack"))
        if self.phase != "settling" or self._due is None or now + wait < self._due:
            self.phase, self._due = "settling", now + wait

    def _is_saving(self, now: float) -> bool:
        if self.phase != "running" or self._saving is None:
            return False
        return self._saving.is_under_way(now, has_failed=self._evidence.has_cause or self._evidence.has_symptom)

    def _grow(self, now: float) -> None:
        """As under torchrun, a late host restarts the job, unless some rank has already finished."""
        if not self._evidence.has_finished_rank:
            self._growing = True
            self._say(f"starting again, to take in {formatting.listing(self._hosts.standing_by)}")
            self._ask_to_save(signal.SIGTERM, now, firm=True)

    def _open(self, now: float) -> None:
        self._attempt += 1
        self._plan = self._hosts.plan(self._attempt)
        self._places = {host: place for place, host in enumerate(self._roster.members)}
        self._evidence = Evidence(self._job.folder, self._plan.hosts)
        self._watch, self._saving, self._growing, self._asked_for_stacks = None, None, False, False
        self._groups = None
        self._actions += [Record(self._plan), Send(self._roster.members[0], commands.OpenStore())]
        self.phase, self._due, self._started_at = "opening", now + OPEN_WAIT, now

    def _start(self, store_address: str, port: int, now: float) -> None:
        hosts = self._plan.hosts
        given = self._job.meeting.address if self._roster.members[0] == 0 else None
        address = given or hosts[0].address or store_address
        every = tuple(host.address or "127.0.0.1" for host in hosts) if self._job.script else ()
        for index, place in self._places.items():
            numbers = self._attempt, place, len(hosts), hosts[place].first_rank, self._evidence.ranks.size
            placement = Placement(*numbers, address, port, self._recovery.restarts, hosts[place].address, every)
            self._actions.append(Send(index, commands.Start(placement)))
        if self._warned:
            self._evidence.warn(*self._warned)
            self._broadcast(commands.StopAtCall(1))
        self.phase, self._watch = "running", Watch(self._job, self._evidence.ranks, now)

    def _stop(self, number: int | None, grace: float, now: float) -> None:
        due = now + (EARLY_STOP_WAIT if self.phase == "gathering" else grace + STOP_MARGIN)
        if number == signal.SIGKILL:
            self._ending_alone.clear()
        elif self._ending_alone and self._saving:
            due = max(due, self._saving.deadline + STOP_MARGIN)
        if self.phase != "stopping":
            self._failed_at = self._failed_at if self.phase == "settling" else now
            busy = self._connected.intersection(self._places) if self._places else set(self._connected)
            self.phase, self._due, self._uncleared = "stopping", due, busy
        elif self._due is not None:
            self._due = min(self._due, due)
        self._actions += [Send(host, commands.Stop(number, grace)) for host in sorted(self._uncleared)]

    def _end_attempt(self, now: float) -> None:
        evidence, recovery = self._evidence, self._recovery
        error = evidence.error
        self._look_behind_the_culprit()
        outcome = evidence.outcome()
        preempted = outcome is not None and outcome.cause.kind == "preempted"
        is_stopped = self._interrupted_at is not None and not (self._late_signal and outcome and not preempted)
        if is_stopped or (preempted and not self._leaving) or not self._places:
            self._conclude(now)
        elif preempted:
            host, (number, _) = next(iter(self._leaving.items()))
            self._retry(self._departure(host, number).cause, now)
        elif self._growing and evidence.was_cut_short:
            text = "it was ended to take in another host"
            self._set_back(Cause("interrupted", text, text), now)
        elif outcome is None:
            self._conclude(now)
        else:
            blamed = {self._roster.members[place] for place in evidence.ranks.places_of(outcome.cause.ranks)}
            lone = blamed.pop() if len(blamed) == 1 and not self._job.join else None
            failed = Failed(outcome.cause, error, evidence.step, lone if lone in self._connected else None)
            decision = recovery.decide(failed, has_spare=self._roster.has_spare)
            if decision.refusal is not None or evidence.is_broken:
                self._conclude(now, decision.refusal)
            elif not self._roster.enough and not self._job.takes_late_hosts:
                self._conclude(now, self._hosts.shortage)
            elif self._late_signal:
                self._stop_before_the_restart(outcome.cause, self._late_signal, now)
            else:
                if decision.retire is not None:
                    self._roster.drop(decision.retire)
                self._retry(outcome.cause, now)

    def _stop_before_the_restart(self, cause: Cause, signalled: events.Interrupted, now: float) -> None:
        """The job would have gone on, so the signal is why it ends. A scheduler may requeue it on that exit code."""
        self._set_back(cause, now)
        self._evidence, self._places, self._late_signal = Evidence(self._job.folder), {}, None
        self._evidence.interrupt(signalled, now)
        self._conclude(now)

    def _look_behind_the_culprit(self) -> None:
        """Blame the launch or the own rank that made a command or a script fail, not the process that passed it on."""
        if not (failure := self._evidence.culprit):
            return
        launch_failed = failure.exited is not None and failure.exited.inner is not None
        if (
            self._groups
            and not launch_failed
            and (outcome := self._groups.explain(failure, self._run, self._failed_at))
        ):
            self._evidence.revise(outcome)
        elif self._job.is_command:
            self._evidence.revise(nested_jobs.explain(failure, self._evidence.ranks, self._run))

    def _retry(self, cause: Cause, now: float) -> None:
        self._recovery.restarts += 1
        self._actions.append(Record(events.Retrying(cause, self._recovery.left)))
        self._set_back(cause, now)

    def _set_back(self, cause: Cause, now: float) -> None:
        stood_still = self._watch and cause.kind in ("hang", "mismatch", "host-lost")
        stopped_at = self._watch.moved_at if self._watch and stood_still else self._failed_at
        setback = FailedAttempt(self._attempt, cause._replace(evidence=()), now - self._started_at, self._evidence.step)
        self._carry_out(self._recovery.note(setback, stopped_at, self._evidence.step, now), now)
        for host, (number, _) in self._leaving.items():
            self._actions += self._hosts.dismiss(host, self._departure(host, number), now)
        self._leaving.clear()
        self.phase, self._due = "regrouping", None
        for text, _ in list(self._occupied.values())[:3]:
            self._say(f"{text}; waiting up to {formatting.duration(UNKILLABLE_WAIT)} for its devices to be free")
        if self._roster.enough and now < self._fence:
            self._say(f"waiting {formatting.duration(self._fence - now)}, for the lost host to have ended its ranks")

    def _regroup(self, now: float) -> None:
        for host, (text, since) in list(self._occupied.items()):
            if now >= since + UNKILLABLE_WAIT and host in self._connected:
                if not self._roster.can_spare(host):
                    self._conclude(now, text)
                    return
                del self._occupied[host]
                self._say(f"gave up waiting: {text}")
                self._actions += self._hosts.dismiss(host, closing.occupied(self._names[host], text), now)
        if awaited := [since for host, (_, since) in self._occupied.items() if host in self._connected]:
            self._due = min(awaited) + UNKILLABLE_WAIT
        elif not self._roster.enough:
            if not (self._job.join and self._job.takes_late_hosts):
                self._conclude(now, self._hosts.shortage)
            elif self._due is None:
                self._due = now + self._job.join.timeout
                self._say(
                    f"{self._hosts.shortage}; waiting up to {formatting.duration(self._job.join.timeout)} for more"
                )
        elif now < self._fence:
            self._due = self._fence
        else:
            self._actions += self._hosts.regroup()
            self._open(now)

    def _conclude(self, now: float, refusal: str | None = None) -> None:
        verdict = self._evidence.verdict(self._run, max(self._attempt, 1), now - self._began)
        if cause := verdict.cause:
            cause = preflight.recall(cause, self._gathering.findings, self._names)
            own_runs = self._gathering.runs if self._job.join else None
            if self._groups and not cause.logs:  # own ranks share one log
                cause = cause._replace(logs=f"muster logs {self._run}")
            cause = closing.with_logs(cause, self._evidence.ranks, self._run, own_runs)
            if self._job.container and self._evidence.ranks.inner and cause.logs:  # that job's run ends with it
                cause = cause._replace(logs=f"muster logs {self._run}")
            if len(self._signalled) == 1 and len(self._places) > 1:
                ((host, event),) = self._signalled.items()
                if host is not None and event.by == "signal":
                    cause = closing.placed(cause, self._departure(host, event.signal).cause)
            verdict = verdict._replace(cause=cause)
        earlier = [each for each in self._recovery.setbacks if each.attempt != self._attempt or self._interrupted_at]
        warnings = [*verdict.warnings, *(text for text, _ in self._occupied.values() if text != refusal)]
        if self._late_signal and verdict.status != "stopped":
            warnings.append(closing.late_signal(self._late_signal))
        verdict = verdict._replace(earlier=tuple(earlier), no_retry=refusal or None, warnings=tuple(warnings[:5]))
        self._finish(nested_jobs.with_attempts(verdict, self._evidence.ranks) if self._job.is_command else verdict)

    def _finish(self, verdict: Verdict) -> None:
        self._actions.append(Record(verdict))
        self.phase, self._due = "done", None

    def _say(self, text: str) -> None:
        self._actions.append(say(text))

    def _broadcast(self, command: Command) -> None:
        self._actions += [Send(host, command) for host in self._places if host in self._connected]
