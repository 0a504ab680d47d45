"""The entry point of Muster's code in a rank, a worker or the warm parent.

The agent puts this folder on PYTHONPATH, so Python imports this file at startup. It restores PYTHONPATH and `sys.path`,
so that the script and its children see no trace of that. Then it installs the hook and imports the user's own
`sitecustomize`.

A rank may start any version of Python, so this file uses only syntax that every version can parse.
"""

import os
import sys


def _enter():  # type: ignore[no-untyped-def]
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    sys.path_importer_cache.pop(here, None)
    role, _, settings = os.environ.pop("MUSTER_HOOK", "").partition(":")
    had_path, _, settings = settings.partition(":")
    entries = [entry for entry in os.environ.pop("PYTHONPATH", "").split(os.pathsep) if entry != here]
    if entries or had_path:
        os.environ["PYTHONPATH"] = os.pathsep.join(entries)
    if sys.version_info < (3, 8):  # noqa: UP036
        return

    package = sys.modules["_muster_rank"] = type(sys)("_muster_rank")
    package.__path__ = [os.path.dirname(here)]
    if os.environ.get("MUSTER_MEGATRON_HELPERS") == "1":
        __import__("_muster_rank.megatron_helpers").megatron_helpers.install()
    if role == "parent":
        try:
            settings = __import__("_muster_rank.warm.parent").warm.parent.serve()
        except BaseException:
            # This process has the script's command line. Only a forked rank may get past here and run it.
            sys.excepthook(*sys.exc_info())
            os._exit(1)
    if "MUSTER_WRAPPER" in os.environ:
        duplicate_launch = __import__("_muster_rank.takeover.duplicate_launch").takeover.duplicate_launch
        duplicate_launch.exit_if_launcher(os.environ.pop("MUSTER_WRAPPER"))
    if role:
        __import__("_muster_rank.hook.hook").hook.hook.install(settings, is_worker=role == "worker")


_this_module = sys.modules.pop(__name__)  # without a reference, Python 2 would clear this module's globals
try:
    _enter()  # type: ignore[no-untyped-call]
finally:
    # Import the user's own sitecustomize. If there is none, `site` expects the ImportError and ignores it.
    __import__("sitecustomize")
