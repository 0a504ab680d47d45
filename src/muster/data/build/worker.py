"""The worker process of a build, which tokenizes shards until none is left."""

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

from muster.data.build.request import BuildRequest, MalformedRow
from muster.data.build.shards import ChunkGroup, Shards
from muster.data.cache import checksums
from muster.data.corpus import writer
from muster.data.errors import DataError, explain_write_errors
from muster.data.formats import base, registry
from muster.data.text_pieces import Text
from muster.data.tokenizers import encoders, fastokens

_FASTOKENS_MIN_BYTES = 1 << 20  # a smaller input is finished before fastokens would have loaded
_IN_FLIGHT = 2  # shards being encoded at once, so that reading overlaps with encoding


class WorkerArgs(NamedTuple):
    """What a worker receives on stdin."""

    request: BuildRequest
    shards: Shards
    file_states: dict[str, checksums.FileState]  # of the input and tokenizer files, when they were hashed
    threads: int
    start: float  # the fraction of the input to start at, so that workers seldom compete for a chunk


class _ShardRows(NamedTuple):
    """The rows of one shard, read but not yet tokenized."""

    items: list[Any]
    dropped: collections.Counter[str]
    empty: int  # how many of the items are also counted in `dropped`
    size: int


def main() -> None:
    """Read `WorkerArgs` from stdin and do the work. A `DataError` is pickled to stdout for the parent to raise."""
    args: WorkerArgs = pickle.load(sys.stdin.buffer)
    answer = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    # Stdin closes when the parent dies, and the worker must not outlive it.
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
    try:
        with explain_write_errors(args.shards.directory):
            _work(args)
    except base.MissingColumn as error:
        pickle.dump((error.message, error.evidence, error.hint or args.request.column_hint), answer)
    except DataError as error:
        pickle.dump((error.message, error.evidence, error.hint), answer)
    answer.close()
    sys.stderr.flush()
    os._exit(0)  # a normal exit would free the tokenizer, which is slow


def _work(args: WorkerArgs) -> None:
    spec = args.request.tokenizer
    try_fastokens = args.request.size() >= _FASTOKENS_MIN_BYTES and not args.shards.is_fastokens_disabled()
    exact, fast = fastokens.load(spec, args.threads) if try_fastokens else (encoders.load(spec, args.threads), None)
    for path in spec.paths:
        _check_unchanged(args, path, path)
    tokenizer_info = {
        "dtype": writer.dtype_for(exact.size).str,
        "vocabulary": exact.vocabulary_digest(),
        "vocab_size": exact.size,
        "eod_id": exact.special_id("eos_token"),
        "pad_id": exact.special_id("pad_token"),
        "suffix_length": len(exact.affixes[1]),
    }
    if fast:
        with contextlib.suppress(fastokens.Disagreement):
            return _Worker(args, fast, tokenizer_info).run()
    return _Worker(args, exact, tokenizer_info).run()


def _check_unchanged(args: WorkerArgs, path: str, name: str) -> None:
    if checksums.file_state(path) != args.file_states[path]:
        raise checksums.changed_error(name)


