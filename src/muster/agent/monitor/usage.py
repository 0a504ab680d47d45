"""Sample each rank's use of CPU, memory and GPU, for `muster top` and the report."""

import time

from muster.agent.connection import Uplink
from muster.agent.host_setup import HostSetup
from muster.agent.monitor.oom import MemoryMonitor
from muster.agent.rank_process import Rank
from muster.protocol.events import HostUsage, MemoryGrowth, RankUsage
from muster.protocol.metrics import merge
from muster.system import procfs
from muster.system.event_loop import Loop

_INTERVAL = 1.0
_MAP_TIME_DIVISOR = 200  # reading page maps may take at most 1/200 of the time


class _RankMeter:
    """Measures the CPU and memory of one rank together with its child processes."""

    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self.footprint: MemoryGrowth | None = None
        self.mapped_at = 0.0
        self._shared = self._own = self._counted_twice = 0
        self._cpu, self._at = 0.0, time.monotonic()
        self._began = self._at

    def read_maps(self, pids: list[int]) -> None:
        """Measure shared and private memory.

        Most of a forked worker's pages are its parent's, so shared pages count only for the largest process.
        """
        *others, main = sorted(map(procfs.memory_map, pids), key=lambda found: found["Rss"])
        self._shared = main["Shared_Clean"] + main["Shared_Dirty"]
        self._counted_twice = sum(each["Shared_Clean"] + each["Shared_Dirty"] for each in others)
        self._own = sum(each["Pss"] - each["Pss_File"] for each in (main, *others))
        self.mapped_at = time.monotonic()

    def read(self, pids: list[int]) -> RankUsage:
        """Return the usage since the last call, and update the record of peak memory."""
        now, cpu = time.monotonic(), sum(found.cpu for pid in pids if (found := procfs.status(pid)))
        cores, self._cpu, self._at = max(cpu - self._cpu, 0) / (now - self._at), cpu, now
        sizes = [procfs.resident(pid) for pid in pids]
        memory = max(sum(sizes) - self._counted_twice, *sizes)
        shared = min(self._shared, memory)
        if not self.footprint:
            self.footprint, self._began = MemoryGrowth(memory, memory, shared, 0), now
        elif memory >= self.footprint.peak:
            self.footprint = MemoryGrowth(self.footprint.first, memory, shared, now - self._began)
        return RankUsage(self.rank.number, round(cores, 2), memory, shared, self._own)


class UsageSampler:
    """Samples every rank once a second, and sends the coordinator a `HostUsage`."""

    def __init__(
        self,
        loop: Loop,
        uplink: Uplink,
        setup: HostSetup,
        ranks: list[Rank],
        memory: MemoryMonitor,
        world_size: int,
    ) -> None:
        self._loop, self._uplink, self._setup, self._memory = loop, uplink, setup, memory
        self._meters = {rank.number: _RankMeter(rank) for rank in ranks}
        # Large jobs report less often, since one coordinator reads every report.
        self._samples, self._samples_per_report = 0, 1 + world_size // 400
        self._next_map = 0.0
        self._timer = loop.after(_INTERVAL / 2, self._sample)

    def close(self) -> None:
        self._timer.cancel()

    def footprint(self, rank: int) -> MemoryGrowth | None:
        return self._meters[rank].footprint

    def _sample(self) -> None:
        self._timer = self._loop.after(_INTERVAL, self._sample)
        trees = {meter: procfs.process_tree(pid) for meter in self._meters.values() if (pid := meter.rank.pid)}
        began = time.monotonic()
        if began >= self._next_map:
            work = time.thread_time()
            for meter in sorted(trees, key=lambda meter: meter.mapped_at):
                meter.read_maps(trees[meter])
                if time.monotonic() - began > 0.05:  # the agent has other work; the remaining ranks go first next time
                    break
            self._next_map = began + (time.thread_time() - work) * _MAP_TIME_DIVISOR
        usages = [meter.read(pids) for meter, pids in trees.items()]
        self._samples += 1
        if usages and self._samples % self._samples_per_report == 0:
            metrics = self._uplink.secrets.hide(merge(meter.rank.progress.metrics for meter in self._meters.values()))
            limit, room = self._memory.room()
            self._uplink.send(HostUsage(tuple(map(self._with_gpu, usages)), limit=limit, room=room, metrics=metrics))

    def _with_gpu(self, usage: RankUsage) -> RankUsage:
        """Add the GPU's utilisation and memory, assuming that a rank uses the GPU of its local rank."""
        load, used = self._setup.gpu_load(usage.rank - min(self._meters))
        return usage._replace(gpu=load, gpu_memory=used)
