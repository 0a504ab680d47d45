"""Whole documents, packed into rows of one length.

Each row starts with the longest document left, and is filled with the combination of others that fits it best. The
search is over lengths and not documents, and a combination is used as often as its lengths last, so the time hardly
depends on how many documents there are. Where a row holds only two or three, that can use up the short ones too soon,
so other orders are tried as well.
"""

import bisect
import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from muster.data import distributed
from muster.data.cache import entries
from muster.data.corpus.reader import Corpus
from muster.data.datasets import base
from muster.data.errors import DataError, whole
from muster.data.loading import collation

_TRIED = 512  # documents in one search; with this many, some sum fits all but exactly
_SPREAD = 32
# Packing is tried again until it is this full, or has had this many rounds or searches.
_FULL, _ROUNDS, _SEARCHES = 0.99, 32, 20_000


def pack(dataset: Any, seq_len: int, *, drop_long: bool = False) -> "Packed":
    """Pack a corpus's sequences, or any rows with `input_ids`. A row longer than `seq_len` is an error, or dropped."""
    packed = Packed(dataset, whole("seq_len", seq_len, 1, 1 << 24), drop_long)
    distributed.report_dropped("packing", packed.dropped)
    return packed


class Packed(base.Dataset):
    def __init__(self, dataset: Any, seq_len: int, drop_long: bool) -> None:
        self._dataset, self._length = dataset, seq_len
        if isinstance(dataset, str) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise DataError(f"packing needs a dataset with a length and items by number, not {type(dataset).__name__}")
        if len(dataset):
            _ids_and_labels(dataset[0])
        lengths, self.fingerprint = _measure(dataset)
        self.fingerprint = entries.fingerprint_of(["packed", self.fingerprint, seq_len])
        self.pad_id = base.pad_id_of(dataset) if isinstance(dataset, Corpus) else getattr(dataset, "pad_id", 0) or 0
        self._plan = entries.arrays({"packed": self.fingerprint}, lambda: plan(lengths, seq_len), "the packing")
        long, empty, tokens = self._plan["counts"].tolist()
        if long and not drop_long:
            raise DataError(
                f"{long:,} of {len(dataset):,} rows are longer than {seq_len} tokens, and packing splits none",
                hint=f"raise seq_len to {int(lengths.max())}, cut the rows shorter, or pass drop_long=True",
            )
        counts = {f"longer than {seq_len} tokens": long, "empty": empty}
        self.dropped = {reason: count for reason, count in counts.items() if count}
        self.fill: float = tokens / max(len(self) * seq_len, 1)

    def __len__(self) -> int:
        return len(self._plan["starts"]) - 1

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
            labels[start + 1 : stop] = own_labels[1:]  # or the document before would be trained to predict this one
            positions[start:stop] -= start
            boundaries[number], start = start, stop
        positions[start:] -= start
        boundaries[len(members)] = start
        return {"input_ids": ids, "labels": labels, "position_ids": positions, "cu_seqlens": boundaries}


def _ids_and_labels(item: Any) -> tuple[Any, Any]:
    """Without the padding that an `attention_mask` marks."""
    fields = item if isinstance(item, Mapping) else {"input_ids": item}
    ids = np.asarray(fields.get("input_ids"))
    labels = np.asarray(fields.get("labels", ids))
    if ids.ndim != 1 or labels.shape != ids.shape or (ids.size and ids.dtype.kind not in "iu"):
        raise DataError(
            "packing takes rows of input_ids, with labels of the same length or none",
            evidence="a row has " + ", ".join(f"{name} {np.shape(value)}" for name, value in fields.items()),
            hint="pack a corpus, or the rows of phase 1; gpt_datasets are full already",
        )
    used = np.asarray(fields["attention_mask"], bool) if "attention_mask" in fields else slice(None)
    return ids[used], labels[used]


def _measure(dataset: Any) -> tuple[NDArray[Any], str]:
    if hasattr(dataset, "lengths") and hasattr(dataset, "fingerprint"):
        return dataset.lengths, dataset.fingerprint
    digest, lengths = hashlib.sha256(), np.empty(len(dataset), np.int64)
    for index in range(len(dataset)):
        row = np.array(_ids_and_labels(dataset[index]), np.int64)
        lengths[index] = row.shape[1]
        digest.update(row.tobytes())
    return lengths, entries.fingerprint_of([digest.hexdigest(), hashlib.sha256(lengths.tobytes()).hexdigest()])


