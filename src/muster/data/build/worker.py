"""The process that tokenises. It takes parts until none is left."""

import collections
import contextlib
import os
import pickle
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from muster.data.build.request import Malformed, Task
from muster.data.build.shards import Parts
from muster.data.cache import checksums
from muster.data.corpus import writer
from muster.data.errors import DataError, writing
from muster.data.formats import base, registry
from muster.data.tokenizers import encoders, fastokens

_WORTH_HASTE = 1 << 20  # bytes of input: less is done before fastokens has loaded
_IN_FLIGHT = 2  # so that the next part is read while one is encoded


class Order(NamedTuple):
    task: Task
    parts: Parts
    stamps: dict[str, list[int]]  # of the inputs and the tokenizer's files, when they were given their digests
    threads: int
    start: float  # how far into the input to begin, so that workers seldom meet


class _Read(NamedTuple):
    items: list[Any]
    dropped: collections.Counter[str]
    empty: int  # how many of the items are among the dropped
    size: int


def main() -> None:
    order: Order = pickle.load(sys.stdin.buffer)
    answer = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()  # end with whoever started us
    with contextlib.suppress(OSError, AttributeError):
        os.sched_setaffinity(0, range(os.cpu_count() or 1))  # a rank may be bound to a core
    try:
        with writing(order.parts.folder):
            _work(order)
    except base.NoColumn as error:
        pickle.dump((error.message, error.evidence, error.hint or order.task.naming), answer)
    except DataError as error:
        pickle.dump((error.message, error.evidence, error.hint), answer)
    answer.close()
    sys.stderr.flush()
    os._exit(0)  # taking a tokenizer apart is slow


def _work(order: Order) -> None:
    spec, hasty = order.task.tokenizer, order.task.size() >= _WORTH_HASTE and not order.parts.is_exact()
    exact, quick = fastokens.load(spec, order.threads) if hasty else (encoders.load(spec, order.threads), None)
    for path in spec.paths:
        _check_unchanged(order, path, path)
    about = {
        "dtype": writer.dtype_for(exact.size).str,
        "vocabulary": exact.vocabulary_digest(),
        "vocab_size": exact.size,
        "eod_id": exact.special_id("eos_token"),
        "pad_id": exact.special_id("pad_token"),
        "suffix_length": len(exact.affixes[1]),
    }
    if quick:
        with contextlib.suppress(fastokens.Disagreement):
            return _Worker(order, quick, about).run()
    return _Worker(order, exact, about).run()


def _check_unchanged(order: Order, path: str, name: str) -> None:
    if checksums.stamp(path) != order.stamps[path]:
        raise checksums.changed(name)


class _Worker:
    def __init__(self, order: Order, encoder: encoders.Encoder, about: dict[str, Any]) -> None:
        self._order, self._encoder, self._about = order, encoder, about
        self._task, self._parts = order.task, order.parts
        self._pending: collections.deque[Future[None]] = collections.deque()
        self._pool = ThreadPoolExecutor(_IN_FLIGHT)

    def run(self) -> None:
        parts, count = self._parts, len(self._parts.pieces)
        first = int(self._order.start * count)
        left = [*range(first, count), *range(first)]
        with self._pool:
            # A stream has to be read from its start, so helping with another's pays only when nothing else is left.
            for helping in (False, True):
                for piece in left:
                    self._visit(piece, helping=helping and not parts.pieces[piece].bounded)
                self._settle(0)
            while parts.is_wanted() and (left := [each for each in left if parts.first_missing(each) is not None]):
                time.sleep(0.05)
                for piece in left:
                    self._visit(piece, helping=False)
                self._settle(0)

    def _visit(self, piece: int, *, helping: bool) -> None:
        missing = self._parts.first_missing(piece)
        if missing is None or (not helping and self._parts.lease(piece, missing).is_held()):
            return
        source, reads = self._parts.pieces[piece].source, self._read(self._parts.pieces[piece])
        part = 0
        while part != self._parts.count(piece):
            lease = self._parts.lease(piece, part)
            with contextlib.ExitStack() as claim:
                held = not self._parts.has(piece, part) and claim.enter_context(lease.attempt())
                mine = held and not self._parts.has(piece, part)
                if not self._parts.is_wanted() or (not mine and self._parts.pieces[piece].bounded):
                    return
                try:
                    read = next(reads, None)
                finally:  # also on a malformed row, which may only be one that is half written
                    _check_unchanged(self._order, source.path, source.name)
                if read is None:
                    self._parts.set_count(piece, part)
                    return
                if mine:
                    self._settle(_IN_FLIGHT - 1)
                    self._pending.append(self._pool.submit(self._encode, piece, part, read, claim.pop_all()))
            part += 1

    def _settle(self, most: int) -> None:
        while len(self._pending) > most:
            self._pending.popleft().result()

    def _read(self, piece: base.Piece) -> Iterator[_Read]:
        converter, limit = self._task.converter, self._task.part_size()
        dropped: collections.Counter[str] = collections.Counter()
        skip = (lambda reason: dropped.update([reason])) if self._task.skip_malformed else None
        rows = registry.open_reader(piece, *converter.columns, skip=skip)
        items: list[Any] = []
        weight = counted = empty = 0
        for mark, row in rows:
            try:
                item, reason = converter.read(row)
            except Malformed as error:
                rows.malformed(mark, error.reason, error.evidence)
                continue
            items.append(item)
            if reason:
                dropped[reason] += 1
                empty += 1
            if not piece.bounded and (weight := weight + _weigh(row)) >= limit:
                yield _Read(items, dropped.copy(), empty, rows.done - counted)
                items, weight, empty, counted = [], 0, 0, rows.done
                dropped.clear()
        yield _Read(items, dropped, empty, max(piece.size - counted, 0))

    def _encode(self, piece: int, part: int, read: _Read, claim: contextlib.ExitStack) -> None:
        with claim:
            shelf = self._parts.shelf()
            if isinstance(self._encoder, fastokens.Fast) and self._parts.is_exact():
                raise fastokens.Disagreement
            try:
                batches = self._task.converter.encode(read.items, self._encoder)
            except fastokens.Disagreement:
                self._parts.distrust()  # while the part is still ours, or the build might be finished without us
                raise
            batches = [batch._replace(tokens=writer.narrowed(batch.tokens, self._about["dtype"])) for batch in batches]
            # Text can be there and still give nothing, as spaces do with some tokenizers.
            if (more := min(int((batch.sizes == 0).sum()) for batch in batches) - read.empty) > 0:
                read.dropped["no tokens"] += more
            facts = {"bytes": read.size, "dropped": read.dropped, "tokenizer": self._about}
            self._parts.save(shelf, piece, part, batches, facts)


def _weigh(value: Any) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict | list):
        return 64 + sum(map(_weigh, value.values() if isinstance(value, dict) else value))
    return 8
