"""What the kernel shows of GPUs and InfiniBand ports, in /dev and /sys. Whatever cannot be read is skipped."""

import contextlib
import os
import re
from collections.abc import Mapping

from muster.agent.health.readings import PortReading

# Tests put a made-up /dev and /sys below the directory that this environment variable names.
ROOT_VARIABLE = "_MUSTER_DEVICE_ROOT"

_XID_LINE = re.compile(r"NVRM: Xid \((?:PCI:)?([0-9a-fA-F:]+)[^)]*\): (\d{1,6}),.*")
_FALLEN_LINE = re.compile(r"NVRM: GPU ([0-9a-fA-F:]+)\.0: GPU has fallen off the bus.*")
_FELL_OFF_THE_BUS = 79
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


class Kernel:
    """The files of one host."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self._root = env.get(ROOT_VARIABLE, "")
        self._log: int | None = None

    def has_nvidia_driver(self) -> bool:
        """Return whether NVIDIA's kernel module has made its device file."""
        return os.path.exists(f"{self._root}/dev/nvidiactl")

    def has_amd_driver(self) -> bool:
        """Return whether AMD's compute driver has made its device file."""
        return os.path.exists(f"{self._root}/dev/kfd")

    def has_ports(self) -> bool:
        """Return whether the host has an InfiniBand or RoCE adapter."""
        return bool(_names_in(f"{self._root}/sys/class/infiniband"))

    def count_gpus_without_driver(self) -> int:
        """Return how many NVIDIA GPUs on the PCI bus have no driver bound to them."""
        bus = f"{self._root}/sys/bus/pci/devices"
        devices = [f"{bus}/{name}" for name in _names_in(bus)]
        gpus = [
            d for d in devices if _read(f"{d}/vendor") == _NVIDIA and _read(f"{d}/class").startswith(_DISPLAY_CLASS)
        ]
        return sum(not os.path.exists(f"{gpu}/driver") for gpu in gpus)

    def ports(self) -> tuple[PortReading, ...]:
        """Read every InfiniBand and RoCE port."""
        found, adapters = [], f"{self._root}/sys/class/infiniband"
        for adapter in _names_in(adapters):
            for number in _names_in(f"{adapters}/{adapter}/ports"):
                port = f"{adapters}/{adapter}/ports/{number}"
                times_down = _read(f"{port}/counters/link_downed")
                found.append(
                    PortReading(
                        name=f"{adapter}:{number}",
                        state=_read(f"{port}/state").rpartition(" ")[2],  # The file holds, say, "4: ACTIVE".
                        is_cabled="LinkUp" in _read(f"{port}/phys_state"),
                        rate=_read(f"{port}/rate").partition(" (")[0],
                        times_down=int(times_down) if times_down.isdecimal() else 0,
                    )
                )
        return tuple(port for port in found if port.state)

    def follow_log(self) -> None:
        """Start reading the kernel log from its present end. Many hosts allow that only to root."""
        with contextlib.suppress(OSError):
            self._log = os.open(f"{self._root}/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
            os.lseek(self._log, 0, os.SEEK_END)

    def take_xids(self) -> list[tuple[str, int, str]]:
        """Return the PCI address, the number and the line of each Xid that has been logged since the last call."""
        chunks = []
        while self._log is not None:
            try:
                chunks.append(os.read(self._log, 1 << 16))
            except BrokenPipeError:  # Older records were overwritten, and reading goes on with the next one.
                continue
            except OSError:
                break
            if not chunks[-1]:
                break
        return parse_xids(b"".join(chunks).decode(errors="replace"))


def parse_xids(log: str) -> list[tuple[str, int, str]]:
    """Return the PCI address, the number and the line of each Xid in a part of the kernel log."""
    found = []
    for line in log.splitlines():
        if match := _XID_LINE.search(line):
            found.append((match[1].lower(), int(match[2]), match[0][:300]))
        elif match := _FALLEN_LINE.search(line):
            found.append((match[1].lower(), _FELL_OFF_THE_BUS, match[0][:300]))
    return found


def _names_in(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def _read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read(256).strip()
    except OSError:
        return ""
