"""Starting the probe process, and waiting for its listing of the GPUs."""

import contextlib
import ctypes
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Mapping

import muster
from muster import formatting
from muster.agent.health.kernel import Kernel
from muster.agent.health.readings import Reading
from muster.rank import ipc
from muster.system import processes

# Without persistence mode, a healthy driver can take many seconds to wake eight GPUs.
LISTING_TIMEOUT = 60.0
BLOCKED_AFTER = 10.0

_LIBRARY = "libnvidia-ml.so.1"
_ENTRY = (
    "import sys; sys.path.insert(0, sys.argv[1]); from muster.system.processes import set_name; "
    "set_name('muster-health'); from muster.agent.health.probe import main; main(float(sys.argv[2]))"
)


class ProbeProcess:
    """A running probe. It has the ranks' environment variables, so that it finds the driver's libraries as they do."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self.socket, theirs = socket.socketpair()
        self.unread = bytearray()  # What has arrived after the listing.
        root = os.path.dirname(os.path.dirname(os.path.abspath(muster.__file__)))
        argv = [sys.executable, "-I", "-S", "-c", _ENTRY, root, str(BLOCKED_AFTER)]
        # The probe numbers all GPUs, also where it has to ask CUDA for their count.
        unmasked = {name: value for name, value in env.items() if name != "CUDA_VISIBLE_DEVICES"}
        with theirs, open(os.devnull, "wb") as null:
            self.pid = processes.spawn(argv, unmasked, {0: theirs.fileno(), 1: null.fileno(), 2: null.fileno()})
        self._started_at = time.monotonic()

    def wait_for_listing(self) -> Reading:
        """Return the first reading. If the driver does not answer in time, return a reading that says so."""
        latest = Reading()
        while select.select([self.socket], [], [], max(self._started_at + LISTING_TIMEOUT - time.monotonic(), 0))[0]:
            if not (data := self.socket.recv(1 << 16)):
                return Reading(driver_doubt="the process that asked NVML for the GPUs crashed")
            self.unread += data
            for latest in map(Reading.from_plain, ipc.unpack(self.unread)):
                if not latest.blocked:
                    return latest
        return Reading(
            driver_error=f"{latest.blocked or 'it'} gave no answer in {formatting.duration(LISTING_TIMEOUT)}"
        )

    def close(self) -> None:
        """End the process."""
        self.socket.close()
        processes.send([self.pid], signal.SIGKILL)


def start_if_useful(env: Mapping[str, str]) -> ProbeProcess | None:
    """Start a probe, unless the host has neither NVML nor InfiniBand, in which case a launch pays for nothing."""
    return ProbeProcess(env) if _has_nvml(env) or Kernel(env).has_ports() else None


def _has_nvml(env: Mapping[str, str]) -> bool:
    folders = filter(None, env.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    if any(os.path.exists(os.path.join(folder, _LIBRARY)) for folder in folders):
        return True
    with contextlib.suppress(OSError):
        return bool(ctypes.CDLL(_LIBRARY))  # Loading the library does not yet call the driver.
    return False
