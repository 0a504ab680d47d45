"""The process that reads the host's hardware for the agent. Its stdin is a socket to the agent.

It first sends a listing of the GPUs. The agent then names the GPUs to watch, and may ask for a full check at any time.
From then on the process sends a reading every second, and at once after each check.

One thread makes all calls into the driver. The main thread only listens and watches that thread, so that it can say
which call has blocked, and exit when the agent has gone.
"""

import os
import select
import socket
import threading
import time

from muster.agent.health import nvml
from muster.agent.health.kernel import Kernel
from muster.agent.health.readings import GpuReading, Reading
from muster.rank import ipc

SAMPLE_INTERVAL = 1.0
_MOST_XIDS = 200  # For each GPU. A fault can repeat its Xid thousands of times.


def main(blocked_after: float) -> None:
    """Serve the agent until it closes the socket. A call counts as blocked after `blocked_after` seconds."""
    probe, received = _Probe(socket.socket(fileno=0)), bytearray()
    threading.Thread(target=probe.read_for_ever, daemon=True).start()
    while True:
        if select.select([probe.agent], [], [], min(blocked_after / 2, SAMPLE_INTERVAL))[0]:
            if not (data := os.read(0, 1 << 16)):
                os._exit(0)  # An ordinary exit would run the driver's destructors, which may block.
            received += data
            for request in ipc.unpack(received):
                probe.take_request(request["watch"], request["check"])
        probe.report_if_blocked(blocked_after)


class _Probe:
    def __init__(self, agent: socket.socket) -> None:
        self.agent = agent
        self._kernel = Kernel(os.environ)
        self._nvml: nvml.Nvml | None = None
        self._reading = Reading()
        self._watched: list[int] = []
        self._wanted_check = 0
        self._asked = threading.Event()
        self._xids: dict[int, tuple[tuple[int, str], ...]] = {}
        self._lock = threading.RLock()  # Both threads note Xids and send readings.

    def take_request(self, watched: list[int], check: int) -> None:
        self._watched, self._wanted_check = watched, check
        self._asked.set()

    def report_if_blocked(self, limit: float) -> None:
        call = self._nvml.current_call if self._nvml else None
        waited = time.monotonic() - call[2] if call else 0
        # The fault that blocks the driver is often in the kernel log, and is then reported without waiting.
        if call and waited > SAMPLE_INTERVAL and (self._read_kernel_log() or waited > limit):
            self._send(self._reading._replace(blocked=call[0], blocked_gpu=call[1]))

    def read_for_ever(self) -> None:
        self._kernel.follow_log()
        self._reading = self._list()
        self._send(self._reading)
        self._asked.wait()
        if self._nvml:
            self._nvml.listen_for_xids(self._watched)
        while True:
            self._asked.clear()
            self._reading = self._read(self._wanted_check)
            self._send(self._reading)
            self._asked.wait(SAMPLE_INTERVAL if self._nvml else None)

    def _list(self) -> Reading:
        try:
            self._nvml = library = nvml.Nvml()
        except OSError:
            return Reading()
        if not (code := library.initialize()):
            return Reading(tuple(library.list_gpus()), driver_version=library.driver_version())
        self._nvml = None
        return self._without_nvml(code)

    def _without_nvml(self, code: int) -> Reading:
        """Tell a broken driver from a host that only has the library, as a CPU node with a GPU node's image does."""
        error = f"nvmlInit failed with {nvml.error_name(code)}"
        is_installed = self._kernel.has_nvidia_driver() or code in (nvml.VERSION_MISMATCH, nvml.GPU_IS_LOST)
        if is_installed and code not in (nvml.NO_PERMISSION, nvml.NOT_SUPPORTED):
            if count := nvml.count_with_cuda():
                return Reading((GpuReading(),) * count, driver_doubt=f"{error}, though CUDA works")
            return Reading(driver_error=error)
        if code == nvml.DRIVER_NOT_LOADED and (count := self._kernel.count_gpus_without_driver()):
            return Reading(driver_doubt=f"{error}, and the PCI bus has {count} NVIDIA GPU{'s' if count > 1 else ''}")
        return Reading()

    def _read(self, wanted_check: int) -> Reading:
        reading, library = self._reading, self._nvml
        is_check = wanted_check > reading.check
        if is_check:
            reading = reading._replace(ports=self._kernel.ports(), check=wanted_check)
        if not library:
            return reading
        gpus = list(reading.gpus)
        for index in self._watched:
            gpus[index] = library.check(index, gpus[index]) if is_check else library.sample(index, gpus[index])
        for index, xid in library.take_xids():
            self._note_xid(index, xid, "")
        self._read_kernel_log()
        return reading._replace(gpus=tuple(gpus))

    def _read_kernel_log(self) -> bool:
        """Note the Xids that the kernel has logged for this host's GPUs, and return whether there were any."""
        indexes = {gpu.pci: index for index, gpu in enumerate(self._reading.gpus)}
        with self._lock:
            logged = [(indexes[pci], xid, line) for pci, xid, line in self._kernel.take_xids() if pci in indexes]
        for each in logged:
            self._note_xid(*each)
        return bool(logged)

    def _note_xid(self, index: int, xid: int, line: str) -> None:
        """Past the limit, only a number that has not been seen yet is kept."""
        with self._lock:
            xids = self._xids.get(index, ())
            if len(xids) < _MOST_XIDS or all(seen != xid for seen, _ in xids):
                self._xids[index] = (*xids, (xid, line))

    def _send(self, reading: Reading) -> None:
        with self._lock:
            gpus = tuple(gpu._replace(xids=self._xids.get(index, ())) for index, gpu in enumerate(reading.gpus))
            try:
                self.agent.sendall(ipc.pack(reading._replace(gpus=gpus).to_plain()))
            except OSError:
                os._exit(0)
