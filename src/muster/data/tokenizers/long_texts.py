"""Encode a long text in pieces, since the libraries take over a hundred bytes of memory for each byte of one text.

Each piece is encoded together with the text just before it, its *context*, whose ids are then dropped. So whatever a
tokenizer does at the start of a text, such as adding a space, happens to the context only. A cut stands only if the
piece before it ends with the ids that the context ends with, and the piece after it leaves the context's ids as they
are. Both sides then agree on the tokens around the cut. Otherwise the text is encoded whole.

That test sees only the text near a cut. So cuts are tried only where a pre-tokenizer's pattern starts afresh, and
inside a word only for BPE, whose output is right if each pair of neighboring tokens is.
"""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from muster.data.text_pieces import Text

Cuts = Sequence[re.Pattern[str]]  # where a text may be cut, best first; a cut is at the start of a match
Encode = Callable[[Sequence[str]], list[NDArray[Any]]]

BETWEEN_WORDS: Cuts = (re.compile(r"(?<=\S)[ \t\r\n]"),)
FOR_BPE: Cuts = (*BETWEEN_WORDS, re.compile(r"(?<=[^\W\d_])[\W\d]"), re.compile(r"(?<=[A-Za-z])[A-Za-z]"))

# These count characters.
LONG = 1 << 18
_PIECE = 1 << 16
_CONTEXT = 512

_TRIES = 16  # for each pattern, in each stretch of `_PIECE` characters
_PIECES_AT_ONCE = 32
_TOKENS_COMPARED = 4


def encode(text: Text, encode_texts: Encode, cuts: Cuts, dtype: Any) -> NDArray[Any]:
    """Return the ids that `encode_texts` would give for the whole text."""
    found = (_find_cut(text, near, encode_texts, cuts) for near in range(_PIECE, len(text) - _CONTEXT, _PIECE))
    starts = [(0, np.zeros(0, dtype)), *filter(None, found)]
    stops = [*(start for start, _ in starts[1:]), len(text)]
    pieces = zip(starts, stops, strict=True)
    joined, previous = bytearray(), np.zeros(0, dtype)  # a bytearray grows without a second copy
    while batch := list(itertools.islice(pieces, _PIECES_AT_ONCE)):
        encoded = encode_texts([text[max(start - _CONTEXT, 0) : stop] for (start, _), stop in batch])
        for ((_, context), _), ids in zip(batch, encoded, strict=True):
            if not (_starts_with(ids, context) and _ends_like(previous, context)):
                return encode_texts([str(text)])[0]
            joined += ids[len(context) :].astype(dtype).tobytes()
            previous = ids
    return np.frombuffer(joined, dtype)


def _find_cut(text: Text, near: int, encode_texts: Encode, cuts: Cuts) -> tuple[int, NDArray[Any]] | None:
    """Return a place soon after `near` that passes the test on a short excerpt, and the ids of its context."""
    stretch = text[near : near + _PIECE - _CONTEXT]
    for pattern in cuts:
        for match in itertools.islice(pattern.finditer(stretch), _TRIES):
            cut = near + match.start()
            context, around = encode_texts([text[cut - _CONTEXT : cut], text[cut - _CONTEXT : cut + _CONTEXT]])
            if len(context) and _starts_with(around, context):
                return cut, context.copy()
    return None


def _starts_with(ids: NDArray[Any], context: NDArray[Any]) -> bool:
    return np.array_equal(ids[: len(context)], context)


def _ends_like(ids: NDArray[Any], context: NDArray[Any]) -> bool:
    """Compare only the last few ids, since a context may begin in the middle of a word."""
    tail = context[len(context) // 2 :][-_TOKENS_COMPARED:]
    return np.array_equal(ids[len(ids) - len(tail) :], tail)
