"""Decides whether an attempt has stalled or deadlocked. Heartbeats, stacks and the time go in, and there is no I/O.

A rank makes progress when its count of collectives changes, or when it calls `muster.progress()`. Until some rank has
done either, using the CPU or a GPU counts as progress too, unless a rank is waiting in `torch.distributed`.
Compiling, autotuning, replaying CUDA graphs and the steps of an optimizer or a trainer always count.

Heartbeats are cheap, and only show that progress has stopped. The detector then asks every rank for its stack:

- After `--hang-warn` seconds, it reports a stall, and the job goes on.
- After `--hang-timeout` seconds, it ends the attempt.
- When all ranks wait, or some wait and others have ended, it checks for a deadlock much sooner. It ends the attempt
  only if two sets of stacks in a row show the same deadlock, and `may_end_unasked` allows it.

Time does not count while Muster cannot observe the ranks: when an agent's heartbeats are late, when output is backed
up, or when the training runs in a process that has no hook. Nor does it while a rank is paused in a debugger.
"""

import math
from typing import NamedTuple

from muster import formatting
from muster.diagnosis.hangs.hang_report import HangReport
from muster.diagnosis.hangs.wait_graph import WaitGraph
from muster.diagnosis.rank_outcomes import TRAINED_ALONE, RankOutcomes
from muster.diagnosis.slowdown import SlowdownDetector
from muster.diagnosis.stragglers import StragglerDetector
from muster.job.model import Job
from muster.job.ranks import heartbeat_period
from muster.protocol import events
from muster.protocol.commands import AskStacks
from muster.protocol.events import Heartbeat, RankStatus
from muster.protocol.stacks import Stack
from muster.protocol.verdict import Cause

STACKS_TIMEOUT = 2.5  # How long ranks have to send their stacks.
FIRST_DEADLOCK_CHECK = 1.5  # Seconds without progress. The wait doubles after each check that finds no deadlock.
CONFIRMATION = 2.0  # The time between the two sets of stacks that prove a deadlock.
DEVICE_CONFIRMATION = 30.0  # A rank that waits for a GPU may only be waiting for a long kernel.
LEAST_REMINDER_INTERVAL = 300.0
_TRAINS_ALONE_AFTER = 60.0  # A script may build its optimizer some time before it joins a process group.


class _StackRequest(NamedTuple):
    """A request for every rank's stack, with the answers so far."""

    due: float
    stacks: dict[int, Stack]
    moved_at: float  # The job's last progress when the request was sent.


class _Stall(NamedTuple):
    """A stall that has been reported."""

    since: float
    ranks: set[int]


Conclusion = AskStacks | events.Stalled | events.StallEnded | events.Straggling | events.Notice | Cause


def may_end_unasked(waits: WaitGraph, stuck: list[int]) -> bool:
    """Return whether the deadlock of these ranks may end the attempt before `--hang-timeout` runs out.

    How Muster reads NCCL's records follows torch's source, and has not met real NCCL. A misreading must not stop a
    healthy job, so evidence that involves a GPU gives only a warning. Every automatic ending passes through here.
    """
    return not waits.involves_device(stuck)


