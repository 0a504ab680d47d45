"""What became of an attempt's ranks, put into the words of a cause."""

import bisect
import re
from collections.abc import Iterable

from muster import formatting
from muster.diagnosis import failures, file_races, tracebacks
from muster.diagnosis.failures import Failure
from muster.diagnosis.hangs import collective_order, rendezvous
from muster.diagnosis.hangs.hang_report import HangReport
from muster.diagnosis.hangs.wait_graph import Waits, call_of, wait_of
from muster.diagnosis.verdict import Outcome
from muster.protocol.events import Exited, NestedJob, PlannedHost, Raised
from muster.protocol.stacks import Frame, Stack
from muster.protocol.verdict import Cause

TRAINED_ALONE = (
    "several ranks built an optimizer, but none joined a process group, so each trains a model of its own. If they are "
    "meant to train one, call init_process_group. A script that waits for --local_rank gets it from `muster deepspeed`"
)
_MOST_PLACES = 3
_TOO_SMALL = "too small for what another rank sent"  # gloo then aborts, and its size is lost with the rank
_WIDTHS = {"double": 8, "long": 8, "float": 4, "int": 4, "half": 2, "bfloat16": 2, "short": 2}


def _bytes(size: str) -> int:
    found = re.fullmatch(r"(\d{1,19}) x (\w+)", size)
    return int(found[1]) * _WIDTHS.get(found[2], 1) if found else 0


