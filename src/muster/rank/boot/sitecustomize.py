"""The way into a Python process that Muster started. It leaves no trace for the process's own children to find."""

import os
import sys


def _enter() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    sys.path_importer_cache.pop(here, None)
    role, _, settings = os.environ.pop("MUSTER_HOOK", "").partition(":")
    had_path, _, settings = settings.partition(":")
    entries = [entry for entry in os.environ.pop("PYTHONPATH", "").split(os.pathsep) if entry != here]
    if entries or had_path:
        os.environ["PYTHONPATH"] = os.pathsep.join(entries)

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
        __import__("_muster_rank.takeover.second_launch").takeover.second_launch.refuse(
            os.environ.pop("MUSTER_WRAPPER")
        )
    if role:
        __import__("_muster_rank.hook.hook").hook.hook.install(settings)


del sys.modules[__name__]
try:
    _enter()
finally:
    # The user's own. Where there is none, `site` expects this ImportError and says nothing.
    __import__("sitecustomize")
