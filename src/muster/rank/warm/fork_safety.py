"""Make forking safe: detect the imports that a fork would break, and give each forked rank its own state.

A hazard is something that an import leaves behind which a forked rank would lose, such as a thread or a CUDA context,
or would share with the other ranks, such as an open file.
"""

from __future__ import annotations

import _thread
import functools
import os
import stat
import sys
import threading
import time
import warnings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

USES_RANDOM = "uses a global random generator"

_OPENMP_TIMEOUT = 2  # seconds; a working thread pool answers in well under a millisecond
_CUDA_NOT_INITIALIZED = 3
# The native threads that these start on import belong to allocators and math libraries that handle a fork.
_FORK_SAFE_PACKAGES = ("torch", "numpy", "scipy", "pyarrow")
_AMD_DRIVER = "/dev/kfd"  # ROCm's runtime opens this when any library initialises it
_ALLOCATOR_THREAD = "jemalloc_bg_thd"


def fork() -> int:
    """Fork without Python's warning about native threads. The threads in this process have been checked."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return os.fork()


def quick_probe() -> tuple[int, int, int, bool]:
    """Return a few numbers that nearly every hazard changes. It is cheap enough to call around each module."""
    lowest_free_fd = os.dup(1)
    os.close(lowest_free_fd)
    cuda = sys.modules.get("torch.cuda")
    return _thread._count(), os.stat("/proc/self/task").st_nlink, lowest_free_fd, getattr(cuda, "_initialized", False)


class ProcessBaseline:
    """The threads, files, children and random generators of this process before an import, to compare with after it."""

    def __init__(self) -> None:
        self._threads = set(os.listdir("/proc/self/task"))
        self._fds = _shared_fds()
        self._children = _children()
        self._generators: dict[str, Any] = {}
        self.record_generators()

    def record_generators(self) -> None:
        """Record the state of the global random generators.

        Call this when a module that has one has just been loaded.
        """
        if "random" not in self._generators and (draw := getattr(sys.modules.get("random"), "getrandbits", None)):
            # Advance to the start of a new block of 624 words, so that later draws can be counted.
            draw(32 * (624 - sys.modules["random"].getstate()[1][-1] + 1))
        self._generators = {**_generator_states(), **self._generators}

    def random_words_drawn(self) -> int:
        """Return how many 32-bit words the import drew from Python's generator.

        rich, for example, draws one for an id.
        """
        before = self._generators.get("random")
        return sys.modules["random"].getstate()[1][-1] - before[1] if before else 0

    def hazard(self, package: str, *, may_fork: bool) -> str | None:
        """Return what the import has done that makes a fork unsafe, or None. `package` is the one that ran last.

        Some checks need a fork, and `may_fork` allows that. It is costly, because afterwards this process takes a page
        fault on each of its pages again.
        """
        if _thread._count():
            return "starts a thread"
        if _children() - self._children:
            return "starts a process"
        if _has_open(_AMD_DRIVER):
            return "initialises ROCm"
        if _shared_fds() - self._fds:
            return "keeps a file or socket open"
        now = _generator_states()
        if any(now[name][0] != state[0] for name, state in self._generators.items() if name in now):
            return USES_RANDOM
        return _cuda_or_openmp_hazard(bool(self._new_threads()), may_fork) or self._native_thread_hazard(package)

    def _native_thread_hazard(self, package: str) -> str | None:
        if package not in _FORK_SAFE_PACKAGES and self._new_threads():
            # A library that handles a fork, as OpenBLAS does, ends its threads before one.
            if (pid := fork()) == 0:
                os._exit(0)
            os.waitpid(pid, 0)
            time.sleep(0.005)
            if self._new_threads():
                return "starts a native thread"
        self._threads = set(os.listdir("/proc/self/task"))
        return None

    def _new_threads(self) -> list[str]:
        new = set(os.listdir("/proc/self/task")) - self._threads
        return [thread for thread in new if _read(f"/proc/self/task/{thread}/comm").strip() != _ALLOCATOR_THREAD]


def _read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def _children() -> set[str]:
    pids = _read(f"/proc/self/task/{os.getpid()}/children").split()
    return {pid for pid in pids if _read(f"/proc/{pid}/stat").rpartition(") ")[2][:1] not in ("Z", "")}


def _has_open(path: str) -> bool:
    return os.path.exists(path) and any(
        os.path.realpath(f"/proc/self/fd/{fd}") == path for fd in os.listdir("/proc/self/fd")
    )


def _shared_fds() -> set[str]:
    return set(filter(_is_shared_by_forks, os.listdir("/proc/self/fd")))


def _is_shared_by_forks(fd: str) -> bool:
    """Return whether forks would share a position or a peer through `fd`.

    A device such as `/dev/null` or the GPU driver's has neither, but a terminal does.
    """
    try:
        return not stat.S_ISCHR(os.fstat(int(fd)).st_mode) or os.isatty(int(fd))
    except OSError:  # this was the file descriptor that listed the folder
        return False


def _generator_states() -> dict[str, tuple[object, int]]:
    """Return each generator's state and position.

    Only Python's has a separate position, as its draws can be replayed.
    """
    states: dict[str, tuple[object, int]] = {}
    if getstate := getattr(sys.modules.get("random"), "getstate", None):
        *block, position = getstate()[1]
        states["random"] = block, position
    if get_state := getattr(sys.modules.get("numpy.random"), "get_state", None):
        _, keys, position, *_ = get_state()
        states["numpy"] = (keys.tobytes(), position), 0
    generator = vars(sys.modules["torch"]).get("default_generator") if "torch" in sys.modules else None
    if generator is not None and not getattr(sys.modules["torch"].__spec__, "_initializing", False):
        states["torch"] = generator.get_state().tolist(), 0
    return states


def mapped_binaries() -> frozenset[str]:
    """Return the shared libraries that this process has loaded."""
    return _binaries_at(_read("/proc/self/status").partition("VmLib:")[2].partition("\n")[0] or time.monotonic())


@functools.lru_cache(maxsize=1)
def _binaries_at(total_size: object) -> frozenset[str]:
    """List the loaded shared libraries. That takes milliseconds, so the result is cached by their total size."""
    lines = _read("/proc/self/maps").splitlines()
    return frozenset(line.split(None, 5)[-1] for line in lines if " r-xp " in line and "/" in line)


def _cuda_or_openmp_hazard(has_native_threads: bool, may_fork: bool) -> str | None:
    """Return a hazard if CUDA has been initialised or OpenMP's thread pool has been used."""
    torch = vars(sys.modules["torch"]) if "torch" in sys.modules else {}
    openmp = [path for path in mapped_binaries() if "libgomp" in path and has_native_threads]
    drivers = [path for path in mapped_binaries() if "libcuda.so" in path]
    version, has_nvidia_gpu = torch.get("version"), bool(drivers) or os.path.exists("/dev/nvidiactl")
    # NVIDIA's driver can be asked directly. For AMD's, and for torch's own refusal to use CUDA after a fork, the only
    # test is to fork and ask torch.
    must_ask_torch = getattr(version, "hip", None) or (getattr(version, "cuda", None) and has_nvidia_gpu and may_fork)
    if not drivers and not openmp and not must_ask_torch:
        return None
    import ctypes

    # This call succeeds only once the driver has been initialised, whichever library did that.
    if any(ctypes.CDLL(path).cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0 for path in drivers):
        return "initialises CUDA"
    return _test_in_fork(torch.get("cuda"), openmp) if openmp or must_ask_torch else None


