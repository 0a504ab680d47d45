"""`data.pack`: pack whole documents into rows of a fixed length.

Each row starts with the longest remaining document, and is filled with the combination of others that fits best. The
search is over lengths and not documents, and a combination is repeated for as long as documents of those lengths
remain, so the time hardly depends on the number of documents. Where a row holds only two or three documents, this can
use up the short ones too soon, so other orders are tried as well.
"""

import bisect
import hashlib
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from muster.data import distributed
from muster.data.cache import entries
from muster.data.corpus.reader import Corpus
from muster.data.datasets import base
from muster.data.errors import DataError, check_integer
from muster.data.loading import collation

_MAX_CANDIDATES = 512  # documents in one search; among this many, some combination fits almost exactly
_SAMPLED_LENGTHS = 32  # how many lengths are sampled when there are too many to try
# Packing is repeated until the rows are this full, or until it has used this many rounds or searches.
_TARGET_FILL, _MAX_ROUNDS, _MAX_SEARCHES = 0.99, 32, 20_000


def pack(dataset: Any, seq_len: int, *, drop_long: bool = False) -> "Packed":
    """Pack whole documents into rows of `seq_len` tokens, with as little padding as possible.

    No document is split. Rows come sorted by the lengths of their documents, so shuffle them, as `Loader` does. In
    transformers, documents stay apart only if the model is called with `use_cache=False` and no `attention_mask`. Some
    models, such as BLOOM, let them attend to each other even then.

    Args:
        dataset: A corpus, or a map-style dataset whose items are sequences of ids or dicts with `input_ids`. The dicts
            may also have `labels`, and an `attention_mask` that marks padding to remove.
        seq_len: The number of tokens in each packed row.
        drop_long: Whether to leave out documents longer than `seq_len` instead of raising an error.

    Returns:
        A map-style dataset of dicts of NumPy arrays. `input_ids` is padded to `seq_len`. `labels` is -100 for padding
        and for each document's first token. `position_ids` restarts at each document. `cu_seqlens` holds the
        documents' boundaries, padded with `seq_len` to `seq_len + 1` entries. The dataset's `fill` is the fraction of
        tokens that are not padding, and its `dropped` counts the documents that were left out.

    Raises:
        DataError: A document is longer than `seq_len`, or the items are not rows of token ids.

    Example:
        ```python
        packed = data.pack(train, 1024)
        for batch in data.Loader(packed, global_batch=8):
            loss = model(**batch, use_cache=False).loss
        ```
    """
    packed = Packed(dataset, check_integer("seq_len", seq_len, 1, 1 << 24), drop_long)
    distributed.report_dropped("packing", packed.dropped)
    return packed


class Packed(base.Dataset):
    """The dataset that `pack` returns. Only the assignment of documents to rows is stored, in the cache."""

    def __init__(self, dataset: Any, seq_len: int, drop_long: bool) -> None:
        self._dataset, self._length = dataset, seq_len
        if isinstance(dataset, str) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise DataError(
                f"packing needs a map-style dataset, with __len__ and __getitem__, not {type(dataset).__name__}"
            )
        if len(dataset):
            _ids_and_labels(dataset[0])
        lengths, self.fingerprint = _measure(dataset)
        self.fingerprint = entries.fingerprint_of(["packed", self.fingerprint, seq_len])
        self.pad_id = base.pad_id_of(dataset) if isinstance(dataset, Corpus) else getattr(dataset, "pad_id", 0) or 0
        self._plan = entries.cached_arrays({"packed": self.fingerprint}, lambda: plan(lengths, seq_len), "the packing")
        long, empty, tokens = self._plan["counts"].tolist()
        if long and not drop_long:
            raise DataError(
                f"{long:,} of {len(dataset):,} rows are longer than {seq_len} tokens, and packing does not split rows",
                hint=f"raise seq_len to {int(lengths.max())}, truncate the rows, or pass drop_long=True",
            )
        counts = {f"longer than {seq_len} tokens": long, "empty": empty}
        self.dropped = {reason: count for reason, count in counts.items() if count}
        self.fill: float = tokens / max(len(self) * seq_len, 1)

    def __len__(self) -> int:
        return len(self._plan["starts"]) - 1

    def _as_released(self) -> "Packed | None":
        released = base.as_released(self._dataset)
        return None if released is None else Packed(released, self._length, drop_long=True)

    def _item(self, index: int) -> dict[str, NDArray[Any]]:
        size = self._length
        ids, labels = np.full(size, self.pad_id, np.int64), np.full(size, collation.IGNORED, np.int64)
        positions, boundaries = np.arange(size), np.full(size + 1, size, np.int32)
        members = self._plan["members"][slice(*self._plan["starts"][index : index + 2].tolist())].tolist()
        start = 0
        for number, member in enumerate(members):
            own_ids, own_labels = _ids_and_labels(self._dataset[member])
            stop = start + len(own_ids)
            ids[start:stop] = own_ids
            labels[start + 1 : stop] = own_labels[1:]  # so the previous document is not trained to predict this one
            positions[start:stop] -= start
            boundaries[number], start = start, stop
        positions[start:] -= start
        boundaries[len(members)] = start
        return {"input_ids": ids, "labels": labels, "position_ids": positions, "cu_seqlens": boundaries}


