"""Where a rank's threads are, as plain values."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

# Threads that libraries keep, which will never make a collective call.
_BYSTANDERS = ("/tqdm/", "/multiprocessing/queues.py", "/pin_memory.py", "/tensorboard/", "/wandb/", "/muster/data/")


def walk(frame: FrameType | None) -> list[tuple[FrameType, int]]:
    """Outermost first."""
    walked = []
    while frame is not None:
        walked.append((frame, frame.f_lineno))
        frame = frame.f_back
    return walked[::-1]


def in_distributed(frame: FrameType | None) -> bool:
    return frame is not None and "/torch/distributed/" in frame.f_code.co_filename


def working_frame(main_thread: int) -> FrameType | None:
    """The main thread's, unless that only waits for a thread which is in a collective."""
    frames = sys._current_frames()
    main = frames.get(main_thread)
    if main is None or main.f_code.co_filename.endswith("/threading.py"):
        return next(filter(in_distributed, frames.values()), main)
    return main


def is_alone(working: FrameType | None, own_thread: int) -> bool:
    """Whether no other thread might yet make a collective call."""
    for thread, frame in sys._current_frames().items():
        files = [each.f_code.co_filename for each, _ in walk(frame)]
        idle_in_pool = files[-1].endswith("/concurrent/futures/thread.py")
        bystander = any(part in file for file in files for part in _BYSTANDERS)
        if not (thread == own_thread or frame is working or idle_in_pool or bystander):
            return False
    return True


def joins_whole_job(walked: list[tuple[FrameType, int]], size: str | None) -> bool:
    return any(
        frame.f_code.co_name == "init_process_group"
        and frame.f_globals.get("__name__") == "torch.distributed.distributed_c10d"
        and str(frame.f_locals.get("world_size")).replace("-1", os.environ.get("WORLD_SIZE", "")) == size
        for frame, _ in walked
    )