def _test_in_fork(torch_cuda: object, openmp: list[str]) -> str | None:
    """Fork a child that tries CUDA and OpenMP, and return the hazard that it runs into, if any."""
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
            signal.alarm(_OPENMP_TIMEOUT)
            for path in openmp:
                ctypes.CDLL(path).GOMP_parallel(ctypes.CDLL(None).getpid, None, 2, 0)
        finally:
            os._exit(0)
    status = os.waitpid(pid, 0)[1]
    if os.WIFSIGNALED(status):
        return "uses OpenMP's thread pool"
    return "initialises CUDA" if status else None


def detach_temporary_folders() -> list[Any]:
    """Return the `TemporaryDirectory` objects that libraries made on import, with their cleanup turned off.

    Otherwise the first rank to exit would delete those folders.
    """
    tempfile, weakref = sys.modules.get("tempfile"), sys.modules.get("weakref")
    if tempfile is None or weakref is None:
        return []
    watched = [(finalizer, finalizer.peek()) for finalizer in list(weakref.finalize._registry)]
    return [
        finalizer.detach()[0]
        for finalizer, info in watched
        if info and isinstance(info[0], tempfile.TemporaryDirectory)
    ]


def reinitialize_after_fork(temporary_folders: list[Any]) -> None:
    """Give a forked rank what a fresh process has of its own: random seeds, a thread id and temporary folders."""
    # These generators were seeded on import, so every rank would draw the same numbers. `random` reseeds itself.
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        generator.seed()
    for name in ("rng", "_assumptions_rng"):
        if generator := getattr(sys.modules.get("sympy.core.random"), name, None):
            generator.seed()

    if "linecache" in sys.modules:  # it may hold the script as it was before an edit
        sys.modules["linecache"].clearcache()
    vars(threading.main_thread())["_native_id"] = threading.get_native_id()

    # Each rank gets a copy. The original stays until the job ends, in case a library has stored its path.
    for folder in temporary_folders:
        try:
            copy = sys.modules["tempfile"].mkdtemp(dir=os.path.dirname(folder.name))
            sys.modules["shutil"].copytree(folder.name, copy, dirs_exist_ok=True)
        except OSError:
            continue
        folder.name = copy
        folder._finalizer = sys.modules["weakref"].finalize(folder, sys.modules["shutil"].rmtree, copy, True)
