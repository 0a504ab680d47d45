"""What is known of one attempt, and the cause that follows from it.

The cause is the first thing that went wrong by itself. Two kinds of failure never qualify: whatever happened to a
rank after Muster signalled it, and symptoms, such as a lost connection, which point at some other rank. "First" means
the order in which the coordinator heard; no host's clock is used.
"""

import bisect
import re

from muster import words
from muster.agent import events
from muster.agent.events import Cause, Exited, PlannedHost, Raised, Stack
from muster.diagnosis import failures, tracebacks
from muster.diagnosis.failures import Failure
from muster.diagnosis.findings import Outcome

# How long a rank must go on waiting to meet one that has exited, before we are sure that they never will.
JOIN_PATIENCE = 3.0


class Evidence:
    def __init__(self, folder: str, names: list[str]) -> None:
        self._folder = folder
        self._names = names
        self._hosts: tuple[PlannedHost, ...] = ()
        self._first_ranks: list[int] = []
        self._size = 0
        self._raised: dict[int, Raised] = {}
        self._exited: dict[int, Exited] = {}
        self._failures: dict[int, Failure] = {}  # in order of arrival
        self._symptoms: set[int] = set()
        self._finished: list[int] = []
        self._joining_since: dict[int, float] = {}
        self._stranded: dict[int, Stack] = {}
        self._first: int | Outcome | None = None  # a rank, or something that befell the job

    @property
    def succeeded(self) -> bool:
        return 0 < self._size == len(self._finished) and self._first is None

    @property
    def has_cause(self) -> bool:
        return self._first is not None or bool(self._stranded)

    @property
    def has_symptom(self) -> bool:
        return bool(self._symptoms)

    @property
    def has_finished_rank(self) -> bool:
        return bool(self._finished)

    @property
    def all_heard(self) -> bool:
        """Every rank has finished or failed, so waiting would teach nothing more."""
        return len(self._finished) + len(self._failures) >= self._size

    @property
    def blames_a_rank(self) -> bool:
        return not isinstance(self._first, Outcome)

    def add(self, host: int | None, event: events.Event, now: float) -> None:
        match event:
            case events.Planned(_, hosts):
                self._hosts, self._size = hosts, sum(host.ranks for host in hosts)
                self._first_ranks = [host.first_rank for host in hosts]
            case Raised(rank) | Exited(rank) | Stack(rank) if host is None or rank not in self._ranks_on(host):
                pass  # a host speaks only for its own ranks
            case Raised():
                self._raised[event.rank] = event
                if event.final and not event.signalled:
                    self._fail(event.rank, Failure(event.error, None))
            case Exited() if event.rank not in self._exited:
                self._on_exit(event)
            case Stack(rank, _, True) if self._finished:
                if now - self._joining_since.setdefault(rank, now) >= JOIN_PATIENCE and self._first is None:
                    self._stranded[rank] = event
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
            return self._blame(self._first)
        if self._finished and (self._symptoms or self._stranded):
            return self._early_exit()
        return self._unexplained()

    def _on_exit(self, exited: Exited) -> None:
        rank = exited.rank
        self._exited[rank] = exited
        if rank in self._failures:
            self._failures[rank] = self._failures[rank]._replace(exited=exited)
        elif exited.signalled:
            return
        elif exited.status == 0:
            self._finished.append(rank)
        elif exited.status < 0 or exited.status > 128:
            self._fail(rank, Failure(None, exited))
        else:
            raised = None if exited.went_on else self._raised.get(rank)
            self._fail(rank, Failure(raised.error if raised else tracebacks.parse_traceback(exited.tail), exited))

    def _fail(self, rank: int, failure: Failure) -> None:
        self._failures.setdefault(rank, failure)
        if self._size > 1 and failure.is_symptom:
            self._symptoms.add(rank)
        elif self._first is None and not self._stranded:
            self._first = rank

    def _on_interrupt(self, event: events.Interrupted) -> None:
        # A scheduler signals every process of a job at once, and a rank may be seen to die of that first.
        if isinstance(self._first, int):
            error, exited = self._failures[self._first]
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
                cause = cause._replace(hosts=(self._names[host],), ranks=tuple(self._ranks_on(host)))
            self._first = Outcome(cause, exit_code)

    def _ranks_on(self, host: int) -> range:
        if not 0 <= host < len(self._hosts):
            return range(0)
        first = self._hosts[host].first_rank
        return range(first, first + self._hosts[host].ranks)

    def _is_spent(self, host: int) -> bool:
        """Its ranks have all finished, and it holds nothing that the others need."""
        ranks = self._ranks_on(host)
        return host > 0 and bool(ranks) and all(rank in self._exited and rank not in self._failures for rank in ranks)

    def _blame(self, culprit: int) -> Outcome:
        failure = self._failures[culprit]
        if failure.exited and (inner := failure.exited.inner) and inner.cause:
            return self._adopt(culprit, failure.exited, inner.cause, inner.exit_code or 1)
        identity = failure.identity
        alike = {rank for rank, other in self._failures.items() if other.identity == identity}
        alike |= {rank for rank, raised in self._raised.items() if tracebacks.identity(raised.error) == identity}
        cause = self._about(sorted(alike), failures.explain(failure, self._folder))
        return Outcome(cause, failure.exit_code)

    def _adopt(self, rank: int, exited: Exited, cause: Cause, exit_code: int) -> Outcome:
        """The verdict of a job that a task launched is the task's."""
        host, command = self._hosts_of([rank])[0], exited.command
        where = f" by {failures.place(command, self._folder)}" if command and command.line else ""
        note = f"That job was launched{where} on {host}."
        # It knew its hosts by the addresses that the task was given.
        names = {planned.address: planned.name for planned in self._hosts}

        def named(text: str) -> str:
            return re.sub(r"\b\d+(\.\d+){3}\b", lambda found: names.get(found[0], found[0]), text)

        if cause.kind == "check":
            cause = cause._replace(summary=named(cause.summary), evidence=tuple(map(named, cause.evidence)))
        cause = cause._replace(headline=named(cause.headline), hosts=tuple(map(named, cause.hosts)))
        logs = cause.logs and (cause.logs if "(on " in cause.logs else f"{cause.logs} (on {host})")
        return Outcome(cause._replace(aftermath=" ".join(filter(None, [cause.aftermath, note])), logs=logs), exit_code)

    def _early_exit(self) -> Outcome:
        if self._stranded:
            rank, stack = next(iter(self._stranded.items()))
            frames, what = stack.frames, "was still waiting in init_process_group"
            detail = []
        else:
            rank = next(rank for rank in self._failures if rank in self._symptoms)
            error = self._failures[rank].error
            frames, what = error.frames if error else (), "then failed"
            detail = [words.shorten(tracebacks.summary(error), 300)] if error else []
        frame = tracebacks.own_frame(frames)
        lines = failures.frame_lines(frame, self._folder) if frame else []
        text = "exited with code 0 while other ranks still needed " + ("it" if len(self._finished) == 1 else "them")
        hint = "every rank must make the same collective calls: look for an early exit, or fewer batches on one rank"
        evidence = (f"Rank {rank} {what}:", *lines, *detail)
        return Outcome(
            self._about(sorted(self._finished), Cause("early-exit", text, text, hint=hint, evidence=evidence)), 1
        )

    def _unexplained(self) -> Outcome:
        if not self._failures:
            text = "it ended before every rank had finished, and nothing shows why"
            return Outcome(Cause("unknown", text, text), 1)
        rank, failure = next(iter(self._failures.items()))
        symptom = failures.explain(failure, self._folder)
        timed_out = failure.signature is not None and failure.signature.role == "timeout"
        silent = [rank for rank in range(self._size) if rank not in self._failures]
        waiting = words.ranks(sorted(self._symptoms))
        text = f"{waiting} {'timed out waiting for' if timed_out else 'lost the connection to'} another rank"
        text += f"; {words.ranks(silent)} reported nothing" if silent else ", and no rank shows why"
        suspects = silent or sorted(self._symptoms)
        cause = symptom._replace(
            kind="hang" if timed_out else "unknown",
            headline=text,
            summary=text,
            ranks=tuple(suspects),
            hosts=self._hosts_of(suspects),
            where=None,
            evidence=(f"Rank {rank} {symptom.headline}:", *symptom.evidence),
        )
        return Outcome(cause, 1)

    def _about(self, ranks: list[int], cause: Cause) -> Cause:
        hosts = self._hosts_of(ranks)
        predicate = cause.headline.replace("was killed", "were killed") if len(ranks) > 1 else cause.headline
        in_task = any(exited.command for exited in self._exited.values())  # where each host is one "rank"
        headline = f"{'' if in_task else f'{words.ranks(ranks)} on '}{words.listing(hosts, 3)} {predicate}"
        aftermath = None if in_task else self._aftermath(set(ranks))
        return cause._replace(headline=headline, ranks=tuple(ranks), hosts=hosts, aftermath=aftermath)

    def _aftermath(self, culprits: set[int]) -> str | None:
        lost = sorted(self._symptoms - culprits)
        others = [rank for rank in self._failures if rank not in culprits and rank not in self._symptoms]
        stopped = [rank for rank, exited in self._exited.items() if exited.signalled and rank not in self._failures]
        stopped = [rank for rank in stopped if rank not in culprits]
        sentences = []
        if others:
            summary = words.shorten(failures.explain(self._failures[others[0]], self._folder).summary, 120)
            sentences.append(f"{words.ranks(others)} also failed (rank {others[0]}: {summary})")
        if lost:
            sentences.append(f"{words.ranks(lost)} then lost {'its' if len(lost) == 1 else 'their'} connection")
        if stopped:
            sentences.append(f"{words.ranks(stopped)} {'was' if len(stopped) == 1 else 'were'} stopped")
        return " ".join(f"{sentence[0].upper()}{sentence[1:]}." for sentence in sentences) or None

    def _hosts_of(self, ranks: list[int]) -> tuple[str, ...]:
        indices = sorted({bisect.bisect_right(self._first_ranks, rank) - 1 for rank in ranks})
        return tuple(self._hosts[index].name for index in indices)
