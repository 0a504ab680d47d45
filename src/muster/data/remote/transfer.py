"""Copying whole files from a URL into the cache: in parallel parts, and going on from where a transfer broke."""

import os
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from muster.data.cache import entries
from muster.data.progress import Progress
from muster.data.remote import errors
from muster.data.remote.objects import RemoteFile

PATIENCE = 120.0  # A transfer is given up once it has failed for this many seconds with no byte arriving.
THREADS = 8
_PART = 16 << 20

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def copy_path(address: str, name: str, version: str) -> Path:
    """Return the path of a remote file's copy in the cache.

    URLs that lead to the same file share a copy, unless they have credentials or a query, which the name omits.
    """
    private = "" if address == errors.redact(address) else address
    return entries.entry_path("downloads", entries.cache_key([private, name, version])) / "file"


def cached_copy(address: str, name: str, version: str, download: Callable[[Path], None]) -> Path:
    """Return a remote file's copy, after one process has called `download`.

    That is given a path whose directory outlasts a failure, so that the next call can go on with what is there.
    """
    copy = copy_path(address, name, version)
    partial = copy.parent.with_name(f".{copy.parent.name}.partial")

    def build(scratch: Path) -> None:
        partial.mkdir(exist_ok=True)
        download(partial / "file")
        os.rename(partial / "file", scratch / copy.name)
        shutil.rmtree(partial, ignore_errors=True)

    entries.build_once(copy.parent, build, name)
    return copy


def in_parallel(function: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    """Do as `map` does, on several threads. After a failure, the calls that have not begun are dropped."""
    if len(items) < 2:
        return list(map(function, items))
    pool = ThreadPoolExecutor(THREADS)
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


def download(system: Any, path: str, name: str, target: Path) -> None:
    """Download one file. Beside `target` is an empty file for each part that has arrived."""
    file = errors.patiently(lambda: RemoteFile(system, path, name), name, PATIENCE)
    size = file.size or 0
    if size <= _PART or not errors.patiently(lambda: _serves_parts(file), name, PATIENCE):
        errors.patiently(lambda: system.get_file(path, str(target)), name, PATIENCE)
    else:
        with Progress("downloading", size) as progress, open(os.open(target, os.O_WRONLY | os.O_CREAT), "wb") as copy:

            def fetch_part(start: int) -> None:
                stop, mark = min(start + _PART, size), target.with_name(f"part-{start}")
                if not mark.exists():
                    (data,) = errors.patiently(lambda: file.read_ranges([(start, stop)]), name, PATIENCE)
                    _write_at(copy.fileno(), data, start)
                    mark.touch()
                progress.advance(stop - start)

            in_parallel(fetch_part, range(0, size, _PART))
    errors.patiently(file.check_unchanged, name, PATIENCE)
    for mark in target.parent.glob("part-*"):
        mark.unlink()


def _serves_parts(file: RemoteFile) -> bool:
    """A plain web server may answer a request for a part with the whole file, which fsspec's files notice at once."""
    with file.system.open(file.path, "rb", cache_type="none") as opened:
        try:
            opened.seek(1)
            return len(opened.read(1)) == 1
        except ValueError:
            return False


def _write_at(fd: int, data: bytes, offset: int) -> None:
    written = 0
    while written < len(data):
        written += os.pwrite(fd, memoryview(data)[written:], offset + written)
    os.fsync(fd)  # The part's mark must not reach the disk before the part does.
