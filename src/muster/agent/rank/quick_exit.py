"""Spares a warm rank the destructors of torch's native libraries.

They take apart some thousands of operator registrations: 0.2 s of CPU on each rank, with nothing to show for it. All
of Python's own shutdown still happens, and C's streams are flushed. If anything else native is in the process, such
as CUDA, a profiler or the user's own extension, it may have work to do at exit, and the rank exits in the usual way.
"""

from __future__ import annotations

import atexit
import os
import sys

from .places import is_standard

_SYSTEM = ("libnss_", "libgcc_s", "libresolv")


def prepare() -> None:
    """Call in the warm parent, after the preload."""
    if "torch" in sys.modules and "ctypes" in sys.modules and not os.environ.get("LD_PRELOAD"):
        atexit.register(_skip_destructors, _shared_objects())


def _shared_objects() -> set[str]:
    with open("/proc/self/maps", errors="replace") as maps:
        return {line.split(None, 5)[5].strip() for line in maps if ".so" in line}


def _skip_destructors(preloaded: set[str]) -> None:
    try:
        loaded = _shared_objects()
        if any("libcuda.so" in path or "libamdhip" in path for path in loaded):
            return
        if all(is_standard(path) or os.path.basename(path).startswith(_SYSTEM) for path in loaded - preloaded):
            libc = sys.modules["ctypes"].CDLL(None)
            # Handlers run last first, and on_exit passes its handler the exit status.
            on_exit, at_exit = libc.on_exit, libc["__cxa_atexit"]
            on_exit(libc._exit, None)
            at_exit(libc.fflush, None, None)
    except (OSError, AttributeError):  # not glibc
        pass
