"""Starts this host's workers, and waits for them.

They are processes of their own, so that a rank's thread limits and core binding do not hold for them, and the rank is
left with neither their memory nor a thread pool that its own forks would trip over.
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
from muster.data.build.request import Task
from muster.data.build.shards import Parts
from muster.data.build.worker import Order
from muster.data.errors import DataError, notice
from muster.data.progress import Progress

_THREADS_EACH = 8  # about as many as one interpreter can keep fed
_BYTES_EACH = 1 << 24
# glibc would hand each part's memory back to the kernel, and then fault it in again page by page.
_ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": str(1 << 28), "MALLOC_MMAP_THRESHOLD_": str(1 << 25)}
_START = (
    "import sys; sys.path[:] = filter(None, sys.path); "  # or a signal.py in the user's folder would be found
    "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); import pickle, sys; "
    "sys.path[:] = pickle.load(sys.stdin.buffer); from muster.data.build.worker import main; main()"
)


class Share(NamedTuple):
    """This process among those that build together."""

    cores: int = 0  # 0: its share of the host's
    rank: int = 0
    ranks: int = 1
    ranks_here: int = 1


ALONE = Share()


def tokenise(task: Task, parts: Parts, stamps: dict[str, list[int]], share: Share, needed: Callable[[], bool]) -> None:
    """Returns when every part is there, or none is `needed` because others have finished the corpus."""
    cores = share.cores or -(-min(_host_cores(), _quota()) // share.ranks_here)
    count = min(-(-cores // _THREADS_EACH), task.size() // _BYTES_EACH + 1)
    threads = -(-cores // count)
    env = _ALLOCATOR | os.environ | {"RAYON_NUM_THREADS": str(threads), "TOKENIZERS_PARALLELISM": "true"}
    env |= {"OPENBLAS_NUM_THREADS": "1", "TRANSFORMERS_VERBOSITY": "error"}
    done = parts.bytes_done()
    if done and share.ranks == 1:
        notice(f"going on with an interrupted build, {min(done / max(task.size(), 1), 1):.0%} done")
    with contextlib.ExitStack() as stack:
        workers = []
        for number in range(count):
            pipe = subprocess.PIPE
            argv = [sys.executable, "-c", _START]
            worker = stack.enter_context(subprocess.Popen(argv, stdin=pipe, stdout=pipe, env=env, bufsize=0))
            stack.callback(worker.kill)
            workers.append(worker)
            order = Order(task, parts, stamps, threads, (share.rank + number / count) / share.ranks)
            assert worker.stdin
            with contextlib.suppress(BrokenPipeError), open(worker.stdin.fileno(), "wb", closefd=False) as stream:
                stream.write(pickle.dumps(sys.path) + pickle.dumps(order))
        progress = stack.enter_context(Progress("tokenising", task.size()))
        while (workers := _still_working(workers)) and needed():
            if share.rank == 0 and (now := parts.bytes_done()) > done:
                progress.reach(now)


def _still_working(workers: "list[subprocess.Popen[bytes]]") -> "list[subprocess.Popen[bytes]]":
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
            raise DataError(f"the process that tokenises {formatting.ending(status)}", hint=hint)
    return [worker for worker in workers if worker not in ended]


def _host_cores() -> int:
    """Those that this process could be bound to: a container's or an allocation's limit still holds."""
    if not hasattr(os, "sched_setaffinity"):
        return os.cpu_count() or 1
    bound = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, range(os.cpu_count() or 1))
        return len(os.sched_getaffinity(0))
    except OSError:
        return len(bound)
    finally:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, bound)


def _quota() -> int:
    """A container that sees all of a large host's cores may be allowed the time of only a few."""
    try:
        allowed, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):
        return sys.maxsize
    return -(-allowed // period)