class _Worker:
    """Claims and tokenizes shards with one encoder."""

    def __init__(self, args: WorkerArgs, encoder: encoders.Encoder, tokenizer_info: dict[str, Any]) -> None:
        self._args, self._encoder, self._tokenizer_info = args, encoder, tokenizer_info
        self._request, self._shards = args.request, args.shards
        self._shard_size = args.request.shard_size()
        self._pending: collections.deque[Future[None]] = collections.deque()
        self._pool = ThreadPoolExecutor(_IN_FLIGHT)

    def run(self) -> None:
        """Work through all chunks, then wait for other workers' shards and take over any that are abandoned."""
        shards, count = self._shards, len(self._shards.chunks)
        first = int(self._args.start * count)
        left = [*range(first, count), *range(first)]
        with self._pool:
            # A stream has to be read from its start, so help with another worker's stream only at the end.
            for helping in (False, True):
                for chunk in left:
                    self._process_chunk(chunk, helping=helping and not shards.chunks[chunk].bounded)
                self._wait_for_pending(0)
            while shards.is_in_progress() and (
                left := [each for each in left if shards.first_missing(each) is not None]
            ):
                time.sleep(0.05)
                for chunk in left:
                    self._process_chunk(chunk, helping=False)
                self._wait_for_pending(0)

    def _process_chunk(self, chunk: int, *, helping: bool) -> None:
        """Tokenize those shards of a chunk that are missing and not leased.

        Unless `helping` is set, skip the chunk if another worker is on it.
        """
        missing = self._shards.first_missing(chunk)
        if missing is None or (not helping and self._shards.lease(chunk, missing).is_held()):
            return
        reads = self._read(self._shards.chunks[chunk])
        shard = 0
        while shard != self._shards.count(chunk):
            lease = self._shards.lease(chunk, shard)
            with contextlib.ExitStack() as claim:
                held = not self._shards.has(chunk, shard) and claim.enter_context(lease.try_acquire())
                mine = held and not self._shards.has(chunk, shard)
                if not self._shards.is_in_progress() or (not mine and self._shards.chunks[chunk].bounded):
                    return
                if (read := next(reads, None)) is None:
                    self._shards.set_count(chunk, shard)
                    return
                if mine:
                    self._wait_for_pending(_IN_FLIGHT - 1)
                    self._pending.append(self._pool.submit(self._encode, chunk, shard, read, claim.pop_all()))
            shard += 1

    def _wait_for_pending(self, most: int) -> None:
        """Wait until at most `most` shards are still being encoded."""
        while len(self._pending) > most:
            self._pending.popleft().result()

    def _read(self, group: ChunkGroup) -> Iterator[_ShardRows]:
        """Read a group of chunks, and yield the rows of each of its shards."""
        dropped: collections.Counter[str] = collections.Counter()
        skip = (lambda reason: dropped.update([reason])) if self._request.skip_malformed else None
        required, optional = self._request.converter.columns
        items: list[Any] = []
        weight = counted = empty = finished = 0
        for chunk in group.members:
            rows = registry.open_reader(chunk, required, optional, skip, restore_json=self._request.restore_json)
            rows.allow_pieces = self._request.allow_pieces
            try:
                for row, item, reason in self._convert(rows):
                    items.append(item)
                    if reason:
                        dropped[reason] += 1
                        empty += 1
                    if not group.bounded and (weight := weight + _estimate_size(row)) >= self._shard_size:
                        _check_unchanged(self._args, chunk.source.path, chunk.source.name)
                        yield _ShardRows(items, dropped.copy(), empty, finished + rows.bytes_read - counted)
                        items, weight, empty, counted = [], 0, 0, finished + rows.bytes_read
                        dropped.clear()
            except DataError:  # a malformed row may just be half written
                _check_unchanged(self._args, chunk.source.path, chunk.source.name)
                raise
            _check_unchanged(self._args, chunk.source.path, chunk.source.name)
            finished += chunk.size
        yield _ShardRows(items, dropped, empty, max(finished - counted, 0))

    def _convert(self, rows: base.Reader) -> Iterator[tuple[dict[str, Any], Any, str]]:
        """Yield each row that is not malformed, with what the converter makes of it."""
        for line, row in rows:
            try:
                item, reason = self._request.converter.read(row)
            except MalformedRow as error:
                rows.malformed(line, error.reason, error.evidence, error.fix)
            else:
                yield row, item, reason

    def _encode(self, chunk: int, shard: int, read: _ShardRows, claim: contextlib.ExitStack) -> None:
        with claim:
            output_dir = self._shards.output_dir()
            if isinstance(self._encoder, fastokens.FastEncoder) and self._shards.is_fastokens_disabled():
                raise fastokens.Disagreement
            try:
                blocks = self._request.converter.encode(read.items, self._encoder)
            except fastokens.Disagreement:
                self._shards.disable_fastokens()  # while still holding the lease, so that the build cannot finish first
                raise
            dtype = self._tokenizer_info["dtype"]
            blocks = [block._replace(tokens=writer.checked_cast(block.tokens, dtype)) for block in blocks]
            # Text that is not empty can still yield no tokens, as whitespace does with some tokenizers.
            if (more := min(int((block.sizes == 0).sum()) for block in blocks) - read.empty) > 0:
                read.dropped["no tokens"] += more
            metadata = {"bytes": read.size, "dropped": read.dropped, "tokenizer": self._tokenizer_info}
            self._shards.save(output_dir, chunk, shard, blocks, metadata)


def _estimate_size(value: Any) -> int:
    """Estimate the size of a row in bytes."""
    if isinstance(value, Text):
        return len(value)
    if isinstance(value, dict | list):
        return 64 + sum(map(_estimate_size, value.values() if isinstance(value, dict) else value))
    return 8
