"""Turn torch's flight recorders on, and dump them. This is private API of torch, and differs between its versions.

| torch      | NCCL's recorder                        | gloo's           | Turned on by                 |
|------------|----------------------------------------|------------------|------------------------------|
| 2.4        | `_dump_nccl_trace`, with no counters   | none             | TORCH_NCCL_TRACE_BUFFER_SIZE |
| to 2.7     | `_dump_nccl_trace_json` too            | none             | TORCH_NCCL_TRACE_BUFFER_SIZE |
| to 2.10    | the same                               | `_dump_fr_trace` | TORCH_FR_BUFFER_SIZE         |
| to 2.14    | the same                               | the same         | default                      |
| from 2.15  | `_dump_fr_trace(backend="nccl2")`      | the same         | default                      |
"""

from __future__ import annotations

import _thread
import os
import sys

from ..import_hooks import call_after_import
from .exceptions import call_or_default

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SIZE, _OLD_SIZE = "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"
_DEFAULT_SIZE = "2000"
_OLDEST_READABLE, _HAS_NEW_SIZE, _SURELY_ON = (2, 4), (2, 8), (2, 12)
_BLOCKING_WAIT = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
_RELAXED_CAPTURE = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


def world() -> Any:
    """Return torch's record of this process's groups, or None if `torch.distributed` has not been imported."""
    return getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)


def turn_on_at_first_group() -> None:
    """Have `turn_on` called just before a torch that needs it makes a process group, which reads the setting.

    By then the script has made its own settings. The function that names the group is wrapped, because it returns at
    once, and so adds no frame to the stack of a rank that waits.
    """

    def patch(c10d: Any) -> None:
        original = getattr(c10d, "_process_group_name", None)
        if original is None or not _OLDEST_READABLE <= _version() < _SURELY_ON:
            return

        def process_group_name(*args: Any, **options: Any) -> Any:
            turn_on()
            return original(*args, **options)

        c10d._process_group_name = process_group_name

    call_after_import("torch.distributed.distributed_c10d", patch)


def turn_on() -> None:
    """Turn the recorder on where torch leaves it off, unless the user has chosen a size. `os.environ` is not changed.

    Only one of the two variables is set, because a torch that knows the new one warns about the old one.
    """
    if not _OLDEST_READABLE <= _version() < _SURELY_ON or getattr(world(), "_default_pg", None) is not None:
        return
    if _OLD_SIZE not in os.environ and not _waits_blocking():
        os.putenv(_SIZE if _version() >= _HAS_NEW_SIZE else _OLD_SIZE, os.environ.get(_SIZE, _DEFAULT_SIZE))


def is_on() -> bool:
    """Return whether the user has left the recorder on."""
    return os.environ.get(_SIZE, os.environ.get(_OLD_SIZE)) != "0"


def backends() -> set[str]:
    """Return the names of the backends of this process's groups, such as "gloo", "nccl" and "nccl2"."""
    found: set[str] = set()
    for group in list(getattr(world(), "pg_names", ())):
        try:
            found.update(group._get_backend(device).name() for device in group._device_types)
        except Exception:
            continue  # a group that is written in Python may have no backends
    return found


def why_unreadable(backend: str) -> str:
    """Say why the collectives of a backend cannot be read, or return "" if they can."""
    if not is_on():
        return f"{_SIZE if _SIZE in os.environ else _OLD_SIZE}=0 turns it off"
    if backend == "nccl" and _waits_blocking():
        return f"under {_BLOCKING_WAIT[0]} it does not show when a collective ends"
    if backend not in _recorders():
        return "torch {}.{} has none for {} that Muster can read".format(*_version(), backend)
    return ""


def counters() -> dict[str, dict[str, Any]]:
    """Return the counters of each backend's groups. Unlike a dump of the entries, this makes no call to the GPU."""
    recorders = _recorders()
    if getattr(sys.modules.get("torch.version"), "hip", None):
        recorders.pop("nccl", None)  # with RCCL it may also dump each communicator, which torch says can hang
    return {name: _dump(*recorder, entries=False).get("pg_status", {}) for name, recorder in recorders.items()}


