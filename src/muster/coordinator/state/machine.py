"""Every decision about a job. Events and the time go in, actions come out, and there is no I/O.

`transitions.py` lists the states and says what each means. This module fires the transitions. `handle` takes in one
event, `tick` acts on a deadline, and both end in `_advance`, which moves on if the new facts allow it.

A signal that reaches only one host stops the job, unless the job can go on without that host. In that case the ranks
are asked to save, the host is dismissed, and the other hosts start again.
"""

import signal
from collections.abc import Iterable

from muster import formatting
from muster.coordinator.state import ending, faulty_hosts
from muster.coordinator.state.actions import Action, Record, Send, say
from muster.coordinator.state.attempt import Attempt
from muster.coordinator.state.graceful_stop import GracefulStop
from muster.coordinator.state.hang_detector import HangDetector
from muster.coordinator.state.health import HEALTH_WAIT
from muster.coordinator.state.hosts import hosts_for
from muster.coordinator.state.last_snapshot import LastSnapshot
from muster.coordinator.state.leftovers import UNKILLABLE_WAIT, Leftovers, Unkillable
from muster.coordinator.state.restarts import NO_HISTORY, Failure, RestartPolicy, RunHistory
from muster.coordinator.state.stop_signals import ECHO_INTERVAL, REPEAT_INTERVAL, Received, StopSignals, signalled_host
from muster.coordinator.state.transitions import (
    AFTER_A_FAILURE,
    BEFORE_A_RESTART,
    GOALS,
    PHASES,
    Goal,
    Phase,
    State,
    Trigger,
)
from muster.diagnosis import hardware, nested_jobs, preflight
from muster.diagnosis.lasting_warnings import LastingWarnings
from muster.diagnosis.verdict import Outcome, ended
from muster.job.model import SAVE_GRACE, Job
from muster.job.plan import Placement, Plan
from muster.protocol import codec, commands, events
from muster.protocol.commands import Command
from muster.protocol.debugger import Paused, Resumed, describe_pauses
from muster.protocol.events import Event
from muster.protocol.hardware import HealthReport, MemoryFreed
from muster.protocol.snapshots import SnapshotsHeld, SnapshotWritten
from muster.protocol.stacks import Error
from muster.protocol.verdict import Cause, FailedAttempt, Verdict

FIRST_NOTICE, NOTICE_INTERVAL = 15.0, 60.0  # These are for hosts that hold up the start.
SAME_ERROR_WAIT = 0.3
CAUSE_WAIT = 3.0
OPEN_WAIT = 120.0
STOP_MARGIN = 10.0  # After the grace, an agent has this long to kill and reap its ranks, and to send their last output.
EARLY_STOP_WAIT = 2.0  # No rank has started, and once the connection closes a keeper ends an agent that is stuck.
_MOST_WARNINGS = 5

_RANKS_MAY_RUN = (Phase.RUNNING, *AFTER_A_FAILURE)


def cut_off_deadline(job: Job) -> float:
    """Return the seconds after which a host that is cut off, even the coordinator's, has ended its own ranks."""
    return job.host_timeout + CAUSE_WAIT + job.grace(failed=True) + 1


