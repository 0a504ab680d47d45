"""Encode with fastokens or a word cache, for as long as that agrees with `tokenizers` on the user's own text."""

import importlib
import random
import types
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from muster.data.errors import require
from muster.data.tokenizers import encoders, long_texts, word_cache
from muster.data.tokenizers.encoders import Encoded, Encoder, TokenizersEncoder
from muster.data.tokenizers.spec import Spec

# How many characters of whole texts are checked against `tokenizers`: this many at first, and then this fraction.
_CHECKED_AT_FIRST = 1 << 16
_CHECKED_FRACTION = 1 / 500
_EXCERPT = 1000
_CONTEXT = 12
_PROBE = "a  {0}'s {0}1{0}"  # splits differently if the character is taken for a letter, a digit or a space
_SPACE_ONLY_IN_FASTOKENS = "\u180e"  # `\s` matches it in the patterns of fastokens, but not in those of `tokenizers`
# GPT-2's pattern, changed so that each digit is a word and ends the text before it.
_WORDS_AND_DIGITS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?![^\s\p{N}])|\s+"


class Disagreement(Exception):
    """fastokens failed, or gave different ids than `tokenizers`, so none of its output for this input is trusted."""


class FastEncoder(Encoder):
    """An encoder that uses a faster backend, and checks samples of its output against the `exact` encoder."""

    def __init__(self, exact: Encoder, backend: Any) -> None:
        super().__init__(exact.spec, exact.threads)
        self._exact, self._backend = exact, backend
        self.size, self.affixes, self.cuts = exact.size, exact.affixes, exact.cuts
        self._characters_to_check: float = _CHECKED_AT_FIRST
        self._seen = np.zeros(0x110000, bool)

    def encode_uncut(self, texts: Sequence[str]) -> Encoded:
        """Encode texts with the backend, or raise `Disagreement` if a checked sample differs."""
        if not any(texts):
            return self._exact.encode(texts)
        rng = random.Random(len(texts))
        chosen = self._whole_texts(texts, rng)
        text = rng.choice([text for text in texts if text])
        start = rng.randrange(len(text)) // _EXCERPT * _EXCERPT
        # With long texts, most batches have no text checked in full. So an excerpt of every batch is checked too.
        excerpts = [text[start : start + _EXCERPT], *self._around_new_characters(texts)]
        ids, offsets = self._unchecked([*texts, *excerpts])
        checked = [*chosen, *range(len(texts), len(offsets) - 1)]
        expected, lengths = self._exact.encode([*(texts[number] for number in chosen), *excerpts])
        found = [ids[offsets[number] : offsets[number + 1]] for number in checked]
        if [*map(len, found)] != lengths.tolist() or not np.array_equal(np.concatenate(found), expected):
            raise Disagreement
        return ids[: offsets[len(texts)]], np.diff(offsets[: len(texts) + 1])

    def id_of(self, token: str) -> int | None:
        return self._exact.id_of(token)

    def eos(self) -> str | None:
        return self._exact.eos()

    def _unchecked(self, texts: Sequence[str]) -> Encoded:
        """Return the ids and their offsets. Texts that the backend is known to get wrong go to the exact encoder."""
        if encoded := self._by_backend(texts):
            return encoded
        if len(texts) == 1:
            ids, lengths = self._exact.encode(texts)
            return ids, np.cumsum([0, *lengths])
        middle = len(texts) // 2
        (ids, offsets), (more, later) = self._unchecked(texts[:middle]), self._unchecked(texts[middle:])
        return np.concatenate([ids, more]), np.concatenate([offsets[:-1], later + len(ids)])

    def _by_backend(self, texts: Sequence[str]) -> Encoded | None:
        if any(_SPACE_ONLY_IN_FASTOKENS in text for text in texts):
            return None
        try:
            ids, offsets = self._backend.encode_batch_flat(texts)
        except (KeyboardInterrupt, MemoryError):
            raise
        except BaseException as error:  # a Rust panic is not an Exception
            if "has no token in vocabulary" in str(error):  # SmolLM2 lacks some control characters
                return None
            raise Disagreement from error
        return np.frombuffer(ids, "<u4"), np.frombuffer(offsets, "<i8")

    def _whole_texts(self, texts: Sequence[str], rng: random.Random) -> list[int]:
        """Choose the texts to check in full, and return their indices."""
        self._characters_to_check += sum(map(len, texts)) * _CHECKED_FRACTION
        chosen: list[int] = []
        for number in rng.sample(range(len(texts)), min(len(texts), 1000)):
            if self._characters_to_check <= 0:
                break
            if len(texts[number]) <= long_texts.LONG:  # `tokenizers` needs too much memory for a longer one
                chosen.append(number)
                self._characters_to_check -= len(texts[number])
        return chosen

    def _around_new_characters(self, texts: Sequence[str]) -> list[str]:
        """Return an excerpt around, and a probe with, each non-ASCII character not seen before.

        Implementations differ on rare characters, which a random sample would miss.
        """
        excerpts = []
        for text in texts:
            if not text.isascii():
                codes = np.frombuffer(text.encode("utf-32-le"), "<u4")
                beyond = codes[codes > 127]
                if not (seen := self._seen[beyond]).all():
                    self._seen[beyond] = True
                    places = [text.index(chr(code)) for code in set(beyond[~seen].tolist())]
                    excerpts += [text[max(place - _CONTEXT, 0) : place + _CONTEXT] for place in places]
                    excerpts += [_PROBE.format(text[place]) for place in places]
        return excerpts


