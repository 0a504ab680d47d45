"""Detect the settings that error hints recommend, so that a hint never advises what is already in effect.

Where a setting is in effect, the diagnosis gives the known error's alternative hint.
"""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

MEGATRON_HELPERS, UNLIMITED_LOCKED_MEMORY, ENOUGH_SHM = "MUSTER_MEGATRON_HELPERS", "ulimit -l unlimited", "/dev/shm"
_ADVISED_ENV_VARS = ("CUDA_LAUNCH_BLOCKING", "NCCL_DEBUG", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", MEGATRON_HELPERS)
_ENOUGH_SHM_BYTES = 4 << 30


def settings_in_effect(env: Mapping[str, str]) -> list[str]:
    """Return the recommended settings that are already in effect in `env` and in this process."""
    import resource

    found = [name for name in _ADVISED_ENV_VARS if env.get(name, "").upper() not in ("", "0", "VERSION")]
    if resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] == resource.RLIM_INFINITY:
        found.append(UNLIMITED_LOCKED_MEMORY)
    if os.path.isdir("/dev/shm") and (shm := os.statvfs("/dev/shm")).f_bavail * shm.f_frsize > _ENOUGH_SHM_BYTES:
        found.append(ENOUGH_SHM)
    return found
