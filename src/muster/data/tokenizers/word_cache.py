"""Encode each distinct word once, for tokenizers that drop whitespace and encode every word by itself, as T5's does.

The ids come from the `tokenizers` library. A text's ids are those of its words, in order, if three things hold:

- The pre-tokenizer splits at whitespace first, and treats every word alike.
- No added token contains whitespace.
- The normalizer leaves whitespace as whitespace, and changes a word in the same way with or without spaces around it.

`for_encoder` checks what it can from the tokenizer's definition. The last condition can fail for a word that begins
with a combining mark, so it is tested for each word, and a text with such a word is encoded whole.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from muster.data.errors import require
from muster.data.tokenizers.encoders import Encoder, TokenizersEncoder, steps_of

_NORMALIZERS = {"Precompiled", "BertNormalizer", "NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents"}
_WHITESPACE_SPLITTERS = {"WhitespaceSplit", "Whitespace", "BertPreTokenizer"}
_MOST_WORDS = 1 << 21  # about 350 MB
_LONGEST_WORD = 64  # characters; a longer one seldom comes again
_WORDS_JOINED = 64
_ID_BYTES = 4


class WordCache:
    """A backend for `FastEncoder`, with the method of fastokens that it calls. Several threads may use it at once."""

    def __init__(self, exact: TokenizersEncoder) -> None:
        self._exact = exact
        self._normalize = exact.backend.normalizer.normalize_str if exact.backend.normalizer else str
        self._known: dict[str, bytes] = {}
        added = exact.backend.get_added_tokens_decoder().items()
        plain = [(token.content, number) for number, token in added if not token.normalized]
        # Any token will do but that of unknown text, which words would often give too.
        self._separator = next((each for each in plain if "unk" not in each[0].lower()), None)

    def encode_batch_flat(self, texts: Sequence[str]) -> tuple[bytes, bytes]:
        """Return the ids of all texts as uint32, and as int64 the offset at which each text's ids begin or end."""
        # Arrow does the work that there is for each occurrence of a word, and without holding the GIL.
        arrow, compute = require("pyarrow"), require("pyarrow.compute")
        split = compute.ascii_split_whitespace(arrow.array(texts, arrow.large_string()))
        words = split.values.dictionary_encode()
        ids_of_words = arrow.array(self._look_up(words.dictionary.to_pylist()), arrow.large_binary())
        occurrences = arrow.LargeListArray.from_arrays(split.offsets, ids_of_words.take(words.indices))
        joined = compute.binary_join(occurrences, arrow.scalar(b"", arrow.large_binary()))  # None if any word is
        rows = [
            # Arrow also splits at these two characters, which some normalizers delete.
            self._encode([text])[0] if row is None or "\v" in text or "\f" in text else row
            for text, row in zip(texts, joined.to_pylist(), strict=True)
        ]
        return b"".join(rows), (np.cumsum([0, *map(len, rows)], dtype="<i8") // _ID_BYTES).tobytes()

    def _look_up(self, words: list[str]) -> list[bytes | None]:
        """Return the ids of each word, or None for a word whose ids depend on what is around it."""
        if len(self._known) > _MOST_WORDS:
            self._known = {}
        found = list(map(self._known.get, words))
        places = [place for place, ids in enumerate(found) if ids is None and self._stands_alone(words[place])]
        new = [words[place] for place in places]
        for place, word, ids in zip(places, new, self._encode_words(new), strict=True):
            found[place] = ids
            if len(word) <= _LONGEST_WORD:
                self._known[word] = ids
        return found

    def _stands_alone(self, word: str) -> bool:
        return word.isascii() or bool(self._normalize(f" {word} ") == f" {self._normalize(word)} ")

    def _encode_words(self, words: list[str]) -> list[bytes]:
        """Encode many words as one text, with an added token after each, since each text has a cost of its own."""
        if not self._separator:
            return self._encode(words)
        token, number = self._separator
        groups = [words[start : start + _WORDS_JOINED] for start in range(0, len(words), _WORDS_JOINED)]
        ids, _ = self._exact.encode([f" {token} ".join([*group, ""]) for group in groups])
        ends = np.flatnonzero(ids == number)
        if len(ends) != len(words):  # a word spells the separator
            return self._encode(words)
        return _divided(np.delete(ids, ends), np.diff(ends, prepend=-1) - 1)

    def _encode(self, texts: Sequence[str]) -> list[bytes]:
        return _divided(*self._exact.encode(texts))


def _divided(ids: NDArray[Any], lengths: NDArray[Any]) -> list[bytes]:
    flat, ends = ids.astype("<u4").tobytes(), (np.cumsum(lengths) * _ID_BYTES).tolist()
    return [flat[start:end] for start, end in itertools.pairwise([0, *ends])]


def for_encoder(exact: Encoder) -> WordCache | None:
    """Return a word cache for an encoder, or None if its ids might depend on more than single words."""
    if not isinstance(exact, TokenizersEncoder):
        return None
    normalizer, splitting = exact.backend.normalizer, steps_of(exact.backend.pre_tokenizer)
    if (
        not splitting
        or splitting[0]["type"] not in _WHITESPACE_SPLITTERS
        or not all(map(_ignores_place, splitting[1:]))
    ):
        return None
    if any(step["type"] not in _NORMALIZERS for step in steps_of(normalizer)):
        return None
    normalize = normalizer.normalize_str if normalizer else str
    if not all(normalize(space) and not normalize(space).strip(" \t\r\n") for space in (*" \t\r\n", "\r\n")):
        return None
    added = [token.content for token in exact.backend.get_added_tokens_decoder().values()]
    return None if any(map(str.isspace, "".join([*added, *map(normalize, added)]))) else WordCache(exact)


def _ignores_place(step: dict[str, Any]) -> bool:
    """Return whether a step of a pre-tokenizer treats a text's first word like any other."""
    return step["type"] in ("Punctuation", "Digits", "Metaspace") and step.get("prepend_scheme") != "first"
