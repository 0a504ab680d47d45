"""The working directory that --sync ships, as a pod receives and unpacks it."""

import contextlib
import hashlib
import os
import tarfile
import tempfile
from collections.abc import Callable

from muster.schedulers.kubernetes.pod import settings


def archive_path() -> str | None:
    """Return where this pod has the archive, if it has."""
    return next(filter(os.path.exists, (settings.SMALL_WORKDIR_ARCHIVE, settings.WORKDIR_ARCHIVE)), None)


def is_missing(digest: str) -> bool:
    """Return whether the job has a working directory that this pod has not received."""
    return bool(digest) and archive_path() is None


def receive(read: Callable[[int], bytes], size: int, digest: str) -> None:
    """Keep the next `size` bytes as the archive. Raise `OSError` if they are not the archive that was submitted."""
    fd, temporary = tempfile.mkstemp(dir=settings.STATE)
    try:
        found = hashlib.sha256()
        with open(fd, "wb") as file:
            while size and (data := read(min(size, 1 << 20))):
                size -= file.write(data)
                found.update(data)
        if found.hexdigest() != digest:
            raise OSError("the working directory arrived incomplete")
        os.rename(temporary, settings.WORKDIR_ARCHIVE)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary)


def unpack() -> None:
    """Unpack the archive, unless this pod has done so before an earlier attempt."""
    if not os.path.isdir(settings.WORKDIR):
        os.mkdir(settings.WORKDIR)
        with tarfile.open(archive_path()) as archive:
            archive.extraction_filter = lambda member, _: member  # The user's own links may point anywhere.
            archive.extractall(settings.WORKDIR)
