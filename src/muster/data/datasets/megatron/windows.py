"""An order of samples that can be read through a small cache, in place of Megatron's.

Megatron shuffles all documents and then all samples, so each read falls on another block of the corpus. Here the corpus
is cut into *runs* of neighbouring documents. The runs are dealt at random into *windows*, and documents and samples are
shuffled within each window. Only one window is in use at a time, and each block is fetched once in an epoch.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from muster.data.datasets.megatron import indices
from muster.data.datasets.megatron.indices import Order

LEAST_WINDOW = 1 << 16


def run_length(window: int) -> int:
    """Return the tokens in a run. A window has at least 32 runs unless it is tiny, and a large one has many more."""
    return min(max(1 << ((window // 32).bit_length() - 1), 1 << 15), 1 << 19)


def build(order: Order, lengths: NDArray[np.int32], tokens: int) -> dict[str, NDArray[Any]]:
    """Build the three indices, as `indices.build` does."""
    random, epochs = np.random.RandomState(order.seed), order.epochs(tokens)
    own = np.array(lengths[order.first : order.stop], np.int64)
    starts = np.cumsum(own) - own + lengths[: order.first].sum(dtype=np.int64)
    run_of = starts // run_length(order.window)
    run_of -= run_of[0]
    runs, windows = int(run_of[-1]) + 1, -(-tokens // order.window)
    documents, window_tokens = [], []
    for _ in range(epochs):
        window_of = (random.permutation(runs) * windows // runs)[run_of]
        shuffled = random.permutation(len(own))
        documents.append((shuffled[np.argsort(window_of[shuffled], kind="stable")] + order.first).astype(np.int32))
        window_tokens.append(np.bincount(window_of, own).astype(np.int64))
    document_index = np.concatenate(documents)
    count = indices.sample_count(epochs * tokens, order.seq_len, order.extra, order.drop_last)
    dtype = np.int32 if len(document_index) < 1 << 31 else np.int64
    samples = indices.sample_index(lengths, document_index, order.seq_len, order.extra, count, dtype)
    shuffle = np.arange(count, dtype=np.uint32 if count < (1 << 32) - 2 else np.int64)
    for in_window in np.split(shuffle, np.cumsum(np.concatenate(window_tokens))[:-1] // order.seq_len):
        random.shuffle(in_window)
    return {"document_index": document_index, "sample_index": samples, "shuffle_index": shuffle}
