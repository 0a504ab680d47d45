"""Whether an attempt is moving, and when to take a close look at it. No I/O: pulses, stacks and the time go in.

A rank moves when its collective counters change or it reports progress. A job that has never done either moves while
it uses CPU or GPU, unless some rank waits in torch.distributed. Standing still earns a warning, and ends the attempt
only at `--hang-timeout`. Before that, it ends only when two looks in a row show that it can never go on. Time does not
count while Muster cannot see: when an agent is not heard, output is held up, or the training is in an unseen process.
"""

import math
from typing import NamedTuple

from muster import formatting
from muster.diagnosis.hangs.hang_report import HangReport
from muster.diagnosis.hangs.wait_graph import Waits
from muster.diagnosis.rank_outcomes import TRAINED_ALONE, Ranks
from muster.diagnosis.stragglers import Arrivals
from muster.job.model import Job
from muster.job.ranks import heartbeat_period
from muster.protocol import events
from muster.protocol.commands import AskStacks
from muster.protocol.events import Heartbeat, RankStatus
from muster.protocol.stacks import Stack
from muster.protocol.verdict import Cause

LOOK_PATIENCE = 2.5
SUSPICION = 1.5  # of stillness, before a look that may find a deadlock
CONFIRMATION = 2.0
DEVICE_CONFIRMATION = 30.0  # a line that waits for a GPU may only be waiting for a long kernel
LEAST_REMINDER = 300.0
_ALONE_FOR = 60.0  # a script may build its optimizer some time before it joins a process group


class _Look(NamedTuple):
    due: float
    stacks: dict[int, Stack]
    moved_at: float  # of the job, as it was when the look began


Conclusion = AskStacks | events.Stalled | events.StallEnded | events.Straggling | events.Notice | Cause


