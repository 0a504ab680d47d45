"""The words for a look at every rank: in a warning, in a verdict, and for `muster stacks`."""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence

from muster import formatting
from muster.diagnosis import failures, tracebacks
from muster.diagnosis.hangs import collective_order, rendezvous, workers
from muster.diagnosis.hangs.wait_graph import Slot, Wait, Waits
from muster.protocol.stacks import BuildLock, Error, Stack, Worker
from muster.protocol.verdict import Cause, Kind

_MOST_LINES = 8
_MOST_FRAMES = 12
_STALE_LOCK_AFTER = 2.0  # its maker would have begun to build by then
_PLURAL = {
    "is": "are", "has": "have", "does": "do", "runs": "run", "sleeps": "sleep", "waits": "wait", "holds": "hold",
    "its": "their",
}  # fmt: skip


class HangReport:
    def __init__(self, waits: Waits, folder: str, hosts_of: Callable[[list[int]], tuple[str, ...]]) -> None:
        self._waits, self._folder, self._hosts_of = waits, folder, hosts_of
        self._clusters = waits.clusters
        self.raisers = _raisers(waits)
        host_count = len(hosts_of(list(waits.stacks))) if any(each.rendezvous for each in waits.stacks.values()) else 1
        self._disagreement = rendezvous.disagreement(waits.stacks, waits.size, host_count)
        self.culprits = list(self.raisers) or (self._disagreement.ranks if self._disagreement else waits.culprits())
        self._headline: Wait | None = None  # once it has been named, it is "it"
        self._name = functools.cache(self._find_name)
        self._members = functools.cache(lambda slot: formatting.ranks(waits.members(slot)))

    def lines(self) -> list[str]:
        """What most ranks do, and then the others, the odd ones first."""
        groups = self._grouped(self._waits.stacks.keys() | set(self.culprits), self._doing)
        waiting = (ranks for ranks in groups if ranks[0] in self._waits.of and ranks[0] not in self.raisers)
        main = max(waiting, key=len, default=None)
        self._headline = self._waits.of[main[0]] if main else None
        if main is None and len(groups) == 1:
            return [self._sentence(groups[0]), *self._remarks()]
        head = self._sentence(main, hosts=False) if main else "no rank waits in a collective"
        others = [ranks for ranks in groups if ranks is not main]
        rest = [self._sentence(ranks) for ranks in others[:_MOST_LINES]]
        if len(others) > _MOST_LINES:
            rest[-1] = f"and {len(others) - _MOST_LINES + 1} more groups of ranks: see `muster stacks`"
        return [head, *rest, *self._remarks()]

    def report(self) -> list[str]:
        """The lines for a stall that is only reported, with a hint where waiting cannot help."""
        hint = self._remedy()
        return [*self.lines(), f"hint: {hint}"] if hint else self.lines()

    def hang(self, opening: str, timeout: str) -> Cause:
        """`timeout` names the limit that has run out."""
        if self.raisers:
            return self.exception(timeout)
        if self._waits.mismatched() or self._waits.deadlocked():
            return self.mismatch()
        blamed = self._sentence(self._grouped(self.culprits, self._doing)[0]) if self.culprits else "no rank answers"
        dead = self._dead_workers()
        if self._disagreement:
            subject = f"{formatting.ranks(self.culprits)} on {formatting.listing(self._hosts_of(self.culprits), 3)}"
            blamed = f"{subject} cannot finish the rendezvous: {self._disagreement.text}"
        elif dead:
            blamed += f"; its {workers.describe(dead[0], self._folder)}"
        hint = self._remedy() or (f"if it is only slow, raise {timeout}" if self._may_go_on() else None)
        kind: Kind = "out-of-memory" if any(each.memory for each in dead) else "hang"
        text = f"{opening}: {blamed}"
        lines = [line for line in self.lines() if not (self._disagreement and line == self._disagreement.text)]
        return self._cause(Cause(kind, text, text, hint=hint, transient=True), lines)

    def mismatch(self) -> Cause:
        if self.raisers:
            return self.exception()
        lines = self.lines()
        subject = f"{formatting.ranks(self.culprits)} on {formatting.listing(self._hosts_of(self.culprits), 3)}"
        text = f"{subject} made {'collective calls' if self.culprits[1:] else 'a collective call'} that cannot match"
        hint = "every rank of a group must make the same calls, in the same order, with tensors of the same size"
        return self._cause(Cause("mismatch", text, "; ".join([text, *lines[:3]]), hint=hint), lines)

    def exception(self, timeout: str = "") -> Cause:
        """The exception that a rank is stuck handling. Nobody has printed it, so this shows its traceback."""
        error = next(iter(self.raisers.values()))
        identity = tracebacks.identity(error)
        ranks = [rank for rank, each in self.raisers.items() if tracebacks.identity(each) == identity]
        cause, hosts = failures.explain(failures.Failure(error, None), self._folder), self._hosts_of(ranks)
        stuck = f"{'are' if ranks[1:] else 'is'} stuck in clean-up at {self._place(self._waits.stacks[ranks[0]])}"
        own = [frame for frame in error.frames if tracebacks.is_own(frame)][-_MOST_FRAMES:-1]
        callers = [line for frame in own for line in failures.frame_lines(frame, self._folder)]
        hint = (
            "clean-up that waits for other ranks, or for a thread, hides the error: skip it when an exception is raised"
        )
        handling = self._waits.stacks[ranks[0]].handling
        if timeout and handling and handling.is_caught and ranks[0] not in self._waits.of:
            hint = f"if that `except` block recovers from the error and is only slow, raise {timeout}"
        return cause._replace(
            headline=f"{formatting.ranks(ranks)} on {formatting.listing(hosts, 3)} {cause.headline}, and {stuck}",
            ranks=tuple(ranks),
            hosts=hosts,
            hint=cause.hint or hint,
            evidence=(*callers, *cause.evidence, *self.lines()),
        )

    def _dead_workers(self) -> list[Worker]:
        stacks = (self._waits.stacks[rank] for rank in self.culprits[:1] if rank in self._waits.stacks)
        return [each for stack in stacks for each in workers.of_interest(stack) if workers.has_died(each)]

    def _stale_lock(self) -> BuildLock | None:
        """Return the lock that ranks wait for, unless one of them is building."""
        stacks = self._waits.stacks.values()
        in_extension = (each for each in stacks if any("/cpp_extension.py" in frame.file for frame in each.frames))
        if any(not each.lock for each in in_extension) or any(each.silent for each in stacks):
            return None
        return next((each.lock for each in stacks if each.lock and each.lock.age > _STALE_LOCK_AFTER), None)

    def _remedy(self) -> str | None:
        if self._disagreement:
            return self._disagreement.hint
        if lock := self._stale_lock():
            return f"a killed build has probably left that lock: unless another job is building, delete {lock.path}"
        return None

    def _may_go_on(self) -> bool:
        """Return whether more time could help: some culprit is still at work, or waits for something outside."""
        stacks = [self._waits.stacks[rank] for rank in self.culprits if rank in self._waits.stacks]
        is_alive = (each.state not in ("T", "t") and each.stage != "exited" for each in stacks)
        has_stopped_worker = any(each.state == "T" for stack in stacks for each in stack.workers)
        wait_for_each_other = len(self._waits.distinct) > 1 and all(each.rank in self._waits.of for each in stacks)
        return any(is_alive) and not (self._dead_workers() or has_stopped_worker or wait_for_each_other or self._drift)

    @functools.cached_property
    def _drift(self) -> list[str]:
        return collective_order.explain(self._waits.stacks, self._folder)

    def stacks(self) -> list[str]:
        """A block for each group of ranks with the same stack."""
        stacks = self._waits.stacks
        groups = self._grouped(stacks, lambda rank: (self._doing(rank), [frame[:3] for frame in stacks[rank].frames]))
        return ["\n  ".join([self._sentence(ranks), *self._frames(ranks)]) for ranks in groups] + self._remarks()

    def _cause(self, cause: Cause, lines: list[str]) -> Cause:
        stack = self._waits.stacks.get(self.culprits[0]) if self.culprits else None
        frame = stack and tracebacks.own_frame(stack.frames)
        return cause._replace(
            ranks=tuple(self.culprits),
            hosts=self._hosts_of(self.culprits),
            where=failures.place(frame, self._folder) if frame else None,
            evidence=tuple(lines),
        )

    def _grouped(self, ranks: Iterable[int], key: Callable[[int], object]) -> list[list[int]]:
        groups, blamed = collections.defaultdict(list), set(self.culprits)
        for rank in sorted(ranks):
            groups[rank in blamed, repr(key(rank))].append(rank)
        return sorted(groups.values(), key=lambda each: (each[0] not in blamed, len(each), each[0]))

    def _sentence(self, ranks: list[int], *, hosts: bool = True) -> str:
        where = f" on {formatting.listing(self._hosts_of(ranks), 3)}" * hosts
        doing, stack = self._doing(ranks[0]), self._waits.stacks.get(ranks[0])
        if stack and stack.age is not None:
            doing = doing.replace(
                "last known position", f"last known position, {formatting.duration(stack.age)} ago", 1
            )
        parts = doing.split("*")  # the words between stars agree with the subject
        parts[1::2] = [_PLURAL.get(word, word) if len(ranks) > 1 else word for word in parts[1::2]]
        return f"{formatting.ranks(ranks)}{where} {''.join(parts)}"

    def _doing(self, rank: int) -> str:
        waits, stack = self._waits, self._waits.stacks.get(rank)
        if stack is None or stack.stage == "exited":
            return "*has* exited" if stack or rank in waits.finished else "*has* not been heard from"
        if error := self.raisers.get(rank):
            origin = tracebacks.own_frame(error.frames)
            raised = f"raised {formatting.shorten(tracebacks.summary(error), 200)}"
            raised += f" at {failures.place(origin, self._folder)}" if origin else ""
            call = f", in {waits.of[rank].name}" if rank in waits.of else ""
            return f"{raised.replace('*', '?')}, and *is* stuck in clean-up at {self._place(stack)}{call}"
        if wait := waits.of.get(rank):
            verb = "timed out" if stack.gave_up else "*waits*"
            return f"{verb} in {self._name(wait)} ({self._place(stack, function=False)})"
        if (missed := self._missed.get(rank)) is None:
            return self._activity(stack)
        what = "it" if missed == self._headline else self._name(missed)
        return f"never entered {what}, and {self._activity(stack)}"

    @functools.cached_property
    def _missed(self) -> dict[int, Wait]:
        """Of the collectives that a rank is known not to have entered, the one in which most ranks wait."""
        waits = self._waits
        return {rank: wait for wait in reversed(waits.distinct) for rank, known in waits.absent(wait).items() if known}

    def _find_name(self, wait: Wait) -> str:
        if (slot := wait.slot) is None:
            return wait.name
        name = f"{wait.name} #{slot.number}"
        if wait.size and self._variants[slot, wait.name] > 1:
            name += f" of {wait.size}"
        if slot.ranks:
            name += f" in the group of {self._members(slot)}"
        if self._namesakes[slot.ranks, slot.number, wait.name] > 1:
            name += f" (group {formatting.shorten(slot.group, 12)})"
        return name.replace("*", "?")

    @functools.cached_property
    def _variants(self) -> collections.Counter[tuple[Slot, str]]:
        """With how many sizes each collective was called."""
        slots = (wait.slot for wait in self._waits.distinct if wait.slot)
        return collections.Counter((slot, name) for slot in slots for name, _ in self._waits.sides(slot))

    @functools.cached_property
    def _namesakes(self) -> collections.Counter[tuple[Sequence[int], int, str]]:
        """Collectives would read the same in groups that have the same ranks."""
        return collections.Counter((slot.ranks, slot.number, name) for slot, name in self._variants)

    def _activity(self, stack: Stack) -> str:
        place = self._place(stack)
        known = f"; last known position: {place}" if place else ""
        if stack.stage == "starting":
            return "*has* not started: libraries are still being imported"
        if stack.state in ("T", "t"):
            return f"*is* stopped (state {stack.state}){known}"
        if stack.stage == "exiting":
            return f"*has* finished the script, but not exited (state {stack.state})"
        if stack.silent and (stack.age is not None or not place):
            return f"*does* not answer, as when native code holds the GIL (state {stack.state}){known}"
        runs = stack.state == "R" if stack.silent else stack.busy
        verb = "*is* blocked in the kernel (state D)" if stack.state == "D" else "*runs*" if runs else "*sleeps*"
        if stack.lock:
            return f"*waits* for the build lock of a torch extension in {place}{self._inside(stack)}"
        if stack.silent:
            return f"*holds* the GIL (state {stack.state}) and {verb} in {place}{self._inside(stack)}"
        if verb == "*sleeps*" and _awaits_a_worker(stack):
            return f"*waits* for a DataLoader worker in {place}"
        return f"{verb} in {place}{self._inside(stack)}" if place else f"{verb}, with no Python stack to show"

    def _inside(self, stack: Stack) -> str:
        """Return the innermost frame, if that is a library's."""
        inner = stack.frames[-1]
        if inner == tracebacks.own_frame(stack.frames):
            return ""
        return f", inside {failures.place(inner, self._folder)} in {inner.function}".replace("*", "?")

    def _place(self, stack: Stack, *, function: bool = True) -> str:
        if (frame := tracebacks.own_frame(stack.frames)) is None:
            return ""
        return (failures.place(frame, self._folder) + f" in {frame.function}" * function).replace("*", "?")

    def _remarks(self) -> list[str]:
        if self.raisers:
            return []
        lines = [self._disagreement.text] if self._disagreement else []
        if lock := self._stale_lock():
            lines.append(f"the lock {lock.path} is {formatting.age(lock.age)} old, and no rank of this job is building")
        for rank in self.culprits[:2]:
            found = workers.of_interest(self._waits.stacks.get(rank, Stack(rank, ())))
            lines += [f"rank {rank}'s {workers.describe(each, self._folder)}" for each in found]
        return [*lines, *self._why_they_cannot_match(), *self._drift]

    def _why_they_cannot_match(self) -> list[str]:
        waits = self._waits
        for slot in (wait.slot for wait in waits.distinct if wait.slot):
            if len(sides := waits.sides(slot)) > 1:
                told = [
                    f"{formatting.ranks(ranks)} called {name}{f' of {size}' * bool(size)}"
                    for (name, size), ranks in sorted(sides.items(), key=lambda side: len(side[1]))[:4]
                ]
                return [f"collective #{slot.number} cannot match: {'; '.join(told)}"]
        if waits.deadlocked():
            return [
                "each waits for another that is in a different group's collective: they call them in a different order"
            ]
        return []

    def _frames(self, ranks: list[int]) -> list[str]:
        stack = self._waits.stacks[ranks[0]]
        frames = stack.frames
        lines = [line for frame in frames[-_MOST_FRAMES:] for line in failures.frame_lines(frame, self._folder)]
        if len(frames) > _MOST_FRAMES:
            outer = [frame for frame in frames[:-_MOST_FRAMES] if tracebacks.is_own(frame)][-_MOST_FRAMES:]
            lines[:0] = [*(line for frame in outer for line in failures.frame_lines(frame, self._folder)), "..."]
        for worker in workers.of_interest(stack):
            if frames := workers.own_frames(worker)[-_MOST_FRAMES:]:
                lines.append(f"the stack of rank {ranks[0]}'s worker {worker.pid}:")
                lines += [f"  {line}" for frame in frames for line in failures.frame_lines(frame, self._folder)]
        if stack.step is not None:
            metrics = "".join(f", {name} {_brief(value)}" for name, value in stack.metrics.items())
            then = f" (at step {stack.metrics_step})" if metrics and stack.metrics_step != stack.step else ""
            lines.insert(0, f"rank {ranks[0]} last reported step {stack.step}{metrics}{then}")
        return lines


