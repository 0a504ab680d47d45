"""The limit on open files (`ulimit -n`). Muster raises its own, while the programs that it starts keep the user's."""

import contextlib
import fcntl
import os
import resource
from collections.abc import Iterator, Mapping

_MAX_LIMIT = 1 << 20
_SLOTS = 6  # the most file descriptors that a new program is given
_FIRST_SLOT = 10  # above every number under which a new program gets a file descriptor

_user_limit: int | None = None  # the soft limit that this process inherited, or None until it has been raised
_slots: list[int] = []  # low file descriptors that are reserved for `with_user_limit`
_null = -1


def raise_limit() -> None:
    """Raise this process's soft limit as far as allowed, and remember the user's."""
    global _user_limit, _null
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if _user_limit is not None or not 0 < soft < min(hard, _MAX_LIMIT):
        return
    with contextlib.suppress(OSError, ValueError):
        _null = os.open(os.devnull, os.O_RDONLY)
        _slots[:] = [fcntl.fcntl(_null, fcntl.F_DUPFD_CLOEXEC, _FIRST_SLOT) for _ in range(_SLOTS)]
        _set_soft_limit(min(hard, _MAX_LIMIT))
        _user_limit = soft


def restore() -> None:
    """Restore the user's limit, in a forked child that has closed its files or in a process that is about to `exec`."""
    global _user_limit
    if _user_limit is not None:
        _set_soft_limit(_user_limit)
        _user_limit = None


@contextlib.contextmanager
def with_user_limit(fds: Mapping[int, int]) -> Iterator[Mapping[int, int]]:
    """Lower the limit to the user's while a program is started.

    `posix_spawn` then refuses file descriptors above that limit, so this yields `fds` with low-numbered copies.
    """
    if _user_limit is None:
        yield fds
        return
    raised = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    copies = {target: os.dup2(fd, _slots[i], inheritable=False) for i, (target, fd) in enumerate(fds.items())}
    _set_soft_limit(_user_limit)
    try:
        yield copies
    finally:
        _set_soft_limit(raised)
        for slot in copies.values():
            os.dup2(_null, slot, inheritable=False)


def _set_soft_limit(soft: int) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
