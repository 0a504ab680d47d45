"""The entry point of Muster's code in every Python process of a `muster exec` command.

This folder stays on PYTHONPATH, so that the process's own children load it too. Any Python on the machine may do so, so
this file uses only syntax that every version can parse.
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
        # Import the user's own sitecustomize. If there is none, `site` expects the ImportError and ignores it.
        __import__("sitecustomize")
