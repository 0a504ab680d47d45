"""Select the rows that a phase of DeepSpeed-Chat trains on, in DeepSpeed-Chat's order."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from muster.data.corpus.reader import Corpus

_BLOCK = 1 << 14  # rows are measured in blocks, so that little besides the result is in memory


class Part(NamedTuple):
    """One dataset's contribution to the train or the valid rows."""

    corpora: list[Corpus]
    cuts: list[tuple[tuple[float, ...], int]]  # splits to apply in turn: the shares, and the index of the one to keep
    suffix: int  # special tokens at the end of a row, which truncation keeps
    extra: bool  # from `sft_only`


class Rules(NamedTuple):
    """The options that decide which rows are used. The fields are part of the fingerprint, in this order."""

    phase: int
    seed: int
    max_seq_len: int
    answers_only: bool


def select(parts: Sequence[Part], rules: Rules) -> dict[str, NDArray[Any]]:
    """Return the part, row and length of each item.

    The result's `counts` are the numbers of rows that lack a field, that are too long to use, and that are truncated.
    """
    counts = np.zeros(3, np.int64)
    tables, main = [np.zeros((3, 0), np.uint32)], 0
    for number, part in enumerate(parts):
        chosen = np.arange(len(part.corpora[0].documents) - 1, dtype=np.uint32)
        for shares, which in part.cuts:
            chosen = chosen[phase_rows(len(chosen), shares, which, rules.seed)]
        for start in range(0, len(chosen), _BLOCK):
            kept, lengths, more = _usable(part, chosen[start : start + _BLOCK].astype(np.int64), rules)
            tables.append(np.array([np.full(len(kept), number), kept, lengths], np.uint32))
            counts += more
            if not part.extra:
                main += len(kept)
    table = np.concatenate(tables, axis=1)
    del tables
    extras = sum(part.extra for part in parts)
    for column in table:
        if len(parts) - extras > 1:
            np.random.RandomState(rules.seed).shuffle(column[:main])
        if extras:
            np.random.RandomState(rules.seed).shuffle(column)
    return {"part": table[0], "row": table[1], "length": table[2], "counts": counts}


def phase_rows(count: int, shares: Sequence[float], which: int, seed: int) -> NDArray[np.uint32]:
    """Return the rows in share number `which` of a shuffled split.

    The first share absorbs the rounding error. If it is too small to, shares overlap, as they do in DeepSpeed-Chat.
    """
    total = sum(shares)
    ends = list(itertools.accumulate(round(share / total * count) for share in shares))
    edges = [0, *(end - (ends[-1] - count) for end in ends)]
    order = np.arange(count, dtype=np.uint32)
    np.random.RandomState(seed).shuffle(order)
    return order[edges[which] : edges[which + 1]]


def modes(corpus: Corpus) -> NDArray[np.int8]:
    """Return the mode of each sequence of a corpus: 0 for a prompt and 1 for an answer."""
    return np.zeros(0, np.int8) if corpus.modes is None else corpus.modes


def _usable(part: Part, chosen: NDArray[np.int64], rules: Rules) -> tuple[NDArray[Any], NDArray[Any], list[int]]:
    """Return the usable rows among `chosen`, their truncated lengths, and the counts that `select` reports."""
    documents, max_length = part.corpora[0].documents, rules.max_seq_len
    present = chosen[documents[chosen + 1] > documents[chosen]]
    lengths, starts, stops = np.stack([_measure(corpus, present) for corpus in part.corpora], axis=1)
    room = max_length - np.where(lengths > max_length, part.suffix, 0)
    if rules.phase == 3:
        lost = lengths[0] > max_length
    else:
        # A row with no label at all would make a batch's loss 0/0.
        lost = (starts[0] >= np.minimum(room[0], lengths[0])) & (rules.answers_only and rules.phase == 1)
    cut_off = (stops > room).any(axis=0) & ~lost
    counts = [len(chosen) - len(present), int(lost.sum()), int(cut_off.sum())]
    return present[~lost], np.minimum(lengths.max(axis=0), max_length)[~lost], counts


def _measure(corpus: Corpus, chosen: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return each row's length, where its first answer starts, and where its last answer stops."""
    first, last = corpus.documents[chosen], corpus.documents[chosen + 1] - 1
    lengths = (corpus.pointers[last] - corpus.pointers[first]) // corpus.dtype.itemsize + corpus.lengths[last]
    leading, trailing = (np.where(modes(corpus)[end], 0, corpus.lengths[end]) for end in (first, last))
    return np.array([lengths, leading, lengths - trailing], np.int64)