def entries() -> dict[str, list[dict[str, Any]]]:
    """Return the entries of each backend's recorder, oldest first."""
    call_or_default(_allow_during_graph_capture, None)
    return {name: _dump(*recorder, entries=True).get("entries", []) for name, recorder in _recorders().items()}


def entries_with_stacks() -> dict[str, list[dict[str, Any]]]:
    """Return `entries()` with Python stacks, which only the pickled dump includes."""
    import pickle

    call_or_default(_allow_during_graph_capture, None)
    torch, own_thread = vars(sys.modules["torch"]), _thread.get_ident()
    import_lazily = torch.get("__getattr__")

    def getattr_without_import(name: str) -> Any:
        """Skip lazy imports in the hook's thread.

        The dump looks up `torch._inductor`, which takes seconds to import.
        """
        if _thread.get_ident() == own_thread or import_lazily is None:
            raise AttributeError(name)
        return import_lazily(name)

    torch["__getattr__"] = getattr_without_import
    try:
        dumps = {name: getattr(_native(), function)(**options) for name, (function, options) in _recorders().items()}
        return {name: pickle.loads(dump).get("entries", []) for name, dump in dumps.items()}
    finally:
        torch["__getattr__"] = import_lazily
        if import_lazily is None:
            del torch["__getattr__"]


def _recorders() -> dict[str, tuple[str, dict[str, str]]]:
    """Return the function that dumps each backend's recorder, with its keyword arguments."""
    native = _native()
    found: dict[str, tuple[str, dict[str, str]]] = {}
    if getattr(world(), "_default_pg", None) is None or _version() < _OLDEST_READABLE:
        return {}
    if hasattr(native, "_dump_fr_trace"):
        found["gloo"] = "_dump_fr_trace", {}
        if "backend:" in (native._dump_fr_trace.__doc__ or ""):  # pybind11 puts the signature there
            hooked = (name for name in sorted(backends()) if name.startswith("nccl") and name != "nccl")
            found.update({name: ("_dump_fr_trace", {"backend": name}) for name in hooked})
    # With blocking wait no entry is ever retired, so a dump would query the CUDA events of work that has been freed.
    if hasattr(native, "_dump_nccl_trace") and not _waits_blocking():
        found["nccl"] = "_dump_nccl_trace", {}
    return found


def _dump(function: str, options: dict[str, str], *, entries: bool) -> dict[str, Any]:
    """Return a recorder's contents, without stacks. This imports nothing, since the script may be in an import."""
    if as_json := getattr(_native(), f"{function}_json", None):
        return dict(sys.modules["json"].loads(as_json(entries, **options)))
    return dict(sys.modules["pickle"].loads(getattr(_native(), function)(entries, False))) if entries else {}


def _allow_during_graph_capture() -> None:
    """Let this thread query CUDA events while the script captures a CUDA graph.

    A dump of NCCL's entries queries their events, and by default such a call from any thread breaks the capture.
    """
    if any(name.startswith("nccl") for name in backends()):
        ctypes = sys.modules["ctypes"]
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
        driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE)))


def _waits_blocking() -> bool:
    value = os.environ.get(_BLOCKING_WAIT[0], os.environ.get(_BLOCKING_WAIT[1], ""))
    return value.lower() in ("1", "y", "yes", "t", "true")


def _version() -> tuple[int, ...]:
    """Return torch's major and minor version, or zeros if they are not known."""
    parts = str(getattr(sys.modules.get("torch.version"), "__version__", "")).split(".")[:2]
    return tuple(map(int, parts)) if len(parts) == 2 and all(map(str.isdecimal, parts)) else (0, 0)


def _native() -> Any:
    return sys.modules.get("torch._C._distributed_c10d")