def load(spec: Spec, threads: int) -> tuple[Encoder, Encoder | None]:
    """Return the exact encoder, and a fast one if fastokens or the word cache supports this tokenizer."""
    with ThreadPoolExecutor(1) as pool:
        # Both load at once: fastokens is the slower, and releases the GIL while it loads.
        loading = pool.submit(_parse, _definition(spec)) if spec.kind == "json" else None
        exact = encoders.load(spec, threads)
        backend = loading and loading.result()
    if spec.kind == "bpe" and isinstance(exact, TokenizersEncoder):
        backend = _parse(exact.backend.to_str())
    backend = backend or word_cache.for_encoder(exact)
    return exact, FastEncoder(exact, backend) if backend else None


def _definition(spec: Spec) -> str:
    """Return the `tokenizer.json` to give to fastokens, or "" for a model that fastokens does not support."""
    msgspec = require("msgspec")
    # The vocabulary is only copied, never parsed.
    fields = msgspec.json.Decoder(types.GenericAlias(dict, (str, msgspec.Raw))).decode
    try:
        whole = fields(spec.definition())
        model = fields(whole["model"]) | {"dropout": None}
        pre_tokenizer = _in_one_pass(msgspec.json.decode(whole.get("pre_tokenizer", b"null")))
    except (OSError, ValueError, KeyError, msgspec.DecodeError):
        return ""
    unused = dict.fromkeys(("truncation", "padding", "post_processor"))
    changed = {"model": model, "pre_tokenizer": pre_tokenizer}
    return msgspec.json.encode(whole | unused | changed).decode() if "merges" in model else ""


def _in_one_pass(pre_tokenizer: Any) -> Any:
    """Replace the two steps of SmolLM2's and StarCoder's pre-tokenizer with one pattern that gives the same words.

    fastokens is ten times slower when it has to apply GPT-2's pattern to each run of text between two digits.
    """
    match pre_tokenizer:
        case {
            "pretokenizers": [
                {"type": "Digits", "individual_digits": True},
                {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True} as byte_level,
            ]
        }:
            split = {"type": "Split", "pattern": {"Regex": _WORDS_AND_DIGITS}, "behavior": "Isolated", "invert": False}
            return {"type": "Sequence", "pretokenizers": [split, byte_level | {"use_regex": False}]}
    return pre_tokenizer


def _parse(definition: str) -> Any:
    try:
        return definition and importlib.import_module("fastokens").Tokenizer.from_json_str(definition)
    except BaseException:  # a Rust panic is not an Exception
        return None