class HangDetector:
    """Watches the ranks of one attempt. `add` takes in events, and `review` is to be called when it is `due`."""

    def __init__(self, job: Job, ranks: RankOutcomes, now: float) -> None:
        self._job, self._ranks = job, ranks
        self._warns = job.supervision.hang_detection == "full"
        self._period = heartbeat_period(job, ranks.size)
        self._statuses: dict[int, RankStatus] = {}
        self._progress_at = dict.fromkeys(range(ranks.size), now)  # For each rank that has not exited.
        self.moved_at = self._reviewed_at = now
        self.has_moved = False  # A rank has made a collective call or reported progress, and not only used the CPU.
        self.may_end_deadlock = self.may_time_out = True
        self._store_starting = False
        self._stragglers = StragglerDetector(ranks.size, now)
        self._slowdowns = SlowdownDetector()
        self._request: _StackRequest | None = None
        self._deadlock_check_after = FIRST_DEADLOCK_CHECK
        self._checked_at = now
        self._suspected_deadlock: object = None  # The deadlock that the last stacks showed, if any.
        self._confirmation_due = now
        self._tolerated_deadlock: object = None  # The deadlock that has been confirmed, and only warned about.
        self._reported_stall: _Stall | None = None
        # Each with its start, by the nested job's host.
        self._nested_stalls: dict[int, tuple[events.Stalled, float]] = {}
        self._found_waiting_at: dict[int, float] = {}  # When each rank was found to wait for one that progresses.
        self._heard_at = dict.fromkeys(range(len(ranks.hosts)), now)
        self._unobserved_until = now
        self._reminded_at = now
        self._alone_since: float | None = None
        self._notices_given: set[str] = set()

    @property
    def due(self) -> float:
        """When `review` is next to be called."""
        tick = self._reviewed_at + self._period
        return min(tick, self._request.due) if self._request else tick

    @property
    def is_saving(self) -> bool:
        """Whether `should_stop()` has returned true on some rank, so that a checkpoint is being saved."""
        return any(status.told for status in self._statuses.values())

    @property
    def is_listening(self) -> bool:
        """Whether some rank calls `should_stop()`, or runs a trainer that saves on request."""
        return any(status.listens or status.trainer_saves for status in self._statuses.values())

    @property
    def has_live_ranks(self) -> bool:
        return not self._ranks.ended.issuperset(self._progress_at)

    @property
    def has_ended_ranks(self) -> bool:
        return bool(self._ranks.ended)

    def remove_host(self, host: int) -> None:
        """Stop watching the ranks of a host that was lost."""
        self._heard_at.pop(host, None)
        for rank in self._ranks.on(host):
            self._progress_at.pop(rank, None)
            self._statuses.pop(rank, None)

    def add(self, host: int, event: events.Event, now: float) -> list[Conclusion]:
        """Take in one event from a host, and return what follows from it."""
        own = self._ranks.on(host)
        match event:
            case Heartbeat():
                return self._on_heartbeat(host, event, now)
            case events.NestedJob() if self._job.supervision.takes_over_launches:
                return self._on_nested_job(host, event, now)
            case events.Exited(rank) if rank in own and rank in self._progress_at:
                del self._progress_at[rank]
                self._statuses.pop(rank, None)
                self.moved_at = now
                if len(self._ranks.finished) == self._ranks.size:
                    return self._end_stall([rank], now)
            case Stack(rank) if rank in own and self._request:
                stacks = self._request.stacks
                stacks[rank] = event
                if len(stacks) >= len(self._progress_at) and stacks.keys() >= self._progress_at.keys():
                    return self._conclude(now)
        return []

    def _on_heartbeat(self, host: int, heartbeat: Heartbeat, now: float) -> list[Conclusion]:
        if host == 0:
            self._store_starting = heartbeat.store_starting
        if heartbeat.is_congested or self._is_overdue(self._heard_at.get(host, now), now):
            self._unobserved_until = now + 2 * self._period  # Ranks need this long to show that they make progress.
            self._request = None
        self._heard_at[host] = now
        own = self._ranks.on(host)
        live = [status for status in heartbeat.ranks if status.rank in own and status.rank in self._progress_at]
        found = self._end_stall([status.rank for status in live if self._on_status(status, now)], now)
        for status in live:
            found += self._slowdowns.add(status, now)
        return found

    def review(self, now: float) -> list[Conclusion]:
        """Check the timers, and return the requests for stacks, notices and conclusions that are due."""
        gap, self._reviewed_at = now - self._reviewed_at, now
        overdue = [host for host, at in self._heard_at.items() if self._is_overdue(at, now)]
        is_unobserved = bool(overdue) or now < self._unobserved_until
        # A long gap means that this process was suspended, and perhaps the job with it.
        if is_unobserved or gap > 2 + 3 * self._period:
            self._progress_at = {rank: min(at + gap, now) for rank, at in self._progress_at.items()}
            self.moved_at = min(self.moved_at + gap, now)
        if is_unobserved:
            self._request = None
            return self._report_silent_agents(overdue, now)
        found: list[Conclusion] = []
        # A command may do anything between its launches, and the time limits apply to the launches.
        if self._job.supervision.hang_detection == "off":
            return found
        if not self.has_moved and (self._store_starting or self._is_at_work()):
            self._progress_at, self.moved_at = dict.fromkeys(self._progress_at, now), now
            found += self._end_stall(list(self._progress_at), now)
        found += self._reminders(now)
        if self._request:
            return found + (self._conclude(now) if now >= self._request.due else [])
        if slow := self._stragglers.review(now):
            found.append(events.Straggling(tuple(slow.ranks), self._ranks.hosts_of(slow.ranks), slow.cost))
        stalled = self._stalled_ranks(self._hang_timeout, now) or self._newly_stalled(now)
        if stalled or self._should_check_for_deadlock(now):
            self._request = _StackRequest(now + STACKS_TIMEOUT + 0.5, {}, self.moved_at)
            ask = AskStacks(STACKS_TIMEOUT, stalled=len(stalled) == len(self._progress_at))
            found.append(ask._replace(detail="history") if stalled or self._suspected_deadlock else ask)
        return found

    @property
    def _hang_timeout(self) -> float:
        """The limit that ends the attempt, or 0 if there is none now."""
        return (self._job.hang_timeout or 0) if self.may_time_out else 0

    def _is_overdue(self, heard_at: float, now: float) -> bool:
        return now - heard_at > 2 * self._period + 0.5

    def _report_silent_agents(self, hosts: list[int], now: float) -> list[Conclusion]:
        silence = max((now - self._heard_at[host] for host in hosts), default=0)
        if min(silence, now - self._reminded_at) < max(self._job.hang_warn, 30):
            return []
        self._reminded_at, names = now, formatting.listing([self._ranks.hosts[host].name for host in hosts])
        text = (
            f"Muster's agent on {names} has not reported for {formatting.duration(silence)}, so stalls cannot be seen"
        )
        return [events.Notice(text)]

    def _reminders(self, now: float) -> list[Conclusion]:
        if self._reported_stall and now - self._reminded_at > max(5 * self._job.hang_warn, LEAST_REMINDER_INTERVAL):
            self._reminded_at, stalled_for = now, formatting.duration(now - self._reported_stall.since)
            return [events.Notice(f"still no progress after {stalled_for}; `muster stacks` shows where each rank is")]
        is_alone = 1 < self._ranks.size == sum(status.trains_alone for status in self._statuses.values())
        # DeepSpeed's optimizers compile for minutes when they are built, which may be before the process group is.
        is_compiling = any("compiling" in status.activities for status in self._statuses.values())
        self._alone_since = (self._alone_since or now) if is_alone and not is_compiling else None
        return (
            self._notice_once(f"warning: {TRAINED_ALONE}")
            if now - (self._alone_since or now) > _TRAINS_ALONE_AFTER
            else []
        )

    def _notice_once(self, text: str) -> list[Conclusion]:
        is_new = text not in self._notices_given
        self._notices_given.add(text)
        return [events.Notice(text)] if is_new else []

    def reset_timers(self, now: float) -> None:
        """Count every rank as having made progress just now, as while another detector watches their own ranks."""
        self._progress_at, self._request = dict.fromkeys(self._progress_at, now), None
        self.moved_at = self._reviewed_at = now

    def on_pause(self, now: float) -> None:
        """Start all measurements again, because time at a debugger's prompt is neither a stall nor a slow step."""
        self.reset_timers(now)
        self._suspected_deadlock = None
        self._stragglers, self._slowdowns = StragglerDetector(self._ranks.size, now), SlowdownDetector()

    def close(self, now: float) -> list[Conclusion]:
        """End the stall that was reported, if any, because the ranks have exited."""
        return self._end_stall(list(range(self._ranks.size)), now)

    def _on_status(self, status: RankStatus, now: float) -> bool:
        """Record a rank's status, and return whether the rank has made progress."""
        before = self._statuses.get(status.rank)
        moved = status.moves != (before.moves if before else 0)
        self._statuses[status.rank] = status
        self._stragglers.add(status, moved=moved)
        if moved or status.working:
            self._progress_at[status.rank] = self.moved_at = now
            self.has_moved |= moved
            self._found_waiting_at.pop(status.rank, None)
            self._ranks.stalled_stacks.pop(status.rank, None)
        return moved or status.working

    def _on_nested_job(self, host: int, job: events.NestedJob, now: float) -> list[Conclusion]:
        """Report a task or a command as stalled for as long as a job that it launched is."""
        known = self._nested_stalls.get(host)
        if job.stall and not (known and known[0] == job.stall):
            self._nested_stalls[host] = job.stall, now - job.stall.seconds
            return [job.stall]
        if known and not job.stall:
            del self._nested_stalls[host]
            return [] if self._nested_stalls else [events.StallEnded(now - known[1])]
        return []

    def _is_at_work(self) -> bool:
        statuses = self._statuses.values()
        return any(each.busy for each in statuses) and not any(each.waiting and not each.busy for each in statuses)

    def _waiting(self) -> list[int]:
        return [rank for rank, status in self._statuses.items() if status.waiting]

    def _end_stall(self, ranks: list[int], now: float) -> list[Conclusion]:
        """Report the end of the stall if one of `ranks`, which have made progress, was part of it."""
        if not self._reported_stall or self._reported_stall.ranks.isdisjoint(ranks):
            return []
        since, self._reported_stall = self._reported_stall.since, None
        return [events.StallEnded(now - since)]

    def _stalled_ranks(self, limit: float | None, now: float) -> set[int]:
        """Return the ranks that have made no progress for `limit` seconds.

        If the rest of the job goes on, they count only if there are several, and one waits for no known reason.
        """
        if not limit:
            return set()
        if now - self.moved_at >= limit:
            return set(self._progress_at)
        stalled = {rank for rank, at in self._progress_at.items() if now - at >= limit + 2 * self._period}
        waiting = stalled.intersection(self._waiting())
        unexplained = any(now - self._found_waiting_at.get(rank, -math.inf) > max(limit, 30) for rank in waiting)
        return stalled if unexplained and len(stalled) > 1 else set()

    def _newly_stalled(self, now: float) -> set[int]:
        # The jobs that a task launches give their own warnings.
        return set() if self._reported_stall or not self._warns else self._stalled_ranks(self._job.hang_warn, now)

    def _should_check_for_deadlock(self, now: float) -> bool:
        waiting = self._waiting()
        if self._suspected_deadlock:
            return now >= self._confirmation_due
        ended = self._ranks.ended
        if not waiting or (len(waiting) < len(self._progress_at) and not ended):
            return False
        since = max(self._checked_at, min(self._progress_at[rank] for rank in waiting) if ended else self.moved_at)
        return now - since >= self._deadlock_check_after

    def _conclude(self, now: float) -> list[Conclusion]:
        """Decide what the stacks that have arrived show: a deadlock, a timeout, a stall or nothing."""
        assert self._request
        request, self._request, self._checked_at = self._request, None, now
        waits = WaitGraph(request.stacks, self._ranks.size, self._ranks.ended)
        # NCCL's watchdog aborts a rank with no warning, and its records are lost with it.
        self._ranks.stalled_stacks |= waits.stacks
        found = self._confirmed_deadlock(waits, request, now)
        if not any(isinstance(each, Cause) for each in found):
            found += self._judge_stall(waits, now)
        unread = next((stack.unread for stack in waits.stacks.values() if stack.unread), "")
        if unread and any(isinstance(each, Cause | events.Stalled) for each in found):
            text = f"torch's flight recorder cannot be used, so stalls are explained from stacks alone: {unread}"
            return self._notice_once(text) + found
        return found

    def _judge_stall(self, waits: WaitGraph, now: float) -> list[Conclusion]:
        """Return the timeout or the new stall that the stacks explain, if there is one."""
        timeout = self._hang_timeout
        timed_out = self._stalled_ranks(timeout, now)
        unseen = {rank: stack.unseen for rank, stack in waits.stacks.items() if stack.unseen}
        if unseen and not waits.waiting and (timed_out or self._newly_stalled(now)):
            self.reset_timers(now)
            return self._notice_once(
                f"{formatting.ranks(list(unseen))} may be training in {next(iter(unseen.values()))}, "
                "which Muster cannot see into, so that time is not counted as a stall"
            )
        if report := self._explain(timed_out, waits, now):
            if self._tolerated_deadlock and waits.abandoned():
                return [self._deadlock_cause(waits)]
            return [report.hang(f"no progress for {formatting.duration(timeout)}", "--hang-timeout")]
        if report := self._explain(stalled := self._newly_stalled(now), waits, now):
            self._reported_stall = _Stall(max(self._progress_at[rank] for rank in stalled), stalled)
            self._reminded_at = now
            hosts = self._ranks.hosts_of(report.culprits)
            return [events.Stalled(self._job.hang_warn, tuple(report.warning()), tuple(report.culprits), hosts)]
        return []

    def _confirmed_deadlock(self, waits: WaitGraph, request: _StackRequest, now: float) -> list[Conclusion]:
        """Return the cause, or a warning, if these stacks show the same deadlock as the last ones.

        Otherwise plan the next check.
        """
        abandoned = waits.abandoned()
        stuck = abandoned or (list(waits.waiting) if waits.deadlocked() and request.moved_at == self.moved_at else [])
        # Ending the job would cut short the checkpoint of a rank that is not stuck.
        if not self.may_end_deadlock or (not self.may_time_out and waits.stacks.keys() - set(stuck)):
            stuck = []
        deadlock = [
            (rank, waits.waiting[rank], waits.stacks[rank].frames, self._progress_at.get(rank)) for rank in stuck
        ]
        if deadlock and deadlock == self._tolerated_deadlock:
            deadlock = []
        if deadlock != self._suspected_deadlock:
            self._suspected_deadlock = deadlock
            self._confirmation_due = now + (DEVICE_CONFIRMATION if waits.involves_device(stuck) else CONFIRMATION)
        elif deadlock and now >= self._confirmation_due:
            if may_end_unasked(waits, stuck):
                return [self._deadlock_cause(waits)]
            self._tolerated_deadlock, self._suspected_deadlock = deadlock, None
            return self._warn_of_deadlock(self._deadlock_cause(waits))
        if not deadlock:
            self._deadlock_check_after = min(2 * self._deadlock_check_after, 60)
        return []

    def _deadlock_cause(self, waits: WaitGraph) -> Cause:
        report, abandoned = HangReport(waits, self._job.folder, self._ranks.hosts_of), waits.abandoned()
        if abandoned and not report.stuck_exceptions:
            return self._ranks.left_waiting(waits, abandoned[0])
        return report.mismatch()

    def _warn_of_deadlock(self, cause: Cause) -> list[Conclusion]:
        if not (self._warns and self._job.hang_warn):
            return []
        ending = "torch's timeout, or pass --hang-timeout SECONDS to end it sooner"
        if self._job.hang_timeout:
            ending = f"--hang-timeout, after {formatting.duration(self._job.hang_timeout)} without progress"
        return self._notice_once(
            f"warning: the job looks deadlocked: {cause.headline}. "
            f"On GPUs Muster does not end a job for that: it is left to {ending}"
        )

    def _explain(self, stalled: set[int], waits: WaitGraph, now: float) -> HangReport | None:
        """Return the report on the stalled ranks, or None if they only wait for a rank that is making progress.

        An example is a rank that runs an evaluation alone, and calls `muster.progress()` meanwhile.
        """
        if not stalled:
            return None
        waits = WaitGraph(
            {rank: stack for rank, stack in waits.stacks.items() if rank in stalled}, waits.size, waits.finished
        )
        report = HangReport(waits, self._job.folder, self._ranks.hosts_of)
        if len(stalled) == len(self._progress_at) or (waits.waiting and stalled.issuperset(report.culprits)):
            return report
        self._found_waiting_at |= dict.fromkeys(stalled, now)
        return None
