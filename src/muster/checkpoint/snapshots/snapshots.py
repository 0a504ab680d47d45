"""What the ranks do together in memory: take a snapshot, and find those of earlier attempts.

A rank overwrites only a slot whose snapshot is no longer needed. The needed ones are the newest that all ranks have
whole, the newest that has been copied to other hosts, and any that is being copied or saved.
"""

import time
from typing import Any

from muster import formatting
from muster.checkpoint.group import Group, Hosts
from muster.checkpoint.parts import Checkpoint, Contents, Part
from muster.checkpoint.snapshots import slot as slots
from muster.checkpoint.snapshots.agent_link import AgentLink
from muster.checkpoint.snapshots.copies import Copies
from muster.checkpoint.snapshots.interval import Interval
from muster.checkpoint.snapshots.pool import Pool
from muster.checkpoint.snapshots.slot import Label, Order, Packed, Slot
from muster.data.distributed import notice_on_rank_zero


class Snapshots:
    """The snapshots for one directory. Every rank must call each method but `is_due`.

    `every` is the number of steps between snapshots, None to choose it, or 0 to take none.
    """

    def __init__(self, directory: str, every: int | None, agent: AgentLink | None, group: Group, hosts: Hosts) -> None:
        self._group, self._hosts, self._interval = group, hosts, Interval(every)
        self._agent = agent if all(group.gather(agent is not None)) else None
        self.is_on = self._agent is not None and every != 0
        directory = group.gather(directory)[0]  # With --sync, each host may have its own path for it.
        inherited = self._agent.open(directory, hosts.local_rank, len(hosts.own)) if self._agent else []
        self._pool = Pool(self._agent, inherited)
        self._copies: Copies | None = None
        self.being_saved: Order | None = None
        self._whole: Order | None = None
        self._on_two_hosts: Order | None = None  # from an earlier attempt
        self._has_begun = self._has_reserved = self._has_warned = False
        self._last_step, self._last_at, self._agreement_seconds = 0, time.perf_counter(), 0.0

    def is_due(self, step: int) -> bool:
        """Return whether a snapshot is to be taken after this step."""
        return self.is_on and self._interval.is_due(step)

    def find(self, newest_generation: int) -> list[Checkpoint]:
        """Return the snapshots of which every part is on some host.

        Those of a generation that the directory does not know are left out: it has been emptied, to start afresh.
        """
        own: dict[Order, dict[int, Part]] = {}
        manifests: dict[Order, dict[str, Any]] = {}
        for slot in self._pool.slots:
            if slot.label and slot.label.generation <= newest_generation:
                own.setdefault(slot.label.order, {})[slot.label.rank] = slot
                manifests[slot.label.order] = slot.header()["manifest"]
        holders: dict[Order, dict[int, set[int]]] = {}
        for rank, (held, known) in enumerate(self._group.gather(({k: list(v) for k, v in own.items()}, manifests))):
            manifests |= known
            for order, parts in held.items():
                for part in parts:
                    holders.setdefault(order, {}).setdefault(part, set()).add(self._hosts.index_of[rank])
        whole = [order for order, parts in holders.items() if len(parts) == manifests[order]["ranks"]]
        on_two_hosts = (order for order in whole if all(len(hosts) > 1 for hosts in holders[order].values()))
        self._on_two_hosts = max(on_two_hosts, default=None)
        return [
            Checkpoint(f"the snapshot of step {order[1]}", manifests[order], own.get(order, {}), is_snapshot=True)
            for order in whole
        ]

    def start_from(self, step: int, snapshot: Order | None) -> None:
        """Note the step that was loaded. If it came from a snapshot, keep that until a newer one is whole."""
        self._whole, self._last_step, self._last_at = snapshot, step, time.perf_counter()
        if snapshot is None or (self._on_two_hosts and self._on_two_hosts > snapshot):
            self._on_two_hosts = None

    def begin(self, generation: int) -> None:
        """Prepare to take the snapshots of a new generation."""
        began, self._has_begun = time.perf_counter(), True
        for slot in self._pool.slots:
            if slot.order not in self._needed():  # It could otherwise pass for one of this generation's.
                slot.erase(None)
        if self._agent:
            self._agent.begin(generation)
        if self.is_on and len(self._hosts.ranks) > 1:
            self._copies = Copies(self._hosts)
        self._last_at += time.perf_counter() - began

    def take(self, contents: Contents, header: dict[str, Any], began: float) -> Contents | None:
        """Copy this rank's part into memory, and return the copy, or None if memory is short.

        `began` is when training stopped for this. If snapshots are off, the copy serves only to write a save from.
        """
        packed = slots.pack(contents, header, self._group.rank)
        step = packed.label.step
        seconds_per_step = (began - self._last_at) / max(step - self._last_step, 1)
        before_allocating = time.perf_counter()
        if self.is_on and not self._has_reserved:
            self._reserve(packed.label.length)
        if self._copies:
            self._copies.poll()
        slot = self._pool.take(packed.label.length, self._needed())
        began += time.perf_counter() - before_allocating  # Memory is allocated once, so that says nothing of the cost.
        if slot:
            slot.fill(packed)
        if self.is_on:
            self._agree(packed, slot, time.perf_counter() - began, seconds_per_step)
        self._last_step, self._last_at = step, time.perf_counter()
        return list(slot.views.items()) if slot else None

    def release_unneeded(self) -> None:
        """Give back the memory that only a finished save was using."""
        self.being_saved = None
        if not self.is_on:
            self._pool.release_all_but(self._needed())

    def close(self, *, is_saved: bool) -> None:
        """End training. The newest snapshot stays unless it is saved, since the script may yet fail."""
        if self._copies:
            self._copies.close()
        if self._has_begun:
            self._pool.release_all_but([] if is_saved else [self._whole])
        self._pool.close()
        if self._agent:
            self._agent.finish()

    def _needed(self) -> set[Order | None]:
        copies = self._copies
        copied = (copies and copies.finished) or self._on_two_hosts
        return {self._whole, copied, copies.running if copies else None, self.being_saved}

    def _reserve(self, length: int) -> None:
        """Allocate two slots for each part that this rank keeps, and say how much memory that is."""
        self._has_reserved = True
        lengths = [int(each) for each in self._group.gather_numbers(length)[0]]
        kept = 2 * [length, *(lengths[sender] for sender in (self._copies.senders if self._copies else ()))]
        before = sum(slot.size for slot in self._pool.slots)
        has_room = self._pool.reserve(kept, self._needed())
        needs, rooms, inherited = self._group.gather_numbers(sum(kept), has_room, before)
        per_host = formatting.size(int(max(sum(needs[rank] for rank in ranks) for ranks in self._hosts.ranks)))
        if not all(rooms):
            self.is_on, self._whole, self._on_two_hosts = False, None, None
            self._pool.release_all_but([self.being_saved])
            short = formatting.ranks([rank for rank, room in enumerate(rooms) if not room])
            notice_on_rank_zero(
                f"snapshots need {per_host} of memory on each host, and too little is free for {short}. "
                "There will be only saves, so a restart repeats the steps since the last one"
            )
        elif not any(inherited):
            notice_on_rank_zero(f"snapshots take {per_host} of memory on each host")

    def _agree(self, packed: Packed, slot: Slot | None, cost: float, seconds_per_step: float) -> None:
        """Learn whether every rank has the snapshot whole, and start to copy it unless a copy is under way."""
        label, copies, began = packed.label, self._copies, time.perf_counter()
        is_copying = copies is not None and copies.running is not None
        taken, copying, costs, waits, paces, starts, lengths = self._group.gather_numbers(
            slot is not None, is_copying, cost, self._agreement_seconds, seconds_per_step, *label[-2:]
        )
        self._agreement_seconds = time.perf_counter() - began
        # The rank that came last waited least, and its wait is what the collective itself costs.
        self._interval.record(label.step, max(costs) + min(waits), min(paces))
        if not (slot and all(taken)):
            self._warn_of_a_miss(label.step)
            return
        self._whole = label.order
        if copies and not any(copying):
            labels = [
                label._replace(rank=sender, descriptions_at=int(starts[sender]), length=int(lengths[sender]))
                for sender in copies.senders
            ]
            copies.start(slot, [(each, self._slot_for_copy(each)) for each in labels])

    def _slot_for_copy(self, label: Label) -> Slot | None:
        if slot := self._pool.take(label.length, self._needed()):
            slot.erase(label.order)
        return slot

    def _warn_of_a_miss(self, step: int) -> None:
        if not self._has_warned:
            self._has_warned = True
            notice_on_rank_zero(
                f"skipped the snapshot of step {step}: no memory is free for it while an earlier one is being saved "
                "or copied. Later ones may be skipped too"
            )
