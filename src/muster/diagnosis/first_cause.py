"""Picks the first cause of a failed attempt from the events of its ranks and hosts.

When one rank fails, the others soon fail too, and their errors often arrive first. The cause is the first thing that
went wrong by itself. Two kinds of failure therefore never count as the cause. One is whatever happens to a rank after
Muster has signalled it. The other is a symptom: a lost connection or a timeout, which points at some other rank. If
there are only symptoms, the ranks' stacks and exits decide.

"First" means the order in which the coordinator received the events. No host's clock is used.
"""

import signal

from muster import formatting
from muster.diagnosis import tracebacks
from muster.diagnosis.failures import Failure
from muster.diagnosis.preemption import StopRequest
from muster.diagnosis.rank_outcomes import TRAINED_ALONE, RankOutcomes
from muster.diagnosis.verdict import Outcome, ended
from muster.protocol import events
from muster.protocol.events import Exited, PlannedHost, Raised
from muster.protocol.stacks import Error, Stack
from muster.protocol.verdict import Cause, Verdict


class Evidence:
    """Collects the events of one attempt, and gives its outcome. A host is known by its index in `hosts`."""

    def __init__(self, folder: str, hosts: tuple[PlannedHost, ...] = ()) -> None:
        self.ranks = RankOutcomes(folder, hosts)
        self.step: int | None = None  # The highest step that a rank has reported.
        self.uses_should_stop = False  # Ranks were asked to stop through `should_stop()`.
        self.is_broken = False  # A part of Muster itself failed.
        self._first: int | Outcome | None = None  # The first cause: a rank, or a failure of the whole job.
        self._request: StopRequest | None = None

    @property
    def all_finished(self) -> bool:
        return 0 < self.ranks.size == len(self.ranks.finished) and self._first is None

    @property
    def succeeded(self) -> bool:
        return self.all_finished and not self._stopped_on_request()

    @property
    def has_cause(self) -> bool:
        return self._first is not None

    @property
    def has_symptom(self) -> bool:
        return bool(self.ranks.symptoms)

    @property
    def has_finished_rank(self) -> bool:
        return bool(self.ranks.finished)

    @property
    def all_reported(self) -> bool:
        """Whether every rank has finished or failed, so that waiting would add no evidence."""
        return len(self.ranks.finished) + len(self.ranks.failures) >= self.ranks.size

    @property
    def blames_a_rank(self) -> bool:
        return not isinstance(self._first, Outcome)

    @property
    def was_cut_short(self) -> bool:
        """Whether ranks ended because they were asked to, and for no other reason."""
        asked = any(exited.signalled or exited.told for exited in self.ranks.exited.values())
        first = self.ranks.exited.get(self._first) if isinstance(self._first, int) else None
        # Once `should_stop()` has returned true, a rank may exit with a code of its own.
        return asked and (self._first is None or bool(first and first.told and self.error is None))

    @property
    def culprit(self) -> Failure | None:
        """The failure of the rank that is to blame. It is None if no rank is, or if the job was asked to stop."""
        return (
            self.ranks.failures[self._first]
            if isinstance(self._first, int) and not self._stopped_on_request()
            else None
        )

    @property
    def error(self) -> Error | None:
        return self.ranks.failures[self._first].error if isinstance(self._first, int) else None

    @property
    def wants_stacks(self) -> bool:
        """Whether the other ranks' stacks are needed, as they are to explain a timeout or a mismatch."""
        found = self.ranks.failures[self._first].signature if isinstance(self._first, int) else None
        is_mismatch = found is not None and found.kind == "mismatch"
        return self.ranks.size > 1 and ((self.ranks.timed_out() and not isinstance(self._first, int)) or is_mismatch)

    @property
    def awaits_stacks(self) -> bool:
        """Whether a rank that timed out has yet to send its collectives, which follow its exception."""
        ranks = self.ranks
        return ranks.timed_out() and not all(rank in ranks.stacks or rank in ranks.exited for rank in ranks.failures)

    def add(self, host: int | None, event: events.Event, now: float) -> None:
        """Take in one event. `host` is None if no agent sent it."""
        ranks = self.ranks
        match event:
            case Raised() | Exited() | Stack():
                if event.rank in ranks.on(host):  # A host may report only on its own ranks.
                    self._add_rank_event(event, now)
            case events.Started():
                ranks.settings.update(event.settings)
            case events.Heartbeat(statuses):
                for status in statuses:
                    self._note_step(status)
            case events.NestedJob() if host is not None:
                ranks.nested_jobs[host] = event
            case events.SignalForwarded(caught) if self._request:
                self._request.handled_by.update(rank for rank in caught if rank in ranks.on(host))
            case events.InternalError(text, is_host_fault=True):
                self._fail_job(host, Cause("setup", text, text, source="muster", transient=True, host_fault=True), 1)
            case events.InternalError(text, hint, exit_code):
                self.is_broken = True
                self._fail_job(host, Cause("setup", text, text, hint=hint or None, source="muster"), exit_code)
            case events.HostLost(text) if host is not None and not self._is_no_longer_needed(host):
                text = f"lost {ranks.hosts[host].name}: {text}"
                ranks.add_lost_host(host)
                self._fail_job(host, Cause("host-lost", text, text, source="host", transient=True, host_fault=True), 1)

    def _add_rank_event(self, event: Raised | Exited | Stack, now: float) -> None:
        ranks = self.ranks
        match event:
            case Raised():
                ranks.raised[event.rank] = event
                if event.final and not event.signalled:
                    self._fail(event.rank, Failure(event.error, None, event.workers))
            case Exited() if event.rank not in ranks.exited:
                self._note_step(event)
                self._on_exit(event)
                if self._request:
                    self._request.on_exit(now)
            case Stack(rank) if event.gave_up or (ranks.failures and rank not in ranks.failures):
                ranks.add_stack(event)

    def interrupt(self, event: events.Interrupted, now: float) -> None:
        """Record a signal or a `muster stop` that ends the attempt, unless the attempt already has a cause."""
        # A scheduler signals every process of a job at once, so a rank's death by that signal may arrive first.
        if isinstance(self._first, int) and event.by == "signal":
            error, exited, _ = self.ranks.failures[self._first]
            if error is None and exited and exited.status == -event.signal:
                self._first = None
        if self.has_cause or self.succeeded or (self._request and self._request.is_final):
            return
        if event.signal in (signal.SIGTERM, signal.SIGUSR1) or event.by == "screen-lost":
            self._request = StopRequest(event, now, is_final=True)
            return
        name = formatting.signal_name(event.signal)
        text = "interrupted by Ctrl-C (SIGINT)" if name == "SIGINT" else f"received {name}"
        self._request = None
        self._first = Outcome(Cause("interrupted", text, text, source="request"), 128 + event.signal)

    def request_checkpoint(self, event: events.Interrupted, now: float) -> None:
        """Record a signal that only asks for a checkpoint. The script may train on after it."""
        if not self.has_cause:
            self._request = StopRequest(event, now, is_final=False)

    def note_trainers_asked(self) -> None:
        """Record that the request to stop was put to Trainer or Lightning."""
        if self._request:
            self._request.asked_trainers = True

    def set_cause(self, outcome: Outcome | None) -> None:
        """Record a cause that was found elsewhere, such as by preflight, unless there is one already."""
        self._first = outcome if self._first is None else self._first

    def revise(self, outcome: Outcome) -> None:
        """Replace the culprit's failure with an explanation from outside this attempt's ranks."""
        self._first, self._request = outcome, None

    def verdict(self, run: str, attempts: int, seconds: float) -> Verdict:
        """Return the verdict that this evidence alone gives."""
        verdict = ended(run, self.outcome(), attempts, seconds)
        trained_alone = sum(exited.trained_alone for exited in self.ranks.exited.values()) > 1
        return verdict._replace(warnings=(TRAINED_ALONE,)) if trained_alone and not verdict.cause else verdict

    def outcome(self) -> Outcome | None:
        """Return why the attempt did not succeed, or None if it did."""
        ranks = self.ranks
        if self._request and self._stopped_on_request():
            later_failure = self._first if isinstance(self._first, Outcome) else None
            return self._request.outcome(ranks, later_failure, uses_should_stop=self.uses_should_stop)
        if self.all_finished:
            return None
        if isinstance(self._first, Outcome):
            return self._first
        is_secondary = self._first is None or self.wants_stacks
        if is_secondary and (hidden := ranks.hidden_exception()):
            return hidden
        if self._first is not None:
            outcome = ranks.blame(self._first)
            return self._request.note_interrupted_save(outcome) if self._request and self.uses_should_stop else outcome
        # A rank that has exited breaks its connections, whereas a timeout points at a rank that is still running.
        needed = ranks.symptoms and not (ranks.timed_out() and ranks.silent())
        return ranks.early_exit() if ranks.finished and needed else ranks.unexplained()

    def _stopped_on_request(self) -> bool:
        culprit = self.ranks.failures[self._first] if isinstance(self._first, int) else None
        return bool(
            self._request and self._request.explains(self.ranks, culprit, uses_should_stop=self.uses_should_stop)
        )

    def _note_step(self, report: events.RankStatus | Exited) -> None:
        # A count of the optimizer's steps starts from 0 after a restart, so it cannot show how far training has come.
        if (step := report.step) is not None and not report.is_counted:
            self.step = step if self.step is None else max(self.step, step)

    def _on_exit(self, exited: Exited) -> None:
        rank = exited.rank
        self.ranks.exited[rank] = exited
        if rank in self.ranks.failures:
            failure = self.ranks.failures[rank]  # It may have raised before it reaped the worker that died.
            self.ranks.failures[rank] = failure._replace(exited=exited, workers=failure.workers or exited.workers)
        elif exited.signalled:
            return
        elif exited.status == 0:
            self.ranks.add_finished(rank)
        elif exited.status < 0 or exited.status > 128:
            self._fail(rank, Failure(None, exited, exited.workers))
        else:
            raised = None if exited.went_on else self.ranks.raised.get(rank)
            printed = None if exited.old_tail else tracebacks.parse_traceback(exited.tail)
            self._fail(rank, Failure(raised.error if raised else printed, exited, exited.workers))

    def _fail(self, rank: int, failure: Failure) -> None:
        self.ranks.add_failure(rank, failure)
        if self.ranks.size > 1 and failure.is_symptom:
            self.ranks.symptoms.add(rank)
        elif self._first is None:
            self._first = rank

    def _fail_job(self, host: int | None, cause: Cause, exit_code: int) -> None:
        """Record a failure of a host or of Muster as the cause, unless the outcome is already settled."""
        if not self.has_cause and not self.all_finished:
            if host is not None:
                cause = cause._replace(hosts=(self.ranks.hosts[host].name,), ranks=tuple(self.ranks.on(host)))
            self._first = Outcome(cause, exit_code)

    def _is_no_longer_needed(self, host: int) -> bool:
        """Return whether the host's ranks have all finished. The first host is always needed, for its TCPStore."""
        ranks = self.ranks.on(host)
        return (
            host > 0
            and bool(ranks)
            and all(rank in self.ranks.exited and rank not in self.ranks.failures for rank in ranks)
        )
