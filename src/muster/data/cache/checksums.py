"""SHA-256 checksums of files, cached so that an unchanged file is never read twice.

A checksum is cached with the file's inode and ctime as well as its size and mtime. No program can set the ctime back,
so an edit is noticed even if it preserves the size and the mtime.
"""

import hashlib
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from muster.data.cache import entries, files
from muster.data.cache.lease import Lease
from muster.data.errors import DataError
from muster.data.progress import Progress

_SMALL = 1 << 16  # a file this small is as quick to hash as to look up in the cache
_LARGE = 1 << 24  # for a file this large, it pays to wait for the rank that is already hashing it


class FileState(NamedTuple):
    """The parts of `os.stat` that show whether a file has changed."""

    size: int
    inode: int
    mtime_ns: int
    ctime_ns: int


def file_state(path: str) -> FileState:
    """Return a file's current state, or raise a `DataError` if the file cannot be read."""
    try:
        status = os.stat(path)
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None
    return FileState(status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)


def sha256(path: str | Path, advance: Callable[[int], None] = lambda _: None) -> str:
    """Read a file and return its SHA-256, calling `advance` with the size of each block."""
    digest = hashlib.sha256()
    try:
        with open(path, "rb", buffering=0) as file:
            while block := file.read(1 << 20):
                digest.update(block)
                advance(len(block))
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None
    return digest.hexdigest()


def cached_sha256(path: str) -> str:
    """Return the SHA-256 of a file, from the cache if the file is unchanged."""
    return cached_sha256s([path])[0]


def cached_sha256s(paths: Sequence[str]) -> list[str]:
    """Return the SHA-256 of each file, from the cache where possible. Ranks share the reading of large files."""
    known = {path: _look_up(path) for path in paths}
    if unread := [path for path, digest in known.items() if not digest]:
        with (
            Progress("computing checksums", sum(file_state(path).size for path in unread)) as progress,
            ThreadPoolExecutor(4) as pool,
        ):
            try:
                # Start with the files that no other rank is reading, so that the ranks divide the work.
                known.update(
                    zip(unread, pool.map(lambda path: _compute_under_lease(path, progress), unread), strict=True)
                )
            except BaseException:
                progress.abandon()
                raise
            for path in unread:
                while not known[path]:
                    time.sleep(0.02)
                    known[path] = _look_up(path) or _compute_under_lease(path, progress)
    return [known[path] for path in paths]


def _record_path(path: str) -> Path:
    return entries.entry_path("digests", entries.cache_key([os.path.realpath(path), file_state(path).inode]))


def _look_up(path: str) -> str:
    """Return a file's checksum if it is cached or cheap to compute, or else ""."""
    now = file_state(path)
    if now.size <= _SMALL:
        return sha256(path)
    record_path = _record_path(path)
    if not isinstance(record := files.try_read_json(record_path), list) or record[:-1] != [list(now)]:
        return ""
    files.touch(record_path)
    return str(record[-1])


_leases: dict[Path, Lease] = {}  # kept between calls, since a lease has to watch its holder over time


def _compute_under_lease(path: str, progress: Progress) -> str:
    """Compute a file's checksum, or return "" while another process is computing it."""
    if file_state(path).size < _LARGE:
        return _compute_and_cache(path, progress)
    record = _record_path(path)
    try:
        with _leases.setdefault(record, Lease(record.with_name(f".{record.name}.lease"))).try_acquire() as held:
            return (_look_up(path) or _compute_and_cache(path, progress)) if held else ""
    except OSError:  # the cache is not writable
        return _compute_and_cache(path, progress)


def _compute_and_cache(path: str, progress: Progress) -> str:
    before = file_state(path)
    # An edit within the same tick of the file system's clock would not change the ctime, so wait for the tick to end.
    tick = 0.02 if before.ctime_ns % 10**9 else 2.0
    time.sleep(max(0.0, min(tick, tick - (time.time() - before.ctime_ns / 1e9))))
    digest = sha256(path, progress.advance)
    if file_state(path) != before:
        raise changed_error(path)
    files.try_write_json(_record_path(path), [before, digest])
    return digest


def changed_error(name: str) -> DataError:
    """Return the error for an input that was modified during a read."""
    return DataError(
        f"{name} changed while it was being read", hint="wait until the file is completely written, and run again"
    )
