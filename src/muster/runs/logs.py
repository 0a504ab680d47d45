"""Reading back what an attempt's ranks wrote."""

import contextlib
import os
from collections.abc import Callable, Iterator

from muster.job.model import STDERR, STDOUT
from muster.protocol.channel import CHUNK
from muster.protocol.events import Output
from muster.runs import layout


class LogReader:
    """Each call goes on from where the last one ended."""

    def __init__(self, folder: str, attempt: int, wanted: Callable[[int], bool]) -> None:
        self._folder, self._attempt, self._wanted = folder, attempt, wanted
        self._offsets: dict[tuple[int, int], int] = {}
        self._pieces_read = 0

    def so_far(self) -> Iterator[Output]:
        """The wanted ranks' output, in the order in which it arrived."""
        path = os.path.join(self._folder, layout.order_file(self._attempt))
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as order:
            order.seek(self._pieces_read * layout.PIECE.size)
            while len(piece := order.read(layout.PIECE.size)) == layout.PIECE.size:
                self._pieces_read += 1
                rank, stream, length = layout.PIECE.unpack(piece)
                if self._wanted(rank):
                    yield from self._read(rank, stream, length)

    def to_the_end(self, size: int) -> Iterator[Output]:
        """With whatever the order file missed, and the end of each stream."""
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
