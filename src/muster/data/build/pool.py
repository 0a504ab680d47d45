"""Start this host's tokenizing workers, and wait for them.

Workers are separate processes for two reasons. A rank's thread limits do not apply to them. And the rank is left
without their memory, and without a thread pool that would break its own later forks. They keep the rank's CPU affinity.
"""

import contextlib
import os
import pickle
import selectors
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from muster import formatting
from muster.data.build.request import BuildRequest
from muster.data.build.shards import Shards
from muster.data.build.worker import WorkerArgs
from muster.data.cache.checksums import FileState
from muster.data.errors import DataError, notice
from muster.data.progress import Progress

_THREADS_PER_WORKER = 8  # about as many tokenizer threads as one Python process can keep busy
_BYTES_PER_WORKER = 1 << 24  # less input than this is not worth starting another worker for
# glibc would hand each shard's memory back to the kernel, and then fault it in again page by page.
_ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": str(1 << 28), "MALLOC_MMAP_THRESHOLD_": str(1 << 25)}
_ALLOCATOR |= {"ARROW_DEFAULT_MEMORY_POOL": "system"}  # Arrow's own allocator keeps the memory of a long row
_WORKER_PROGRAM = (
    "import sys; sys.path[:] = filter(None, sys.path); "  # otherwise a user's own signal.py would be imported
    "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); import pickle, sys; "
    "sys.path[:] = pickle.load(sys.stdin.buffer); from muster.data.build.worker import main; main()"
)


class Parallelism(NamedTuple):
    """How a build's work is divided, and this process's position in it."""

    cores: int = 0  # 0 divides the job's cores on this host evenly between its ranks
    rank: int = 0
    world_size: int = 1
    local_world_size: int = 1


SINGLE_PROCESS = Parallelism()


def run_workers(
    request: BuildRequest,
    shards: Shards,
    file_states: dict[str, FileState],
    parallelism: Parallelism,
    needed: Callable[[], bool],
) -> None:
    """Run workers until every shard exists, or until `needed()` is false because another process has finished."""
    cores = parallelism.cores or _share_of_cores(parallelism.local_world_size)
    count = min(-(-cores // _THREADS_PER_WORKER), request.size() // _BYTES_PER_WORKER + 1)
    threads = -(-cores // count)
    env = _ALLOCATOR | os.environ | {"RAYON_NUM_THREADS": str(threads), "TOKENIZERS_PARALLELISM": "true"}
    env |= {"OPENBLAS_NUM_THREADS": "1", "TRANSFORMERS_VERBOSITY": "error"}
    done = shards.bytes_done()
    if done and parallelism.world_size == 1:
        notice(f"resuming an interrupted build, {min(done / max(request.size(), 1), 1):.0%} done")
    with contextlib.ExitStack() as stack:
        workers = []
        for number in range(count):
            pipe = subprocess.PIPE
            argv = [sys.executable, "-c", _WORKER_PROGRAM]
            worker = stack.enter_context(subprocess.Popen(argv, stdin=pipe, stdout=pipe, env=env, bufsize=0))
            stack.callback(worker.kill)
            workers.append(worker)
            start = (parallelism.rank + number / count) / parallelism.world_size
            args = WorkerArgs(request, shards, file_states, threads, start)
            assert worker.stdin
            with contextlib.suppress(BrokenPipeError), open(worker.stdin.fileno(), "wb", closefd=False) as stream:
                stream.write(pickle.dumps(sys.path) + pickle.dumps(args))
        progress = stack.enter_context(Progress("tokenizing", request.size()))
        while (workers := _still_working(workers)) and needed():
            if parallelism.rank == 0 and (now := shards.bytes_done()) > done:
                progress.reach(now)


def _still_working(workers: "list[subprocess.Popen[bytes]]") -> "list[subprocess.Popen[bytes]]":
    """Wait briefly, and return the workers that are still running. Raise the error of any that failed."""
    with selectors.DefaultSelector() as selector:
        for worker in workers:
            assert worker.stdout
            selector.register(worker.stdout, selectors.EVENT_READ, worker)
        ended = [key.data for key, _ in selector.select(0.2)]
    for worker in ended:
        if answer := worker.stdout.read():
            message, evidence, hint = pickle.loads(answer)
            raise DataError(message, evidence=evidence, hint=hint)
        if status := worker.wait():
            hint = "if memory ran out, use fewer --workers, or split the longest documents; finished work is kept"
            raise DataError(f"a tokenizer worker process {formatting.ending(status)}", hint=hint)
    return [worker for worker in workers if worker not in ended]


def _share_of_cores(local_ranks: int) -> int:
    """Count the cores that this rank's workers should keep busy."""
    if not hasattr(os, "sched_getaffinity"):
        return -(-(os.cpu_count() or 1) // local_ranks)
    own = of_job = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError):
        # A launcher that binds each rank to some cores has divided them already.
        of_job = max(own, len(os.sched_getaffinity(os.getppid())))
    return min(own, -(-min(of_job, _quota()) // local_ranks))


def _quota() -> int:
    """Return the cgroup's CPU quota in cores. A container may see many cores, yet get the time of only a few."""
    try:
        allowed, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):
        return sys.maxsize
    return -(-allowed // period)
