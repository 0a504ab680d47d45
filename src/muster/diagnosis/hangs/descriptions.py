"""Says what the ranks of a stalled job and their child processes, such as DataLoader workers, are doing."""

import collections
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from muster import formatting
from muster.diagnosis import failures, tracebacks
from muster.diagnosis.hangs.wait_graph import CollectiveId, Wait, WaitGraph
from muster.protocol.stacks import Error, Frame, Stack, Worker

HostsOf = Callable[[list[int]], tuple[str, ...]]  # Returns the names of the hosts that have these ranks.

_PLURAL = {
    "is": "are", "has": "have", "does": "do", "runs": "run", "sleeps": "sleep", "waits": "wait", "holds": "hold",
}  # fmt: skip
_SINGULAR = {verb: verb for verb in _PLURAL}

_WAITS_FOR_A_CHILD = ("/subprocess.py", "/multiprocessing/", "/concurrent/futures/", "/utils/data/dataloader.py")
_WAITING_CALLS = ("os.wait", "os.system(", "os.popen(")
# A worker that has nothing to do waits for its next task in one of these.
_WORKER_LOOPS = ("_worker_loop", "worker", "_process_worker")
_MOST_WORKERS = 3


class RankDescriber:
    """Describes the ranks of one wait graph. `stuck_exceptions` holds the exceptions that ranks are stuck handling."""

    def __init__(
        self,
        waits: WaitGraph,
        folder: str,
        hosts_of: HostsOf,
        culprits: Collection[int],
        stuck_exceptions: Mapping[int, Error],
    ) -> None:
        self._waits, self._folder, self._hosts_of = waits, folder, hosts_of
        self._culprits, self._stuck_exceptions = set(culprits), stuck_exceptions
        # These are cached, because thousands of ranks may wait in the same collective.
        self._name = functools.cache(self._find_name)
        self._members = functools.cache(lambda collective: formatting.ranks(waits.members(collective)))

    def group(self, ranks: Iterable[int], also_by: Callable[[int], object] = lambda rank: None) -> list[list[int]]:
        """Group ranks that have the same description. The culprits come first, and then the smallest groups."""
        groups = collections.defaultdict(list)
        for rank in sorted(ranks):
            groups[rank in self._culprits, self._predicate(rank, _SINGULAR), also_by(rank)].append(rank)
        return sorted(groups.values(), key=lambda group: (group[0] not in self._culprits, len(group), group[0]))

    def subject(self, ranks: list[int]) -> str:
        """Name ranks with their hosts, as in "ranks 0-3 on node-a"."""
        return f"{formatting.ranks(ranks)} on {formatting.listing(self._hosts_of(ranks), 3)}"

    def sentence(self, ranks: list[int], *, with_hosts: bool = True, already_named: Wait | None = None) -> str:
        """Say what a group of ranks is doing. A collective that is `already_named` is called "it"."""
        subject = self.subject(ranks) if with_hosts else formatting.ranks(ranks)
        verbs = _PLURAL if len(ranks) > 1 else _SINGULAR
        return f"{subject} {self._predicate(ranks[0], verbs, already_named, with_age=True)}"

    def location(self, stack: Stack) -> str:
        """Return the line and function of the user's code that a rank is in, or "" if it has no stack."""
        frame = tracebacks.user_frame(stack.frames)
        return f"{tracebacks.location(frame, self._folder)} in {frame.function}" if frame else ""

    def _predicate(
        self, rank: int, verbs: dict[str, str], already_named: Wait | None = None, *, with_age: bool = False
    ) -> str:
        """Say what a rank is doing. A stack's age differs from rank to rank, so it is left out for grouping."""
        waits, stack = self._waits, self._waits.stacks.get(rank)
        if stack is None or stack.stage == "exited":
            has_exited = stack or rank in waits.finished
            return f"{verbs['has']} exited" if has_exited else f"{verbs['has']} not been heard from"
        wait = waits.waiting.get(rank)
        if error := self._stuck_exceptions.get(rank):
            raised = f"raised {formatting.shorten(tracebacks.summary(error), 200)}"
            if origin := tracebacks.user_frame(error.frames):
                raised += f" at {tracebacks.location(origin, self._folder)}"
            call = f", in {wait.name}" if wait else ""
            return f"{raised}, and {verbs['is']} stuck in clean-up at {self.location(stack)}{call}"
        if wait:
            frame = tracebacks.user_frame(stack.frames)
            where = tracebacks.location(frame, self._folder) if frame else ""
            return f"{'timed out' if stack.gave_up else verbs['waits']} in {self._name(wait)} ({where})"
        activity = self._abnormal_state(stack, verbs, with_age=with_age) or self._activity(stack, verbs)
        if (missed := self._missed.get(rank)) is None:
            return activity
        return f"never entered {'it' if missed == already_named else self._name(missed)}, and {activity}"

    def _abnormal_state(self, stack: Stack, verbs: dict[str, str], *, with_age: bool) -> str | None:
        """Describe a rank that is starting, stopped or exiting, or that gave no current stack."""
        where, last_known = self.location(stack), ""
        if where:
            age = f", {formatting.duration(stack.age)} ago" if with_age and stack.age is not None else ""
            last_known = f"; last known position{age}: {where}"
        if stack.stage == "starting":
            return f"{verbs['has']} not started: libraries are still being imported"
        if stack.state in ("T", "t"):
            return f"{verbs['is']} stopped (state {stack.state}){last_known}"
        if stack.stage == "exiting":
            return f"{verbs['has']} finished the script, but not exited (state {stack.state})"
        if stack.silent and (stack.age is not None or not where):
            return f"{verbs['does']} not answer, as when native code holds the GIL (state {stack.state}){last_known}"
        return None

    def _activity(self, stack: Stack, verbs: dict[str, str]) -> str:
        """Describe a rank that is in the script, and not in a collective."""
        where = self.location(stack)
        is_running = stack.state == "R" if stack.silent else stack.busy
        if stack.state == "D":
            verb = f"{verbs['is']} blocked in the kernel (state D)"
        else:
            verb = verbs["runs" if is_running else "sleeps"]
        if stack.lock:
            return f"{verbs['waits']} for the build lock of a torch extension in {where}{self._library_frame(stack)}"
        if stack.silent:
            return f"{verbs['holds']} the GIL (state {stack.state}) and {verb} in {where}{self._library_frame(stack)}"
        if verb == verbs["sleeps"] and _awaits_a_worker(stack):
            return f"{verbs['waits']} for a DataLoader worker in {where}"
        return f"{verb} in {where}{self._library_frame(stack)}" if where else f"{verb}, with no Python stack to show"

    def _library_frame(self, stack: Stack) -> str:
        """Name the innermost frame, if that is in a library."""
        innermost = stack.frames[-1]
        if innermost == tracebacks.user_frame(stack.frames):
            return ""
        return f", inside {tracebacks.location(innermost, self._folder)} in {innermost.function}"

    @functools.cached_property
    def _missed(self) -> dict[int, Wait]:
        """For each rank, the collective with the most waiters among those that it certainly has not entered."""
        waits = self._waits
        return {rank: wait for wait in reversed(waits.distinct) for rank, known in waits.absent(wait).items() if known}

    def _find_name(self, wait: Wait) -> str:
        """Name a collective, with only as much detail as tells it from the others in the report."""
        if (collective := wait.collective) is None:
            return wait.name
        name = f"{wait.name} #{collective.number}"
        if wait.size and self._size_counts[collective, wait.name] > 1:
            name += f" of {wait.size}"
        if collective.ranks:
            name += f" in the group of {self._members(collective)}"
        if self._group_counts[collective.ranks, collective.number, wait.name] > 1:
            name += f" (group {formatting.shorten(collective.group, 12)})"
        return name

    @functools.cached_property
    def _size_counts(self) -> collections.Counter[tuple[CollectiveId, str]]:
        """With how many different sizes each collective was called."""
        awaited = (wait.collective for wait in self._waits.distinct if wait.collective)
        return collections.Counter((each, name) for each in awaited for name, _ in self._waits.variants(each))

    @functools.cached_property
    def _group_counts(self) -> collections.Counter[tuple[Sequence[int], int, str]]:
        """How many process groups have a collective with the same ranks, number and name."""
        return collections.Counter((each.ranks, each.number, name) for each, name in self._size_counts)


