"""Records what happened to each rank of an attempt, and writes the cause once `first_cause.py` has picked it."""

import bisect
import re
from collections.abc import Iterable

from muster import formatting
from muster.diagnosis import failures, file_races, known_errors, tracebacks
from muster.diagnosis.failures import Failure
from muster.diagnosis.hangs import mismatch, rendezvous
from muster.diagnosis.hangs.hang_report import HangReport
from muster.diagnosis.hangs.wait_graph import WaitGraph, call_of, wait_of
from muster.diagnosis.verdict import Outcome
from muster.protocol.events import Exited, NestedJob, PlannedHost, Raised
from muster.protocol.stacks import Frame, Stack
from muster.protocol.verdict import Cause

TRAINED_ALONE = (
    "several ranks built an optimizer, but none joined a process group, so each trains a model of its own. If they are "
    "meant to train one, call init_process_group. A script that waits for --local_rank gets it from `muster deepspeed`"
)
_MOST_LOCATIONS = 3


class RankOutcomes:
    """The exceptions, exits and stacks of one attempt's ranks. A host is known by its index in `hosts`."""

    def __init__(self, folder: str, hosts: tuple[PlannedHost, ...] = ()) -> None:
        self.folder, self.hosts = folder, hosts
        self.size = sum(host.ranks for host in hosts)
        self._first_ranks = [host.first_rank for host in hosts]
        self.raised: dict[int, Raised] = {}
        self.exited: dict[int, Exited] = {}
        self.failures: dict[int, Failure] = {}  # In the order in which they arrived.
        self.symptoms: set[int] = set()  # The failed ranks that only lost a connection or timed out.
        self.finished: list[int] = []
        self.ended: set[int] = set()  # Finished, failed or lost with a host: these make no more collective calls.
        self.settings: set[str] = set()  # What the job has already set, so that no hint recommends it.
        self.stacks: dict[int, Stack] = {}  # As they were just after the first failure.
        self.stalled_stacks: dict[int, Stack] = {}  # From before any failure, of ranks that have not moved since.
        self._latest_stacks: dict[int, Stack] = {}
        self.nested_jobs: dict[int, NestedJob] = {}  # In a task, the last job that each host coordinated.
        self.unseen: set[int] = set()  # Ranks of a script's own that have not joined, or are on another host.

    def on(self, host: int | None) -> range:
        """Return the ranks on a host."""
        if host is None or not 0 <= host < len(self.hosts):
            return range(0)
        first = self.hosts[host].first_rank
        return range(first, first + self.hosts[host].ranks)

    def add_finished(self, rank: int) -> None:
        """Record that a rank exited with code 0."""
        self.finished.append(rank)
        self.ended.add(rank)

    def add_failure(self, rank: int, failure: Failure) -> None:
        """Record a rank's failure, unless it has one already."""
        self.failures.setdefault(rank, failure)
        self.ended.add(rank)

    def add_lost_host(self, host: int) -> None:
        """Record that a host's ranks were lost with it."""
        self.ended.update(self.on(host))

    def add_stack(self, stack: Stack) -> None:
        """Keep a rank's earliest stack, unless a later one shows more. Keep the open files of all its stacks."""
        self._latest_stacks[stack.rank] = stack
        known = self.stacks.setdefault(stack.rank, stack)
        shows_more = stack.gave_up or (stack.saving and not known.saving) or not known.frames
        best = stack if shows_more or (stack.groups and not known.groups) else known
        self.stacks[stack.rank] = best._replace(writing=tuple(dict.fromkeys([*known.writing, *stack.writing])))

    def hidden_exception(self) -> Outcome | None:
        """Return the exception behind the failures, if a rank was still handling one of its own."""
        report = HangReport(WaitGraph(self._last_stacks(), self.size, set(self.finished)), self.folder, self.hosts_of)
        return Outcome(report.exception(), 1) if report.stuck_exceptions else None

    def silent(self) -> list[int]:
        """Return the ranks that have neither finished nor failed."""
        return sorted(set(range(self.size)).difference(self.failures, self.finished))

    def timed_out(self) -> bool:
        """Return whether the first failure was a timeout."""
        first = next((failure.signature for failure in self.failures.values()), None)
        return first is not None and first.role == "timeout"

    def blame(self, culprit: int) -> Outcome:
        """Return the outcome that blames this rank, together with every rank that failed in the same way."""
        failure = self.failures[culprit]
        if failure.exited and (nested := failure.exited.inner) and nested.cause:
            return self._from_nested_job(culprit, failure.exited, nested.cause, nested.exit_code or 1)
        identity = failure.identity
        same_failure = {rank for rank, other in self.failures.items() if other.identity == identity}
        same_failure |= {rank for rank, raised in self.raised.items() if tracebacks.identity(raised.error) == identity}
        # NCCL's watchdog aborts the culprit and its victims alike, and only their messages differ.
        same_failure -= self.symptoms
        cause = self._with_ranks(
            sorted(same_failure | {culprit}), failures.explain(failure, self.folder, self.settings)
        )
        stacks = self._last_stacks()
        others = {rank: stack for rank, stack in stacks.items() if rank not in same_failure}
        if cause.kind == "mismatch":
            cause = mismatch.blame_odd_size(cause, stacks, self.failures, self.size, self.folder, self.hosts_of)
            cause = cause._replace(evidence=(*cause.evidence, *mismatch.describe_divergence(stacks, self.folder)))
        elif self.stacks.get(culprit, Stack(0, ())).rendezvous:
            if disagreement := rendezvous.disagreement(stacks, self.size, len(self.hosts)):
                cause = cause._replace(evidence=(*cause.evidence, disagreement.text), hint=disagreement.hint)
        elif failure.error and others:
            cause = file_races.explain(cause, failure.error, others, self.folder)
        return Outcome(cause, failure.exit_code)

    def _from_nested_job(self, rank: int, exited: Exited, cause: Cause, exit_code: int) -> Outcome:
        """Return a task's outcome, given the cause of the failed job that it launched."""
        host, command = self.hosts_of([rank])[0], exited.command
        where = f" by {tracebacks.location(command, self.folder)}" if command and command.line else ""
        note = f"That job was launched{where} on {host}."
        # The nested job knew its hosts only by the addresses that the task was given.
        names = {planned.address: planned.name for planned in self.hosts}

        def with_names(text: str) -> str:
            return re.sub(r"\b\d+(\.\d+){3}\b", lambda found: names.get(found[0], found[0]), text)

        if cause.kind == "check":
            cause = cause._replace(summary=with_names(cause.summary), evidence=tuple(map(with_names, cause.evidence)))
        cause = cause._replace(headline=with_names(cause.headline), hosts=tuple(map(with_names, cause.hosts)))
        logs = cause.logs and (cause.logs if "(on " in cause.logs else f"{cause.logs} (on {host})")
        return Outcome(cause._replace(aftermath=" ".join(filter(None, [cause.aftermath, note])), logs=logs), exit_code)

    def early_exit(self) -> Outcome:
        """Return the outcome when ranks exited with code 0, and another rank failed because it still needed them."""
        rank = next(rank for rank in self.failures if rank in self.symptoms)
        error = self.failures[rank].error
        detail = [formatting.shorten(tracebacks.summary(error), 300)] if error else []
        frames = error.frames if error else ()
        cause = self._exited_too_early(self.finished, f"As a result, rank {rank} failed:", frames, detail)
        if cause.aftermath:  # The evidence already says what happened to that rank.
            cause = cause._replace(aftermath=self._aftermath({*self.finished, rank}))
        return Outcome(cause, 1)

    def left_waiting(self, waits: WaitGraph, rank: int) -> Cause:
        """Return the cause when `rank` waits in a collective for ranks that have already finished."""
        wait = waits.waiting[rank]
        exited_ranks = [each for each in waits.members(wait.collective) if each in waits.finished]
        return self._exited_too_early(
            exited_ranks, f"Rank {rank} was still waiting in {wait.name}:", waits.stacks[rank].frames, []
        )

    def _exited_too_early(
        self, exited_ranks: list[int], opening: str, frames: tuple[Frame, ...], detail: list[str]
    ) -> Cause:
        frame = tracebacks.user_frame(frames)
        lines = tracebacks.frame_lines(frame, self.folder) if frame else []
        text = "exited with code 0 while other ranks still needed " + ("it" if len(exited_ranks) == 1 else "them")
        hint = "every rank must make the same collective calls: look for an early exit, or fewer batches on one rank"
        return self._with_ranks(
            sorted(exited_ranks), Cause("early-exit", text, text, hint=hint, evidence=(opening, *lines, *detail))
        )

    def _last_stacks(self) -> dict[int, Stack]:
        """Return each rank's last known stack. For a failed rank, that is where it raised or crashed."""
        stacks = {}
        for rank, (error, exited, _) in self.failures.items():
            frames = error.frames if error else tracebacks.parse_crash(exited.tail if exited else "")
            stacks[rank] = Stack(rank, frames, gave_up=self.timed_out())
        stacks = self.stacks | stacks | {rank: stack for rank, stack in self.stacks.items() if stack.gave_up}
        if self._timed_out_on_device():
            stacks = self._with_stalled_stacks(stacks)
        earlier = {rank: each.earlier for rank, each in self.raised.items() if each.earlier and not each.signalled}
        return {rank: stack._replace(handling=earlier.get(rank, stack.handling)) for rank, stack in stacks.items()}

    def _timed_out_on_device(self) -> bool:
        return next((failure.signature for failure in self.failures.values()), None) is known_errors.NCCL_TIMEOUT

    def _with_stalled_stacks(self, stacks: dict[int, Stack]) -> dict[int, Stack]:
        """Fill in what NCCL's watchdog has wiped out, from the stacks that were taken during the stall."""
        found = {rank: stack._replace(on_device=stack.on_device or stack.gave_up) for rank, stack in stacks.items()}
        for rank, before in self.stalled_stacks.items():
            now = found.get(rank)
            if wait_of(before):
                if not (now and now.groups and wait_of(now)):
                    found[rank] = before._replace(gave_up=rank in self.failures)
            # torch also aborts the rank that never came, once it hears of the timeout.
            elif now is None or (now.gave_up and before.groups and not before.on_device):
                found[rank] = before
        return found

    def unexplained(self) -> Outcome:
        """Return the outcome when there are only symptoms, so that no rank is known to be at fault."""
        if not self.failures:
            text = "it ended before every rank had finished, and nothing shows why"
            return Outcome(Cause("unknown", text, text), 1)
        rank, failure = next(iter(self.failures.items()))
        symptom = failures.explain(failure, self.folder)
        timed_out, said = self.timed_out(), symptom.summary if failure.error else failure.known_line or symptom.summary
        waits = WaitGraph(self._last_stacks(), self.size, set(self.finished))
        if timed_out and (self.stacks or self.stalled_stacks) and waits.waiting:
            cause = HangReport(waits, self.folder, self.hosts_of).hang("torch's timeout ran out", "torch's timeout")
            return Outcome(cause._replace(evidence=(*cause.evidence, f"Rank {rank}: {said[:300]}")), 1)
        silent = self.silent()
        waiting = formatting.ranks(sorted(self.symptoms))
        text = f"{waiting} {'timed out waiting for' if timed_out else 'lost the connection to'} another rank"
        text += f"; {formatting.ranks(silent)} reported nothing" if silent else ", and no rank shows why"
        suspects = silent or ([] if self._timed_out_on_device() else sorted(self.symptoms))
        links = (known_errors.failed_link(each.text) for each in self.failures.values())
        link_lines = [f"Rank {each} {link}." for each, link in zip(self.failures, links, strict=True) if link]
        cause = symptom._replace(
            kind="hang" if timed_out else "unknown",
            headline=text,
            summary=text,
            ranks=tuple(suspects),
            hosts=self.hosts_of(suspects),
            where=None,
            evidence=(f"Rank {rank} {symptom.headline}:", *symptom.evidence, *link_lines[:_MOST_LOCATIONS]),
            hint=symptom.hint if suspects else "if every rank had made the same calls, suspect a GPU or the network",
            transient=True,
        )
        return Outcome(cause, 1)

    def _with_ranks(self, ranks: list[int], cause: Cause) -> Cause:
        """Put the ranks and their hosts in front of the headline, and add what happened to the other ranks."""
        hosts = self.hosts_of(ranks)
        predicate = cause.headline.replace("was killed", "were killed") if len(ranks) > 1 else cause.headline
        in_task = any(exited.command for exited in self.exited.values())  # In a task, each host's shell is one "rank".
        headline = f"{'' if in_task else f'{formatting.ranks(ranks)} on '}{formatting.listing(hosts, 3)} {predicate}"
        aftermath = None if in_task else self._aftermath(set(ranks))
        return cause._replace(headline=headline, ranks=tuple(ranks), hosts=hosts, aftermath=aftermath)

    def _aftermath(self, culprits: set[int]) -> str | None:
        """Say what happened to the ranks other than `culprits`."""
        lost = sorted(self.symptoms - culprits)
        others = [rank for rank in self.failures if rank not in culprits and rank not in self.symptoms]
        stopped = [rank for rank, exited in self.exited.items() if exited.signalled and rank not in self.failures]
        stopped = [rank for rank in stopped if rank not in culprits]
        sentences = []
        if others:
            summary = formatting.shorten(failures.explain(self.failures[others[0]], self.folder).summary, 120)
            sentences.append(f"{formatting.ranks(others)} also failed (rank {others[0]}: {summary})")
        if lost:
            sentences.append(f"{formatting.ranks(lost)} then lost {'its' if len(lost) == 1 else 'their'} connection")
        if stopped:
            sentences += self._where_stopped(stopped)
        return formatting.sentences(sentences) or None

    def _where_stopped(self, stopped: list[int]) -> list[str]:
        """Say where the ranks that Muster stopped were, with the rarest location first."""
        by_location: dict[str, list[int]] = {}
        for rank in sorted(stopped):
            stack = self._latest_stacks.get(rank, Stack(rank, ()))
            frame, call = tracebacks.user_frame(stack.frames), call_of(stack)
            where = f"{f' in {call}' if call else ''} at {tracebacks.location(frame, self.folder)}" if frame else ""
            if stack.saving and self.exited[rank].out_of_grace:
                where += ", in the middle of a save"
            by_location.setdefault(where, []).append(rank)
        locations = sorted(by_location.items(), key=lambda each: len(each[1]))
        if len(locations) > _MOST_LOCATIONS:
            locations[_MOST_LOCATIONS - 1 :] = [
                ("", [rank for _, ranks in locations[_MOST_LOCATIONS - 1 :] for rank in ranks])
            ]
        return [
            f"{formatting.ranks(ranks)} {'were' if ranks[1:] else 'was'} stopped{where}" for where, ranks in locations
        ]

    def places_of(self, ranks: Iterable[int]) -> list[int]:
        """Return the indices of the hosts that have these ranks."""
        return sorted({bisect.bisect_right(self._first_ranks, rank) - 1 for rank in ranks})

    def hosts_of(self, ranks: Iterable[int]) -> tuple[str, ...]:
        """Return the names of the hosts that have these ranks."""
        ranks = list(ranks)
        seen = [rank for rank in ranks if rank not in self.unseen]
        names = tuple(self.hosts[place].name for place in self.places_of(seen))
        return names if len(seen) == len(ranks) else (*names, "an unknown host")
