"""The tokens of a remote corpus, which are fetched in blocks as they are needed, or ahead of that."""

import contextlib
import copy
import os
import queue
import threading
import time
import uuid
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from muster import formatting
from muster.data.cache import entries
from muster.data.corpus import manifest
from muster.data.errors import DataError
from muster.data.remote import block_cache, errors, objects
from muster.data.remote.block_cache import Blocks
from muster.data.remote.objects import RemoteFile

PATIENCE = 3600.0  # Training waits this many seconds for a store that does not answer.
_MOST_BYTES = 4 << 20  # Of one round of requests.
_THREADS = 3
_HINT = "check the store and the network, and restart the job"


class RemoteTokens:
    """Stands in for the NumPy array of all tokens. An index or a slice reads them."""

    def __init__(
        self, address: str, file: RemoteFile, dtype: np.dtype[Any], checksums: NDArray[np.uint32] | None
    ) -> None:
        self.dtype, self.itemsize, self.nbytes = dtype, dtype.itemsize, file.size or 0
        self.block_size = manifest.block_size(self.nbytes)
        self.cache = block_cache.of_this_host()
        if self.cache.size < 8 * self.block_size:
            hint = f"raise {block_cache.SIZE_VARIABLE} to {formatting.size(64 * self.block_size)} or more"
            raise DataError(f"the cache is too small for the blocks of {file.name}", hint=hint)
        self._address, self._checksums = address, checksums
        self._files = {os.getpid(): file}
        self._count = -(-self.nbytes // self.block_size)
        key = entries.cache_key([address, self.nbytes, file.version or uuid.uuid4().hex, checksums is not None])
        self._table = self.cache.table(key, self._count)

    def __len__(self) -> int:
        return self.nbytes // self.itemsize

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            position = range(len(self))[index]
            return self[position : position + 1][0]
        start, stop, step = index.indices(len(self))
        if step < 0:
            return self[stop + 1 : start + 1][::step]
        return np.frombuffer(self.read(start * self.itemsize, stop * self.itemsize), self.dtype)[::step]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[:], dtype)

    def read(self, start: int, stop: int) -> bytes:
        """Return the bytes between two offsets."""
        size = self.block_size
        first, last = start // size, (stop - 1) // size
        if stop <= start:
            return b""
        if first == last:
            return self._read_in_block(first, start - first * size, stop - first * size)
        parts, at_once = [], max(min(_MOST_BYTES, self.cache.size // 4) // size, 1)
        for block in range(first, last + 1):
            if (block - first) % at_once == 0 and last - block > 1:
                self._fetch(np.arange(block, min(block + at_once, last + 1)))
            parts.append(self._read_in_block(block, max(start - block * size, 0), min(stop - block * size, size)))
        return b"".join(parts)

    def request(self, starts: NDArray[Any], stops: NDArray[Any], *, is_ahead: bool) -> None:
        """Fetch the tokens between each start and its stop. With `is_ahead`, do so in the background."""
        per_block = self.block_size // self.itemsize
        blocks = expand_ranges(starts // per_block, np.minimum((stops - 1) // per_block + 1, self._count))
        blocks = in_order_once(self.cache.missing(self._table, blocks))
        at_once = max(_MOST_BYTES // self.block_size, 1)
        for first in range(0, len(blocks), at_once):
            if is_ahead:
                _in_background(self._fetch, blocks[first : first + at_once])
            else:
                self._fetch(blocks[first : first + at_once])

    def _read_in_block(self, block: int, start: int, stop: int) -> bytes:
        while (data := self.cache.read(self._table, block, start, stop)) is None:
            if fetched := self._fetch(np.array([block])):
                return bytes(fetched[block][start:stop])
            time.sleep(0.001)  # Another thread or process is fetching it.
        return data

    def _fetch(self, blocks: Blocks) -> dict[int, memoryview]:
        """Fetch, store and return those of the blocks that nobody has or is fetching."""
        if not len(self.cache.missing(self._table, blocks)):
            return {}
        claimed = np.sort(self.cache.claim(self._table, blocks))
        if not len(claimed):
            return {}
        try:
            fetched = errors.patiently(lambda: self._download(claimed), self._file().name, PATIENCE, _HINT)
            self.cache.store(self._table, fetched.items())
        finally:
            self.cache.release(self._table, claimed)
        return fetched

    def _download(self, blocks: Blocks) -> dict[int, memoryview]:
        file, size = self._file(), self.block_size
        # A request costs more than a few blocks do, so runs with a small gap between them are joined.
        runs = [run.tolist() for run in np.split(blocks, np.flatnonzero(np.diff(blocks) * size > 1 << 18) + 1)]
        ranges = [(run[0] * size, min((run[-1] + 1) * size, self.nbytes)) for run in runs]
        fetched = {
            block: memoryview(data)[(block - run[0]) * size : (block - run[0] + 1) * size]
            for run, data in zip(runs, file.read_ranges(ranges), strict=True)
            for block in run
        }
        checksums = self._checksums
        damaged = [] if checksums is None else [n for n, data in fetched.items() if zlib.crc32(data) != checksums[n]]
        if damaged or checksums is None:
            file.check_unchanged()
        if damaged:
            raise DataError(
                f"{file.name} is damaged",
                evidence=f"the {formatting.size(size)} from byte {damaged[0] * size:,} do not match their checksum",
                hint="upload the corpus again, or prepare it again",
            )
        return fetched

    def _file(self) -> RemoteFile:
        """A forked process, such as a DataLoader's worker, cannot use its parent's connections."""
        if (pid := os.getpid()) not in self._files:
            file = copy.copy(next(iter(self._files.values())))
            file.system, file.path = objects.open_url(self._address)
            self._files[pid] = file
        return self._files[pid]


def expand_ranges(starts: NDArray[Any], stops: NDArray[Any]) -> NDArray[np.int64]:
    """Return the integers of each range, one range after another."""
    counts = np.maximum(stops - starts, 0).astype(np.int64)
    result: NDArray[np.int64] = np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
    return result


def in_order_once(numbers: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return each number once, in the order in which they first occur."""
    return numbers[np.sort(np.unique(numbers, return_index=True)[1])]


_queues: dict[int, "queue.SimpleQueue[tuple[Callable[[Blocks], object], Blocks]]"] = {}


def _in_background(fetch: Callable[[Blocks], object], blocks: Blocks) -> None:
    """The threads are daemons, so that an outage does not hold up the process's exit."""

    def work(tasks: "queue.SimpleQueue[tuple[Callable[[Blocks], object], Blocks]]") -> None:
        while True:
            fetch, blocks = tasks.get()
            with contextlib.suppress(DataError):  # It is raised again when one of those blocks is read.
                fetch(blocks)

    if (pid := os.getpid()) not in _queues:
        _queues[pid] = queue.SimpleQueue()
        for _ in range(_THREADS):
            threading.Thread(target=work, args=(_queues[pid],), name="muster fetch", daemon=True).start()
    _queues[pid].put((fetch, blocks))
