"""Whether an import has left this process fit to be forked into ranks."""

from __future__ import annotations

import _thread
import os
import sys

from ..paths import display, is_installed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_OPENMP_PATIENCE = 2  # seconds; a sound pool answers in well under a millisecond
_CUDA_NOT_INITIALIZED = 3


class Watch:
    """While entered, notes which variables are read and set, and objects to forbidden ones and to the user's code."""

    def __init__(self, object_to: Callable[[str], object]) -> None:
        self._object_to = object_to
        self._undo: list[tuple[Any, str, Any]] = []
        self.forbidden: set[str] = set()
        self.asked: set[str] = set()
        self.written: set[str] = set()

    def __enter__(self) -> None:
        environ = type(os.environ)
        self._precede(environ, "__getitem__", self._on_read)
        self._precede(environ, "__setitem__", self._on_write)
        self._precede(environ, "setdefault", self._on_write)
        # Called for a module that is about to run, and not for one that a library only looks for.
        self._precede(sys.modules["_frozen_importlib"], "module_from_spec", self._on_load)

    def __exit__(self, *_: object) -> None:
        while self._undo:
            setattr(*self._undo.pop())

    def _precede(self, owner: Any, name: str, callback: Callable[..., None]) -> None:
        original = getattr(owner, name)

        def watched(*args: Any, **kwargs: Any) -> Any:
            if self._undo:  # a library may have kept hold of this function
                callback(*args)
            return original(*args, **kwargs)

        self._undo.append((owner, name, original))
        setattr(owner, name, watched)

    def _on_read(self, _: object, key: Any = "") -> None:
        caller = sys._getframe(2).f_code.co_name
        # A scan of the whole environment asks only for names that exist, and wants none of them in particular.
        if isinstance(key, (str, bytes)) and caller not in ("__iter__", "copy"):
            name = os.fsdecode(key)
            self.asked.add(name)
            if name in self.forbidden:
                self._object_to(f"reads {name}")

    def _on_write(self, _: object, key: Any = "", *__: object) -> None:
        if isinstance(key, (str, bytes)):
            self.written.add(os.fsdecode(key))

    def _on_load(self, spec: Any) -> None:
        if spec.has_location and not is_installed(spec.origin):
            self._object_to(f"would run {display(spec.origin)}, which is not an installed library")


def hazard() -> str | None:
    if _thread._count():
        return "starts a thread"
    torch_cuda = getattr(sys.modules.get("torch"), "cuda", None)
    native_threads = len(os.listdir("/proc/self/task")) > 1
    if not native_threads and not torch_cuda and "ctypes" not in sys.modules:
        return None
    with open("/proc/self/maps", errors="replace") as maps:
        libraries = {line.split(None, 5)[-1].strip() for line in maps if "libcuda.so" in line or "libgomp" in line}
    openmp = [path for path in libraries if "libgomp" in path and native_threads]
    drivers = [path for path in libraries if "libcuda.so" in path]
    if not drivers and not openmp and not getattr(getattr(sys.modules.get("torch"), "version", None), "cuda", None):
        return None
    import ctypes

    # The driver answers this question only once it has been initialised, whoever did that.
    if any(ctypes.CDLL(path).cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0 for path in drivers):
        return "initialises CUDA"
    return _try_in_a_fork(torch_cuda, openmp)


def _try_in_a_fork(torch_cuda: Any, openmp: list[str]) -> str | None:
    import ctypes

    signal = sys.modules["_signal"]
    pid = fork()
    if pid == 0:
        try:
            # `is_initialized()` is false after a mere `is_available()`, though CUDA then refuses every child.
            if getattr(torch_cuda, "_is_in_bad_fork", bool)():
                os._exit(_CUDA_NOT_INITIALIZED)
            # A pool that has been used waits for ever for threads that the fork did not copy.
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_OPENMP_PATIENCE)
            for path in openmp:
                ctypes.CDLL(path).GOMP_parallel(ctypes.CDLL(None).getpid, None, 2, 0)
        finally:
            os._exit(0)
    status = os.waitpid(pid, 0)[1]
    if os.WIFSIGNALED(status):
        return "uses OpenMP's thread pool"
    return "initialises CUDA" if status else None


def fork() -> int:
    """Python warns of a fork beside any native thread. The ones here have been checked."""
    warnings = sys.modules.get("warnings")
    if warnings is None:
        return os.fork()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return os.fork()
