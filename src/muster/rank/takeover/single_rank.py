"""Follows the only rank of `muster run` into the Python processes that it starts, which may turn out to be ranks.

The rank's own environment and import system stay as they are until it starts a child, because most never do.
"""

from __future__ import annotations

import _posixsubprocess
import os
import sys

from . import own_ranks, variables

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_ARGV, _ENVIRONMENT = 0, 5  # among the arguments of fork_exec, in every version of Python
_LAUNCHERS = ("torchrun", "deepspeed", "accelerate")


def follow_children(address: str) -> None:
    store = os.environ.get("MASTER_PORT", ""), os.environ.get("TORCHELASTIC_RUN_ID", "")
    settings = ":".join([address, str(os.getpid()), *store])
    original_fork_exec: Any = _posixsubprocess.fork_exec
    original_posix_spawn = os.posix_spawn

    def for_child(argv: Any, env: dict[str, str]) -> dict[str, str] | None:
        """Return the environment with the hook, or None for a child that is not to have it."""
        name = os.path.basename(os.fsdecode(argv[0])) if argv else ""
        if not (name.startswith("python") or name in _LAUNCHERS) or "MUSTER_HOOK" in env or variables.OWN_RANKS in env:
            return None
        own_ranks.watch(settings)  # this process may join its children's group
        return {**variables.with_boot(env), variables.OWN_RANKS: settings}

    def fork_exec(*args: Any) -> Any:
        given = args[_ENVIRONMENT]
        env = dict(os.environ) if given is None else dict(os.fsdecode(each).partition("=")[::2] for each in given)
        hooked = for_child(args[_ARGV], env)
        if hooked is not None:
            entries = [os.fsencode(f"{name}={value}") for name, value in hooked.items()]
            args = (*args[:_ENVIRONMENT], entries, *args[_ENVIRONMENT + 1 :])
        return original_fork_exec(*args)

    def posix_spawn(path: Any, argv: Any, env: Any, /, **options: Any) -> int:
        given = os.environ if env is None else env
        hooked = for_child(argv, {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()})
        return original_posix_spawn(path, argv, hooked or env, **options)

    # subprocess and multiprocessing start every child through one of these.
    _posixsubprocess.fork_exec = fork_exec
    os.posix_spawn = posix_spawn
    if hasattr(sys.modules.get("subprocess"), "_fork_exec"):
        vars(sys.modules["subprocess"])["_fork_exec"] = fork_exec
    os.register_at_fork(before=lambda: own_ranks.watch(settings))
