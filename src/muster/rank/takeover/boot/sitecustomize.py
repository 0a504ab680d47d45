"""The way into every Python process of a command. It stays on PYTHONPATH, for the process's own children.

Any Python on the machine may load this file, so it keeps to syntax that all of them can read.
"""

import os
import sys


def _enter():  # type: ignore[no-untyped-def]
    here = os.path.dirname(os.path.abspath(__file__))
    package = sys.modules.setdefault("_muster_rank", type(sys)("_muster_rank"))
    package.__path__ = [os.path.dirname(os.path.dirname(here))]
    __import__("_muster_rank.takeover.startup").takeover.startup.enter()


if sys.version_info >= (3, 8):  # noqa: UP036
    del sys.modules[__name__]
    try:
        _enter()  # type: ignore[no-untyped-call]
    finally:
        sys.path[:] = [
            entry for entry in sys.path if os.path.abspath(entry) != os.path.dirname(os.path.abspath(__file__))
        ]
        # The user's own. Where there is none, `site` expects this ImportError and says nothing.
        __import__("sitecustomize")
