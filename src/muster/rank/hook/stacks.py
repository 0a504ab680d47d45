"""Describe the stacks of a rank's threads as plain values.

No function here keeps a frame after it returns, because a frame would keep the script's tensors alive.
"""

from __future__ import annotations

import _thread
import os
import sys

from . import activity, compiling, exceptions, rendezvous, waiting
from .exceptions import call_or_default, walk

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

# Threads that start in these libraries will never make a collective call.
_BACKGROUND_LIBRARIES = (
    "/tqdm/",
    "/multiprocessing/queues.py",
    "/pin_memory.py",
    "/tensorboard/",
    "/wandb/",
    "/muster/data/",
)
_HOOK_FOLDER = os.path.dirname(__file__)
_SAVE_CALL = (
    r"(?<![a-z])(save[z]?|dump|(write|store)_?(checkpoint|ckpt|state|model))"
    r"(?![a-z]|_for_backward|_hyperparameters)[\w.]*\("
)


def sample(main_thread: int, *, position: bool, has_unfinished_collective: bool) -> tuple[bool, dict[str, Any]]:
    """Return whether the rank is inside torch.distributed, and those fields of a sample that its stacks give.

    With `position`, they include the stack without source lines.
    """
    threads = _current_frames()
    frame = _training_frame(threads, main_thread)
    backward = _backward_frame(threads, frame)
    walked = [*walk(frame), *walk(backward)][-100:] if position else []
    doing = activity.classify(backward or frame, has_unfinished_collective=has_unfinished_collective)
    if any(activity.is_saving_in_background(each) and not _is_background_thread(each) for each in threads.values()):
        doing = "saving"
    return _in_distributed(backward or frame), {
        "activity": doing,
        "position": [(each.f_code.co_filename, line or 0, each.f_code.co_name) for each, line in walked],
        "connecting": waiting.is_connecting(frame),
        "compiling": position and compiling.is_compiling(backward or frame),
    }


def training_stack(main_thread: int) -> list[tuple[FrameType, int]]:
    """Return each frame of the training and its line number, outermost first."""
    threads = _current_frames()
    training = _training_frame(threads, main_thread)
    return [*walk(training), *walk(_backward_frame(threads, training))]


def describe(main_thread: int, size: str | None, *, with_exception: bool) -> dict[str, Any]:
    """Return those fields of a `protocol.stacks.Stack` that a rank can find out by itself. `size` is the world size."""
    threads = _current_frames()
    training = _training_frame(threads, main_thread)
    walked = [*walk(training), *walk(_backward_frame(threads, training))]
    frames = [frame for frame, _ in walked]
    joining = call_or_default(lambda: rendezvous.describe(frames), None)
    found = {
        "frames": exceptions.describe_frames(walked),
        "joining": bool(joining and str(joining["size"]) == size),
        "rendezvous": joining,
        "alone": all(frame is training or _is_background_thread(frame) for frame in threads.values()),
        "blocked": call_or_default(lambda: waiting.is_blocked_on_collective(frames[-1]), False),
        "lock": call_or_default(lambda: waiting.describe_build_lock(frames), None),
        "saving": any(_is_saving(walk(frame)) for frame in threads.values() if not _is_background_thread(frame)),
    }
    found.update(call_or_default(lambda: waiting.describe_unrecorded(frames), {}))
    if found["blocked"] or joining:
        found["may_time_out"] = call_or_default(lambda: waiting.may_catch_timeout(frames), True)
    if with_exception and (exception := exception_in_flight(main_thread)):
        found["handling"] = call_or_default(lambda: exceptions.describe_in_flight(exception), None)
    return found


def exception_in_flight(thread: int) -> BaseException | None:
    """Return the exception that a thread is handling, in `except`, `finally` or `__exit__`. It needs Python 3.10."""
    found = _call_without_gc(getattr(sys, "_current_exceptions", dict)).get(thread)
    exception = found[1] if isinstance(found, tuple) else found
    is_success = isinstance(exception, SystemExit) and exception.code in (0, None)
    return None if is_success or isinstance(exception, (StopIteration, GeneratorExit)) else exception


def _is_saving(walked: list[tuple[FrameType, int]]) -> bool:
    """Guess from the names of its calls whether a stack is saving a checkpoint.

    A false positive is harmless: the rank only gets the full shutdown timeout.
    """
    import linecache
    import re

    calls = (
        f"{frame.f_code.co_name}( {linecache.getline(frame.f_code.co_filename, line or 0)}" for frame, line in walked
    )
    return any(re.search(_SAVE_CALL, each.partition("#")[0], re.IGNORECASE) for each in calls)


def _call_without_gc(function: Any) -> Any:
    """Call `sys._current_frames` or `sys._current_exceptions` with the garbage collector paused where needed.

    Python 3.11 may collect garbage in these calls while it holds the lock on the list of threads, and then deadlock.
    """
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
    """Return the innermost frame of each thread other than the hook's."""
    frames: dict[int, FrameType] = _call_without_gc(sys._current_frames)
    del frames[_thread.get_ident()]  # this function's own frame would form a reference cycle with the result
    return frames


def _in_distributed(frame: FrameType | None) -> bool:
    return frame is not None and "/torch/distributed/" in frame.f_code.co_filename


def _training_frame(frames: dict[int, FrameType], main_thread: int) -> FrameType | None:
    """Return the main thread's frame, or that of a thread in a collective if the main thread only waits for one."""
    main = frames.get(main_thread)
    if main is None or main.f_code.co_filename.endswith("/threading.py"):
        return next(filter(_in_distributed, frames.values()), main)
    return main


def _backward_frame(frames: dict[int, FrameType], training: FrameType | None) -> FrameType | None:
    """Return the frame of the thread that runs Python for the `backward()` in which `training` waits, if any.

    On a GPU, autograd calls hooks and custom functions in a thread of its own, which `threading` did not start.
    """
    code = training.f_code if training else None
    if code is None or "/torch/autograd/" not in code.co_filename or "backward" not in code.co_name:
        return None
    others = (frame for frame in frames.values() if frame is not training and not _is_background_thread(frame))
    return next((frame for frame in others if _is_from_native_thread(frame)), None)


def _is_from_native_thread(frame: FrameType) -> bool:
    outermost = walk(frame)[0][0].f_code
    is_main = outermost.co_name in ("<module>", "_run_module_as_main")
    return not is_main and not outermost.co_filename.endswith("/threading.py")


def _is_background_thread(frame: FrameType) -> bool:
    """Return whether a thread will never call a collective: it is idle in a pool, or belongs to Muster or a logger."""
    files = [each.f_code.co_filename for each, _ in walk(frame)]
    origin = next((file for file in files if not file.endswith("/threading.py")), "")
    idle_in_pool = files[-1].endswith("/concurrent/futures/thread.py") and frame.f_code.co_name == "_worker"
    return idle_in_pool or origin.startswith(_HOOK_FOLDER) or any(part in origin for part in _BACKGROUND_LIBRARIES)
