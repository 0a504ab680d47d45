"""Stop a job in which every rank starts a launcher, since each of them would run the whole job."""

from __future__ import annotations

import os
import sys

from ..import_hooks import call_after_import
from . import launchers

_MUSTER_LAUNCHES = ("run", "torchrun", "deepspeed", "exec")
_MULTI_HOST_FLAGS = ("--nnodes", "--num_machines", "--num-machines", "--config_file", "--config-file", "--no_ssh")


def exit_if_launcher(wrapper: str) -> None:
    """Exit with an error if this process, started by the script `wrapper`, is a launcher or later calls one.

    This is called for every rank but 0, because a wrapper may well start the launcher on rank 0 alone.
    """
    is_first_on_host = os.environ.get("LOCAL_RANK") == "0"
    name, first = os.path.basename(sys.argv[0]), sys.argv[1] if sys.argv[1:] else ""
    is_launcher = (
        launchers.current_launcher() is not None
        or (name, first) == ("accelerate", "launch")
        or (name == "muster" and first in _MUSTER_LAUNCHES)
    )
    # One wrapper on each host may start that host's part of one job.
    joins_hosts = is_first_on_host and any(word.startswith(_MULTI_HOST_FLAGS) for word in sys.argv)
    if is_launcher and not joins_hosts:
        _exit(wrapper)
    if not is_first_on_host:

        def patch(module: object) -> None:
            vars(module)["launch_agent"] = lambda *args, **options: _exit(wrapper)

        call_after_import("torch.distributed.launcher.api", patch)


def _exit(wrapper: str) -> None:
    print(
        f"muster: error: {wrapper} starts a launcher, so each of these ranks would run the whole job\n"
        f"  hint: write `muster {wrapper}` with its arguments, which runs it once and takes over that launcher",
        file=sys.stderr,
        flush=True,
    )
    os._exit(2)
