"""Work done ahead on a thread that never holds up the exit."""

import atexit
import queue
import threading
from collections.abc import Callable, Generator, Iterable
from typing import Any

_PATIENCE = 2.0  # seconds to wait for a call that is under way


def ahead(function: Callable[[Any], Any], arguments: Iterable[Any], depth: int) -> Generator[Any, None, None]:
    """As `map`, with up to `depth` results made before they are asked for. An error is raised in its turn."""
    results: queue.SimpleQueue[tuple[Any, BaseException | None] | None] = queue.SimpleQueue()
    room, stopping = threading.Semaphore(depth), threading.Event()

    def work() -> None:
        try:
            for argument in arguments:
                room.acquire()
                if stopping.is_set():
                    return
                results.put((function(argument), None))
            results.put(None)
        except BaseException as error:
            results.put((None, error))

    def stop() -> None:
        stopping.set()
        room.release()
        if thread is not threading.current_thread():  # the garbage collector may run on any
            thread.join(_PATIENCE)

    thread = threading.Thread(target=work, name="muster loader", daemon=True)
    thread.start()
    # A daemon thread that is inside torch when the interpreter ends aborts the process, so it is stopped before.
    atexit.register(stop)
    try:
        while (result := results.get()) is not None:
            if result[1] is not None:
                raise result[1]
            room.release()
            yield result[0]
    finally:
        atexit.unregister(stop)
        if not stopping.is_set():
            stop()