def _awaits_a_worker(stack: Stack) -> bool:
    return any(
        frame.function == "_try_get_data" and frame.file.endswith("torch/utils/data/dataloader.py")
        for frame in stack.frames
    )


def has_died(worker: Worker) -> bool:
    """Return whether the worker has exited or raised."""
    return worker.status is not None or worker.error is not None


def frames_since_fork(worker: Worker) -> tuple[Frame, ...]:
    """Return a worker's stack without the frames that it inherited from its parent."""
    frames = worker.frames
    starts = [at for at, frame in enumerate(frames) if frame.function == "_bootstrap" and "process.py" in frame.file]
    return frames[starts[-1] + 1 :] if starts else frames


def notable_workers(stack: Stack) -> list[Worker]:
    """Return the rank's workers that have died or are stopped, and those that the rank may be waiting for."""
    is_waiting = any(part in frame.file for frame in stack.frames[-8:] for part in _WAITS_FOR_A_CHILD)
    is_waiting |= bool(stack.frames) and any(call in stack.frames[-1].source for call in _WAITING_CALLS)
    dead = [each for each in stack.workers if has_died(each)]
    stopped = [each for each in stack.workers if each.state in ("T", "D") and not has_died(each)]
    at_work = [each for each in stack.workers if each not in dead + stopped and not _is_idle(each)]
    in_user_code = [each for each in at_work if any(map(tracebacks.is_user_code, frames_since_fork(each)))]
    awaited = in_user_code or (at_work if is_waiting else [])
    return [*dead, *stopped, *awaited][:_MOST_WORKERS]


def describe_worker(worker: Worker, folder: str) -> str:
    """Say where a worker is, or how it died."""
    frames = worker.error.frames if worker.error else frames_since_fork(worker)
    frame = tracebacks.user_frame(frames)
    where = f"{tracebacks.location(frame, folder)} in {frame.function}" if frame else ""
    is_loader = any(each.function == "_worker_loop" for each in frames)
    name = failures.worker_name(worker, is_loader=is_loader)
    if has_died(worker):
        detail = f" at {where}: {formatting.shorten(tracebacks.summary(worker.error), 200)}" if worker.error else ""
        return f"{name} {failures.worker_ending(worker)} {formatting.duration(worker.age)} ago{detail}"
    verb = {"T": "is stopped", "D": "is blocked in the kernel", "R": "runs"}.get(worker.state, "sleeps")
    return f"{name} {verb} in {where}" if where else f"{name} {verb}"


def _is_idle(worker: Worker) -> bool:
    frames = frames_since_fork(worker)
    if frames and frames[-1].file.endswith(("/resource_tracker.py", "/forkserver.py")):
        return True
    loops = [
        at for at, frame in enumerate(frames) if frame.function in _WORKER_LOOPS and not tracebacks.is_user_code(frame)
    ]
    return bool(loops) and any(frame.file.endswith("/queues.py") for frame in frames[loops[0] + 1 : loops[0] + 2])
