"""The limit on open files. Muster raises its own, and whatever it starts inherits the user's."""

import contextlib
import fcntl
import os
import resource
from collections.abc import Iterator, Mapping

_MOST = 1 << 20
_SLOTS = 6  # the most descriptors that a program is started with
_FIRST_SLOT = 10  # above every number that a program gets one under

_users: int | None = None  # the soft limit that this process inherited, once it has raised that
_slots: list[int] = []
_null = -1


def raise_limit() -> None:
    global _users, _null
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if _users is not None or not 0 < soft < min(hard, _MOST):
        return
    with contextlib.suppress(OSError, ValueError):
        _null = os.open(os.devnull, os.O_RDONLY)
        _slots[:] = [fcntl.fcntl(_null, fcntl.F_DUPFD_CLOEXEC, _FIRST_SLOT) for _ in range(_SLOTS)]
        _set(min(hard, _MOST))
        _users = soft


def restore() -> None:
    """For a process that has been forked and has closed its descriptors, or that is about to replace itself."""
    global _users
    if _users is not None:
        _set(_users)
        _users = None


@contextlib.contextmanager
def as_the_user(fds: Mapping[int, int]) -> Iterator[Mapping[int, int]]:
    """Lower the limit while a program is started. posix_spawn then refuses descriptors above it, so this gives `fds`
    with copies from below."""
    if _users is None:
        yield fds
        return
    raised = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    copies = {target: os.dup2(fd, _slots[i], inheritable=False) for i, (target, fd) in enumerate(fds.items())}
    _set(_users)
    try:
        yield copies
    finally:
        _set(raised)
        for slot in copies.values():
            os.dup2(_null, slot, inheritable=False)


def _set(soft: int) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
