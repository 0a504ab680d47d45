"""Keeps a program's import profile in the job's scratch folder while the job runs.

Ranks write to the profile as they import and as they exit. Its lasting place is on the disk of the runs, and a stall
there must not hold them up.
"""

import contextlib
import os
import select

from muster.system import processes
from muster.system.event_loop import Loop

_SUFFIXES = ("", ".rank0", ".rank1")  # the files that `rank/warm/profile.py` reads
_COPY_EVERY = 5.0
_END_WAIT = 1.0


class WorkingProfile:
    def __init__(self, loop: Loop, lasting: str, scratch: str) -> None:
        self.lasting, self.path = lasting, os.path.join(scratch, os.path.basename(lasting))
        self.copier: int | None = None  # the pid of the last process that copied it back
        self._loop = loop
        self._copier_end: int | None = None  # readable once that process has ended
        try:
            os.makedirs(scratch, mode=0o700, exist_ok=True)
            for suffix in _SUFFIXES:
                _copy(lasting + suffix, self.path + suffix)
        except OSError:
            self.path = lasting
        self._copied = self._versions()
        self._timer = loop.after(_COPY_EVERY, self._copy_regularly)

    def copy_back(self, patience: float = 0.0) -> None:
        """Start copying what has changed, unless the last copy is still under way after `patience`."""
        if self.path == self.lasting or not self._await_copier(patience):
            return
        versions = self._versions()
        changed = [suffix for suffix in versions if versions[suffix] != self._copied.get(suffix)]
        self._copied = versions

        def copy() -> None:
            os.closerange(0, 3)  # whoever reads one of these waits for every writer to close it
            with contextlib.suppress(OSError):
                for suffix in changed:
                    _copy(self.path + suffix, self.lasting + suffix)

        if changed:
            self._copier_end, theirs = os.pipe()
            self.copier = processes.fork("profile-writer", copy, keep=[theirs])
            os.close(theirs)

    def close(self) -> None:
        self._timer.cancel()
        self.copy_back(_END_WAIT)
        if not self._await_copier(_END_WAIT) and self._copier_end is not None:
            os.close(self._copier_end)

    def _copy_regularly(self) -> None:
        self._timer = self._loop.after(_COPY_EVERY, self._copy_regularly)
        self.copy_back()

    def _await_copier(self, patience: float) -> bool:
        if self._copier_end is not None:
            waiter = select.poll()
            waiter.register(self._copier_end, select.POLLIN)
            if not waiter.poll(patience * 1000):
                return False
            os.close(self._copier_end)
            self._copier_end = None
        return True

    def _versions(self) -> dict[str, tuple[int, int]]:
        found = {}
        for suffix in _SUFFIXES:
            with contextlib.suppress(OSError):
                status = os.stat(self.path + suffix)
                found[suffix] = status.st_ino, status.st_mtime_ns
        return found


def _copy(source: str, target: str) -> None:
    try:
        with open(source, "rb") as file:
            data, is_own = file.read(), os.fstat(file.fileno()).st_uid == os.geteuid()
    except OSError:
        return
    if is_own:  # a copy would make another user's profile pass for ours
        temporary = f"{target}.{os.urandom(4).hex()}"
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
        os.rename(temporary, target)
