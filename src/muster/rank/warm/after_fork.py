"""What a fresh process would have had of its own, and a forked rank must be given."""

from __future__ import annotations

import os
import sys
import threading

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def take_temporary_folders() -> list[Any]:
    """The `TemporaryDirectory` objects that libraries made on import. The first rank to exit would delete them."""
    tempfile, weakref = sys.modules.get("tempfile"), sys.modules.get("weakref")
    if tempfile is None or weakref is None:
        return []
    watched = [(finalizer, finalizer.peek()) for finalizer in list(weakref.finalize._registry)]
    return [
        finalizer.detach()[0]
        for finalizer, info in watched
        if info and isinstance(info[0], tempfile.TemporaryDirectory)
    ]


def make_individual(temporary_folders: list[Any]) -> None:
    # These seeded themselves on import, so every rank has the same stream. `random` sees to itself.
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        generator.seed()
    for name in ("rng", "_assumptions_rng"):
        if generator := getattr(sys.modules.get("sympy.core.random"), name, None):
            generator.seed()

    if "linecache" in sys.modules:  # it may hold the script as it was before an edit
        sys.modules["linecache"].clearcache()
    vars(threading.main_thread())["_native_id"] = threading.get_native_id()

    # Each rank gets a copy. The original stays until the job ends, for whoever has noted its name.
    for folder in temporary_folders:
        try:
            own = sys.modules["tempfile"].mkdtemp(dir=os.path.dirname(folder.name))
            sys.modules["shutil"].copytree(folder.name, own, dirs_exist_ok=True)
        except OSError:
            continue
        folder.name = own
        folder._finalizer = sys.modules["weakref"].finalize(folder, sys.modules["shutil"].rmtree, own, True)