class StateMachine:
    """Decides for one stage of a job. Hosts are known by the numbers of their connections."""

    def __init__(self, plan: Plan, run: str, now: float, history: RunHistory = NO_HISTORY) -> None:
        self._phase, self._goal = State(PHASES), State(GOALS)
        self._due: float | None = now + FIRST_NOTICE  # The end of this phase, or the time of its next notice.
        self._job, self._master, self._run, self._began = plan.job, plan.master, run, now - history.seconds
        self._hosts = hosts_for(plan, self._verdict_of)
        self._restarts = RestartPolicy(plan.job, history, now)
        self._signals = StopSignals()
        self._leftovers = Leftovers(now)
        self._last_snapshot = LastSnapshot()
        self._warnings = LastingWarnings()
        self._held_verdict: Verdict | None = None  # It is given once the last snapshot has been written.
        if history.may_have_left_ranks:
            self._leftovers.expect_lost_ranks_until(now - history.idle + cut_off_deadline(plan.job))
        self._attempt_of: dict[int, int] = {}  # The attempt that each host's messages about its ranks belong to.
        # A task's setup comes before the first attempt, and so has the number 0.
        is_setup = plan.job.script is not None and plan.job.script.stage == "setup"
        self._attempt = Attempt(plan.job, -1 if is_setup else history.attempts, now)
        self._actions: list[Action] = []

    @property
    def phase(self) -> Phase:
        return self._phase.value

    @property
    def goal(self) -> Goal:
        return self._goal.value

    @property
    def is_done(self) -> bool:
        return self.phase is Phase.DONE

    @property
    def admits_hosts(self) -> bool:
        """Whether a host that joins the rendezvous now can take part."""
        has_ended = self.phase in (Phase.WRITING_SNAPSHOT, Phase.DONE)
        return self.phase is Phase.STARTING_HOSTS or (not has_ended and self._hosts.late_host_timeout is not None)

    @property
    def deadline(self) -> float | None:
        """When `tick` is next due."""
        return self._attempt.due if self.phase is Phase.RUNNING else self._due

    def handle(self, host: int | None, event: codec.Message, now: float) -> list[Action]:
        """Take in one event, and return the actions that follow. `host` is None if no agent sent the event."""
        if self.is_done or not isinstance(event, Event) or self._is_from_an_old_attempt(host, event):
            return []
        if self.phase is Phase.WRITING_SNAPSHOT:
            self._on_event_while_writing(host, event)
        elif isinstance(event, events.Interrupted):
            self._on_signal(host, event, now)
        elif self.phase is Phase.STARTING_HOSTS:
            self._on_startup_event(host, event, now)
        elif isinstance(event, HealthReport) and host is not None and self._is_in_job(host):
            self._on_health_report(host, event, now)
        elif host is None or host in self._attempt.places:
            self._on_members_event(host, event, now)
        else:
            self._actions += self._hosts.on_outsiders_event(host, event, now)
        if host is not None:
            self._track_host(host, event, now)
        return self._advance(event, now)

    def tick(self, now: float) -> list[Action]:
        """Act on the deadline if it has passed, and return the actions that follow."""
        if self.deadline is None or now < self.deadline:
            return []
        self._due = None
        match self.phase:
            case Phase.STARTING_HOSTS:
                self._actions += self._hosts.startup.describe_wait(now - self._attempt.started_at)
                self._due = now + NOTICE_INTERVAL
            case Phase.OPENING_STORE:
                self._give_up_on([self._hosts.members[0]], "it did not open the TCPStore", now)
            case Phase.RUNNING:
                self._review_ranks(now)
            case Phase.COLLECTING_EVIDENCE | Phase.COLLECTING_HISTORY:
                self._stop_after_failure(now)
            case Phase.STOPPING:
                self._give_up_on(sorted(self._leftovers.stopping), "it did not answer when told to stop", now)
                self._leftovers.stopping_alone.clear()
                # A host that was cut off before it was told keeps its ranks for --host-timeout, and then for the grace.
                self._leftovers.expect_lost_ranks_until(now - STOP_MARGIN + self._job.host_timeout + 1)
            case Phase.CHECKING_HEALTH:
                self._attempt.health.awaited.clear()
            case Phase.AWAITING_HOSTS:
                self._conclude(now, self._hosts.shortage)
            case Phase.WRITING_SNAPSHOT:
                limit = formatting.duration(self._snapshot_timeout)
                self._actions += self._last_snapshot.give_up(f"it was not written within {limit} (--shutdown-timeout)")
        return self._advance(None, now)

    def _advance(self, event: Event | None, now: float) -> list[Action]:
        if self.phase in (Phase.STARTING_HOSTS, Phase.OPENING_STORE, *_RANKS_MAY_RUN):
            if self._attempt.evidence.all_finished:
                self._stop_ranks(None, self._job.grace(failed=False), now)
            elif self._attempt.has_failed:
                self._collect_evidence(event, now)
            elif self.phase is Phase.RUNNING:
                self._take_in_late_hosts(now)
        if self.phase is Phase.STOPPING and self._leftovers.all_answered:
            self._check_health_or_end_attempt(now)
        if self.phase is Phase.CHECKING_HEALTH and not self._attempt.health.awaited:
            self._end_attempt(now)
        if self.phase in BEFORE_A_RESTART:
            self._restart_if_ready(now)
        if self._held_verdict and not self._last_snapshot.is_being_written:
            self._finish(self._held_verdict)
        actions, self._actions = self._actions, []
        return actions

    def _is_from_an_old_attempt(self, host: int | None, event: Event) -> bool:
        """A host that was paused may go on to report ranks that have since been replaced."""
        if host is None or not isinstance(event, events.RankEvent) or not self._attempt.places:
            return False
        if isinstance(event, events.AttemptBegun):
            self._attempt_of[host] = event.attempt
        return self._attempt_of.get(host, self._attempt.number) < self._attempt.number

    def _enter(self, trigger: Trigger, due: float | None) -> None:
        self._phase.fire(trigger)
        self._due = due

    # Starting an attempt

    def _on_startup_event(self, host: int | None, event: Event, now: float) -> None:
        startup, only_checks = self._hosts.startup, self._job.check == "only"
        if isinstance(event, events.InternalError):
            self._attempt.evidence.add(None, event, now)
        self._actions += startup.add(host, event)
        if not startup.is_complete:
            return
        self._hosts.enrol(startup.usable)
        texts = preflight.warnings(startup.findings, startup.names, with_unlikely=only_checks)
        warnings = [Record(events.Notice(text)) for text in texts]
        if refusal := startup.refusal():
            self._attempt.evidence.set_cause(refusal)
            self._actions += warnings
        elif only_checks:
            self._actions += [Record(self._hosts.planned(self._attempt.number + 1)), *warnings]
            self._finish(ended(self._run, None, 0, now - self._began))
        else:
            for faulty in startup.faulty:
                self._actions += self._hosts.retire(faulty, startup.hardware_outcome(faulty), now)
            if now < self._leftovers.lost_ranks_end_by:
                self._say_why_the_restart_waits(now)
                self._enter(Trigger.LOST_RANKS_MAY_RUN, self._leftovers.lost_ranks_end_by)
            else:
                self._open_store(now)
            self._actions += warnings

    def _open_store(self, now: float) -> None:
        planned = self._hosts.planned(self._attempt.number + 1)
        self._attempt = Attempt(self._job, planned.attempt, now, planned.hosts)
        self._actions += [Record(planned), Send(self._hosts.members[0], commands.OpenStore())]
        self._enter(Trigger.HOSTS_READY, now + OPEN_WAIT)

    def _start_ranks(self, store: events.StoreOpened, now: float) -> None:
        attempt, hosts = self._attempt, self._attempt.hosts
        given = self._master.address if self._hosts.members[0] == 0 else None  # It names the first listed host.
        addresses = tuple(host.address or "127.0.0.1" for host in hosts)
        for host, place in attempt.places.items():
            placement = Placement(
                attempt=attempt.number,
                host_index=place,
                host_count=len(hosts),
                first_rank=hosts[place].first_rank,
                world_size=attempt.evidence.ranks.size,
                address=given or hosts[0].address or store.address,
                port=store.port,
                restarts=self._restarts.used,
                own_address=hosts[place].address,
                addresses=addresses if self._job.supervision.needs_all_addresses else (),
            )
            self._actions.append(Send(host, commands.Start(placement)))
        if sigusr1 := self._signals.last_sigusr1:
            attempt.evidence.request_checkpoint(sigusr1.event, sigusr1.at)
            self._broadcast(commands.StopAtCall(1))
        attempt.hang_detector = HangDetector(self._job, attempt.evidence.ranks, now)
        self._enter(Trigger.STORE_OPENED, None)

    # While ranks run

    def _on_members_event(self, host: int | None, event: Event, now: float) -> None:
        attempt = self._attempt
        place = None if host is None else attempt.places[host]
        if self.phase not in BEFORE_A_RESTART:
            attempt.evidence.add(place, event, now)
        if isinstance(event, events.StoreOpened) and self.phase is Phase.OPENING_STORE and place == 0:
            self._start_ranks(event, now)
        elif isinstance(event, events.Started):
            self._restarts.on_start(now)
        elif isinstance(event, events.LossNotFinite) and place is not None:
            attempt.add_loss(place, event, now)
        elif isinstance(event, events.NestedJob):
            self._warnings.add(event, attempt.number)
        about_groups = attempt.add_group_event(place, event, now)
        if self.phase is Phase.RUNNING and host is not None:
            self._carry_out(about_groups, now)
            self._on_running_hosts_event(host, event, now)

    def _on_running_hosts_event(self, host: int, event: Event, now: float) -> None:
        attempt, detector = self._attempt, self._attempt.hang_detector
        assert detector
        if isinstance(event, Paused | Resumed):
            attempt.add_pause(attempt.places[host], event, now)
        if isinstance(event, events.ShouldStopHeld) and attempt.save:
            self._carry_out(attempt.save.on_calls_reported(host, event, now), now)
        self._carry_out(detector.add(attempt.places[host], event, now), now)
        if isinstance(event, events.Heartbeat) and detector.has_moved and detector.moved_at == now:
            self._carry_out(self._restarts.on_progress(attempt.evidence.step, now), now)

    def _review_ranks(self, now: float) -> None:
        attempt, detector = self._attempt, self._attempt.hang_detector
        assert detector
        if attempt.save and attempt.save.due is not None and now >= attempt.save.due:
            self._carry_out(attempt.save.tick(now), now)
        if self.phase is not Phase.RUNNING:
            return
        if attempt.loss.due is not None and now >= attempt.loss.due:
            self._judge_loss(now)
        if attempt.paused:
            attempt.restart_timers(now)
            return
        detector.may_time_out = not attempt.is_saving(now)
        if attempt.own_groups and attempt.own_groups.any_live:
            detector.reset_timers(now)
            self._carry_out(attempt.own_groups.review(now), now)
        if now >= detector.due:
            self._carry_out(detector.review(now), now)

    def _judge_loss(self, now: float) -> None:
        """Report a loss that is not finite. It is the cause under --fail-on-nan, unless the job is ending anyway."""
        is_ending = self._attempt.has_failed or self._signals.first_stop is not None
        self._carry_out(self._attempt.loss.conclude(ends_job=self._job.fail_on_nan and not is_ending), now)

    def _carry_out(self, conclusions: Iterable[Cause | Command | Event], now: float) -> None:
        """Act on what the hang detector, a request to save or the restart policy has concluded."""
        attempt = self._attempt
        for each in conclusions:
            if isinstance(each, Cause):
                attempt.evidence.set_cause(Outcome(each, 1))
                if attempt.save:
                    attempt.save.give_up()
            elif isinstance(each, commands.Stop):
                self._stop_ranks(each.signal, each.grace, now)
            elif isinstance(each, Command):
                attempt.evidence.uses_should_stop |= attempt.save is not None and attempt.save.uses_should_stop
                if isinstance(each, commands.StopAtCall) and each.trainer_stops:
                    attempt.evidence.note_trainers_asked()
                self._broadcast(each)
            else:
                self._actions.append(Record(each))
                self._warnings.add(each, attempt.number)
                if isinstance(each, events.Stalled):
                    hosts = self._hosts.that_check_health(attempt.places)
                    self._actions += attempt.health.ask(hosts, ranks_have_ended=False)

    def _take_in_late_hosts(self, now: float) -> None:
        """As under torchrun, restart the job for a host that has joined late, unless a rank has already finished."""
        hosts, attempt = self._hosts, self._attempt
        is_occupied = attempt.save or attempt.paused
        if hosts.has_room and hosts.spares and not is_occupied and not attempt.evidence.has_finished_rank:
            self._goal.fire(Trigger.HOST_JOINED)
            self._say(f"starting again, to take in {formatting.listing(hosts.spare_names)}")
            self._ask_to_save(signal.SIGTERM, now, ends_attempt=True)

    # Hardware

    def _is_in_job(self, host: int) -> bool:
        return host in self._attempt.places or host in self._hosts.spares

    def _check_health_or_end_attempt(self, now: float) -> None:
        """Have the hosts and the spares check themselves, if the attempt has failed or another may follow."""
        attempt = self._attempt
        is_over = self._signals.first_stop or (attempt.evidence.succeeded and self.goal is Goal.TRAIN)
        hosts = self._hosts.that_check_health([*attempt.places, *self._hosts.spares])
        if hosts and attempt.hang_detector and not is_over:
            self._actions += attempt.health.ask(hosts, ranks_have_ended=True)
            self._enter(Trigger.HEALTH_REQUESTED, now + HEALTH_WAIT)
        else:
            self._end_attempt(now)

    def _on_health_report(self, host: int, report: HealthReport, now: float) -> None:
        attempt = self._attempt
        was_awaited = host in attempt.health.awaited
        attempt.health.add(host, report)
        if host in self._hosts.spares:
            self._actions += faulty_hosts.on_spares_report(self._hosts, host, report, now)
        elif self.phase is Phase.CHECKING_HEALTH and report.held_memory:
            self._leftovers.held_memory[host] = Unkillable(f"on {self._hosts.name(host)}, {report.held_memory}", now)
        elif self.phase in (Phase.OPENING_STORE, Phase.RUNNING):
            if outcome := hardware.fatal_outcome(attempt.health_reports, None):
                self._carry_out([outcome.cause], now)
            else:
                self._actions += faulty_hosts.notices(attempt, host, report, is_about_a_stall=was_awaited)

    def _retire_faulty_hosts(self, outcome: Outcome | None, now: float) -> str | None:
        """Return why the job cannot start again without the hosts that have a hardware fault, if it cannot."""
        if outcome is None:
            return None
        actions, refusal = faulty_hosts.retire(self._attempt, self._hosts, outcome, now)
        self._actions += actions
        if refusal:
            self._attempt.evidence.revise(outcome)
        return refusal

    # Hosts that are lost

    def _track_host(self, host: int, event: Event, now: float) -> None:
        match event:
            case events.Joined():
                self._hosts.connected.add(host)
            case events.HostLost():
                self._lose(host, now, is_ending_ranks=event.is_ending_ranks)
            case events.Cleared():
                self._leftovers.on_cleared(host)
            case SnapshotsHeld():
                self._last_snapshot.on_report(host, event)
            case MemoryFreed():
                self._leftovers.held_memory.pop(host, None)
            case events.Unkillable(text):
                self._leftovers.on_unkillable(host, f"on {self._hosts.name(host)}, {text}", now)

    def _lose(self, host: int, now: float, *, is_ending_ranks: bool = False) -> None:
        attempt, leftovers = self._attempt, self._leftovers
        may_have_ranks = host in attempt.places and (self.phase in _RANKS_MAY_RUN or host in leftovers.stopping)
        self._hosts.lose(host)
        leftovers.forget(host)
        attempt.health.awaited.discard(host)
        if not may_have_ranks:
            return
        leftovers.expect_lost_ranks_until(now + self._job.grace(failed=True) + 1)
        if attempt.hang_detector:
            attempt.hang_detector.remove_host(attempt.places[host])
        if is_ending_ranks and (attempt.save or self._signals.first_stop):
            leftovers.stopping_alone.add(host)
            self._say(f"waiting for the ranks on {self._hosts.name(host)}, which may be saving, to end")
        if attempt.save and self.phase is Phase.RUNNING:
            self._carry_out(attempt.save.on_calls_reported(host, events.ShouldStopHeld(0), now), now)

    def _give_up_on(self, hosts: list[int], why: str, now: float) -> None:
        for host in hosts:
            if host in self._attempt.places:
                self._attempt.evidence.add(self._attempt.places[host], events.HostLost(why), now)
            self._say(f"gave up on {self._hosts.name(host)}: {why}")
            self._lose(host, now)

    # Signals

    def _on_signal(self, host: int | None, event: events.Interrupted, now: float) -> None:
        if event.signal == signal.SIGUSR1 and event.signal not in self._job.stop_signals:
            self._on_request_to_save(event, now)
        elif host is not None and self._may_leave(host):
            self._on_host_leaving(host, event, now)
        else:
            self._on_request_to_stop(host, event, now)

    def _on_request_to_save(self, event: events.Interrupted, now: float) -> None:
        last, save = self._signals.last_sigusr1, self._attempt.save
        if (last and now - last.at < ECHO_INTERVAL) or (save and save.ends_attempt):
            return
        self._signals.last_sigusr1 = Received(event, now)
        if self.phase is Phase.RUNNING:
            self._attempt.evidence.request_checkpoint(event, now)
            self._ask_to_save(event.signal, now, ends_attempt=False)
        else:
            self._say("got SIGUSR1 while no rank runs; should_stop() will return true from its first call")

    def _may_leave(self, host: int) -> bool:
        """Return whether the job can go on without a host that was signalled."""
        hosts, places = self._hosts, self._attempt.places
        if not places or self._signals.first_stop or hosts.is_coordinators(host):
            return False
        if host in self._signals.leaving or host not in places:
            return True
        may_restart = self._restarts.left > 0 or self.phase in BEFORE_A_RESTART
        return may_restart and (hosts.can_spare(host) or hosts.late_host_timeout is not None)

    def _on_host_leaving(self, host: int, event: events.Interrupted, now: float) -> None:
        if earlier := self._signals.leaving.get(host):
            if event.signal == signal.SIGINT and now - earlier.at > REPEAT_INTERVAL:
                self._actions.append(Send(host, commands.Stop(signal.SIGKILL, 0)))
            return
        outcome = self._signalled_host(host, event.signal)
        if host in self._hosts.spares:
            self._say(f"the spare {self._hosts.name(host)} is gone: it received {formatting.signal_name(event.signal)}")
        if host not in self._attempt.places or self.phase in BEFORE_A_RESTART:
            self._actions += self._hosts.dismiss(host, outcome, now)
            return
        self._goal.fire(Trigger.HOST_SIGNALLED)
        self._signals.leaving[host] = Received(event, now)
        self._hosts.drop(host)
        self._say(f"{outcome.cause.summary}: the job is to go on without it")
        # The other hosts were not interrupted, so for them any signal is a request to save.
        self._attempt.evidence.interrupt(event._replace(signal=signal.SIGTERM), now)
        if self.phase is Phase.RUNNING:
            self._ask_to_save(signal.SIGTERM, now, ends_attempt=True)
        elif self.phase not in (Phase.STOPPING, Phase.CHECKING_HEALTH):
            self._stop_after_failure(now)

    def _on_request_to_stop(self, host: int | None, event: events.Interrupted, now: float) -> None:
        earlier = self._signals.first_stop
        self._signals.add_stop(host, event, now)
        if self.phase in BEFORE_A_RESTART:  # The failure of the last attempt is not why the job ends.
            self._attempt = Attempt(self._job, self._attempt.number, now)
        evidence = self._attempt.evidence
        has_succeeded = evidence.succeeded
        if not earlier:
            has_ended = has_succeeded or self._attempt.has_failed
            self._goal.fire(Trigger.STOP_REQUESTED_LATE if has_ended else Trigger.STOP_REQUESTED)
        evidence.interrupt(event, now)
        # Only a person's repeated request means haste. A scheduler's SIGTERM arrives several times over.
        is_ctrl_c = event.signal == signal.SIGINT and self._hosts.has_keyboard(host)
        if is_ctrl_c and (has_succeeded or (earlier and now - earlier.at > REPEAT_INTERVAL)):
            self._stop_ranks(signal.SIGKILL, 0, now)
        elif not earlier:
            number = signal.SIGTERM if event.by == "screen-lost" else event.signal
            self._stop_on_request(number, "; a second Ctrl-C ends them now" if is_ctrl_c else "", now)

    def _stop_on_request(self, number: int, hint: str, now: float) -> None:
        # A rank that is paused in a debugger would never come to the step at which to save.
        if self.phase is Phase.RUNNING and number in (signal.SIGTERM, signal.SIGUSR1) and not self._attempt.paused:
            self._ask_to_save(number, now, ends_attempt=True)
        elif self._is_saving(now):
            self._say(f"stopping once ranks have saved{hint}")
            self._ask_to_save(signal.SIGTERM, now, ends_attempt=True)
        else:
            grace = self._job.grace(failed=False)
            launch_says_so = self._job.supervision.defers_to_launches and self._attempt.nested_jobs
            if self.phase in _RANKS_MAY_RUN and not launch_says_so:
                self._say(
                    f"stopping on {formatting.signal_name(number)}: ranks have {formatting.duration(grace)}{hint}"
                )
            self._stop_ranks(number, grace, now)

    def _ask_to_save(self, number: int, now: float, *, ends_attempt: bool) -> None:
        attempt, earlier = self._attempt, self._attempt.save
        if earlier and earlier.ends_attempt:
            return
        assert attempt.hang_detector
        attempt.save = GracefulStop(
            self._job,
            number,
            {host: self._hosts.name(host) for host in attempt.places if host in self._hosts.connected},
            attempt.hang_detector,
            now,
            agreed_call=earlier.agreed_call if earlier else 0,
            ends_attempt=ends_attempt,
            nested_job_saves=any(job.listens or job.trainer_saves for job in attempt.nested_jobs),
        )
        self._broadcast(commands.HoldShouldStop())

    def _is_saving(self, now: float) -> bool:
        return self.phase is Phase.RUNNING and self._attempt.is_saving(now)

    def _signalled_host(self, host: int, number: int) -> Outcome:
        ranks = self._attempt.evidence.ranks.on(self._attempt.places.get(host))
        return signalled_host(self._hosts.name(host), ranks, number)

    # Ending an attempt

    def _collect_evidence(self, event: Event | None, now: float) -> None:
        """After a failure, wait briefly for whatever would improve the verdict, and then stop the ranks."""
        if self._is_saving(now):
            return
        evidence, is_first = self._attempt.evidence, self.phase not in AFTER_A_FAILURE
        wait = self._evidence_wait(event)
        if not wait or (evidence.all_reported and not evidence.awaits_stacks):
            self._stop_after_failure(now)
            return
        if is_first:
            self._attempt.failed_at = now
            self._enter(Trigger.FAILURE_SEEN, now + wait)
        self._due = now + wait if self._due is None else min(self._due, now + wait)
        if self.phase is Phase.COLLECTING_EVIDENCE and (evidence.wants_stacks or not evidence.has_cause):
            self._phase.fire(Trigger.HISTORY_REQUESTED)
            self._broadcast(commands.AskStacks(min(wait, 2.5) - 0.1, stalled=evidence.wants_stacks, detail="history"))
        elif is_first:  # Where the other ranks are now says more than where they will be when they are stopped.
            self._broadcast(commands.AskStacks(0.5, detail="stack"))

    def _evidence_wait(self, event: Event | None) -> float:
        evidence = self._attempt.evidence
        if not evidence.has_cause:  # Only symptoms have been seen so far.
            return CAUSE_WAIT
        if evidence.wants_stacks and evidence.blames_a_rank:
            return 1.0
        if isinstance(event, events.Exited) and event.status < 0:
            return SAME_ERROR_WAIT if self.phase in AFTER_A_FAILURE and not evidence.has_symptom else 0
        return SAME_ERROR_WAIT if evidence.blames_a_rank else 0

    def _stop_after_failure(self, now: float) -> None:
        self._stop_ranks(signal.SIGTERM, self._job.grace(failed=True), now)

    def _stop_ranks(self, number: int | None, grace: float, now: float) -> None:
        """Tell every host to end its processes. Without a signal, the ranks have finished by themselves."""
        attempt, leftovers = self._attempt, self._leftovers
        due = now + (EARLY_STOP_WAIT if self.phase is Phase.STARTING_HOSTS else grace + STOP_MARGIN)
        if number == signal.SIGKILL:
            leftovers.stopping_alone.clear()
        elif leftovers.stopping_alone and attempt.save:
            due = max(due, attempt.save.deadline + STOP_MARGIN)
        if self.phase is Phase.STOPPING:
            due = due if self._due is None else min(due, self._due)
        else:
            attempt.failed_at = attempt.failed_at if self.phase in (*AFTER_A_FAILURE, Phase.CHECKING_HEALTH) else now
            leftovers.stopping = self._hosts.connected.intersection(attempt.places or self._hosts.connected)
        self._enter(Trigger.STOP_RANKS, due)
        self._actions += [Send(host, commands.Stop(number, grace)) for host in sorted(leftovers.stopping)]

    def _end_attempt(self, now: float) -> None:
        """Decide, once the attempt's processes have ended, whether the job ends or starts again."""
        attempt, evidence = self._attempt, self._attempt.evidence
        self._judge_loss(now)
        error = evidence.error
        attempt.look_behind_the_culprit(self._run)
        outcome = evidence.outcome()
        was_preempted = outcome is not None and outcome.cause.kind == "preempted"
        if self.goal is Goal.DROP_HOST and was_preempted:
            host, received = next(iter(self._signals.leaving.items()))
            self._retry(self._signalled_host(host, received.event.signal).cause, now)
        elif self._was_ended_for_a_new_host(outcome) and not was_preempted:
            text = "it was ended to take in another host"
            self._prepare_restart(Cause("interrupted", text, text), now)  # This uses none of the job's restarts.
        elif self.goal is Goal.STOP or outcome is None or was_preempted or not attempt.places:
            self._conclude(now)
        else:
            self._after_failed_attempt(attempt.blame_hardware(outcome), error, now)

    def _was_ended_for_a_new_host(self, outcome: Outcome | None) -> bool:
        """Return whether the ranks stopped only to make room for a host, though a signal may have come since."""
        if not self._attempt.evidence.was_cut_short:
            return False
        # Ranks that stop through `should_stop()` exit with 0, which must not pass for the job's success.
        return self.goal is Goal.ADD_HOST or (outcome is None and self.goal in (Goal.DROP_HOST, Goal.STOP_AFTER_END))

    def _blamed_host(self, outcome: Outcome) -> int | None:
        """Return the host on which all of the culprits ran, if there is one and a spare could replace it."""
        places = set(self._attempt.evidence.ranks.places_of(outcome.cause.ranks))
        if len(places) != 1 or not self._hosts.may_be_retired:
            return None
        host = self._hosts.members[places.pop()]
        return host if host in self._hosts.connected else None

    def _after_failed_attempt(self, outcome: Outcome, error: Error | None, now: float) -> None:
        hosts, is_hardware = self._hosts, outcome.cause.kind == "hardware"
        # The line on which a hardware fault shows says nothing about whether another attempt can succeed.
        failure = Failure(outcome.cause, error, self._attempt.evidence.step, self._blamed_host(outcome))
        if is_hardware:
            failure = Failure(outcome.cause._replace(where=None), None, failure.step, None)
        decision = self._restarts.decide(failure, has_spare=hosts.has_spare)
        if decision.refusal is not None or self._attempt.evidence.is_broken:
            self._conclude(now, decision.refusal)
        elif not hosts.are_enough and hosts.late_host_timeout is None:
            self._conclude(now, hosts.shortage)
        elif self.goal is Goal.STOP_AFTER_END:
            self._prepare_restart(outcome.cause, now)
        elif refusal := self._retire_faulty_hosts(outcome, now):
            self._conclude(now, refusal)
        else:
            if decision.retire is not None:
                hosts.drop(decision.retire)
            self._retry(outcome.cause, now)

    # Restarting

    def _retry(self, cause: Cause, now: float) -> None:
        self._restarts.used += 1
        self._actions.append(Record(events.Retrying(cause, self._restarts.left)))
        self._prepare_restart(cause, now)

    def _prepare_restart(self, cause: Cause, now: float) -> None:
        attempt, leftovers = self._attempt, self._leftovers
        self._last_snapshot.on_attempt_ended(cause)
        failed = FailedAttempt(
            attempt.number, cause._replace(evidence=()), now - attempt.started_at, attempt.evidence.step
        )
        self._carry_out(self._restarts.add_failed_attempt(failed, attempt.last_work(cause.kind), now), now)
        for host, received in self._signals.leaving.items():
            self._actions += self._hosts.dismiss(host, self._signalled_host(host, received.event.signal), now)
        self._signals.leaving.clear()
        self._goal.fire(Trigger.RESTART)
        self._enter(Trigger.RESTART, None)
        held = [each for host, each in leftovers.holding_devices.items() if self._hosts.is_needed(host)]
        for each in held[:3]:
            self._say(f"{each.text}; waiting up to {formatting.duration(UNKILLABLE_WAIT)} for its devices to be free")
        if self._hosts.are_enough and now < leftovers.lost_ranks_end_by:
            self._say_why_the_restart_waits(now)

    def _say_why_the_restart_waits(self, now: float) -> None:
        self._say(
            f"waiting {formatting.duration(self._leftovers.lost_ranks_end_by - now)} before restarting, so that the "
            "ranks on the unreachable host have stopped and cannot write a checkpoint"
        )

    def _restart_if_ready(self, now: float) -> None:
        hosts, leftovers = self._hosts, self._leftovers
        # A host may report its fault late, or after an attempt that was ended for another reason.
        fault = hardware.fatal_outcome(self._attempt.health_reports, None)
        if request := self._signals.first_stop:
            # The job would have gone on, so the request is why it ends. A scheduler may requeue it on that exit code.
            self._attempt = Attempt(self._job, self._attempt.number, now)
            self._attempt.evidence.interrupt(request.event, now)
            self._conclude(now)
        elif refusal := self._retire_faulty_hosts(fault, now) or self._dismiss_hosts_with_held_devices(now):
            self._conclude(now, refusal)
        elif held := [each.since for host, each in leftovers.holding_devices.items() if hosts.is_needed(host)]:
            self._enter(Trigger.DEVICES_HELD, min(held) + UNKILLABLE_WAIT)
        elif not hosts.are_enough:
            if hosts.late_host_timeout is None:
                self._conclude(now, hosts.shortage)
            elif self.phase is not Phase.AWAITING_HOSTS:
                self._enter(Trigger.TOO_FEW_HOSTS, now + hosts.late_host_timeout)
                self._say(f"{hosts.shortage}; waiting up to {formatting.duration(hosts.late_host_timeout)} for more")
        elif now < leftovers.lost_ranks_end_by:
            self._enter(Trigger.LOST_RANKS_MAY_RUN, leftovers.lost_ranks_end_by)
        else:
            self._actions += hosts.regroup()
            self._open_store(now)

    def _dismiss_hosts_with_held_devices(self, now: float) -> str | None:
        """Go on without the hosts whose old processes have not ended in time, or return why that is impossible."""
        for host, (text, since) in self._leftovers.holding_devices.items():
            if now >= since + UNKILLABLE_WAIT and self._hosts.is_needed(host):
                if not self._hosts.can_spare(host):
                    return text if self._hosts.are_enough else self._hosts.shortage
                self._leftovers.forget(host)
                self._say(f"gave up waiting: {text}")
                cause = Cause("host-lost", text, text, hosts=(self._hosts.name(host),), source="host", host_fault=True)
                self._actions += self._hosts.dismiss(host, Outcome(cause, 1), now)
        return None

    # Ending the job

    def _conclude(self, now: float, refusal: str | None = None) -> None:
        """Give the job's verdict. `refusal` says why it is not restarted, if that needs saying."""
        attempt, first_stop = self._attempt, self._signals.first_stop
        verdict = attempt.evidence.verdict(self._run, max(attempt.number, 1), now - self._began)
        if verdict.cause:
            cause = ending.complete_cause(verdict.cause, self._job, self._run, attempt, self._hosts, self._signals)
            verdict = verdict._replace(cause=cause)
        # The last attempt is listed as an earlier one only if the job then ended for another reason.
        earlier = [each for each in self._restarts.failed_attempts if each.attempt != attempt.number or first_stop]
        warnings = [*verdict.warnings, *(text for text, _ in self._leftovers.unkillable.values() if text != refusal)]
        warnings += self._warnings.texts
        if attempt.paused and verdict.status == "failed":  # torch's timeout runs on in the ranks that wait for it.
            warnings.append(describe_pauses(list(attempt.paused.values()), is_over=True))
        if first_stop and self.goal is Goal.STOP_AFTER_END and verdict.status != "stopped":
            warnings.append(ending.late_stop_warning(first_stop.event))
        verdict = verdict._replace(
            earlier=tuple(earlier), no_retry=refusal or None, warnings=tuple(warnings[:_MOST_WARNINGS])
        )
        if self._job.supervision.defers_to_launches:
            verdict = nested_jobs.with_attempts(verdict, attempt.evidence.ranks)
        if verdict.status == "failed" and verdict.cause:
            self._last_snapshot.on_attempt_ended(verdict.cause)
            self._actions += self._last_snapshot.write(self._hosts.connected - self._leftovers.unkillable.keys())
        if self._last_snapshot.is_being_written:
            self._held_verdict = verdict
            self._enter(Trigger.SNAPSHOT_REQUESTED, now + self._snapshot_timeout)
        else:
            self._finish(verdict)

    @property
    def _snapshot_timeout(self) -> float:
        """A short --shutdown-timeout is meant for ranks that are stuck, so it can only make this longer."""
        return max(self._job.save_grace, SAVE_GRACE)

    def _on_event_while_writing(self, host: int | None, event: Event) -> None:
        """The verdict is settled, so only what bears on the snapshot matters. A scheduler's SIGTERM does not end it."""
        if isinstance(event, SnapshotWritten) and host is not None:
            self._actions += self._last_snapshot.on_written(host, event)
        elif isinstance(event, events.HostLost) and host is not None:
            self._actions += self._last_snapshot.give_up(f"{self._hosts.name(host)} was lost", host)
        elif isinstance(event, events.Interrupted) and (event.signal == signal.SIGINT or event.by == "command"):
            self._actions += self._last_snapshot.give_up("the job was asked to stop")

    def _finish(self, verdict: Verdict) -> None:
        self._actions.append(Record(verdict))
        self._enter(Trigger.FINISH, None)

    def _verdict_of(self, outcome: Outcome, now: float) -> Verdict:
        return ended(self._run, outcome, max(self._attempt.number, 1), now - self._began)

    def _say(self, text: str) -> None:
        self._actions.append(say(text))

    def _broadcast(self, command: Command) -> None:
        self._actions += [Send(host, command) for host in self._attempt.places if host in self._hosts.connected]
