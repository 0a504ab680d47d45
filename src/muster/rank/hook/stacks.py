"""Where a rank's threads are, as plain values. No frame outlives a call here, since it would keep tensors alive."""

from __future__ import annotations

import _thread
import os
import sys

from . import exceptions

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

# Threads that start in these libraries will never make a collective call.
_BYSTANDERS = ("/tqdm/", "/multiprocessing/queues.py", "/pin_memory.py", "/tensorboard/", "/wandb/", "/muster/data/")


def glance(main_thread: int, *, position: bool) -> tuple[bool, list[tuple[str, int, str]]]:
    """Whether the rank is in torch.distributed and, if asked for, its stack without the source."""
    frame = _working(_current_frames(), main_thread)
    walked = _walk(frame)[-100:] if position else []
    return _in_distributed(frame), [(each.f_code.co_filename, line or 0, each.f_code.co_name) for each, line in walked]


def look(main_thread: int, size: str | None) -> tuple[list[dict[str, Any]], bool, bool]:
    """The frames, `joining` and `alone` of an `events.Stack`."""
    frames = _current_frames()
    working = _working(frames, main_thread)
    walked = _walk(working)
    alone = all(frame is working or _is_bystander(frame) for frame in frames.values())
    return exceptions.frames(walked), _joins_whole_job(walked, size), alone


def _current_frames() -> dict[int, FrameType]:
    """Those of the script's threads."""
    import gc

    # Python 3.11 may collect garbage in this call while it holds the lock on the list of threads, and so deadlock.
    pause = sys.version_info[:2] == (3, 11) and gc.isenabled()
    if pause:
        gc.disable()
    try:
        frames = sys._current_frames()
    finally:
        if pause:
            gc.enable()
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
    return idle_in_pool or any(part in origin for part in _BYSTANDERS)


def _joins_whole_job(walked: list[tuple[FrameType, int]], size: str | None) -> bool:
    return any(
        frame.f_code.co_name == "init_process_group"
        and frame.f_globals.get("__name__") == "torch.distributed.distributed_c10d"
        and str(frame.f_locals.get("world_size")).replace("-1", os.environ.get("WORLD_SIZE", "")) == size
        for frame, _ in walked
    )
