"""Recognise the work that torch's flight recorder does not count: compiling, autotuning and replaying CUDA graphs."""

from __future__ import annotations

from ..import_hooks import call_after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

# Functions that are on the stack only while something is compiled, tuned or captured, each with its folder or file.
# The folder alone would not do, because compiled code also runs below frames of dynamo and inductor.
_COMPILERS = {
    "_compile": "/torch/_dynamo/convert_frame.py",
    "compile_fx": "/torch/_inductor/",
    "compile_fx_inner": "/torch/_inductor/",  # the backward pass is compiled when it first runs
    "autotune_to_one_config": "/torch/_inductor/",
    "coordinate_descent_tuning": "/torch/_inductor/",
    "record_function": "/torch/_inductor/cudagraph_trees.py",
    "make_graphed_callables": "/torch/cuda/graphs.py",
    "_run_ninja_build": "/torch/utils/cpp_extension.py",
    "compile": "/triton/compiler/",
    "_bench": "/triton/runtime/autotuner.py",
}


class Graphs:
    """How often this process has replayed a CUDA graph. The collectives in a graph are not recorded."""

    replays = 0
    is_counted = False


def is_compiling(frame: FrameType | None) -> bool:
    """Return whether the stack that ends in `frame` is compiling or autotuning."""
    while frame is not None:
        code = frame.f_code
        if code.co_name in _COMPILERS and _COMPILERS[code.co_name] in code.co_filename:
            return True
        frame = frame.f_back
    return False


def count_graph_replays() -> None:
    """Count the calls of `CUDAGraph.replay`, once torch is imported."""
    call_after_import("torch.cuda.graphs", _wrap_replay)


def _wrap_replay(graphs: Any) -> None:
    import functools

    original = getattr(getattr(graphs, "CUDAGraph", None), "replay", None)
    if original is None or Graphs.is_counted:
        return

    @functools.wraps(original)
    def replay(*args: Any, **options: Any) -> Any:
        Graphs.replays += 1
        return original(*args, **options)

    graphs.CUDAGraph.replay, Graphs.is_counted = replay, True