def plan(lengths: NDArray[Any], capacity: int) -> dict[str, NDArray[Any]]:
    """Row `i` holds the documents `members[starts[i]:starts[i + 1]]`."""
    by_length = np.argsort(lengths, kind="stable")
    sizes, firsts, counts = np.unique(lengths[by_length], return_index=True, return_counts=True)
    following = dict(zip(sizes.tolist(), firsts.tolist(), strict=True))
    stock = {size: count for size, count in zip(sizes.tolist(), counts.tolist(), strict=True) if 0 < size <= capacity}
    tokens = sum(size * count for size, count in stock.items())
    members, widths = [by_length[:0]], [np.zeros(1, np.int64)]
    for combination, times in _fullest(stock, capacity, tokens):
        columns = []
        for size, each in combination.items():
            columns.append(by_length[following[size] : following[size] + each * times].reshape(times, each))
            following[size] += each * times
        members.append(np.hstack(columns).ravel())
        widths.append(np.full(times, sum(combination.values())))
    totals = np.array([(lengths > capacity).sum(), (lengths == 0).sum(), tokens], np.int64)
    return {"members": np.concatenate(members), "starts": np.cumsum(np.concatenate(widths)), "counts": totals}


def _fullest(stock: dict[int, int], capacity: int, tokens: int) -> list[tuple[Counter[int], int]]:
    """Lengths that were left in roomy rows go earlier in the next round, while others can still join them."""
    urgency = {size: float(size) for size in stock}
    enough, rounds = max(-(-tokens // capacity), tokens / capacity / _FULL), []
    for number in range(_ROUNDS):
        rounds.append(list(_combinations(dict(stock), capacity, sorted(stock, key=urgency.__getitem__, reverse=True))))
        if _count(rounds[-1]) <= enough or sum(map(len, rounds)) > _SEARCHES:
            break
        for combination, times in rounds[-1]:
            gap = capacity - sum(combination.elements())
            for size, each in combination.items():
                urgency[size] += gap * each * times / stock[size] / (1 + number / 2)
    return min(rounds, key=_count)


def _count(combinations: list[tuple[Counter[int], int]]) -> int:
    return sum(times for _, times in combinations)


def _combinations(stock: dict[int, int], capacity: int, order: list[int]) -> Iterator[tuple[Counter[int], int]]:
    sizes = sorted(stock)
    for first in order:
        while stock[first]:
            combination = _best_fit(first, sizes, stock, capacity)
            times = min(stock[size] // each for size, each in combination.items())
            for size, each in combination.items():
                stock[size] -= each * times
                if not stock[size]:
                    del sizes[bisect.bisect_left(sizes, size)]
            yield combination, times


def _best_fit(first: int, sizes: list[int], stock: dict[int, int], capacity: int) -> Counter[int]:
    """Long documents are tried first, since short ones are what fills the gaps in later rows."""
    combination = Counter({first: 1})
    room, slack = capacity - first, capacity >> 12  # in a long row, the last few tokens are not worth the search
    while room > slack:
        # Bit `n` of a sum is set when the documents tried so far can make exactly `n` tokens.
        tried: list[tuple[int, int]] = []
        sums, possible = 1, (2 << room) - 1
        for size in _candidates(sizes, stock, combination, room):
            tried.append((size, sums))
            sums = (sums | sums << size) & possible
            if sums.bit_length() > room - slack or len(tried) == _TRIED:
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


def _candidates(sizes: list[int], stock: dict[int, int], taken: Counter[int], room: int) -> Iterator[int]:
    """Of very many lengths, a spread is enough: neighbours make nearly the same sums."""
    fitting = bisect.bisect_right(sizes, room)
    for place in range(fitting - 1, -1, -(fitting // _SPREAD if fitting > _TRIED else 1)):
        size = sizes[place]
        yield from [size] * min(stock[size] - taken[size], room // size, _TRIED)
