"""Where a rank's threads are, as plain values. No frame outlives a call here, since it would keep tensors alive."""

from __future__ import annotations

import _thread
import os
import sys

from . import exceptions, waiting
from .exceptions import attempt

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

# Threads that start in these libraries will never make a collective call.
_BYSTANDERS = ("/tqdm/", "/multiprocessing/queues.py", "/pin_memory.py", "/tensorboard/", "/wandb/", "/muster/data/")
_HOOK_FOLDER = os.path.dirname(__file__)
_SAVES = (
    r"(?<![a-z])(save[z]?|dump|(write|store)_?(checkpoint|ckpt|state|model))"
    r"(?![a-z]|_for_backward|_hyperparameters)[\w.]*\("
)


def glance(main_thread: int, *, position: bool) -> tuple[bool, list[tuple[str, int, str]]]:
    """Whether the rank is in torch.distributed and, if asked for, its stack without the source."""
    frame = _working(_current_frames(), main_thread)
    walked = _walk(frame)[-100:] if position else []
    return _in_distributed(frame), [(each.f_code.co_filename, line or 0, each.f_code.co_name) for each, line in walked]


def look(main_thread: int, size: str | None, *, with_exception: bool) -> dict[str, Any]:
    """Return the fields of an `events.Stack` that a rank can tell of itself."""
    threads = _current_frames()
    working = _working(threads, main_thread)
    walked = _walk(working)
    frames = [frame for frame, _ in walked]
    meeting = attempt(lambda: waiting.rendezvous(frames), None)
    found = {
        "frames": exceptions.frames(walked),
        "joining": bool(meeting and str(meeting["size"]) == size),
        "rendezvous": meeting,
        "alone": all(frame is working or _is_bystander(frame) for frame in threads.values()),
        "blocked": attempt(lambda: waiting.is_blocked_on_a_collective(frames[-1]), False),
        "lock": attempt(lambda: waiting.build_lock(frames), None),
        "saving": any(_is_saving(_walk(frame)) for frame in threads.values() if not _is_bystander(frame)),
    }
    if found["blocked"] or meeting:
        found["may_time_out"] = attempt(lambda: waiting.may_outlive_a_timeout(frames), True)
    if with_exception and (exception := exception_in_flight(main_thread)):
        found["handling"] = attempt(lambda: exceptions.in_flight(exception), None)
    return found


def exception_in_flight(thread: int) -> BaseException | None:
    """Return the exception that a thread is handling, in `except`, `finally` or `__exit__`. It needs Python 3.10."""
    found = _without_collection(getattr(sys, "_current_exceptions", dict)).get(thread)
    exception = found[1] if isinstance(found, tuple) else found
    is_success = isinstance(exception, SystemExit) and exception.code in (0, None)
    return None if is_success or isinstance(exception, (StopIteration, GeneratorExit)) else exception


def _is_saving(walked: list[tuple[FrameType, int]]) -> bool:
    """This goes by the names of the calls. A wrong yes only gives the rank its grace."""
    import linecache
    import re

    calls = (
        f"{frame.f_code.co_name}( {linecache.getline(frame.f_code.co_filename, line or 0)}" for frame, line in walked
    )
    return any(re.search(_SAVES, each.partition("#")[0], re.IGNORECASE) for each in calls)


def _without_collection(function: Any) -> Any:
    """Python 3.11 may collect garbage in these calls while it holds the lock on the list of threads, and deadlock."""
    import gc

    pause = sys.version_info[:2] == (3, 11) and gc.isenabled()
    if pause:
        gc.disable()
    try:
        return function()
    finally:
        if pause:
            gc.enable()


def _current_frames() -> dict[int, FrameType]:
    """Those of the script's threads."""
    frames: dict[int, FrameType] = _without_collection(sys._current_frames)
    del frames[_thread.get_ident()]  # this frame would form a cycle with them
    return frames


def _walk(frame: FrameType | None) -> list[tuple[FrameType, int]]:
    """Outermost first."""
    walked = []
    while frame is not None:
        walked.append((frame, frame.f_lineno))
        frame = frame.f_back
    return walked[::-1]


def _in_distributed(frame: FrameType | None) -> bool:
    return frame is not None and "/torch/distributed/" in frame.f_code.co_filename


def _working(frames: dict[int, FrameType], main_thread: int) -> FrameType | None:
    """The main thread's, unless that only waits for a thread which is in a collective."""
    main = frames.get(main_thread)
    if main is None or main.f_code.co_filename.endswith("/threading.py"):
        return next(filter(_in_distributed, frames.values()), main)
    return main


def _is_bystander(frame: FrameType) -> bool:
    files = [each.f_code.co_filename for each, _ in _walk(frame)]
    origin = next((file for file in files if not file.endswith("/threading.py")), "")
    idle_in_pool = files[-1].endswith("/concurrent/futures/thread.py") and frame.f_code.co_name == "_worker"
    return idle_in_pool or origin.startswith(_HOOK_FOLDER) or any(part in origin for part in _BYSTANDERS)
