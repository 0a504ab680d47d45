"""What a hint might advise, and is so already. `diagnosis/known_errors.py` then gives another hint."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

MEGATRON_HELPERS, UNLIMITED_LOCKED_MEMORY, ROOM_IN_SHM = "MUSTER_MEGATRON_HELPERS", "ulimit -l unlimited", "/dev/shm"
_VARIABLES = ("CUDA_LAUNCH_BLOCKING", "NCCL_DEBUG", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", MEGATRON_HELPERS)
_ROOM = 4 << 30


def settings_in_effect(env: Mapping[str, str]) -> list[str]:
    import resource

    found = [name for name in _VARIABLES if env.get(name, "").upper() not in ("", "0", "VERSION")]
    if resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] == resource.RLIM_INFINITY:
        found.append(UNLIMITED_LOCKED_MEMORY)
    if os.path.isdir("/dev/shm") and (room := os.statvfs("/dev/shm")).f_bavail * room.f_frsize > _ROOM:
        found.append(ROOM_IN_SHM)
    return found
