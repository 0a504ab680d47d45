"""The agent's side of the probe process: the latest readings, and the reports that the coordinator gets."""

import collections
import contextlib
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

from muster import formatting
from muster.agent.connection import PacketReader
from muster.agent.health import faults
from muster.agent.health.process import ProbeProcess
from muster.agent.health.readings import GpuReading, Reading
from muster.protocol.hardware import Fault, HealthReport
from muster.rank import ipc
from muster.system import procfs
from muster.system.event_loop import Loop, Timer

CHECK_TIMEOUT = 5.0
THROTTLED_SAMPLES = 30  # A GPU is called slow once it was throttled in nine tenths of this many samples.
_STALE_AFTER = 3.5
_MEMORY_POLL = 0.25
_MEMORY_SLACK = 512 << 20  # The driver's own use of memory varies by less than this.


class HealthMonitor:
    """Watches the GPUs that the ranks can see.

    `assigned` maps the GPUs that the job is taken to use to their local ranks. Any other GPU in `visible` counts as
    used from when one of the job's processes is seen on it. `send` gets the reports that nobody asked for. A job
    that has hidden all GPUs from itself does not have `wants_gpus`, and the driver is then not its concern.
    """

    def __init__(
        self,
        loop: Loop,
        probe: ProbeProcess,
        listing: Reading,
        visible: list[int],
        assigned: Mapping[int, tuple[int, ...]],
        send: Callable[[HealthReport], object],
        *,
        wants_gpus: bool,
    ) -> None:
        self._wants_gpus = wants_gpus
        self._loop, self._probe, self._send, self._visible = loop, probe, send, visible
        self._in_use = dict(assigned)
        self._reading, self._read_at = listing, time.monotonic()
        self._baseline: Reading | None = None  # The full check from before the current attempt.
        self._first = listing  # It shows how much GPU memory was in use before the job.
        self._own_pids: set[int] = set()
        self._checks = 0
        self._waiting: list[tuple[int, Callable[[], object], Timer]] = []
        self._throttled: dict[int, collections.deque[bool]] = {}
        self._reported: set[str] = set()
        self._reader = PacketReader(loop, probe.socket, self._on_reading, bytes(probe.unread))

    @property
    def _can_read(self) -> bool:
        """Whether the probe is alive, and its driver listed the GPUs in time."""
        return not self._reader.closed and not self._first.driver_error

    def load(self, index: int) -> tuple[int | None, int]:
        """Return a GPU's utilisation in percent, or None if that is not known now, and its bytes in use."""
        gpu = self._reading.gpus[index]
        return (gpu.utilization, gpu.memory_used) if time.monotonic() - self._read_at < _STALE_AFTER else (None, 0)

    def is_any_busy(self) -> bool:
        """Return whether a GPU that the job uses has just run a kernel. One that cannot be asked counts as busy."""
        return any(self.load(index)[0] != 0 for index in self._in_use)

    def check(self, on_done: Callable[[], object]) -> None:
        """Ask for a full check. `on_done` is called when it has been made, or after `CHECK_TIMEOUT`."""
        self._checks = number = self._checks + 1
        timer = self._loop.after(CHECK_TIMEOUT if self._can_read else 0, lambda: self._finish_checks(number))
        self._waiting.append((number, on_done, timer))
        with contextlib.suppress(OSError):
            self._probe.socket.sendall(ipc.pack({"watch": self._visible, "check": number}))

    def faults(self) -> list[Fault]:
        """Return the faults in the latest reading."""
        reading = self._reading
        if reading.check < self._checks and not self._waiting and not reading.blocked and self._can_read:
            reading = reading._replace(blocked="a health check")
        if not self._wants_gpus:
            reading = Reading(ports=reading.ports)
        return faults.find_faults(reading, self._baseline, self._in_use)

    def report(self, *, ranks_have_ended: bool) -> HealthReport:
        """Return the answer to a check."""
        reading = self._reading
        devices = {
            str(local_rank): faults.describe(index, reading.gpus[index], reading.driver_version)
            for index, local_ranks in self._in_use.items()
            for local_rank in local_ranks
        }
        return HealthReport(tuple(self.faults()), devices, self._held_memory() if ranks_have_ended else "")

    def begin_attempt(self) -> None:
        """Count only what happens from now on as new."""
        self._baseline = self._reading if self._reading.check else None
        self._throttled.clear()

    def when_memory_is_free(self, on_free: Callable[[], object]) -> None:
        """Call `on_free` once the GPU memory of the ranks that have ended is free again."""
        if self._held_memory():
            self._loop.after(_MEMORY_POLL, lambda: self.check(lambda: self.when_memory_is_free(on_free)))
        else:
            on_free()

    def close(self) -> None:
        """End the probe, and drop the checks that are under way."""
        for _, _, timer in self._waiting:
            timer.cancel()
        self._reader.close()
        self._probe.close()

    def _on_reading(self, plain: Any) -> None:
        if not self._can_read or plain is None:
            self._finish_checks(self._checks)
            return
        self._reading = reading = Reading.from_plain(plain)
        if reading.blocked:
            for fault in self.faults():
                if fault.subject == faults.DRIVER:
                    self._volunteer("blocked", fault)
            return
        self._read_at = time.monotonic()
        self._note_processes(reading)
        if reading.check and not self._first.check:
            self._first = reading
        self._finish_checks(reading.check)
        self._baseline = self._baseline or (reading if reading.check else None)
        for index in self._in_use:
            self._note_throttling(index, reading.gpus[index])

    def _finish_checks(self, number: int) -> None:
        done = [each for each in self._waiting if each[0] <= number]
        self._waiting = [each for each in self._waiting if each[0] > number]
        for _, on_done, timer in done:
            timer.cancel()
            on_done()

    def _note_processes(self, reading: Reading) -> None:
        for index in self._visible:
            for pid in reading.gpus[index].processes:
                if pid in self._own_pids or _descends_from_us(pid):
                    self._own_pids.add(pid)
                    self._in_use.setdefault(index, ())

    def _note_throttling(self, index: int, gpu: GpuReading) -> None:
        samples = self._throttled.setdefault(index, collections.deque(maxlen=THROTTLED_SAMPLES))
        reason = faults.slowdown(gpu)
        samples.append(bool(reason and gpu.utilization))
        if reason and sum(samples) >= 0.9 * THROTTLED_SAMPLES:
            fastest = max(self._reading.gpus[other].clock for other in self._in_use)
            others = f", where another runs at {fastest} MHz" if fastest > gpu.clock else ""
            text = f"is slow: {reason} holds it at {gpu.clock} MHz{others}"
            identity = faults.describe(index, gpu, self._reading.driver_version)
            self._volunteer(f"slow {index}", Fault("warning", f"GPU {index}", text, self._in_use[index], (identity,)))

    def _volunteer(self, key: str, fault: Fault) -> None:
        """Report a warning that nobody asked for, once."""
        if key not in self._reported:
            self._reported.add(key)
            self._send(HealthReport((fault,), is_answer=False))

    def _held_memory(self) -> str:
        """Say which GPU still holds memory that the job's ended processes took, if one does."""
        if self._reading.blocked:
            return ""
        for index in self._in_use:
            gpu = self._reading.gpus[index]
            held = self._not_held_by_others(gpu) - self._not_held_by_others(self._first.gpus[index])
            if held > _MEMORY_SLACK and not gpu.error:
                return f"GPU {index} still holds {formatting.size(held)} of the last attempt's memory"
        return ""

    def _not_held_by_others(self, gpu: GpuReading) -> int:
        return gpu.memory_used - sum(size for pid, size in gpu.processes.items() if pid not in self._own_pids)


def _descends_from_us(pid: int) -> bool:
    """In a container, NVML gives the host's pids. Those then match nothing, and only `assigned` counts."""
    while pid > 1 and (status := procfs.status(pid)):
        if (pid := status.parent) == os.getpid():
            return True
    return False
