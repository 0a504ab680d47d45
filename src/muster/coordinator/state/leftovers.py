"""Where processes of an attempt may still be running. The next attempt must not start beside them."""

from typing import NamedTuple

UNKILLABLE_WAIT = 120.0  # Freeing much pinned memory, or a hung file system, can keep a killed process this long.


class Unkillable(NamedTuple):
    """Processes on one host that have survived SIGKILL, or GPU memory that has outlasted its processes."""

    text: str
    since: float


class Leftovers:
    """The hosts that are not yet known to be free of the attempt's processes."""

    def __init__(self, now: float) -> None:
        self.stopping: set[int] = set()  # These were told to stop, and have not answered.
        self.stopping_alone: set[int] = set()  # These lost their agents, and their keepers are ending the ranks.
        self.unkillable: dict[int, Unkillable] = {}
        self.held_memory: dict[int, Unkillable] = {}
        self.lost_ranks_end_by = now  # An unreachable host ends its ranks by itself, and has done so by this time.

    @property
    def all_answered(self) -> bool:
        return not self.stopping and not self.stopping_alone

    @property
    def holding_devices(self) -> dict[int, Unkillable]:
        """The hosts on which a restart must wait."""
        return self.held_memory | self.unkillable

    def on_cleared(self, host: int) -> None:
        """Note that no process of the attempt is left on the host."""
        self.stopping_alone.discard(host)
        self.stopping.discard(host)
        self.unkillable.pop(host, None)

    def on_unkillable(self, host: int, text: str, now: float) -> None:
        """Note that the host has done all that it can to stop, and that processes are left."""
        if host in self.stopping:
            self.stopping.remove(host)
            self.unkillable[host] = Unkillable(text, now)

    def forget(self, host: int) -> None:
        """Stop waiting for an answer from the host."""
        self.stopping.discard(host)
        self.held_memory.pop(host, None)
        self.unkillable.pop(host, None)

    def expect_lost_ranks_until(self, time: float) -> None:
        """Note that the ranks of an unreachable host may run until this time."""
        self.lost_ranks_end_by = max(self.lost_ranks_end_by, time)
