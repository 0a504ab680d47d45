"""Weighs an attempt's events as they arrive, and picks the cause.

The cause is the first thing that went wrong by itself. Two kinds of failure never qualify: whatever happened to a
rank after Muster signalled it, and symptoms, such as a lost connection, which point at some other rank. "First" means
the order in which the coordinator heard; no host's clock is used.
"""

from muster import words
from muster.agent import events
from muster.agent.events import Cause, Exited, Raised, Stack
from muster.diagnosis import tracebacks
from muster.diagnosis.failures import Failure
from muster.diagnosis.findings import Outcome
from muster.diagnosis.ranks import Ranks

# How long a rank must go on waiting to meet one that has exited, before we are sure that they never will.
JOIN_PATIENCE = 3.0


class Evidence:
    def __init__(self, folder: str, names: list[str]) -> None:
        self._folder = folder
        self._names = names
        self._ranks = Ranks(folder)
        self._joining_since: dict[int, float] = {}
        self._first: int | Outcome | None = None  # a rank, or something that befell the job

    @property
    def succeeded(self) -> bool:
        return 0 < self._ranks.size == len(self._ranks.finished) and self._first is None

    @property
    def has_cause(self) -> bool:
        return self._first is not None or bool(self._ranks.stranded)

    @property
    def has_symptom(self) -> bool:
        return bool(self._ranks.symptoms)

    @property
    def has_finished_rank(self) -> bool:
        return bool(self._ranks.finished)

    @property
    def all_heard(self) -> bool:
        """Every rank has finished or failed, so waiting would teach nothing more."""
        return len(self._ranks.finished) + len(self._ranks.failures) >= self._ranks.size

    @property
    def blames_a_rank(self) -> bool:
        return not isinstance(self._first, Outcome)

    def add(self, host: int | None, event: events.Event, now: float) -> None:
        match event:
            case events.Planned(_, hosts):
                self._ranks = Ranks(self._folder, hosts)
            case Raised(rank) | Exited(rank) | Stack(rank) if rank not in self._ranks.on(host):
                pass  # a host speaks only for its own ranks
            case Raised():
                self._ranks.raised[event.rank] = event
                if event.final and not event.signalled:
                    self._fail(event.rank, Failure(event.error, None))
            case Exited() if event.rank not in self._ranks.exited:
                self._on_exit(event)
            case Stack(rank, _, True) if self._ranks.finished:
                if now - self._joining_since.setdefault(rank, now) >= JOIN_PATIENCE and self._first is None:
                    self._ranks.stranded[rank] = event
            case Stack(rank):
                self._joining_since.pop(rank, None)
            case events.Interrupted():
                self._on_interrupt(event)
            case events.Broke(text, hint, status):
                self._befall(host, Cause("setup", text, text, hint=hint or None), status)
            case events.Lost(text) if host is not None and not self._is_spent(host):
                text = f"lost {self._names[host]}: {text}"
                self._befall(host, Cause("host-lost", text, text), 1)

    def refuse(self, outcome: Outcome | None) -> None:
        self._first = outcome if self._first is None else self._first

    def verdict(self, run: str, attempts: int, seconds: float) -> events.Verdict:
        if (outcome := self.outcome()) is None:
            return events.Verdict(run, "succeeded", 0, attempts, seconds)
        stopped = outcome.cause.kind == "interrupted"
        return events.Verdict(
            run, "stopped" if stopped else "failed", outcome.exit_code, attempts, seconds, outcome.cause
        )

    def outcome(self) -> Outcome | None:
        """None for a success."""
        if self.succeeded:
            return None
        if isinstance(self._first, Outcome):
            return self._first
        if self._first is not None:
            return self._ranks.blame(self._first)
        ranks = self._ranks
        # A rank that has left breaks its connections. A wait that runs out points at one that is still there.
        needed = ranks.stranded or (ranks.symptoms and not (ranks.timed_out() and ranks.silent()))
        return ranks.early_exit() if ranks.finished and needed else ranks.unexplained()

    def _on_exit(self, exited: Exited) -> None:
        rank = exited.rank
        self._ranks.exited[rank] = exited
        if rank in self._ranks.failures:
            self._ranks.failures[rank] = self._ranks.failures[rank]._replace(exited=exited)
        elif exited.signalled:
            return
        elif exited.status == 0:
            self._ranks.finished.append(rank)
        elif exited.status < 0 or exited.status > 128:
            self._fail(rank, Failure(None, exited))
        else:
            raised = None if exited.went_on else self._ranks.raised.get(rank)
            printed = None if exited.old_tail else tracebacks.parse_traceback(exited.tail)
            self._fail(rank, Failure(raised.error if raised else printed, exited))

    def _fail(self, rank: int, failure: Failure) -> None:
        self._ranks.failures.setdefault(rank, failure)
        if self._ranks.size > 1 and failure.is_symptom:
            self._ranks.symptoms.add(rank)
        elif self._first is None and not self._ranks.stranded:
            self._first = rank

    def _on_interrupt(self, event: events.Interrupted) -> None:
        # A scheduler signals every process of a job at once, and a rank may be seen to die of that first.
        if isinstance(self._first, int):
            error, exited = self._ranks.failures[self._first]
            if error is None and exited and exited.status == -event.signal and event.by == "signal":
                self._first = None
        name = words.signal_name(event.signal)
        text = {
            "signal": "interrupted by Ctrl-C (SIGINT)" if name == "SIGINT" else f"received {name}",
            "command": "`muster stop` asked for it",
            "screen-lost": "the muster command itself was killed",
        }[event.by]
        self._befall(None, Cause("interrupted", text, text), 128 + event.signal)

    def _befall(self, host: int | None, cause: Cause, exit_code: int) -> None:
        if not self.has_cause and not self.succeeded:
            if host is not None:
                cause = cause._replace(hosts=(self._names[host],), ranks=tuple(self._ranks.on(host)))
            self._first = Outcome(cause, exit_code)

    def _is_spent(self, host: int) -> bool:
        """Its ranks have all finished, and it holds nothing that the others need."""
        ranks = self._ranks.on(host)
        return (
            host > 0
            and bool(ranks)
            and all(rank in self._ranks.exited and rank not in self._ranks.failures for rank in ranks)
        )
