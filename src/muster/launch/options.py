"""The options that every way of launching shares. Each has the meaning of the flag with its name."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from muster.job.model import HANG_WARN, HOST_TIMEOUT

Notify = Callable[[str], None]  # receives each notice for the user


class Options(NamedTuple):
    script: str
    args: Sequence[str] = ()
    module: bool = False
    no_python: bool = False
    ranks: int | None = None  # per host
    hosts: str | None = None
    hostfile: str | None = None
    include: str = ""
    exclude: str = ""
    nnodes: tuple[int, int] | None = None  # the fewest and the most hosts
    spares: int = 0
    python: Sequence[str] = ()  # each is PATH or HOST=PATH
    launcher_python: str | None = None  # the interpreter of the launcher that Muster stands in for
    env: Sequence[str] = ()  # each is KEY or KEY=VALUE
    name: str | None = None
    cold: bool = False
    keep_warm: float = 0.0
    no_check: bool = False
    megatron_helpers: bool = False
    max_restarts: int | None = None
    hang_warn: float = HANG_WARN
    hang_timeout: float | None = None
    shutdown_timeout: float | None = None
    host_timeout: float = HOST_TIMEOUT
    notify: str | None = None
    image: str | None = None
    mount: Sequence[str] = ()
    container_runtime: str | None = None
    on: str | None = None  # the scheduler that is to provide the hosts
    late_flags: tuple[str, ...] = ()  # the script's arguments that are spelt like the launcher's flags
