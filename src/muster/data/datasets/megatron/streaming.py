"""Reading GPT samples from a corpus at a URL: which tokens they need, and how far ahead to fetch those."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from muster import formatting
from muster.data import distributed
from muster.data.corpus.reader import Corpus
from muster.data.datasets.megatron import windows
from muster.data.remote.block_cache import SIZE_VARIABLE
from muster.data.remote.tokens import RemoteTokens, expand_ranges, in_order_once

if TYPE_CHECKING:
    from muster.data.datasets.megatron.dataset import GPTDataset

_MOST_AHEAD = 4096  # Samples, for each rank.
_WINDOWS_IN_CACHE = 3  # The one in use, the next, and the blocks that they share with their neighbours.


def remote_tokens(corpus: Corpus) -> RemoteTokens | None:
    """Return the corpus's tokens if they are at a URL."""
    tokens: object = corpus.tokens
    return tokens if isinstance(tokens, RemoteTokens) else None


def request(dataset: "GPTDataset", positions: NDArray[Any], *, is_ahead: bool) -> None:
    """Fetch the tokens of these samples, all at once. With `is_ahead`, that goes on in the background."""
    corpus, order = dataset.corpus, dataset.order
    if (tokens := remote_tokens(corpus)) is None or not len(positions):
        return
    samples = dataset.shuffle_index[positions].astype(np.int64)
    (first, offset), (last, end) = (dataset.sample_index[samples + more].astype(np.int64).T for more in (0, 1))
    sequences = dataset.document_index[expand_ranges(first, last + 1)]
    starts = corpus.pointers[sequences] // tokens.itemsize
    if is_ahead and order.window:  # The rest of each document's run will soon be read too, and one request brings it.
        length = windows.run_length(order.window)
        runs = in_order_once(starts // length) * length
        tokens.request(runs, runs + length, is_ahead=True)
    stops, lasts = starts + corpus.lengths[sequences], np.cumsum(last - first + 1) - 1
    stops[lasts] = np.minimum(starts[lasts] + end + 1, stops[lasts])
    starts[lasts - (last - first)] += np.maximum(offset, 0)
    tokens.request(starts, stops, is_ahead=is_ahead)


def samples_ahead(dataset: "GPTDataset") -> int:
    """Return how many of this rank's samples to fetch ahead. With more, blocks would be evicted before their use."""
    corpus, order = dataset.corpus, dataset.order
    if (tokens := remote_tokens(corpus)) is None:
        return 0
    ranks = distributed.rank_info()
    if order.window:
        fitting = order.window // 2 // order.seq_len // ranks.world_size
    else:
        blocks = 2 + order.seq_len * (len(corpus) / len(tokens) + tokens.itemsize / tokens.block_size)
        fitting = int(tokens.cache.size / 4 / ranks.local_world_size / (blocks * tokens.block_size))
    return max(min(fitting, _MOST_AHEAD), 1)


def warn_if_cache_is_too_small(corpora: Sequence[Corpus], window: int) -> None:
    """Say so if the same blocks will be fetched again and again."""
    remote = [tokens for tokens in map(remote_tokens, corpora) if tokens is not None]
    in_use = [min(len(each), _WINDOWS_IN_CACHE * window or len(each)) * each.itemsize for each in remote]
    if not remote or sum(in_use) <= (size := remote[0].cache.size):
        return
    fitting = size // (_WINDOWS_IN_CACHE * sum(each.itemsize for each in remote))
    order = f"shuffle_window={window}" if window else "Megatron's order"
    distributed.notice_on_rank_zero(
        f"{order} reads from {formatting.size(sum(in_use))} at a time, and the cache holds {formatting.size(size)}, "
        f"so most documents will cost a request of their own. Raise {SIZE_VARIABLE}, or pass "
        f"shuffle_window={max(fitting, windows.LEAST_WINDOW)} for an order that fits"
    )
