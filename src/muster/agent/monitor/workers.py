"""The processes that a rank has started: which have died, and which cannot be seen into."""

import os
import time
from collections.abc import Callable, Collection

from muster.protocol.stacks import Error, OomKill, Worker
from muster.rank import ipc
from muster.system import procfs

_MOST_DEATHS = 4
_OUTLIVED_AFTER = 2.0  # a rank that makes progress this long after a worker's death has got over it


class Workers:
    def __init__(self, recent_kill: Callable[[], OomKill | None]) -> None:
        self._recent_kill = recent_kill
        self._deaths: dict[int, tuple[Worker, float]] = {}

    def on_death(self, pid: int, name: str, *, status: int | None = None, error: Error | None = None) -> None:
        """A worker reports its own exception, and its parent later reports its status."""
        memory = self._recent_kill() if status == -9 else None
        known, at = self._deaths.get(pid, (Worker(pid, name or "python", memory=memory), time.monotonic()))
        self._deaths[pid] = known._replace(status=known.status or status, error=known.error or error), at
        for oldest in list(self._deaths)[:-_MOST_DEATHS]:
            del self._deaths[oldest]

    def on_progress(self) -> None:
        now = time.monotonic()
        self._deaths = {pid: death for pid, death in self._deaths.items() if now - death[1] < _OUTLIVED_AFTER}

    def dead(self, rank_pid: int | None) -> tuple[Worker, ...]:
        """Return them, oldest first, with those that the rank has not reaped yet."""
        for pid in procfs.family(rank_pid, of_all_threads=True)[1:] if rank_pid else ():
            status = procfs.status(pid)
            if status and status.state == "Z" and os.WIFSIGNALED(status.wait_status):
                number = os.WTERMSIG(status.wait_status)
                if -number not in ipc.DELIBERATE_EXIT_CODES:
                    self.on_death(pid, procfs.name(pid), status=-number)
        return tuple(worker._replace(age=time.monotonic() - at) for worker, at in self._deaths.values())


def without_hook(rank_pid: int, hooked: Collection[int]) -> list[Worker]:
    """Return the live processes of a rank that cannot be asked for a stack."""
    statuses = ((pid, procfs.status(pid)) for pid in procfs.family(rank_pid, of_all_threads=True) if pid not in hooked)
    return [Worker(pid, procfs.name(pid), state=each.state) for pid, each in statuses if each and each.state != "Z"]
