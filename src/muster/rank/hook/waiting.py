"""Recognise from a rank's stack that it waits for a collective or a build lock. Frames are given outermost first."""

from __future__ import annotations

import os
import sys
import time

from . import compiling, flight_recorder, recorder_dumps

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

_C10D = "torch.distributed.distributed_c10d"
# Native calls in torch that return only when a collective has finished.
_BLOCKING_CALLS = (".run_backward(", "._broadcast_coalesced(", "._verify_params_across_processes(", "_rebuild_buckets(")
# The functions in which NCCL connects the ranks. It spins on its sockets there, so using the CPU is no sign of work.
_CONNECTING = ("init_process_group", "new_group", "split_group", "_verify_param_shape_across_processes")
_DEFAULT_TIMEOUTS = (600, 1800)


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_blocked_on_collective(frame: FrameType) -> bool:
    """Return whether the innermost frame is certainly waiting for a collective.

    A call like `os.wait()` only resembles it.
    """
    import linecache

    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    if _module_of(frame).startswith("torch.") and any(call in line for call in _BLOCKING_CALLS):
        return True
    if ".wait(" not in line or _C10D not in sys.modules:
        return False
    if _module_of(frame) == _C10D:
        return ".wait()" in line
    from . import frame_source

    call: Any = frame_source.current_call(frame)
    if call is None or call.args or call.keywords or getattr(call.func, "attr", "") != "wait":
        return False
    if hasattr(call.func.value, "func"):  # as in `dist.all_reduce(x, async_op=True).wait()`
        function = frame_source.value_of(call.func.value.func, frame)
        return type(function) is type(_module_of) and function.__module__ == _C10D
    return issubclass(type(frame_source.value_of(call.func.value, frame)), vars(sys.modules[_C10D])["Work"])


def is_connecting(frame: FrameType | None) -> bool:
    """Return whether the stack that ends in `frame` is setting up a process group's connections."""
    while frame is not None and "/torch/distributed/" in frame.f_code.co_filename:
        if frame.f_code.co_name in _CONNECTING:
            return True
        frame = frame.f_back
    return False


def describe_unrecorded(frames: list[FrameType]) -> dict[str, Any]:
    """Return the fields of a `Stack` that say what the flight recorder cannot show of this rank."""
    backends = sorted(recorder_dumps.backends(), key=lambda name: name == "gloo")
    on_device = [name for name in backends if name not in ("gloo", "mpi", "fake")]
    unread = next(filter(None, map(recorder_dumps.why_unreadable, on_device or backends)), "")
    if helper := find_distributed_frame(frames, "_new_process_group_helper"):
        names = helper.f_locals
        on_device += ["nccl"] if "nccl" in f"{names.get('backend')} {names.get('backend_config')}" else []
    is_hidden = unread or is_connecting(frames[-1]) or compiling.Graphs.replays
    return {"unread": unread, "on_device": bool(on_device and is_hidden)}


def may_catch_timeout(frames: list[FrameType]) -> bool:
    """Return whether the script has set a process group timeout of its own, and may catch the resulting error."""
    init_frame = find_distributed_frame(frames, "init_process_group")
    timeouts = [init_frame.f_locals.get("timeout")] if init_frame else flight_recorder.timeouts()
    if all(each is None or each.total_seconds() in _DEFAULT_TIMEOUTS for each in timeouts):
        return False
    from . import frame_source

    never_catching = ("torch.", "_muster_rank.", "multiprocessing.", "threading", "runpy")
    return any(
        frame_source.may_catch_runtime_error(each) for each in frames if not _module_of(each).startswith(never_catching)
    )


def describe_build_lock(frames: list[FrameType]) -> dict[str, Any] | None:
    """Return the fields of a `protocol.stacks.BuildLock` if the stack waits for a torch C++ extension's lock file."""
    if _module_of(frames[-1]) != "torch.utils.file_baton":
        return None
    path = os.fsdecode(frames[-1].f_locals["self"].lock_file_path)
    return {"path": path, "age": max(time.time() - os.stat(path).st_mtime, 0.0)}


def find_distributed_frame(frames: list[FrameType], function: str) -> FrameType | None:
    """Return the outermost frame of the function in torch.distributed that has this name."""
    found = (each for each in frames if each.f_code.co_name == function)
    return next((each for each in found if _module_of(each).startswith("torch.distributed")), None)
