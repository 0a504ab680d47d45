"""The SHA-256 of files, without reading an unchanged one twice.

A digest is remembered with the file's inode and change time as well as its size and modification time. No program can
set the change time back, so an edit is noticed whatever else it preserves.
"""

import hashlib
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from muster.data.cache import entries, files
from muster.data.cache.lease import Lease
from muster.data.errors import DataError
from muster.data.progress import Progress

_SMALL = 1 << 16  # as quick to read as a note about it
_LARGE = 1 << 24  # worth waiting for another rank's answer


def stamp(path: str) -> list[int]:
    try:
        status = os.stat(path)
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None
    return [status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns]


def compute(path: str | Path, advance: Callable[[int], None] = lambda _: None) -> str:
    digest = hashlib.sha256()
    try:
        with open(path, "rb", buffering=0) as file:
            while block := file.read(1 << 20):
                digest.update(block)
                advance(len(block))
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None
    return digest.hexdigest()


def of(path: str) -> str:
    return of_all([path])[0]


def of_all(paths: Sequence[str]) -> list[str]:
    known = {path: _recall(path) for path in paths}
    if unread := [path for path, digest in known.items() if not digest]:
        with Progress("reading", sum(stamp(path)[0] for path in unread)) as progress, ThreadPoolExecutor(4) as pool:
            try:
                # First what no other rank is reading, so that ranks share the files out among them.
                known.update(zip(unread, pool.map(lambda path: _learn(path, progress), unread), strict=True))
            except BaseException:
                progress.abandon()
                raise
            for path in unread:
                while not known[path]:
                    time.sleep(0.02)
                    known[path] = _recall(path) or _learn(path, progress)
    return [known[path] for path in paths]


def _note(path: str) -> Path:
    return entries.folder("digests", entries.key_of([os.path.realpath(path), stamp(path)[1]]))


def _recall(path: str) -> str:
    now = stamp(path)
    if now[0] <= _SMALL:
        return compute(path)
    place = _note(path)
    if not isinstance(note := files.recall(place), list) or note[:-1] != [now]:
        return ""
    entries.mark_used(place)
    return str(note[-1])


_leases: dict[Path, Lease] = {}  # each has to watch its holder over several calls


def _learn(path: str, progress: Progress) -> str:
    """Empty while another process is at it."""
    if stamp(path)[0] < _LARGE:
        return _read(path, progress)
    note = _note(path)
    try:
        with _leases.setdefault(note, Lease(note.with_name(f".{note.name}.lease"))).attempt() as held:
            return (_recall(path) or _read(path, progress)) if held else ""
    except OSError:  # a cache that cannot be written
        return _read(path, progress)


def _read(path: str, progress: Progress) -> str:
    before = stamp(path)
    # An edit within the same tick of the file system's clock would leave the change time as it is. So let the tick end.
    tick = 0.02 if before[3] % 10**9 else 2.0
    time.sleep(max(0.0, min(tick, tick - (time.time() - before[3] / 1e9))))
    digest = compute(path, progress.advance)
    if stamp(path) != before:
        raise changed(path)
    files.remember(_note(path), [before, digest])
    return digest


def changed(name: str) -> DataError:
    return DataError(f"{name} changed while it was being read", hint="let whatever writes it finish, and run again")