class Ranks:
    def __init__(self, folder: str, hosts: tuple[PlannedHost, ...] = ()) -> None:
        self.folder, self.hosts = folder, hosts
        self.size = sum(host.ranks for host in hosts)
        self._first_ranks = [host.first_rank for host in hosts]
        self.raised: dict[int, Raised] = {}
        self.exited: dict[int, Exited] = {}
        self.failures: dict[int, Failure] = {}  # in order of arrival
        self.symptoms: set[int] = set()  # those of the failures that point at another rank
        self.finished: list[int] = []
        self.lost: set[int] = set()  # with their hosts
        self.settings: set[str] = set()  # what a hint might advise, and is so already
        self.stacks: dict[int, Stack] = {}  # as they were after the first failure
        self._latest_stacks: dict[int, Stack] = {}
        self.inner: dict[int, NestedJob] = {}  # in a task, the last job that each host coordinated
        self.unseen: set[int] = set()  # of own ranks, those that have not joined, or are on another host

    def on(self, host: int | None) -> range:
        if host is None or not 0 <= host < len(self.hosts):
            return range(0)
        first = self.hosts[host].first_rank
        return range(first, first + self.hosts[host].ranks)

    @property
    def gone(self) -> set[int]:
        """Those that will make no more collective calls."""
        return {*self.finished, *self.failures, *self.lost}

    def add_stack(self, stack: Stack) -> None:
        """Keep the earliest, unless a later one shows more. Files that were being written count from any."""
        self._latest_stacks[stack.rank] = stack
        known = self.stacks.setdefault(stack.rank, stack)
        shows_more = stack.gave_up or (stack.saving and not known.saving) or not known.frames
        best = stack if shows_more or (stack.groups and not known.groups) else known
        self.stacks[stack.rank] = best._replace(writing=tuple(dict.fromkeys([*known.writing, *stack.writing])))

    def hidden_exception(self) -> Outcome | None:
        """Return the exception behind the failures, if a rank was still handling one of its own."""
        telling = HangReport(Waits(self._last_stacks(), self.size, set(self.finished)), self.folder, self.hosts_of)
        return Outcome(telling.exception(), 1) if telling.raisers else None

    def silent(self) -> list[int]:
        return sorted(set(range(self.size)).difference(self.failures, self.finished))

    def timed_out(self) -> bool:
        """Whether the first failure was a wait that ran out."""
        first = next((failure.signature for failure in self.failures.values()), None)
        return first is not None and first.role == "timeout"

    def blame(self, culprit: int) -> Outcome:
        failure = self.failures[culprit]
        if failure.exited and (inner := failure.exited.inner) and inner.cause:
            return self._adopt(culprit, failure.exited, inner.cause, inner.exit_code or 1)
        identity = failure.identity
        alike = {rank for rank, other in self.failures.items() if other.identity == identity}
        alike |= {rank for rank, raised in self.raised.items() if tracebacks.identity(raised.error) == identity}
        cause = self._about(sorted(alike), failures.explain(failure, self.folder, self.settings))
        others = {rank: stack for rank, stack in self._last_stacks().items() if rank not in alike}
        if cause.kind == "mismatch":
            cause = self._with_each_side(cause)
            cause = cause._replace(
                evidence=(*cause.evidence, *collective_order.explain(self._last_stacks(), self.folder))
            )
        elif self.stacks.get(culprit, Stack(0, ())).rendezvous:
            if disagreement := rendezvous.disagreement(self._last_stacks(), self.size, len(self.hosts)):
                cause = cause._replace(evidence=(*cause.evidence, disagreement.text), hint=disagreement.hint)
        elif failure.error and others:
            cause = file_races.explain(cause, failure.error, others, self.folder)
        return Outcome(cause, failure.exit_code)

    def _adopt(self, rank: int, exited: Exited, cause: Cause, exit_code: int) -> Outcome:
        """The verdict of a job that a task launched is the task's."""
        host, command = self.hosts_of([rank])[0], exited.command
        where = f" by {failures.place(command, self.folder)}" if command and command.line else ""
        note = f"That job was launched{where} on {host}."
        # It knew its hosts by the addresses that the task was given.
        names = {planned.address: planned.name for planned in self.hosts}

        def named(text: str) -> str:
            return re.sub(r"\b\d+(\.\d+){3}\b", lambda found: names.get(found[0], found[0]), text)

        if cause.kind == "check":
            cause = cause._replace(summary=named(cause.summary), evidence=tuple(map(named, cause.evidence)))
        cause = cause._replace(headline=named(cause.headline), hosts=tuple(map(named, cause.hosts)))
        logs = cause.logs and (cause.logs if "(on " in cause.logs else f"{cause.logs} (on {host})")
        return Outcome(cause._replace(aftermath=" ".join(filter(None, [cause.aftermath, note])), logs=logs), exit_code)

    def early_exit(self) -> Outcome:
        rank = next(rank for rank in self.failures if rank in self.symptoms)
        error = self.failures[rank].error
        detail = [formatting.shorten(tracebacks.summary(error), 300)] if error else []
        return Outcome(self._left(self.finished, f"Rank {rank} then failed:", error.frames if error else (), detail), 1)

    def left_waiting(self, waits: Waits, rank: int) -> Cause:
        wait = waits.of[rank]
        gone = [each for each in waits.members(wait.slot) if each in waits.finished]
        return self._left(gone, f"Rank {rank} was still waiting in {wait.name}:", waits.stacks[rank].frames, [])

    def _left(self, gone: list[int], opening: str, frames: tuple[Frame, ...], detail: list[str]) -> Cause:
        frame = tracebacks.own_frame(frames)
        lines = failures.frame_lines(frame, self.folder) if frame else []
        text = "exited with code 0 while other ranks still needed " + ("it" if len(gone) == 1 else "them")
        hint = "every rank must make the same collective calls: look for an early exit, or fewer batches on one rank"
        return self._about(
            sorted(gone), Cause("early-exit", text, text, hint=hint, evidence=(opening, *lines, *detail))
        )

    def _last_stacks(self) -> dict[int, Stack]:
        """A rank that has failed is where its exception was raised, or where it crashed."""
        stacks = {}
        for rank, (error, exited, _) in self.failures.items():
            frames = error.frames if error else tracebacks.parse_crash(exited.tail if exited else "")
            stacks[rank] = Stack(rank, frames, gave_up=self.timed_out())
        stacks = self.stacks | stacks | {rank: stack for rank, stack in self.stacks.items() if stack.gave_up}
        earlier = {rank: each.earlier for rank, each in self.raised.items() if each.earlier and not each.signalled}
        return {rank: stack._replace(handling=earlier.get(rank, stack.handling)) for rank, stack in stacks.items()}

    def _with_each_side(self, cause: Cause) -> Cause:
        """The rank that notices a mismatch need not be the one that differs."""
        sides: dict[tuple[str, str, str], list[int]] = {}
        for rank, stack in sorted(self._last_stacks().items()):
            if frame := tracebacks.own_frame(stack.frames):
                call = f"in {name} " if (name := call_of(stack)) else ""
                side = call, failures.place(frame, self.folder), self._size(rank, stack)
                sides.setdefault(side, []).append(rank)
        ordered = sorted(sides.items(), key=lambda side: len(side[1]))
        lines = [
            f"{formatting.ranks(ranks).capitalize()} {'was' if len(ranks) == 1 else 'were'} {call}at {where}"
            + (f", with a tensor {'of ' * (size != _TOO_SMALL)}{size}." if size else ".")
            for (call, where, size), ranks in ordered[:6]
        ]
        sizes = {rank: size for (_, _, size), ranks in ordered for rank in ranks if size}
        if not (odd := self._of_odd_size(sizes)):
            headline = cause.headline + ", as the ranks' collectives did not match" * (_TOO_SMALL in sizes.values())
            return cause._replace(headline=headline, evidence=(*cause.evidence, *lines))
        hosts = self.hosts_of(odd)
        text = (
            f"{formatting.ranks(odd)} on {formatting.listing(hosts, 3)} gave a collective another size "
            "than the other ranks"
        )
        where = next(side[1] for side, ranks in ordered if odd[0] in ranks)
        evidence = (*lines, f"Then {cause.headline}:", *cause.evidence)
        return Cause("mismatch", text, text, tuple(odd), hosts, where, cause.hint, evidence)

    def _of_odd_size(self, sizes: dict[int, str]) -> list[int]:
        """Those outside the largest side, if one is the largest. A rank that gloo aborted is on the smallest size's."""
        known = sorted(set(sizes.values()) - {_TOO_SMALL}, key=_bytes)
        if len(known) < 2 and len(sizes) < self.size:
            return []
        sides: dict[str, list[int]] = {}
        for rank, size in sizes.items():
            sides.setdefault(known[0] if size == _TOO_SMALL and known[1:] else size, []).append(rank)
        *others, most = sorted(sides.values(), key=len)
        return sorted(rank for side in others for rank in side) if others and len(others[-1]) < len(most) else []

    def _size(self, rank: int, stack: Stack) -> str:
        if rank in self.failures:
            error, exited, _ = self.failures[rank]
            if error and error.size:
                return error.size
            return _TOO_SMALL if exited and "op.preamble.length <= op.nbytes" in exited.tail else ""
        wait = wait_of(stack)
        return wait.size if wait else ""

    def unexplained(self) -> Outcome:
        if not self.failures:
            text = "it ended before every rank had finished, and nothing shows why"
            return Outcome(Cause("unknown", text, text), 1)
        rank, failure = next(iter(self.failures.items()))
        symptom = failures.explain(failure, self.folder)
        timed_out = self.timed_out()
        waits = Waits(self._last_stacks(), self.size, set(self.finished))
        if timed_out and self.stacks and waits.of:
            cause = HangReport(waits, self.folder, self.hosts_of).hang("torch's timeout ran out", "torch's timeout")
            return Outcome(cause._replace(evidence=(*cause.evidence, f"Rank {rank}: {symptom.summary[:300]}")), 1)
        silent = self.silent()
        waiting = formatting.ranks(sorted(self.symptoms))
        text = f"{waiting} {'timed out waiting for' if timed_out else 'lost the connection to'} another rank"
        text += f"; {formatting.ranks(silent)} reported nothing" if silent else ", and no rank shows why"
        suspects = silent or sorted(self.symptoms)
        cause = symptom._replace(
            kind="hang" if timed_out else "unknown",
            headline=text,
            summary=text,
            ranks=tuple(suspects),
            hosts=self.hosts_of(suspects),
            where=None,
            evidence=(f"Rank {rank} {symptom.headline}:", *symptom.evidence),
            transient=True,
        )
        return Outcome(cause, 1)

    def _about(self, ranks: list[int], cause: Cause) -> Cause:
        hosts = self.hosts_of(ranks)
        predicate = cause.headline.replace("was killed", "were killed") if len(ranks) > 1 else cause.headline
        in_task = any(exited.command for exited in self.exited.values())  # where each host is one "rank"
        headline = f"{'' if in_task else f'{formatting.ranks(ranks)} on '}{formatting.listing(hosts, 3)} {predicate}"
        aftermath = None if in_task else self._aftermath(set(ranks))
        return cause._replace(headline=headline, ranks=tuple(ranks), hosts=hosts, aftermath=aftermath)

    def _aftermath(self, culprits: set[int]) -> str | None:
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
        return " ".join(f"{sentence[0].upper()}{sentence[1:]}." for sentence in sentences) or None

    def _where_stopped(self, stopped: list[int]) -> list[str]:
        by_place: dict[str, list[int]] = {}
        for rank in sorted(stopped):
            stack = self._latest_stacks.get(rank, Stack(rank, ()))
            frame, call = tracebacks.own_frame(stack.frames), call_of(stack)
            where = f"{f' in {call}' if call else ''} at {failures.place(frame, self.folder)}" if frame else ""
            if stack.saving and self.exited[rank].out_of_grace:
                where += ", in the middle of a save"
            by_place.setdefault(where, []).append(rank)
        places = sorted(by_place.items(), key=lambda each: len(each[1]))
        if len(places) > _MOST_PLACES:
            places[_MOST_PLACES - 1 :] = [("", [rank for _, ranks in places[_MOST_PLACES - 1 :] for rank in ranks])]
        return [f"{formatting.ranks(ranks)} {'were' if ranks[1:] else 'was'} stopped{where}" for where, ranks in places]

    def places_of(self, ranks: Iterable[int]) -> list[int]:
        return sorted({bisect.bisect_right(self._first_ranks, rank) - 1 for rank in ranks})

    def hosts_of(self, ranks: Iterable[int]) -> tuple[str, ...]:
        ranks = list(ranks)
        seen = [rank for rank in ranks if rank not in self.unseen]
        names = tuple(self.hosts[place].name for place in self.places_of(seen))
        return names if len(seen) == len(ranks) else (*names, "an unknown host")
