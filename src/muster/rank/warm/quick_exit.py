"""Spares a warm rank the dismantling of its preloaded libraries.

At exit, torch unregisters some thousands of operators, in Python and again in C++, and Python empties a thousand
modules. In a forked rank each page so touched is first copied: 0.35 s of CPU in all, with nothing to show for it.
`atexit` handlers still run, the script's own modules are still cleared, and C's streams are flushed. Whenever anything
might have work to do at exit, the rank exits in the usual way: see the two conditions below.
"""

from __future__ import annotations

import atexit
import gc
import io
import os
import sys

from ..paths import is_standard

_SYSTEM = ("libnss_", "libgcc_s", "libresolv")


def prepare() -> None:
    """Call in the warm parent, after the preload."""
    if not {"torch", "ctypes", "weakref"} <= sys.modules.keys() or os.environ.get("LD_PRELOAD"):
        return
    for finalizer, entry in list(sys.modules["weakref"].finalize._registry.items()):
        if getattr(entry.func, "__module__", "") == "torch.library":
            finalizer.atexit = False
    # atexit lets go of its arguments only when every handler has run.
    atexit.register(id, _AfterHandlers())


class _AfterHandlers:
    def __init__(self) -> None:
        self._shared_objects = _shared_objects()
        self._modules = set(sys.modules) - {"__main__", "sys", "builtins"}

    def __del__(self) -> None:
        try:
            # Other native code, such as CUDA, a profiler or the user's own extension, may have its own destructors.
            loaded = _shared_objects()
            new = loaded - self._shared_objects
            on_gpu = any("libcuda.so" in path or "libamdhip" in path for path in loaded)
            if on_gpu or not all(is_standard(path) or os.path.basename(path).startswith(_SYSTEM) for path in new):
                return
            ctypes = sys.modules["ctypes"]
            libc = ctypes.CDLL(None)
            # Handlers run last first, and on_exit passes its handler the exit status.
            on_exit, at_exit = libc.on_exit, libc["__cxa_atexit"]
            on_exit(libc._exit, None)
            at_exit(libc.fflush, None, None)
            # A library's module may hold the last reference to something of the rank's, such as an unflushed file.
            if not _anything_to_finalize():
                kept: list[object] = []
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))
                kept.extend(map(sys.modules.pop, self._modules.intersection(sys.modules)))
        except Exception:  # not glibc
            pass


def _shared_objects() -> set[str]:
    with open("/proc/self/maps", errors="replace") as maps:
        return {line.split(None, 5)[5].strip() for line in maps if ".so" in line}


def _anything_to_finalize() -> bool:
    """Among the objects made since the fork, which are all that the collector now lists."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if hasattr(kind, "__del__")} - {_AfterHandlers}
    return any(type(each) in kinds and not (isinstance(each, io.IOBase) and each.closed) for each in objects)
