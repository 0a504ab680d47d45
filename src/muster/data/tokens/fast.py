"""fastokens, for as long as it agrees with `tokenizers` on the user's own text."""

import importlib
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from muster.data.tokens.encoders import Encoded, Encoder, Tokenizers

# Characters that are checked: this many at first, and then this share of every batch.
_FIRST = 1 << 17
_SHARE = 1 / 400
_EXCERPT = 2000


class Disagreement(Exception):
    """Nothing that fastokens made of this input can be trusted."""


class Fast(Encoder):
    def __init__(self, exact: Tokenizers, backend: Any) -> None:
        super().__init__(exact.spec, exact.threads)
        self._exact, self._backend = exact, backend
        self.size, self.affixes = exact.size, exact.affixes
        self._owed = _FIRST

    def encode(self, texts: Sequence[str]) -> Encoded:
        sample = self._sample(texts)
        try:
            encoded, checked = self._unchecked(texts), self._unchecked(sample)
        except (KeyboardInterrupt, MemoryError):
            raise
        except BaseException as error:  # a panic in Rust is no Exception
            raise Disagreement from error
        if not all(map(np.array_equal, checked, self._exact.encode(sample))):
            raise Disagreement
        return encoded

    def id_of(self, token: str) -> int | None:
        return self._exact.id_of(token)

    def _unchecked(self, texts: Sequence[str]) -> Encoded:
        ids, offsets = self._backend.encode_batch_flat(texts)
        return np.frombuffer(ids, "<u4"), np.diff(np.frombuffer(offsets, "<i8"))

    def _sample(self, texts: Sequence[str]) -> list[str]:
        """Implementations differ on rare characters, so every other excerpt is of a text that is not plain ASCII."""
        characters = sum(map(len, texts))
        wanted, self._owed = self._owed + characters * _SHARE, max(self._owed - characters, 0)
        if characters <= wanted:
            return list(texts)
        chance = random.Random(characters)
        pools = [[text for text in texts if text], [text for text in texts if not text.isascii()] or texts]
        sample: list[str] = []
        while wanted > 0:
            text = chance.choice(pools[len(sample) % 2])
            start = chance.randrange(len(text) // _EXCERPT + 1) * _EXCERPT
            sample.append(text[start : start + _EXCERPT])
            wanted -= len(sample[-1]) + 1
        return sample


def hasten(exact: Encoder) -> Encoder:
    """`exact` itself, unless fastokens is installed and takes this tokenizer."""
    if not isinstance(exact, Tokenizers):
        return exact
    # Its parser takes as long as the first load did, only to refuse a model of another kind.
    if type(exact.backend.model).__name__ != "BPE":
        return exact
    try:
        fastokens = importlib.import_module("fastokens")
        exact.backend.post_processor = None  # unused, since affixes are added apart, and fastokens refuses some
        return Fast(exact, fastokens.Tokenizer.from_json_str(exact.backend.to_str()))
    except Exception:
        return exact
