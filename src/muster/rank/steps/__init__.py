"""Find a rank's step and loss when the script does not call `muster.progress`.

Each module here is loaded once the script has imported the library that it is named for, and writes to the progress
page. It watches the functions through which that library calls its callbacks. It adds no callback of its own, because a
script can see those, and they are pickled and stored in checkpoints.

`saving.py` also has Trainer and Lightning write a checkpoint when the job is asked to stop.
"""

from __future__ import annotations

import os
import sys

from ..import_hooks import call_after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

TURNED_OFF = "MUSTER_NO_AUTO_PROGRESS"  # the environment variable that --no-auto-progress sets

# For each module that is watched: the module here that watches it, the oldest version of its library that is known, and
# the first that is not. Any other version is left alone.
_WATCHED = {
    "torch": ("optimizers", (2, 3), (3, 0)),
    "accelerate": ("accelerate", (1, 0), (2, 0)),
    "transformers.trainer_callback": ("trainer", (4, 46), (6, 0)),
    "lightning.pytorch": ("lightning", (2, 2), (3, 0)),
    "pytorch_lightning": ("lightning", (2, 2), (3, 0)),
    "deepspeed": ("deepspeed", (0, 15), (1, 0)),
}
_awaited: set[str] = set()


class WithoutHook:
    """In a process of a `muster exec` command that has no hook: the function that makes it an own rank."""

    register: Callable[[], object] | None = None


def watch_libraries() -> None:
    """Watch each known library from the moment that it is imported, which may have passed."""
    if os.environ.get(TURNED_OFF) == "1":
        return
    for name in _WATCHED:
        if name not in _awaited:  # an own rank gets a new hook for each process group that it joins
            _awaited.add(name)
            call_after_import(name, _watch)


def _watch(module: Any) -> None:
    try:
        watcher, oldest, unknown = _WATCHED[module.__name__]
        version = sys.modules[module.__name__.partition(".")[0]].__version__
        if oldest <= tuple(map(int, version.split(".")[:2])) < unknown:
            __import__(f"{__name__}.{watcher}", fromlist=["watch"]).watch(module)
    except Exception:  # the library is not built as expected, and the script's import must not fail for that
        pass