class HangDetector:
    def __init__(self, job: Job, ranks: Ranks, now: float) -> None:
        self._job, self._ranks = job, ranks
        self._warns = job.supervision.hang_detection == "full"
        self._period = heartbeat_period(job, ranks.size)
        self._vitals: dict[int, RankStatus] = {}
        self._moved = dict.fromkeys(range(ranks.size), now)  # of the ranks that have not exited
        self.moved_at = self._reviewed = now
        self.has_moved = False  # by counters or reports, and not only by using CPU
        self.may_end_deadlock = self.may_time_out = True
        self._store_starting = False
        self._arrivals = Arrivals(ranks.size, now)
        self._look: _Look | None = None
        self._suspicion = SUSPICION
        self._looked_at = now
        self._doomed: object = None  # what the last look found, if it found no way on
        self._confirmation_due = now
        self._stalled: tuple[float, set[int]] | None = None  # since when, and which ranks, if that has been said
        self._inner_stalls: dict[int, tuple[events.Stalled, float]] = {}  # by the host that coordinates each job
        self._excused: dict[int, float] = {}  # ranks that were found to wait for one that moves, and when
        self._heard_at = dict.fromkeys(range(len(ranks.hosts)), now)
        self._blind_until = now
        self._reminded_at = now
        self._alone_since: float | None = None
        self._said: set[str] = set()

    @property
    def due(self) -> float:
        tick = self._reviewed + self._period
        return min(tick, self._look.due) if self._look else tick

    @property
    def is_saving(self) -> bool:
        """Whether `should_stop` has returned true on some rank, and so the save is under way."""
        return any(vitals.told for vitals in self._vitals.values())

    @property
    def is_listening(self) -> bool:
        return any(vitals.listens for vitals in self._vitals.values())

    @property
    def has_live_ranks(self) -> bool:
        return not self._ranks.gone.issuperset(self._moved)

    def lose(self, host: int) -> None:
        self._heard_at.pop(host, None)
        for rank in self._ranks.on(host):
            self._moved.pop(rank, None)
            self._vitals.pop(rank, None)

    def add(self, host: int, event: events.Event | Heartbeat, now: float) -> list[Conclusion]:
        own = self._ranks.on(host)
        if isinstance(event, Heartbeat):
            if host == 0:
                self._store_starting = event.store_starting
            if event.is_congested or self._is_overdue(self._heard_at.get(host, now), now):
                self._blind_until, self._look = now + 2 * self._period, None  # ranks need time to show that they move
            self._heard_at[host] = now
            ours = [vitals for vitals in event.ranks if vitals.rank in own and vitals.rank in self._moved]
            return self._resumed([vitals.rank for vitals in ours if self._on_vitals(vitals, now)], now)
        if isinstance(event, events.NestedJob) and self._job.supervision.takes_over_launches:
            return self._on_inner(host, event, now)
        if isinstance(event, events.Exited) and event.rank in own and self._moved.pop(event.rank, None) is not None:
            self._vitals.pop(event.rank, None)
            self.moved_at = now
            if len(self._ranks.finished) == self._ranks.size:
                return self._resumed([event.rank], now)
        elif isinstance(event, Stack) and event.rank in own and self._look:
            self._look.stacks[event.rank] = event
            if len(self._look.stacks) >= len(self._moved) and self._look.stacks.keys() >= self._moved.keys():
                return self._conclude(now)
        return []

    def review(self, now: float) -> list[Conclusion]:
        gap, self._reviewed = now - self._reviewed, now
        unheard = [host for host, at in self._heard_at.items() if self._is_overdue(at, now)]
        is_blind = bool(unheard) or now < self._blind_until
        if is_blind or gap > 2 + 3 * self._period:  # or we were suspended, and perhaps the job with us
            self._moved = {rank: min(at + gap, now) for rank, at in self._moved.items()}
            self.moved_at = min(self.moved_at + gap, now)
        if is_blind:
            self._look = None
            return self._tell_of_silence(unheard, now)
        found: list[Conclusion] = []
        if (
            self._job.supervision.hang_detection == "off"
        ):  # it may do anything between launches, and the time limits are for those
            return found
        if not self.has_moved and (self._store_starting or self._is_at_work()):
            self._moved, self.moved_at = dict.fromkeys(self._moved, now), now
            found += self._resumed(list(self._moved), now)
        found += self._reminders(now)
        if self._look:
            return found + (self._conclude(now) if now >= self._look.due else [])
        if slow := self._arrivals.review(now):
            found.append(events.Straggling(tuple(slow.ranks), self._ranks.hosts_of(slow.ranks), slow.cost))
        still = self._still(self._hang_timeout, now) or self._newly_stalled(now)
        if still or self._is_suspect(now):
            self._look = _Look(now + LOOK_PATIENCE + 0.5, {}, self.moved_at)
            ask = AskStacks(LOOK_PATIENCE, stalled=len(still) == len(self._moved))
            found.append(ask._replace(detail="history") if still or self._doomed else ask)
        return found

    @property
    def _hang_timeout(self) -> float:
        return (self._job.hang_timeout or 0) * self.may_time_out

    def _is_overdue(self, heard_at: float, now: float) -> bool:
        return now - heard_at > 2 * self._period + 0.5

    def _tell_of_silence(self, hosts: list[int], now: float) -> list[Conclusion]:
        silence = max((now - self._heard_at[host] for host in hosts), default=0)
        if min(silence, now - self._reminded_at) < max(self._job.hang_warn, 30):
            return []
        self._reminded_at, names = now, formatting.listing([self._ranks.hosts[host].name for host in hosts])
        text = (
            f"Muster's agent on {names} has not reported for {formatting.duration(silence)}, so stalls cannot be seen"
        )
        return [events.Notice(text)]

    def _reminders(self, now: float) -> list[Conclusion]:
        if self._stalled and now - self._reminded_at > max(5 * self._job.hang_warn, LEAST_REMINDER):
            self._reminded_at, stalled_for = now, formatting.duration(now - self._stalled[0])
            return [events.Notice(f"still no progress after {stalled_for}; `muster stacks` shows where each rank is")]
        is_alone = 1 < self._ranks.size == sum(vitals.trains_alone for vitals in self._vitals.values())
        self._alone_since = (self._alone_since or now) if is_alone else None
        return self._once(f"warning: {TRAINED_ALONE}") if now - (self._alone_since or now) > _ALONE_FOR else []

    def _once(self, text: str) -> list[Conclusion]:
        is_new = text not in self._said
        self._said.add(text)
        return [events.Notice(text)] if is_new else []

    def excuse(self, now: float) -> None:
        """Count the ranks as moving until now, while another watch follows the ranks that they started."""
        self._moved, self._look = dict.fromkeys(self._moved, now), None
        self.moved_at = self._reviewed = now

    def close(self, now: float) -> list[Conclusion]:
        """End the stall that was reported, if any, because the ranks have gone."""
        return self._resumed(list(range(self._ranks.size)), now)

    def _on_vitals(self, vitals: RankStatus, now: float) -> bool:
        before = self._vitals.get(vitals.rank)
        moved = vitals.moves != (before.moves if before else 0)
        self._vitals[vitals.rank] = vitals
        self._arrivals.add(vitals, moved=moved)
        if moved:
            self._moved[vitals.rank] = self.moved_at = now
            self.has_moved = True
            self._excused.pop(vitals.rank, None)
        return moved

    def _on_inner(self, host: int, job: events.NestedJob, now: float) -> list[Conclusion]:
        """A task or a command is stalled while a job that it launched is."""
        known = self._inner_stalls.get(host)
        if job.stall and not (known and known[0] == job.stall):
            self._inner_stalls[host] = job.stall, now - job.stall.seconds
            return [job.stall]
        if known and not job.stall:
            del self._inner_stalls[host]
            return [] if self._inner_stalls else [events.StallEnded(now - known[1])]
        return []

    def _is_at_work(self) -> bool:
        vitals = self._vitals.values()
        return any(each.busy for each in vitals) and not any(each.waiting and not each.busy for each in vitals)

    def _waiting(self) -> list[int]:
        return [rank for rank, vitals in self._vitals.items() if vitals.waiting]

    def _resumed(self, ranks: list[int], now: float) -> list[Conclusion]:
        if not self._stalled or self._stalled[1].isdisjoint(ranks):
            return []
        since, self._stalled = self._stalled[0], None
        return [events.StallEnded(now - since)]

    def _still(self, limit: float | None, now: float) -> set[int]:
        """All ranks, or those that have stood still for so long while the rest of the job goes on without them."""
        if not limit:
            return set()
        if now - self.moved_at >= limit:
            return set(self._moved)
        still = {rank for rank, at in self._moved.items() if now - at >= limit + 2 * self._period}
        waiting = still.intersection(self._waiting())
        unexplained = any(now - self._excused.get(rank, -math.inf) > max(limit, 30) for rank in waiting)
        return still if unexplained and len(still) > 1 else set()

    def _newly_stalled(self, now: float) -> set[int]:
        # The jobs that a task launches give their own warnings.
        return set() if self._stalled or not self._warns else self._still(self._job.hang_warn, now)

    def _is_suspect(self, now: float) -> bool:
        waiting = self._waiting()
        if self._doomed:
            return now >= self._confirmation_due
        gone = self._ranks.gone
        if not waiting or (len(waiting) < len(self._moved) and not gone):
            return False
        since = max(self._looked_at, min(self._moved[rank] for rank in waiting) if gone else self.moved_at)
        return now - since >= self._suspicion

    def _conclude(self, now: float) -> list[Conclusion]:
        assert self._look
        look, self._look, self._looked_at = self._look, None, now
        waits = Waits(look.stacks, self._ranks.size, self._ranks.gone)
        abandoned = waits.abandoned()
        stuck = abandoned or (list(waits.of) if waits.deadlocked() and look.moved_at == self.moved_at else [])
        # Ending the job would cut short the save of a rank that is not stuck.
        if not self.may_end_deadlock or (not self.may_time_out and waits.stacks.keys() - set(stuck)):
            stuck = []
        doomed = [(rank, waits.of[rank], look.stacks[rank].frames, self._moved.get(rank)) for rank in stuck]
        if doomed != self._doomed:
            on_device = any(waits.of[rank].on_device for rank in stuck)
            self._doomed, self._confirmation_due = doomed, now + (DEVICE_CONFIRMATION if on_device else CONFIRMATION)
        elif doomed and now >= self._confirmation_due:
            telling = HangReport(waits, self._job.folder, self._ranks.hosts_of)
            if abandoned and not telling.raisers:
                return [self._ranks.left_waiting(waits, abandoned[0])]
            return [telling.mismatch()]
        if not doomed:
            self._suspicion = min(2 * self._suspicion, 60)
        timeout = self._hang_timeout
        unseen = {rank: stack.unseen for rank, stack in waits.stacks.items() if stack.unseen}
        if unseen and not waits.of and (self._still(timeout, now) or self._newly_stalled(now)):
            self.excuse(now)
            return self._once(
                f"{formatting.ranks(list(unseen))} may be training in {next(iter(unseen.values()))}, "
                "which Muster cannot "
                "see into, so that time is not counted as a stall"
            )
        if told := self._explain(self._still(timeout, now), waits, now):
            return [told.hang(f"no progress for {formatting.duration(timeout)}", "--hang-timeout")]
        if told := self._explain(still := self._newly_stalled(now), waits, now):
            self._stalled = max(self._moved[rank] for rank in still), still
            self._reminded_at = now
            blamed = tuple(told.culprits), self._ranks.hosts_of(told.culprits)
            return [events.Stalled(self._job.hang_warn, tuple(told.report()), *blamed)]
        return []

    def _explain(self, still: set[int], waits: Waits, now: float) -> HangReport | None:
        """None if these ranks only wait for one that is moving, such as one that evaluates and says so."""
        if not still:
            return None
        waits = Waits(
            {rank: stack for rank, stack in waits.stacks.items() if rank in still}, waits.size, waits.finished
        )
        telling = HangReport(waits, self._job.folder, self._ranks.hosts_of)
        if len(still) == len(self._moved) or (waits.of and still.issuperset(telling.culprits)):
            return telling
        self._excused |= dict.fromkeys(still, now)
        return None
