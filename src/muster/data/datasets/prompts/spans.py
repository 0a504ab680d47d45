"""Tokenize texts whose answers are marked, into documents with a sequence for each span of prompt or answer."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from muster.data.corpus.writer import DocumentBlock
from muster.data.tokenizers.encoders import Encoder


class Marked(NamedTuple):
    """A row's text, ready to tokenize."""

    text: str
    cuts: list[int]  # the offsets at which a prompt ends and an answer begins, or the reverse
    affixed: bool = False  # whether the tokenizer's BOS and EOS go around it; a chat template writes its own


def encode_rows(rows: Sequence[Marked | None], encoder: Encoder) -> DocumentBlock:
    """Tokenize rows into documents. A sequence's mode is 0 for a prompt and 1 for an answer."""
    nothing = np.zeros(0, np.uint32)
    affixes = [np.array(ids, np.uint32) for ids in encoder.affixes]
    tokens, lengths, sizes, modes = [nothing], [], [], []
    for row, (ids, cuts) in zip(rows, _tokens_and_offsets(rows, encoder), strict=True):
        before, after = affixes if row and row.affixed else (nothing, nothing)
        edges = [0, *(cut + len(before) for cut in cuts), len(before) + len(ids) + len(after)] if row else []
        found = [(n % 2, stop - start) for n, (start, stop) in enumerate(itertools.pairwise(edges)) if stop > start]
        spans = [(sum(size for _, size in run), mode) for mode, run in itertools.groupby(found, lambda s: s[0])]
        tokens += [before, ids, after] if row else []
        lengths += [length for length, _ in spans]
        modes += [mode for _, mode in spans]
        sizes.append(len(spans))
    return DocumentBlock(
        tokens=np.concatenate(tokens),
        lengths=np.array(lengths, np.int64),
        sizes=np.array(sizes, np.int64),
        modes=np.array(modes, np.int64),
    )


def _tokens_and_offsets(rows: Sequence[Marked | None], encoder: Encoder) -> Iterator[tuple[NDArray[Any], list[int]]]:
    """Yield each text's tokens, and its offsets as token counts. A token that straddles one belongs after it."""
    start = 0
    while start < len(rows):
        texts: list[str] = []
        stop = start
        characters = 0
        while stop < len(rows) and characters < 1 << 20:  # a long chat is encoded once for each of its turns
            text, cuts, _ = rows[stop] or Marked("", [])
            texts += [text, *(text[:cut] for cut in cuts)]
            characters += len(text) + sum(cuts) + 1
            stop += 1
        ids, lengths = encoder.encode(texts)
        encoded = iter(np.split(ids, np.cumsum(lengths)[:-1]))
        for row in rows[start:stop]:
            whole = next(encoded)
            shared = [_common_prefix_length(whole, next(encoded)) for _ in (row.cuts if row else ())]
            yield whole, list(itertools.accumulate(shared, max))
        start = stop


def _common_prefix_length(whole: Any, beginning: Any) -> int:
    size = min(len(whole), len(beginning))
    differing = np.flatnonzero(whole[:size] != beginning[:size])
    return int(differing[0]) if len(differing) else size