def _ids_and_labels(item: Any) -> tuple[Any, Any]:
    """Return an item's ids and labels, without the padding that an `attention_mask` marks."""
    fields = item if isinstance(item, Mapping) else {"input_ids": item}
    ids = np.asarray(fields.get("input_ids"))
    labels = np.asarray(fields.get("labels", ids))
    if ids.ndim != 1 or labels.shape != ids.shape or (ids.size and ids.dtype.kind not in "iu"):
        raise DataError(
            "packing takes rows of input_ids, with labels of the same length or none",
            evidence="a row has " + ", ".join(f"{name} {np.shape(value)}" for name, value in fields.items()),
            hint="pack a corpus, or prompt_datasets with phase=1; the samples of gpt_datasets are already full",
        )
    used = np.asarray(fields["attention_mask"], bool) if "attention_mask" in fields else slice(None)
    return ids[used], labels[used]


def _measure(dataset: Any) -> tuple[NDArray[Any], str]:
    """Return the length of each row of a dataset, and a fingerprint of its content."""
    if hasattr(dataset, "lengths") and hasattr(dataset, "fingerprint"):
        return dataset.lengths, dataset.fingerprint
    digest, lengths = hashlib.sha256(), np.empty(len(dataset), np.int64)
    for index in range(len(dataset)):
        row = np.array(_ids_and_labels(dataset[index]), np.int64)
        lengths[index] = row.shape[1]
        digest.update(row.tobytes())
    return lengths, entries.fingerprint_of([digest.hexdigest(), hashlib.sha256(lengths.tobytes()).hexdigest()])


def plan(lengths: NDArray[Any], capacity: int) -> dict[str, NDArray[Any]]:
    """Assign documents to rows. Row `i` of the result holds the documents `members[starts[i]:starts[i + 1]]`."""
    by_length = np.argsort(lengths, kind="stable")
    sizes, firsts, counts = np.unique(lengths[by_length], return_index=True, return_counts=True)
    following = dict(zip(sizes.tolist(), firsts.tolist(), strict=True))
    available = {
        size: count for size, count in zip(sizes.tolist(), counts.tolist(), strict=True) if 0 < size <= capacity
    }
    tokens = sum(size * count for size, count in available.items())
    members, widths = [by_length[:0]], [np.zeros(1, np.int64)]
    for combination, times in _best_packing(available, capacity, tokens):
        columns = []
        for size, each in combination.items():
            columns.append(by_length[following[size] : following[size] + each * times].reshape(times, each))
            following[size] += each * times
        members.append(np.hstack(columns).ravel())
        widths.append(np.full(times, sum(combination.values())))
    totals = np.array([(lengths > capacity).sum(), (lengths == 0).sum(), tokens], np.int64)
    return {"members": np.concatenate(members), "starts": np.cumsum(np.concatenate(widths)), "counts": totals}


def _best_packing(available: dict[int, int], capacity: int, tokens: int) -> list[tuple[Counter[int], int]]:
    """Pack several times, and return the combinations that need the fewest rows.

    `available` counts the documents of each length. Lengths that ended up in rows with room to spare go earlier in the
    next round, while other documents can still join them.
    """
    priority = {size: float(size) for size in available}
    enough, rounds = max(-(-tokens // capacity), tokens / capacity / _TARGET_FILL), []
    for number in range(_MAX_ROUNDS):
        rounds.append(
            list(_combinations(dict(available), capacity, sorted(available, key=priority.__getitem__, reverse=True)))
        )
        if _row_count(rounds[-1]) <= enough or sum(map(len, rounds)) > _MAX_SEARCHES:
            break
        for combination, times in rounds[-1]:
            gap = capacity - sum(combination.elements())
            for size, each in combination.items():
                priority[size] += gap * each * times / available[size] / (1 + number / 2)
    return min(rounds, key=_row_count)


def _row_count(combinations: list[tuple[Counter[int], int]]) -> int:
    return sum(times for _, times in combinations)


def _combinations(available: dict[int, int], capacity: int, order: list[int]) -> Iterator[tuple[Counter[int], int]]:
    """Yield combinations of lengths, each with the number of rows that it fills, until no document is left."""
    sizes = sorted(available)
    for first in order:
        while available[first]:
            combination = _best_fit(first, sizes, available, capacity)
            times = min(available[size] // each for size, each in combination.items())
            for size, each in combination.items():
                available[size] -= each * times
                if not available[size]:
                    del sizes[bisect.bisect_left(sizes, size)]
            yield combination, times


def _best_fit(first: int, sizes: list[int], available: dict[int, int], capacity: int) -> Counter[int]:
    """Return the lengths that best fill a row which starts with the length `first`.

    Long documents are tried first, since short ones are needed to fill the gaps in later rows.
    """
    combination = Counter({first: 1})
    room, slack = capacity - first, capacity >> 12  # in a long row, the last few tokens are not worth the search
    while room > slack:
        # Bit `n` of a sum is set when the documents tried so far can make exactly `n` tokens.
        tried: list[tuple[int, int]] = []
        sums, possible = 1, (2 << room) - 1
        for size in _candidates(sizes, available, combination, room):
            tried.append((size, sums))
            sums = (sums | sums << size) & possible
            if sums.bit_length() > room - slack or len(tried) == _MAX_CANDIDATES:
                break
        total = sums.bit_length() - 1
        room -= total
        for size, before in reversed(tried):
            if not before >> total & 1:
                combination[size] += 1
                total -= size
        if not tried:
            break
    return combination


def _candidates(sizes: list[int], available: dict[int, int], taken: Counter[int], room: int) -> Iterator[int]:
    """Yield the lengths that fit in `room`, longest first.

    Of very many lengths only a sample is tried, since neighboring lengths make nearly the same sums.
    """
    fitting = bisect.bisect_right(sizes, room)
    for place in range(fitting - 1, -1, -(fitting // _SAMPLED_LENGTHS if fitting > _MAX_CANDIDATES else 1)):
        size = sizes[place]
        yield from itertools.repeat(size, min(available[size] - taken[size], room // size, _MAX_CANDIDATES))
