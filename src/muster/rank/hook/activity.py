"""Say from a rank's stack what it is doing, in one of the words of `protocol.profiles.Activity`.

This runs a few times a second in every rank, so it looks only at the names of files and functions, and at one line.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

_DATA_FILES = (
    "/torch/utils/data/",
    "/torchdata/",
    "/accelerate/data_loader.py",
    "/datasets/iterable_dataset.py",
    "/webdataset/",
    "/nvidia/dali/",
    "/muster/data/",
)
_DATA_FUNCTIONS = ("get_batch", "next_batch")
_SAVING_FILES = ("/torch/distributed/checkpoint/", "/muster/checkpoint/saves/", "/muster/checkpoint/snapshots/")
_SAVING_PREFIXES = ("save_", "savez", "write_checkpoint", "dump_checkpoint")
_NOT_SAVING = ("save_for_backward", "save_for_forward", "save_hyperparameters", "save_loggers_on_train_batch_end")
_EVALUATING_FUNCTIONS = frozenset(
    "do_eval estimate_loss eval eval_batch eval_epoch eval_model eval_step evaluate evaluate_model "  # noqa: SIM905
    "evaluation evaluation_loop run_eval run_evaluation run_validation validate validation validation_step".split()
)
_COLLECTIVE_FILES = ("/torch/distributed/distributed_c10d.py", "/torch/distributed/_functional_collectives.py")
# Under gloo, DDP waits for its all-reduces in native code that these files call.
_MAY_WAIT_FOR_GLOO = ("/torch/autograd/", "/torch/nn/parallel/")
_DEVICE_WAITS = (".item()", ".cpu()", ".tolist()", "synchronize(")
_IDLE_FILES = ("/threading.py", "/queue.py", "/selectors.py", "/connection.py")

_MAX_KNOWN = 4096
# The activity of each file and function. Importing functools for its cache would slow the start of every rank.
_known: dict[tuple[str, str], str] = {}


def classify(frame: FrameType | None, *, has_unfinished_collective: bool) -> str:
    """Return the activity of the stack that ends in `frame`."""
    if frame is None:
        return "other"
    found = _activities_on_stack(frame)
    for activity in ("saving", "evaluating", "data"):  # an evaluation loads data too, and a save calls collectives
        if activity in found:
            return activity
    file = frame.f_code.co_filename
    if file.endswith(_COLLECTIVE_FILES):
        return "collectives"
    # On a GPU a collective is only queued, so waiting for one cannot be told from waiting for any other kernel.
    if getattr(sys.modules.get("torch.cuda"), "_initialized", False):
        line = _source(frame)
        return "device" if any(call in line for call in _DEVICE_WAITS) else "other"
    if has_unfinished_collective and (any(part in file for part in _MAY_WAIT_FOR_GLOO) or ".wait(" in _source(frame)):
        return "collectives"
    return "other"


def is_saving_in_background(frame: FrameType) -> bool:
    """Return whether a thread other than the training's is at work on a checkpoint."""
    return not frame.f_code.co_filename.endswith(_IDLE_FILES) and "saving" in _activities_on_stack(frame)


def _activities_on_stack(frame: FrameType | None) -> set[str]:
    found = set()
    while frame is not None:
        place = frame.f_code.co_filename, frame.f_code.co_name
        if place not in _known:
            if len(_known) >= _MAX_KNOWN:
                _known.clear()
            _known[place] = _activity_of(*place)
        found.add(_known[place])
        frame = frame.f_back
    return found


def _activity_of(file: str, function: str) -> str:
    name = function.lstrip("_")
    is_save_call = name == "save" or (name.startswith(_SAVING_PREFIXES) and name not in _NOT_SAVING)
    if is_save_call or any(part in file for part in _SAVING_FILES):
        return "saving"
    if name in _EVALUATING_FUNCTIONS or file.endswith("/loops/evaluation_loop.py"):
        return "evaluating"
    return "data" if name in _DATA_FUNCTIONS or any(part in file for part in _DATA_FILES) else ""


def _source(frame: FrameType) -> str:
    import linecache

    return linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
