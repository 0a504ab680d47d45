"""Find what an import has left behind that a forked rank would lose, or would share with the other ranks."""

from __future__ import annotations

import _thread
import functools
import os
import stat
import sys
import time
import warnings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

USES_RANDOM = "uses a global random generator"

_OPENMP_PATIENCE = 2  # seconds; a sound pool answers in well under a millisecond
_CUDA_NOT_INITIALIZED = 3
# The native threads that these start on import belong to allocators and math libraries that handle a fork.
_KNOWN_TO_SURVIVE = ("torch", "numpy", "scipy", "pyarrow")
_ALLOCATOR_THREAD = "jemalloc_bg_thd"


def fork() -> int:
    """Fork without Python's warning about native threads. The ones here have been checked."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return os.fork()


def quick_probe() -> tuple[int, int, int, bool]:
    """Return a few numbers that nearly every hazard changes. It is cheap enough to call around each module."""
    lowest_free_fd = os.dup(1)
    os.close(lowest_free_fd)
    cuda = sys.modules.get("torch.cuda")
    return _thread._count(), os.stat("/proc/self/task").st_nlink, lowest_free_fd, getattr(cuda, "_initialized", False)


class Baseline:
    """The state of this process before an import."""

    def __init__(self) -> None:
        self._threads = set(os.listdir("/proc/self/task"))
        self._fds = _shared_fds()
        self._children = _children()
        self._generators: dict[str, Any] = {}
        self.note_generators()

    def note_generators(self) -> None:
        """Call when a module with a global random generator has just been loaded."""
        if "random" not in self._generators and (draw := getattr(sys.modules.get("random"), "getrandbits", None)):
            draw(32 * (624 - sys.modules["random"].getstate()[1][-1] + 1))  # to the start of a new block of 624 words
        self._generators = {**_generator_states(), **self._generators}

    def random_words_drawn(self) -> int:
        """Return how many 32-bit words the import has taken from Python's generator, as rich takes one for an id."""
        before = self._generators.get("random")
        return sys.modules["random"].getstate()[1][-1] - before[1] if before else 0

    def hazard(self, package: str, *, may_fork: bool) -> str | None:
        """Return what the import has done since that makes a fork unsafe, if anything. `package` ran last.

        Some checks need a fork, after which this process faults on each of its pages again.
        """
        if _thread._count():
            return "starts a thread"
        if _children() - self._children:
            return "starts a process"
        if _shared_fds() - self._fds:
            return "keeps a file or socket open"
        now = _generator_states()
        if any(now[name][0] != state[0] for name, state in self._generators.items() if name in now):
            return USES_RANDOM
        return _cuda_or_openmp_hazard(bool(self._new_threads()), may_fork) or self._native_thread(package)

    def _native_thread(self, package: str) -> str | None:
        if package not in _KNOWN_TO_SURVIVE and self._new_threads():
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


def _shared_fds() -> set[str]:
    return set(filter(_is_shared_by_forks, os.listdir("/proc/self/fd")))


def _is_shared_by_forks(fd: str) -> bool:
    """A device such as `/dev/null` or the GPU driver's has no position and no peer. A terminal does."""
    try:
        return not stat.S_ISCHR(os.fstat(int(fd)).st_mode) or os.isatty(int(fd))
    except OSError:  # the descriptor with which they were listed
        return False


def _generator_states() -> dict[str, tuple[object, int]]:
    """Return each generator's state. Python's position in its block is given apart, since draws can be repeated."""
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
    """Listing them takes milliseconds, so it is done only when their total size has changed."""
    lines = _read("/proc/self/maps").splitlines()
    return frozenset(line.split(None, 5)[-1] for line in lines if " r-xp " in line and "/" in line)


def _cuda_or_openmp_hazard(has_native_threads: bool, may_fork: bool) -> str | None:
    torch = vars(sys.modules["torch"]) if "torch" in sys.modules else {}
    openmp = [path for path in mapped_binaries() if "libgomp" in path and has_native_threads]
    drivers = [path for path in mapped_binaries() if "libcuda.so" in path]
    version, has_nvidia_gpu = torch.get("version"), bool(drivers) or os.path.exists("/dev/nvidiactl")
    # NVIDIA's driver can be asked directly. Only a forked torch can tell of AMD's, or of its own refusal to go on.
    must_ask_torch = getattr(version, "hip", None) or (getattr(version, "cuda", None) and has_nvidia_gpu and may_fork)
    if not drivers and not openmp and not must_ask_torch:
        return None
    import ctypes

    # The driver answers this question only once it has been initialised, whoever did that.
    if any(ctypes.CDLL(path).cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0 for path in drivers):
        return "initialises CUDA"
    return _try_in_a_fork(torch.get("cuda"), openmp) if openmp or must_ask_torch else None


def _try_in_a_fork(torch_cuda: object, openmp: list[str]) -> str | None:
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
