"""Keep a program's import profile in the job's scratch folder while the job runs.

Ranks write to the profile as they import and as they exit. Its permanent place is on the same disk as the runs, and a
stall of that disk must not block the ranks.
"""

import contextlib
import os
import select

from muster.system import processes
from muster.system.event_loop import Loop

_SUFFIXES = ("", ".rank0", ".rank1")  # the files that `rank/warm/profile.py` reads
_COPY_INTERVAL = 5.0
_CLOSE_TIMEOUT = 1.0


class WorkingProfile:
    """A copy of the profile in the scratch folder, at `path`. A child process copies changes back regularly."""

    def __init__(self, loop: Loop, permanent_path: str, scratch: str) -> None:
        self.permanent_path, self.path = permanent_path, os.path.join(scratch, os.path.basename(permanent_path))
        self.copier: int | None = None  # the pid of the last process that copied it back
        self._loop = loop
        self._copier_end: int | None = None  # readable once that process has ended
        try:
            os.makedirs(scratch, mode=0o700, exist_ok=True)
            for suffix in _SUFFIXES:
                _copy(permanent_path + suffix, self.path + suffix)
        except OSError:
            self.path = permanent_path
        self._copied = self._versions()
        self._timer = loop.after(_COPY_INTERVAL, self._copy_regularly)

    def copy_back(self, timeout: float = 0.0) -> None:
        """Start copying the changed files back, unless the previous copy is still running after `timeout` seconds."""
        if self.path == self.permanent_path or not self._await_copier(timeout):
            return
        versions = self._versions()
        changed = [suffix for suffix in versions if versions[suffix] != self._copied.get(suffix)]
        self._copied = versions

        def copy() -> None:
            os.closerange(0, 3)  # a reader of the standard streams waits until every writer has closed them
            with contextlib.suppress(OSError):
                for suffix in changed:
                    _copy(self.path + suffix, self.permanent_path + suffix)

        if changed:
            self._copier_end, child_end = os.pipe()
            self.copier = processes.fork("profile-writer", copy, keep=[child_end])
            os.close(child_end)

    def close(self) -> None:
        """Copy the profile back for the last time, waiting only briefly for the disk."""
        self._timer.cancel()
        self.copy_back(_CLOSE_TIMEOUT)
        if not self._await_copier(_CLOSE_TIMEOUT) and self._copier_end is not None:
            os.close(self._copier_end)

    def _copy_regularly(self) -> None:
        self._timer = self._loop.after(_COPY_INTERVAL, self._copy_regularly)
        self.copy_back()

    def _await_copier(self, timeout: float) -> bool:
        if self._copier_end is not None:
            waiter = select.poll()
            waiter.register(self._copier_end, select.POLLIN)
            if not waiter.poll(timeout * 1000):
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
    if is_own:  # a copy would make another user's profile look like this user's
        temporary = f"{target}.{os.urandom(4).hex()}"
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
        os.rename(temporary, target)
