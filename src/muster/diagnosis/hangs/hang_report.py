"""Turns a wait graph into a stall warning, or into the cause of a failed job.

A report starts with the collective in which most ranks wait, goes on to the ranks that are elsewhere, and ends with
remarks on why they cannot continue. The ranks to blame are, in this order: those that are stuck handling an exception,
those that call `init_process_group` wrongly, and those that the others wait for. If every rank has made its call on
a GPU, the report blames none of them.
"""

import functools

from muster import formatting
from muster.diagnosis import failures, tracebacks
from muster.diagnosis.hangs import mismatch, rendezvous
from muster.diagnosis.hangs.descriptions import (
    HostsOf,
    RankDescriber,
    describe_worker,
    has_died,
    notable_workers,
)
from muster.diagnosis.hangs.wait_graph import WaitGraph
from muster.protocol.stacks import BuildLock, Error, Stack, Worker
from muster.protocol.verdict import Cause, Kind

MOST_FRAMES = 12
_MOST_LINES = 8
_UNSEEN = "Muster cannot see which ranks wait for a collective on their GPU"
_STALE_LOCK_AFTER = 2.0  # The process that took a build lock would have started to build within this many seconds.


class HangReport:
    """Explains one set of stacks. Paths are shown relative to `folder`, the job's directory."""

    def __init__(self, waits: WaitGraph, folder: str, hosts_of: HostsOf) -> None:
        self._waits, self._folder, self._hosts_of = waits, folder, hosts_of
        self.stuck_exceptions = _stuck_exceptions(waits)
        host_count = len(hosts_of(list(waits.stacks))) if any(each.rendezvous for each in waits.stacks.values()) else 1
        self._disagreement = rendezvous.disagreement(waits.stacks, waits.size, host_count)
        if self.stuck_exceptions:
            self.culprits = list(self.stuck_exceptions)
        else:
            self.culprits = self._disagreement.ranks if self._disagreement else waits.culprits()
        self.describer = RankDescriber(waits, folder, hosts_of, self.culprits, self.stuck_exceptions)

    def lines(self) -> list[str]:
        """Say what most ranks are doing, and then what the others are, with the culprits first."""
        describer, waiting = self.describer, self._waits.waiting
        groups = describer.group(self._waits.stacks.keys() | set(self.culprits))
        in_collectives = (ranks for ranks in groups if ranks[0] in waiting and ranks[0] not in self.stuck_exceptions)
        largest = max(in_collectives, key=len, default=None)
        if largest is None and len(groups) == 1:
            return [describer.sentence(groups[0]), *self.remarks()]
        nobody = _UNSEEN if self._waits.may_wait_unseen else "no rank waits in a collective"
        head = describer.sentence(largest, with_hosts=False) if largest else nobody
        named = waiting[largest[0]] if largest else None
        others = [ranks for ranks in groups if ranks is not largest]
        rest = [describer.sentence(ranks, already_named=named) for ranks in others[:_MOST_LINES]]
        if len(others) > _MOST_LINES:
            rest[-1] = f"and {len(others) - _MOST_LINES + 1} more groups of ranks: see `muster stacks`"
        return [head, *rest, *self.remarks()]

    def warning(self) -> list[str]:
        """Return the lines of a stall warning, with a hint if waiting cannot help."""
        hint = self._remedy()
        return [*self.lines(), f"hint: {hint}"] if hint else self.lines()

    def hang(self, opening: str, timeout: str) -> Cause:
        """Return the cause of a job that timed out. `timeout` names the limit, and `opening` starts the headline."""
        if self.stuck_exceptions:
            return self.exception(timeout)
        if self._waits.mismatched() or self._waits.deadlocked() or self._is_out_of_order:
            return self.mismatch()
        describer, lines = self.describer, self.lines()
        if self._disagreement:
            blamed = f"{describer.subject(self.culprits)} cannot finish the rendezvous: {self._disagreement.text}"
            lines = [line for line in lines if line != self._disagreement.text]
        elif self._hardware_suspicion:
            blamed = self._hardware_suspicion
            lines = [line for line in lines if line != blamed]
        elif self.culprits:
            blamed = describer.sentence(describer.group(self.culprits)[0])
            if self._dead_workers:
                blamed += f"; its {describe_worker(self._dead_workers[0], self._folder)}"
        else:
            blamed = "nothing shows which rank is at fault" if self._waits.stacks else "no rank answers"
        hint = self._remedy() or (f"if it is only slow, raise {timeout}" if self._may_only_be_slow() else None)
        kind: Kind = "out-of-memory" if any(worker.memory for worker in self._dead_workers) else "hang"
        text = f"{opening}: {blamed}"
        return self._with_culprits(Cause(kind, text, text, hint=hint, transient=True), lines)

    def mismatch(self) -> Cause:
        """Return the cause of a job whose ranks are deadlocked in collectives that cannot match."""
        if self.stuck_exceptions:
            return self.exception()
        lines = self.lines()
        calls = "collective calls" if len(self.culprits) > 1 else "a collective call"
        text = f"{self.describer.subject(self.culprits)} made {calls} that cannot match"
        hint = "every rank of a group must make the same calls, in the same order, with tensors of the same size"
        return self._with_culprits(Cause("mismatch", text, "; ".join([text, *lines[:3]]), hint=hint), lines)

    def exception(self, timeout: str = "") -> Cause:
        """Return the cause when a rank is stuck handling an exception, with the traceback that Python never printed."""
        error = next(iter(self.stuck_exceptions.values()))
        identity = tracebacks.identity(error)
        ranks = [rank for rank, each in self.stuck_exceptions.items() if tracebacks.identity(each) == identity]
        stack = self._waits.stacks[ranks[0]]
        cause = failures.explain(failures.Failure(error, None), self._folder)
        stuck = f"{'are' if len(ranks) > 1 else 'is'} stuck in clean-up at {self.describer.location(stack)}"
        callers = [frame for frame in error.frames if tracebacks.is_user_code(frame)][-MOST_FRAMES:-1]
        traceback = [line for frame in callers for line in tracebacks.frame_lines(frame, self._folder)]
        hint = (
            "clean-up that waits for other ranks, or for a thread, hides the error: skip it when an exception is raised"
        )
        if timeout and stack.handling and stack.handling.is_caught and ranks[0] not in self._waits.waiting:
            hint = f"if that `except` block recovers from the error and is only slow, raise {timeout}"
        return cause._replace(
            headline=f"{self.describer.subject(ranks)} {cause.headline}, and {stuck}",
            ranks=tuple(ranks),
            hosts=self._hosts_of(ranks),
            hint=cause.hint or hint,
            evidence=(*traceback, *cause.evidence, *self.lines()),
        )

    def remarks(self) -> list[str]:
        """Say what else keeps the ranks waiting: a bad rendezvous, a stale lock, a worker or mismatched calls."""
        if self.stuck_exceptions:
            return []
        lines = [self._disagreement.text] if self._disagreement else []
        if lock := self._stale_lock:
            lines.append(f"the lock {lock.path} is {formatting.age(lock.age)} old, and no rank of this job is building")
        for rank in self.culprits[:2]:
            found = notable_workers(self._waits.stacks.get(rank, Stack(rank, ())))
            lines += [f"rank {rank}'s {describe_worker(worker, self._folder)}" for worker in found]
        lines += [self._hardware_suspicion] if self._hardware_suspicion else []
        return [*lines, *self._why_calls_cannot_match(), *self._divergence]

    @functools.cached_property
    def _dead_workers(self) -> list[Worker]:
        """The workers of the first culprit that have died."""
        stack = self._waits.stacks.get(self.culprits[0]) if self.culprits else None
        return list(filter(has_died, notable_workers(stack))) if stack else []

    @functools.cached_property
    def _stale_lock(self) -> BuildLock | None:
        """The build lock of a torch extension that ranks wait for, unless one of them may be building."""
        stacks = self._waits.stacks.values()
        in_extension = (each for each in stacks if any("/cpp_extension.py" in frame.file for frame in each.frames))
        if any(not each.lock for each in in_extension) or any(each.silent for each in stacks):
            return None
        return next((each.lock for each in stacks if each.lock and each.lock.age > _STALE_LOCK_AFTER), None)

    @functools.cached_property
    def _divergence(self) -> list[str]:
        return mismatch.describe_divergence(self._waits.stacks, self._folder)

    @functools.cached_property
    def _hardware_suspicion(self) -> str | None:
        """What to suspect if every rank has made the call that the ranks wait in on their GPUs."""
        waits = self._waits
        if not waits.all_entered or self._disagreement or self._divergence:
            return None
        first = min(waits.distinct, key=lambda wait: wait.collective.number if wait.collective else 0)
        name = f"{first.name} #{first.collective.number}" if first.collective else first.name
        if self.culprits:
            gpu = f"the GPU of {self.describer.subject(self.culprits)}"
            return f"every rank has made its call, but {gpu} has not begun it: suspect that GPU, or a long kernel"
        entered = "every send has its recv" if first.transfers else f"every rank has entered {name}"
        return f"{entered}, so suspect a GPU or the network"

    @property
    def _is_out_of_order(self) -> bool:
        """Whether the ranks called their groups in different orders, and none of them is simply missing."""
        return self._waits.crossed and all(rank in self._waits.waiting for rank in self.culprits)

    def _remedy(self) -> str | None:
        if self._disagreement:
            return self._disagreement.hint
        if lock := self._stale_lock:
            return f"a killed build has probably left that lock: unless another job is building, delete {lock.path}"
        if self._hardware_suspicion and not self.culprits:
            if any(wait.collective or wait.transfers for wait in self._waits.distinct):
                return "a long kernel looks the same; if there is none, rerun with --env NCCL_DEBUG=WARN"
            return "if NCCL cannot connect, check the firewall and NCCL_SOCKET_IFNAME; --env NCCL_DEBUG=INFO shows more"
        return None

    def _may_only_be_slow(self) -> bool:
        """Return whether more time could help: some culprit is still working, or waits for something outside."""
        waits = self._waits
        stacks = [waits.stacks[rank] for rank in self.culprits if rank in waits.stacks]
        is_any_alive = any(each.state not in ("T", "t") and each.stage != "exited" for each in stacks)
        has_stopped_worker = any(worker.state == "T" for stack in stacks for worker in stack.workers)
        wait_for_each_other = len(waits.distinct) > 1 and all(each.rank in waits.waiting for each in stacks)
        cannot_continue = self._dead_workers or has_stopped_worker or wait_for_each_other or self._divergence
        return is_any_alive and not cannot_continue

    def _with_culprits(self, cause: Cause, evidence: list[str]) -> Cause:
        stack = self._waits.stacks.get(self.culprits[0]) if self.culprits else None
        frame = stack and tracebacks.user_frame(stack.frames)
        return cause._replace(
            ranks=tuple(self.culprits),
            hosts=self._hosts_of(self.culprits),
            where=tracebacks.location(frame, self._folder) if frame else None,
            evidence=tuple(evidence),
        )

    def _why_calls_cannot_match(self) -> list[str]:
        waits = self._waits
        for collective in (wait.collective for wait in waits.distinct if wait.collective):
            if len(variants := waits.variants(collective)) > 1:
                calls = [
                    f"{formatting.ranks(ranks)} called {name}" + (f" of {size}" if size else "")
                    for (name, size), ranks in sorted(variants.items(), key=lambda variant: len(variant[1]))[:4]
                ]
                return [f"collective #{collective.number} cannot match: {'; '.join(calls)}"]
        if waits.deadlocked() or self._is_out_of_order:
            return ["the ranks wait for each other in different process groups: they call them in a different order"]
        return []


def _stuck_exceptions(waits: WaitGraph) -> dict[int, Error]:
    """Return the ranks that are stuck while they handle an exception of their own, each with that exception.

    A script may well go on in an `except` block, as when it builds a cache that it did not find. So an exception that
    was caught counts only on a rank that differs from the others and is not busy.
    """
    handling = {
        rank: stack.handling
        for rank, stack in waits.stacks.items()
        if stack.handling and not tracebacks.is_symptom(stack.handling.error)
    }
    if not handling:
        return {}
    identities = {tracebacks.identity(each.error) for each in handling.values()}
    is_same_on_all = len(handling) == len(waits.stacks) and len(identities) == 1
    # If every rank waits in some collective, any of them may be the one that differs.
    suspects = set(waits.stacks if waits.waiting.keys() == waits.stacks.keys() else waits.culprits())
    suspects -= {rank for rank, stack in waits.stacks.items() if stack.busy and rank not in waits.waiting}
    return {
        rank: each.error
        for rank, each in handling.items()
        if not each.is_caught or (rank in suspects and not (is_same_on_all and waits.waiting))
    }
