"""Weighs an attempt's events as they arrive, and picks the cause.

The cause is the first thing that went wrong by itself. Two kinds of failure never qualify: whatever happened to a
rank after Muster signalled it, and symptoms, such as a lost connection, which point at some other rank. "First" means
the order in which the coordinator heard; no host's clock is used.
"""

import signal

from muster import formatting
from muster.diagnosis import tracebacks
from muster.diagnosis.failures import Failure
from muster.diagnosis.preemption import Request
from muster.diagnosis.rank_outcomes import TRAINED_ALONE, Ranks
from muster.diagnosis.verdict import Outcome, ended
from muster.protocol import events
from muster.protocol.events import Exited, PlannedHost, Raised
from muster.protocol.stacks import Error, Stack
from muster.protocol.verdict import Cause, Verdict


class Evidence:
    """Hosts are known by their places in `hosts`."""

    def __init__(self, folder: str, hosts: tuple[PlannedHost, ...] = ()) -> None:
        self.ranks = Ranks(folder, hosts)
        self.step: int | None = None  # the highest that a rank has reported
        self.cooperative = False  # ranks were asked to stop through should_stop
        self.is_broken = False  # a part of Muster failed
        self._first: int | Outcome | None = None  # a rank, or something that befell the job
        self._request: Request | None = None

    @property
    def all_finished(self) -> bool:
        return 0 < self.ranks.size == len(self.ranks.finished) and self._first is None

    @property
    def succeeded(self) -> bool:
        return self.all_finished and not self._preempted()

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
    def all_heard(self) -> bool:
        """Every rank has finished or failed, so waiting would teach nothing more."""
        return len(self.ranks.finished) + len(self.ranks.failures) >= self.ranks.size

    @property
    def blames_a_rank(self) -> bool:
        return not isinstance(self._first, Outcome)

    @property
    def was_cut_short(self) -> bool:
        """Whether ranks ended because they were asked to, and for no other reason."""
        asked = any(exited.signalled or exited.told for exited in self.ranks.exited.values())
        first = self.ranks.exited.get(self._first) if isinstance(self._first, int) else None
        # A rank may leave with a code of its own, once it has been told to.
        return asked and (self._first is None or bool(first and first.told and self.error is None))

    @property
    def culprit(self) -> Failure | None:
        """The failure of the rank that is to blame, if a rank is, and not a request to stop."""
        return self.ranks.failures[self._first] if isinstance(self._first, int) and not self._preempted() else None

    @property
    def error(self) -> Error | None:
        return self.ranks.failures[self._first].error if isinstance(self._first, int) else None

    @property
    def wants_stacks(self) -> bool:
        """A timeout or a mismatch is only half of the story: where the other ranks are is the rest."""
        found = self.ranks.failures[self._first].signature if isinstance(self._first, int) else None
        is_mismatch = found is not None and found.kind == "mismatch"
        return self.ranks.size > 1 and ((self.ranks.timed_out() and not isinstance(self._first, int)) or is_mismatch)

    @property
    def awaits_stacks(self) -> bool:
        """A rank that timed out sends its collectives after its exception."""
        ranks = self.ranks
        return ranks.timed_out() and not all(rank in ranks.stacks or rank in ranks.exited for rank in ranks.failures)

    def add(self, host: int | None, event: events.Event, now: float) -> None:
        ranks = self.ranks
        match event:
            case Raised(rank) | Exited(rank) | Stack(rank) if rank not in ranks.on(host):
                pass  # a host speaks only for its own ranks
            case Raised():
                ranks.raised[event.rank] = event
                if event.final and not event.signalled:
                    self._fail(event.rank, Failure(event.error, None, event.workers))
            case Exited() if event.rank not in ranks.exited:
                self._reach(event.step)
                self._on_exit(event)
                if self._request:
                    self._request.on_exit(now)
            case Stack(rank) if event.gave_up or (ranks.failures and rank not in ranks.failures):
                ranks.add_stack(event)
            case events.Started():
                ranks.settings.update(event.settings)
            case events.Heartbeat(vitals):
                for each in vitals:
                    self._reach(each.step)
            case events.NestedJob() if host is not None:
                ranks.inner[host] = event
            case events.SignalForwarded(caught) if self._request:
                self._request.catchers.update(rank for rank in caught if rank in ranks.on(host))
            case events.InternalError(text, hint, status):
                self.is_broken = True
                self._befall(host, Cause("setup", text, text, hint=hint or None, source="muster"), status)
            case events.HostLost(text) if host is not None and not self._is_spent(host):
                text = f"lost {ranks.hosts[host].name}: {text}"
                ranks.lost.update(ranks.on(host))
                self._befall(host, Cause("host-lost", text, text, source="host", transient=True, host_fault=True), 1)

    def interrupt(self, event: events.Interrupted, now: float) -> None:
        # A scheduler signals every process of a job at once, and a rank may be seen to die of that first.
        if isinstance(self._first, int) and event.by == "signal":
            error, exited, _ = self.ranks.failures[self._first]
            if error is None and exited and exited.status == -event.signal:
                self._first = None
        if self.has_cause or self.succeeded or (self._request and self._request.firm):
            return
        if event.signal in (signal.SIGTERM, signal.SIGUSR1) or event.by == "screen-lost":
            self._request = Request(event, now, firm=True)
            return
        name = formatting.signal_name(event.signal)
        text = "interrupted by Ctrl-C (SIGINT)" if name == "SIGINT" else f"received {name}"
        self._request, self._first = (
            None,
            Outcome(Cause("interrupted", text, text, source="request"), 128 + event.signal),
        )

    def warn(self, event: events.Interrupted, now: float) -> None:
        if not self.has_cause:
            self._request = Request(event, now, firm=False)

    def refuse(self, outcome: Outcome | None) -> None:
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
        """None for a success."""
        ranks = self.ranks
        if self._request and self._preempted():
            mishap = self._first if isinstance(self._first, Outcome) else None
            return self._request.outcome(ranks, mishap, cooperative=self.cooperative)
        if self.all_finished:
            return None
        if isinstance(self._first, Outcome):
            return self._first
        is_secondary = self._first is None or self.wants_stacks
        if is_secondary and (hidden := ranks.hidden_exception()):
            return hidden
        if self._first is not None:
            outcome = ranks.blame(self._first)
            return self._request.spoiled_by(outcome) if self._request and self.cooperative else outcome
        # A rank that has left breaks its connections. A wait that runs out points at one that is still there.
        needed = ranks.symptoms and not (ranks.timed_out() and ranks.silent())
        return ranks.early_exit() if ranks.finished and needed else ranks.unexplained()

    def _preempted(self) -> bool:
        culprit = self.ranks.failures[self._first] if isinstance(self._first, int) else None
        return bool(self._request and self._request.explains(self.ranks, culprit, cooperative=self.cooperative))

    def _reach(self, step: int | None) -> None:
        if step is not None:
            self.step = step if self.step is None else max(self.step, step)

    def _on_exit(self, exited: Exited) -> None:
        rank = exited.rank
        self.ranks.exited[rank] = exited
        if rank in self.ranks.failures:
            failure = self.ranks.failures[rank]  # it may have raised before it had reaped the worker that died
            self.ranks.failures[rank] = failure._replace(exited=exited, workers=failure.workers or exited.workers)
        elif exited.signalled:
            return
        elif exited.status == 0:
            self.ranks.finished.append(rank)
        elif exited.status < 0 or exited.status > 128:
            self._fail(rank, Failure(None, exited, exited.workers))
        else:
            raised = None if exited.went_on else self.ranks.raised.get(rank)
            printed = None if exited.old_tail else tracebacks.parse_traceback(exited.tail)
            self._fail(rank, Failure(raised.error if raised else printed, exited, exited.workers))

    def _fail(self, rank: int, failure: Failure) -> None:
        self.ranks.failures.setdefault(rank, failure)
        if self.ranks.size > 1 and failure.is_symptom:
            self.ranks.symptoms.add(rank)
        elif self._first is None:
            self._first = rank

    def _befall(self, host: int | None, cause: Cause, exit_code: int) -> None:
        if not self.has_cause and not self.all_finished:
            if host is not None:
                cause = cause._replace(hosts=(self.ranks.hosts[host].name,), ranks=tuple(self.ranks.on(host)))
            self._first = Outcome(cause, exit_code)

    def _is_spent(self, host: int) -> bool:
        """Its ranks have all finished, and it holds nothing that the others need."""
        ranks = self.ranks.on(host)
        return (
            host > 0
            and bool(ranks)
            and all(rank in self.ranks.exited and rank not in self.ranks.failures for rank in ranks)
        )
