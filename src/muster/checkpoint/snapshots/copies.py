"""Copy each host's snapshot to the next host in the background, so that it survives the loss of either.

The copies travel over a process group of the job's own ranks. No port is opened that would serve or accept one.
"""

from concurrent.futures import Future, ThreadPoolExecutor

from muster.checkpoint.group import Group, Hosts, wait
from muster.checkpoint.snapshots.slot import Label, Order, Slot


class Copies:
    """Sends this rank's part to a rank on the next host, and receives those of ranks on the previous one."""

    def __init__(self, hosts: Hosts) -> None:
        self._group = Group()
        receiver_of = {
            rank: following[position % len(following)]
            for ranks, following in zip(hosts.ranks, [*hosts.ranks[1:], hosts.ranks[0]], strict=True)
            for position, rank in enumerate(ranks)
        }
        self._receiver = receiver_of[self._group.rank]
        self.senders = [rank for rank, receiver in receiver_of.items() if receiver == self._group.rank]
        self.finished: Order | None = None  # the newest snapshot of which every part is known to be on two hosts
        self.running: Order | None = None
        self._thread = ThreadPoolExecutor(1, "muster-snapshot")
        self._outcome: Future[bool] | None = None

    def poll(self) -> None:
        """Update `finished` and `running`. An error means that a peer has died, which training will find too."""
        if self._outcome and self._outcome.done():
            if not self._outcome.exception() and self._outcome.result():
                self.finished = self.running
            self.running = self._outcome = None

    def start(self, own: Slot, incoming: list[tuple[Label, Slot | None]]) -> None:
        """Start to copy a snapshot, on every rank. A slot of None, for lack of memory, cancels it on all of them."""
        self.running = own.order
        self._outcome = self._thread.submit(self._copy, own, incoming)

    def close(self) -> None:
        """Wait for a copy that is under way, and close the connections."""
        self._thread.shutdown()
        self.poll()
        self._group.close()

    def _copy(self, own: Slot, incoming: list[tuple[Label, Slot | None]]) -> bool:
        group, slots = self._group, [(label, slot) for label, slot in incoming if slot]
        assert own.label
        if not all(group.gather_numbers(len(slots) == len(incoming))[0]):
            return False
        transfers = [transfer for label, slot in slots for transfer in group.receive(slot.body(label), label.rank)]
        wait([*transfers, *group.send(own.body(own.label), self._receiver)])
        for label, slot in slots:
            slot.seal(label)
        group.gather_numbers(0)  # After this, any rank may overwrite the snapshot that was copied before.
        return True
