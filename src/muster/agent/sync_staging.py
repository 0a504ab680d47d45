"""A shipped file on its way in. It has no name until it is whole, so nothing is left of it however its writer ends."""

import contextlib
import hashlib
import os
import re
import shutil
import time

PREFIX = ".muster-sync-"
_ABANDONED_AFTER = 600.0  # another host that shares this disk may be writing a newer one


def temporary_name(folder: str) -> str:
    return os.path.join(folder, PREFIX + os.urandom(6).hex())


def remove_abandoned(folder: str) -> None:
    """A kill between naming a file and renaming it leaves one, as did every interruption of an older Muster."""
    with contextlib.suppress(OSError):
        for entry in list(os.scandir(folder)):
            is_ours = re.fullmatch(re.escape(PREFIX) + "[0-9a-f]{12}", entry.name)
            if is_ours and entry.stat(follow_symlinks=False).st_mtime < time.time() - _ABANDONED_AFTER:
                os.unlink(entry.path)


class StagedFile:
    def __init__(self, folder: str, mode: int) -> None:
        self._folder, self._mode = folder, mode
        self._hash = hashlib.sha256()
        try:
            fd = os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o600)
        except OSError:  # NFS and most FUSE mounts do not have that
            fd = os.open(name := temporary_name(folder), os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
            os.unlink(name)
        self._file = open(fd, "r+b")  # noqa: SIM115  (it stays open between pieces)

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()[:32]

    def write(self, data: bytes) -> None:
        self._hash.update(data)
        self._file.write(data)

    def publish(self, path: str) -> None:
        """By rename, since hosts that share a disk with each other all do this at once."""
        name = temporary_name(self._folder)
        try:
            self._file.flush()
            self._name(name)
            os.replace(name, path)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(name)
            raise
        finally:
            self.discard()

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()

    def _name(self, name: str) -> None:
        fd = self._file.fileno()
        try:
            os.fchmod(fd, self._mode)
            # Only with a folder's descriptor does Python ask the kernel to follow the link, which is absolute.
            os.link(f"/proc/self/fd/{fd}", name, src_dir_fd=fd, follow_symlinks=True)
        except OSError:  # a file that has been unlinked cannot be linked again
            self._file.seek(0)
            with open(os.open(name, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600), "wb") as copy:
                os.fchmod(copy.fileno(), self._mode)
                shutil.copyfileobj(self._file, copy, 1 << 20)
