"""Prefetch on a background thread that never delays the process's exit."""

import atexit
import collections
import itertools
import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

_JOIN_TIMEOUT = 2.0  # seconds to wait for a call in progress when stopping


def prefetched(function: Callable[[Any], Any], arguments: Iterable[Any], depth: int) -> Generator[Any, None, None]:
    """Do as `map` does, but compute up to `depth` results before they are needed.

    An exception is raised at the position of the result that it replaces.
    """
    results: queue.SimpleQueue[tuple[Any, BaseException | None] | None] = queue.SimpleQueue()
    free_slots, stopping = threading.Semaphore(depth), threading.Event()

    def work() -> None:
        try:
            for argument in arguments:
                free_slots.acquire()
                if stopping.is_set():
                    return
                results.put((function(argument), None))
            results.put(None)
        except BaseException as error:
            results.put((None, error))

    def stop() -> None:
        stopping.set()
        free_slots.release()
        if thread is not threading.current_thread():  # the garbage collector may call this on that very thread
            thread.join(_JOIN_TIMEOUT)

    thread = threading.Thread(target=work, name="muster loader", daemon=True)
    thread.start()
    # A daemon thread that is inside torch when the interpreter ends aborts the process, so stop it first.
    atexit.register(stop)
    try:
        while (result := results.get()) is not None:
            value, error = result
            if error is not None:
                raise error
            free_slots.release()
            yield value
    finally:
        atexit.unregister(stop)
        if not stopping.is_set():
            stop()


def announced(batches: Iterator[list[int]], request: Callable[..., None], samples: int) -> Iterator[list[int]]:
    """Yield batches of indices, having passed each to `request` about this many samples earlier.

    The first batch is not announced, so that nothing competes with it.
    """
    first = next(batches, None)
    if first is None:
        return
    yield first
    depth = max(samples // max(len(first), 1), 2)
    waiting: collections.deque[list[int]] = collections.deque()
    while True:
        if len(waiting) <= depth - max(depth // 8, 1):
            more = list(itertools.islice(batches, depth - len(waiting)))
            request([index for batch in more for index in batch], is_ahead=True)
            waiting.extend(more)
        if not waiting:
            return
        yield waiting.popleft()
