"""What a rank is waiting for: a collective, the rendezvous or a build lock. Frames are given outermost first."""

from __future__ import annotations

import os
import sys
import time

from . import flight_recorder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

_C10D = "torch.distributed.distributed_c10d"
# torch's own native calls that return only when a collective does.
_BLOCKING_CALLS = (".run_backward(", "._broadcast_coalesced(", "._verify_params_across_processes(", "_rebuild_buckets(")
_DEFAULT_TIMEOUTS = (600, 1800)


class Launch:
    """How the launcher meant the ranks to meet. The script may change its variables."""

    port = ""
    serves_any_port = False


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_blocked_on_a_collective(frame: FrameType) -> bool:
    """Return whether the innermost frame is proved to be waiting for one. `os.wait()` only looks the same."""
    import linecache

    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    if _module_of(frame).startswith("torch.") and any(call in line for call in _BLOCKING_CALLS):
        return True
    if ".wait(" not in line or _C10D not in sys.modules:
        return False
    if _module_of(frame) == _C10D:
        return ".wait()" in line
    from . import source

    call: Any = source.call_under_way(frame)
    if call is None or call.args or call.keywords or getattr(call.func, "attr", "") != "wait":
        return False
    if hasattr(call.func.value, "func"):  # as in `dist.all_reduce(x, async_op=True).wait()`
        function = source.value_of(call.func.value.func, frame)
        return type(function) is type(_module_of) and function.__module__ == _C10D
    return issubclass(type(source.value_of(call.func.value, frame)), vars(sys.modules[_C10D])["Work"])


def may_outlive_a_timeout(frames: list[FrameType]) -> bool:
    """Return whether the script has set a timeout of its own, and may catch the error that it raises."""
    joining = _frame_of(frames, "init_process_group")
    timeouts = [joining.f_locals.get("timeout")] if joining else flight_recorder.timeouts()
    if all(each is None or each.total_seconds() in _DEFAULT_TIMEOUTS for each in timeouts):
        return False
    from . import source

    passed_on = ("torch.", "_muster_rank.", "multiprocessing.", "threading", "runpy")
    return any(source.may_catch_runtime_error(each) for each in frames if not _module_of(each).startswith(passed_on))


def rendezvous(frames: list[FrameType]) -> dict[str, Any] | None:
    """Return the fields of `events.Rendezvous`, if the frames are inside `init_process_group`."""
    if (frame := _frame_of(frames, "init_process_group")) is None:
        return None
    given = frame.f_locals
    scheme, _, rest = str(given.get("init_method") or "").partition("://")
    place, _, query = rest.partition("?")
    options = dict(each.partition("=")[::2] for each in query.split("&"))
    address, port = place, ""
    if scheme == "env":
        address, port = os.environ.get("MASTER_ADDR", ""), os.environ.get("MASTER_PORT", "")
    elif scheme == "tcp":
        address, _, port = place.rpartition(":")

    def number(name: str) -> int:
        return int(given[name] if given[name] != -1 else options.get(name) or os.environ.get(name.upper(), "-1"))

    is_connecting = _frame_of(frames, "_create_c10d_store") is not None
    expects_a_server = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and not Launch.serves_any_port
    return {
        "address": address,
        "port": port,
        "rank": number("rank"),
        "size": number("world_size"),
        "given_port": Launch.port,
        "is_unserved": is_connecting and expects_a_server and port not in ("", Launch.port),
    }


def build_lock(frames: list[FrameType]) -> dict[str, Any] | None:
    """Return the fields of `events.BuildLock`, if the frames wait for the lock of one of torch's extensions."""
    if _module_of(frames[-1]) != "torch.utils.file_baton":
        return None
    path = os.fsdecode(frames[-1].f_locals["self"].lock_file_path)
    return {"path": path, "age": max(time.time() - os.stat(path).st_mtime, 0.0)}


def _frame_of(frames: list[FrameType], function: str) -> FrameType | None:
    found = (each for each in frames if each.f_code.co_name == function)
    return next((each for each in found if _module_of(each).startswith("torch.distributed")), None)
