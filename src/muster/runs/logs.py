"""Reads back the stdout and stderr of an attempt's ranks."""

import contextlib
import os
from collections.abc import Callable, Iterator

from muster.job.model import STDERR, STDOUT
from muster.protocol.channel import CHUNK
from muster.protocol.events import Output
from muster.runs import layout


class LogReader:
    """Reads the logs of the `wanted` ranks. Each call continues from where the last one ended."""

    def __init__(self, folder: str, attempt: int, wanted: Callable[[int], bool]) -> None:
        self._folder, self._attempt, self._wanted = folder, attempt, wanted
        self._offsets: dict[tuple[int, int], int] = {}
        self._records_read = 0

    def so_far(self) -> Iterator[Output]:
        """Yield the new output, in the order in which it arrived."""
        path = os.path.join(self._folder, layout.order_file(self._attempt))
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as order:
            order.seek(self._records_read * layout.ORDER_RECORD.size)
            while len(record := order.read(layout.ORDER_RECORD.size)) == layout.ORDER_RECORD.size:
                self._records_read += 1
                rank, stream, length = layout.ORDER_RECORD.unpack(record)
                if self._wanted(rank):
                    yield from self._read(rank, stream, length)

    def to_the_end(self, size: int) -> Iterator[Output]:
        """Yield all remaining output of `size` ranks, even what the order file missed, and then end each stream."""
        yield from self.so_far()
        for rank in filter(self._wanted, range(size)):
            for stream in (STDOUT, STDERR):
                yield from self._read(rank, stream, 1 << 62)
                yield Output(rank, stream, b"")

    def _read(self, rank: int, stream: int, length: int) -> Iterator[Output]:
        path = os.path.join(self._folder, layout.log_file(self._attempt, rank, stream))
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as log:
            log.seek(self._offsets.get((rank, stream), 0))
            while length and (data := log.read(min(length, 16 * CHUNK))):
                length -= len(data)
                self._offsets[rank, stream] = log.tell()
                yield Output(rank, stream, data)
