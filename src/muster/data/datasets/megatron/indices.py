"""Megatron's order of GPT samples, bit for bit: the split, the epochs and the three indices.

The *document index* lists a split's sequences, once for each epoch, shuffled. Laid end to end they make one stream of
tokens, in which sample k starts at token `k * seq_len`. The *sample index* has that place for each k, as a position
in the document index and an offset in that sequence. The *shuffle index* is the order in which samples are read.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from muster.data.datasets.megatron.blend import normalized
from muster.data.errors import DataError

SPLITS = ("train", "valid", "test")

Span = tuple[float, float]

_CHUNK = 1 << 15  # the temporary arrays of one chunk stay in the processor's cache


def split_spans(split: str) -> list[Span | None]:
    """Return where each split begins and ends, as fractions of a corpus, or None for a split with no share."""
    words = re.findall(r"[0-9.]+", split)
    # Megatron would silently misread a minus sign or an exponent.
    misread = re.search(r"(^|[^0-9.])-[0-9.]|[0-9.][eE][-+]?[0-9]", split)
    try:
        shares = [float(word) for word in words]
    except ValueError:
        shares = []
    if misread or len(shares) > len(SPLITS) or not 0 < sum(shares) < np.inf:
        raise DataError(
            f"cannot parse the split {split!r}",
            hint='give up to three plain shares, for train, valid and test, as in "98,2,0"; one must be above zero',
        )
    bounds = [0.0, *itertools.accumulate(normalized(shares + [0.0] * (len(SPLITS) - len(shares))))]
    return [(start, stop) if start < stop else None for start, stop in itertools.pairwise(bounds)]


def sequences_in(span: Span, count: int) -> range:
    """Return the sequences that a span covers in a corpus of `count` sequences."""
    return range(round(span[0] * count), round(span[1] * count))


class Order(NamedTuple):
    """Everything that determines a split's indices, besides the lengths of its sequences.

    The fields' names are part of the cache key, and their order is part of the fingerprint. See `settings`.
    """

    first: int  # the split's sequences are range(first, stop)
    stop: int
    seq_len: int
    extra: int  # 1 if a sample reads one more token, as the label of its last position
    seed: int
    requested: int | None  # samples; None for one epoch
    drop_last: bool
    window: int = 0  # the tokens that are shuffled together; 0 for all of them, which is Megatron's order

    def settings(self) -> dict[str, Any]:
        """Return the fields by name. Megatron's order has no window among them, as saved fingerprints have none."""
        return {name: value for name, value in self._asdict().items() if name != "window" or value}

    def epochs(self, tokens: int) -> int:
        """Return how many passes over a split of `tokens` tokens yield the requested samples."""
        return max(-(-((self.requested or 0) * self.seq_len + self.extra) // tokens), 1)

    def samples_before_last_epoch(self, tokens: int) -> int | None:
        """Count the samples before the last epoch, if Megatron shuffles that epoch separately.

        Megatron does so when less than 80% of the last epoch is needed. Otherwise the result is None.
        """
        epochs = self.epochs(tokens)
        if epochs == 1 or self.requested is None:
            return None
        before = ((epochs - 1) * tokens - self.extra) // self.seq_len
        return before if self.requested - before < int(0.8 * ((tokens - self.extra) // self.seq_len)) else None

    def bytes_needed(self, tokens: int) -> int:
        """Estimate the size of the three indices."""
        epochs = self.epochs(tokens)
        return 4 * epochs * (self.stop - self.first) + 12 * (epochs * tokens // self.seq_len)


def build(order: Order, lengths: NDArray[np.int32], tokens: int) -> dict[str, NDArray[Any]]:
    """Build the three indices. `lengths` covers the whole corpus, and `tokens` is their sum over the split."""
    epochs, before = order.epochs(tokens), order.samples_before_last_epoch(tokens)
    random = np.random.RandomState(order.seed)
    documents = np.tile(np.arange(order.first, order.stop, dtype=np.int32), epochs)
    _shuffle(random, documents, None if before is None else (epochs - 1) * (order.stop - order.first))
    count = sample_count(epochs * tokens, order.seq_len, order.extra, order.drop_last)
    dtype = np.int32 if len(documents) < 1 << 31 else np.int64
    samples = sample_index(lengths, documents, order.seq_len, order.extra, count, dtype)
    shuffle = np.arange(count, dtype=np.uint32 if count < (1 << 32) - 2 else np.int64)
    _shuffle(random, shuffle, before)
    return {"document_index": documents, "sample_index": samples, "shuffle_index": shuffle}


def _shuffle(random: np.random.RandomState, array: NDArray[Any], cut: int | None) -> None:
    for piece in [array] if cut is None else [array[:cut], array[cut:]]:
        random.shuffle(piece)


def sample_count(tokens: int, seq_len: int, extra: int, drop_last: bool) -> int:
    """Return the number of samples in a stream of `tokens` tokens."""
    if drop_last:
        return max((tokens - extra) // seq_len, 0)
    # Megatron divides in float32: beyond 2**24 tokens this may be a few more or fewer than the true ceiling.
    return max(int(np.ceil(np.int64(tokens - extra).astype(np.float32) / np.float32(seq_len))), 0)


def sample_index(
    lengths: NDArray[np.int32], documents: NDArray[Any], seq_len: int, extra: int, count: int, dtype: DTypeLike
) -> NDArray[Any]:
    """Build the sample index. Row k is the first position at which the stream has `k * seq_len + extra` tokens."""
    index = np.empty((count + 1, 2), dtype)
    index[0] = 0
    row = 1
    for position, bounds in _running_totals(lengths, documents):
        reached = (bounds[1:] - extra) // seq_len  # the last row that falls in each sequence, or before it
        stop = min(int(reached[-1]), count) + 1
        while row < stop:
            rows = index[row : min(row + _CHUNK, stop)]
            places = _count_below(reached, row, len(rows))
            rows[:, 0] = places + position
            rows[:, 1] = np.arange(row * seq_len, (row + len(rows)) * seq_len, seq_len) - bounds.take(places)
            row += len(rows)
    if row <= count:  # a last, partial sample ends where the stream does
        index[row:] = len(documents) - 1, lengths[documents[-1]] - extra
    return index


def _running_totals(lengths: NDArray[np.int32], documents: NDArray[Any]) -> Iterator[tuple[int, NDArray[np.int64]]]:
    """Yield each chunk's position in `documents`, and the stream's token count at each of its boundaries."""
    # The lengths in an .idx file are unaligned, which would make every `take` copy all of them.
    lengths = np.require(lengths, requirements=["ALIGNED", "C_CONTIGUOUS"])
    total = 0
    for position in range(0, len(documents), _CHUNK):
        chunk = documents[position : position + _CHUNK]
        bounds = np.empty(len(chunk) + 1, np.int64)
        bounds[0], bounds[1:] = total, lengths.take(chunk)
        total = np.cumsum(bounds, out=bounds)[-1]
        yield position, bounds


def _count_below(ascending: NDArray[np.int64], first: int, count: int) -> NDArray[np.intp]:
    """Do what `searchsorted` does for the `count` integers from `first`, but in linear time."""
    low, high = ascending.searchsorted([first, first + count - 1])
    steps = np.bincount(ascending[low:high] - (first - 1), minlength=count)
    steps[0] = low
    return np.cumsum(steps, out=steps)
