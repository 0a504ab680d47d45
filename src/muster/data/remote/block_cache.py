"""A cache of blocks on the disk, of a fixed size, which all processes of one host share.

Blocks are appended to one file that is used as a ring, so a new block overwrites the oldest. The *head* counts all the
bytes ever appended, and a block's *position* is the head at which it was. A block is whole for as long as the head has
not passed its position by more than the ring's size, so a reader needs no lock: it copies, and then looks at the head.

Each remote file has a table with an entry for each block. It is 0 for a block that is absent, the position plus 1 for
one that has been stored, and negative while a process is fetching it.
"""

import contextlib
import fcntl
import functools
import mmap
import os
import re
import shutil
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from muster.data.cache import entries, files
from muster.data.errors import DataError, explain_write_errors

SIZE_VARIABLE = "MUSTER_STREAM_CACHE"
_DEFAULT_SIZE, _LEAST_SIZE = 10 << 30, 1 << 20
_CLAIM_SECONDS = 5.0  # After this, the process that was fetching a block may have died, and another fetches it too.
_UNUSED_FOR = 7 * 86400

Table = NDArray[np.int64]
Blocks = NDArray[np.int64]


def chosen_size() -> int:
    """Return the size that the user has set, as in 500M, 20GB or 1.5 TiB."""
    if not (text := os.environ.get(SIZE_VARIABLE, "").strip()):
        return _DEFAULT_SIZE
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])i?)?b?", text.lower())
    size = int(float(found[1]) * 1024 ** " kmgt".index(found[2] or " ")) if found else 0
    if not _LEAST_SIZE <= size <= 64 << 40:
        raise DataError(f"{SIZE_VARIABLE}={text} is not a size from 1M to 64T", hint="write it as in 20G")
    return size


def of_this_host() -> "BlockCache":
    """Return the cache of the chosen size. It starts empty after a reboot, which may have lost some of its writes."""
    boot, size = Path("/proc/sys/kernel/random/boot_id").read_text(), chosen_size()
    return _open(entries.entry_path("blocks", entries.cache_key([boot, size])), size)


@functools.cache
def _open(folder: Path, size: int) -> "BlockCache":
    """A process must have only one object for a cache, because closing any file of it would release the lock."""
    with explain_write_errors(folder):
        files.check_file_system(folder.parent)
        for other in folder.parent.iterdir():
            if min(files.age(other), files.age(other / "ring")) > _UNUSED_FOR:
                shutil.rmtree(other, ignore_errors=True)
        return BlockCache(folder, size)


class BlockCache:
    """The ring and its head."""

    def __init__(self, folder: Path, size: int) -> None:
        self.size, self._folder = size, folder
        folder.mkdir(parents=True, exist_ok=True)
        entries.mark_used(folder)
        self._fd = os.open(folder / "ring", os.O_RDWR | os.O_CREAT, 0o666)
        os.ftruncate(self._fd, size)
        self._head = self.table("head", 1)
        self._threads = threading.Lock()
        os.register_at_fork(after_in_child=lambda: setattr(self, "_threads", threading.Lock()))

    def table(self, name: str, count: int) -> Table:
        """Map the table of this name, which starts as zeros."""
        with explain_write_errors(self._folder), open(self._folder / name, "a+b") as file:
            os.posix_fallocate(file.fileno(), 0, size := 8 * max(count, 1))
            return np.frombuffer(mmap.mmap(file.fileno(), size), np.int64)

    def read(self, table: Table, block: int, start: int, stop: int) -> bytes | None:
        """Return a part of a block, or None if the cache does not have the block."""
        if (position := table.item(block) - 1) < 0:
            return None
        data = os.pread(self._fd, stop - start, position % self.size + start)
        return data if self._head.item(0) - position <= self.size else None

    def missing(self, table: Table, blocks: Blocks) -> Blocks:
        """Return those of the blocks that the cache does not have, and that nobody is fetching."""
        found = table[blocks]
        is_stored = found > max(self._head.item(0) - self.size, 0)
        return blocks[~is_stored & (found > -_milliseconds())]

    def claim(self, table: Table, blocks: Blocks) -> Blocks:
        """Mark the missing ones of these blocks as being fetched, and return them."""
        with self._locked():
            blocks = self.missing(table, blocks)
            table[blocks] = -_milliseconds(_CLAIM_SECONDS)
        return blocks

    def release(self, table: Table, blocks: Blocks) -> None:
        """Give up those of the claimed blocks that were not stored."""
        with self._locked():
            table[blocks[table[blocks] < 0]] = 0

    def store(self, table: Table, blocks: Iterable[tuple[int, memoryview]]) -> None:
        """Append blocks, each with its number."""
        with explain_write_errors(self._folder), self._locked():
            for block, data in blocks:
                position = self._head.item(0)
                if (room := self.size - position % self.size) < len(data):
                    position += room
                self._head[0] = position + len(data)
                if os.pwrite(self._fd, data, position % self.size) == len(data):
                    table[block] = position + 1

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with self._threads:
            fcntl.lockf(self._fd, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.lockf(self._fd, fcntl.LOCK_UN)


def _milliseconds(from_now: float = 0.0) -> int:
    """All processes of a host share this clock."""
    return int((time.monotonic() + from_now) * 1000)
