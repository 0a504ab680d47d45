"""The slots that one rank looks after."""

import contextlib
import os
from collections.abc import Collection

from muster.checkpoint.snapshots.agent_link import AgentLink
from muster.checkpoint.snapshots.slot import Order, Slot


class Pool:
    """Slots come from the agent. Without one they are this process's own, and serve only to write saves from."""

    def __init__(self, agent: AgentLink | None, descriptors: list[int]) -> None:
        self._agent = agent
        self.slots = [Slot(descriptor) for descriptor in descriptors]

    def take(self, length: int, needed: Collection[Order | None]) -> Slot | None:
        """Return a slot of at least this length that holds no needed snapshot, or None if memory is short."""
        free = self._free(needed)
        if fitting := [slot for slot in free if slot.size >= length]:
            return min(fitting, key=lambda slot: (slot.size, slot.order or (0, 0)))
        self._release(sorted(free, key=lambda slot: slot.size)[-1:])  # The state may have outgrown it.
        return self._allocate(length)

    def reserve(self, lengths: list[int], needed: Collection[Order | None]) -> bool:
        """Make sure that there is a slot for each of these lengths, and return whether memory allows that."""
        unmatched = sorted(self.slots, key=lambda slot: slot.size)
        missing = []
        for length in sorted(lengths):
            if match := next((slot for slot in unmatched if slot.size >= length), None):
                unmatched.remove(match)
            else:
                missing.append(length)
        self._release([slot for slot in self._free(needed) if slot in unmatched])
        return all(map(self._allocate, missing))

    def release_all_but(self, needed: Collection[Order | None]) -> None:
        """Give back the memory of the slots that hold no needed snapshot."""
        self._release(self._free(needed))

    def close(self) -> None:
        """Let go of the slots in this process. The agent keeps them."""
        while self.slots:
            self.slots.pop().close()

    def _free(self, needed: Collection[Order | None]) -> list[Slot]:
        return [slot for slot in self.slots if slot.order is None or slot.order not in needed]

    def _allocate(self, length: int) -> Slot | None:
        size = length + length // 256 + (64 << 10)  # The pickled values vary a little from step to step.
        descriptor = None
        with contextlib.suppress(OSError):  # as under `ulimit -f` or `ulimit -v`
            if self._agent:
                descriptor = self._agent.allocate(size)
            else:
                descriptor = os.memfd_create("muster-save")
                os.ftruncate(descriptor, size)
            if descriptor is not None:
                self.slots.append(Slot(descriptor))
                return self.slots[-1]
        if descriptor is not None:
            self._forget(descriptor)
        return None

    def _release(self, slots: list[Slot]) -> None:
        for slot in slots:
            self.slots.remove(slot)
            self._forget(slot.descriptor)

    def _forget(self, descriptor: int) -> None:
        if self._agent:
            self._agent.release(descriptor)
        os.close(descriptor)