def _raisers(waits: Waits) -> dict[int, Error]:
    """Return the ranks that are stuck while they handle an exception of their own, each with that exception.

    A script may well go on in an `except` block, as when it builds a cache that it did not find. So that counts only
    on a rank which differs from the others, and is not at work.
    """
    handling = {
        rank: stack.handling
        for rank, stack in waits.stacks.items()
        if stack.handling and not tracebacks.is_symptom(stack.handling.error)
    }
    if not handling:
        return {}
    is_on_all = (
        len(handling) == len(waits.stacks) and len({tracebacks.identity(e.error) for e in handling.values()}) == 1
    )
    # Where every rank waits in some collective, any of them may be the odd one.
    suspects = set(waits.stacks if waits.of.keys() == waits.stacks.keys() else waits.culprits())
    suspects -= {rank for rank, stack in waits.stacks.items() if stack.busy and rank not in waits.of}
    return {
        rank: each.error
        for rank, each in handling.items()
        if not each.is_caught or (rank in suspects and not (is_on_all and waits.of))
    }


def _awaits_a_worker(stack: Stack) -> bool:
    return any(
        frame.function == "_try_get_data" and frame.file.endswith("torch/utils/data/dataloader.py")
        for frame in stack.frames
    )


def _brief(number: str) -> str:
    try:
        return f"{float(number):.4g}"
    except ValueError:
        return number
