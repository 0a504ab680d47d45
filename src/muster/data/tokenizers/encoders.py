"""Encoders, which turn text into ids and back: one class for each kind of tokenizer.

No encoder adds special tokens by itself. Callers that want them add the encoder's `affixes`.
"""

import contextlib
import functools
import hashlib
import itertools
import json
import os
import pickle
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from muster.data.errors import DataError, require
from muster.data.text_pieces import Text
from muster.data.tokenizers import long_texts
from muster.data.tokenizers.spec import SPECIAL, Spec

# The ids of several texts, concatenated, and the number of ids in each text.
Encoded = tuple[NDArray[Any], NDArray[np.int64]]

_USUAL_EOS = ("<|endoftext|>", "</s>")


class Encoder:
    """A loaded tokenizer, behind the interface that builds use."""

    size: int  # one more than the highest id
    affixes: tuple[list[int], list[int]]  # the special tokens that go before and after a text, such as BOS and EOS
    cuts: long_texts.Cuts = ()  # where a long text may be cut; nowhere, unless the kind of model is known

    def __init__(self, spec: Spec, threads: int) -> None:
        self.spec, self.threads = spec, threads

    def encode(self, texts: Sequence[Text]) -> Encoded:
        """Return the ids of all texts, concatenated, and the number of ids in each text."""
        if not self.cuts or max(map(len, texts), default=0) <= long_texts.LONG:
            return self.encode_uncut(list(map(str, texts)))
        dtype = np.uint16 if self.size <= 1 << 16 else np.int32
        short = iter(self._encode_each([str(text) for text in texts if len(text) <= long_texts.LONG]))
        rows = [
            long_texts.encode(text, self._encode_each, self.cuts, dtype) if len(text) > long_texts.LONG else next(short)
            for text in texts
        ]
        ids = np.concatenate(rows, dtype=dtype, casting="unsafe") if len(rows) > 1 else rows[0]
        return ids, np.array([len(row) for row in rows], np.int64)

    def _encode_each(self, texts: Sequence[str]) -> list[NDArray[Any]]:
        ids, lengths = self.encode_uncut(texts)
        return np.split(ids, np.cumsum(lengths)[:-1])

    def encode_uncut(self, texts: Sequence[str]) -> Encoded:
        """Do as `encode` does, but give each text to the library whole."""
        hint = "use a tokenizer that has a token for unknown text"
        with library_errors(f"the tokenizer {self.spec.name} cannot encode this input", hint):
            # Batches are limited, since a library's result takes a hundred times the memory of its text.
            rows = [_flat(self._encode(batch)) for batch in _batches(texts, self.threads << 17)] or [_flat([])]
        return np.concatenate([ids for ids, _ in rows]), np.concatenate([lengths for _, lengths in rows])

    def decode(self, ids: list[int]) -> str:
        """Return the text of some ids, special tokens included."""
        raise NotImplementedError

    def id_of(self, token: str) -> int | None:
        """Return a token's id, or None if the vocabulary lacks the token."""
        raise NotImplementedError

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        raise NotImplementedError

    def _vocabulary(self) -> dict[str, int]:
        raise NotImplementedError

    def vocabulary_digest(self, size: int | None = None) -> str:
        """Return a hash of what each id means, or each id below `size`. The tokenizer's file format plays no part."""
        vocabulary, size = self._vocabulary(), size or self.size
        tokens = sorted((token for token in vocabulary if vocabulary[token] < size), key=vocabulary.__getitem__)
        return hashlib.sha256("\0".join([str(size), *tokens]).encode()).hexdigest()[:32]

    def eos(self) -> str | None:
        """Return the EOS token that transformers would report, or None."""
        return (self.spec.config["eos_token"] or None) if "eos_token" in self.spec.config else self._default_eos

    @functools.cached_property
    def _default_eos(self) -> str | None:
        """The EOS token where no file names one, which is a default of the tokenizer's class in transformers.

        Importing transformers takes seconds, so the usual cases are recognized without it.
        """
        if len(usual := [token for token in _USUAL_EOS if self.id_of(token) is not None]) == 1:
            return usual[0]
        directory = Path(self.spec.paths[0]).parent if self.spec.paths else None
        like_bert = self.id_of("[CLS]") is not None and self.id_of("##s") is not None
        if not directory or like_bert or not any(directory.glob("*config.json")):
            return None
        try:
            return (
                require("transformers").AutoTokenizer.from_pretrained(directory, trust_remote_code=False).eos_token
                or None
            )
        except Exception:
            return None

    def special_id(self, role: str) -> int | None:
        """Return the id of a special token such as "pad_token", or None if the tokenizer has none."""
        token = self.eos() if role == "eos_token" else self.spec.config.get(role)
        return self.id_of(token) if token else None

    def _configured_affixes(self, bos: int | None, eos: int | None, usual: tuple[bool, bool]) -> None:
        before = bos is not None and self.spec.config.get("add_bos_token", usual[0])
        after = eos is not None and self.spec.config.get("add_eos_token", usual[1])
        self.affixes = ([bos or 0] if before else [], [eos or 0] if after else [])


class TokenizersEncoder(Encoder):
    """An encoder that uses the `tokenizers` library, which defines what a `tokenizer.json` means."""

    def __init__(self, spec: Spec, threads: int) -> None:
        super().__init__(spec, threads)
        library = require("tokenizers")
        self.backend = backend = {"json": _from_json, "bpe": _from_bpe, "wordpiece": _from_wordpiece}[spec.kind](
            library, spec
        )
        # A file may be saved with truncation, padding or dropout on, which would cut documents or randomize their ids.
        backend.no_truncation()
        backend.no_padding()
        if getattr(backend.model, "dropout", None):
            backend.model.dropout = None
        if spec.kind == "bpe":
            named = [self.eos(), *map(spec.config.get, SPECIAL)]
            backend.add_special_tokens([token for token in named if token and self.id_of(token) is not None])
            self._configured_affixes(self.special_id("bos_token"), self.special_id("eos_token"), (False, False))
        else:
            self.affixes = _affixes_added_by(library, backend.post_processor)
        self._ids: dict[str, int] = backend.get_vocab()
        self.size = max(self._ids.values()) + 1
        if isinstance(backend.model, library.models.BPE):
            self.cuts = long_texts.FOR_BPE
        elif any(map(_splits_words, steps_of(backend.pre_tokenizer))):
            self.cuts = long_texts.BETWEEN_WORDS

    def _vocabulary(self) -> dict[str, int]:
        return self._ids

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        encode = getattr(self.backend, "encode_batch_fast", self.backend.encode_batch)
        return [encoding.ids for encoding in encode(texts, add_special_tokens=False)]

    def decode(self, ids: list[int]) -> str:
        return str(self.backend.decode(ids, skip_special_tokens=False))

    def id_of(self, token: str) -> int | None:
        number: int | None = self.backend.token_to_id(token)
        return number


def steps_of(part: Any) -> list[dict[str, Any]]:
    """Return the steps of a normalizer or a pre-tokenizer, as `tokenizer.json` writes them."""
    if part is None:
        return []
    definition = json.loads(part.__getstate__())
    return list(definition.get("normalizers", definition.get("pretokenizers", [definition])))


def _splits_words(step: dict[str, Any]) -> bool:
    splitters = ("WhitespaceSplit", "Whitespace", "BertPreTokenizer", "Metaspace")
    return step["type"] in splitters and step.get("split", True)


def _affixes_added_by(library: Any, processor: Any) -> tuple[list[int], list[int]]:
    """Return the ids that a post-processor adds before and after a text.

    The processor is tried on a dummy tokenizer, since there is no text that every tokenizer can encode.
    """
    unused = (1 << 32) - 1
    dummy = library.Tokenizer(library.models.WordLevel({"a": unused}, "a"))
    if processor:
        dummy.post_processor = processor
    return _affixes_of(dummy.encode("a").ids, [unused])


def _from_json(library: Any, spec: Spec) -> Any:
    return library.Tokenizer.from_str(spec.definition())


def _from_bpe(library: Any, spec: Spec) -> Any:
    backend = library.Tokenizer(library.models.BPE.from_file(*spec.paths))
    space = bool(spec.config.get("add_prefix_space"))
    backend.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=space)
    backend.decoder = library.decoders.ByteLevel()
    for token, number in sorted(spec.config["added"].items(), key=lambda added: added[1]):
        backend.add_special_tokens([token])
        if backend.token_to_id(token) != number:
            raise ValueError(f"the added token {token!r} cannot have the id {number}")
    return backend


def _from_wordpiece(library: Any, spec: Spec) -> Any:
    lower = spec.config.get("do_lower_case", True)
    return library.Tokenizer.from_str(library.BertWordPieceTokenizer(spec.paths[0], lowercase=lower).to_str())


class SentencePieceEncoder(Encoder):
    """An encoder for a sentencepiece `.model` file.

    As in Megatron, `</s>` in a text is ordinary text, unless the config sets `spelled`, which makes it the special
    token.
    """

    def __init__(self, spec: Spec, threads: int) -> None:
        super().__init__(spec, threads)
        self._model = model = require("sentencepiece").SentencePieceProcessor(model_file=spec.paths[0])
        self._special = {model.id_to_piece(n): n for n in range(model.get_piece_size()) if model.is_control(n)}
        self._special |= spec.config["added"]
        self.size = max(model.get_piece_size(), max(self._special.values(), default=0) + 1)
        bos = model.bos_id() if model.bos_id() >= 0 else None
        self._configured_affixes(bos, self.special_id("eos_token"), (True, bos is None))
        # Only BPE has whole numbers as scores. Unigram adds up float32 scores over the whole text, and their rounding
        # decides between close choices, so its ids would change if the text were cut.
        if all(model.get_score(n).is_integer() for n in range(model.get_piece_size())):
            self.cuts = long_texts.FOR_BPE

    def _vocabulary(self) -> dict[str, int]:
        return {self._model.id_to_piece(n): n for n in range(self._model.get_piece_size())} | self._special

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        if not (self.spec.config.get("spelled") and self._special):
            return list(self._model.encode(list(texts), num_threads=self.threads))
        pattern = re.compile(f"({'|'.join(map(re.escape, sorted(self._special, key=len, reverse=True)))})")
        cut = [pattern.split(text) for text in texts]
        plain = iter(self._model.encode([run for runs in cut for run in runs[::2]], num_threads=self.threads))
        return [
            [n for place, run in enumerate(runs) for n in ([self._special[run]] if place % 2 else next(plain))]
            for runs in cut
        ]

    def decode(self, ids: list[int]) -> str:
        """Return the text of some ids, spelling out the special tokens that sentencepiece would drop."""
        names = {number: token for token, number in self._special.items()}
        return "".join(
            "".join(names[n] for n in run) if special else self._model.decode(list(run))
            for special, run in itertools.groupby(ids, names.__contains__)
        )

    def id_of(self, token: str) -> int | None:
        number: int = self._special.get(token, self._model.piece_to_id(token))
        return number if token in self._special or self._model.id_to_piece(number) == token else None

    def eos(self) -> str | None:
        own = self._model.id_to_piece(self._model.eos_id()) if self._model.eos_id() >= 0 else None
        return self.spec.config.get("eos_token") or own


class NullEncoder(Encoder):
    """Megatron's NullTokenizer: the text is ids separated by spaces, and EOD is the id after the vocabulary."""

    def __init__(self, spec: Spec, threads: int) -> None:
        super().__init__(spec, threads)
        self.size, self.affixes = spec.config["size"] + 1, ([], [])

    def _vocabulary(self) -> dict[str, int]:
        return {}

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        rows = [text.split() for text in texts]
        for word in itertools.chain.from_iterable(rows):
            if self.id_of(word) is None:
                raise DataError(f"NullTokenizer takes ids from 0 to {self.size - 1}, and the text has {word[:40]!r}")
        return [list(map(int, row)) for row in rows]

    def decode(self, ids: list[int]) -> str:
        return " ".join(map(str, ids))

    def id_of(self, token: str) -> int | None:
        return int(token) if token.isdecimal() and len(token) < 12 and int(token) < self.size else None

    def eos(self) -> str | None:
        return str(self.spec.config.get("eos_token", self.size - 1))


class TransformersEncoder(Encoder):
    """An encoder for a transformers tokenizer that is written in Python, and so has no `tokenizer.json`."""

    def __init__(self, spec: Spec, threads: int) -> None:
        super().__init__(spec, threads)
        self._tokenizer = pickle.loads(spec.content)
        self._ids: dict[str, int] = self._tokenizer.get_vocab()
        self.size = max(self._ids.values()) + 1
        self.affixes = _affixes_of(self._tokenizer.encode("a"), self._encode(["a"])[0])

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        return list(self._tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"])

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids))

    def id_of(self, token: str) -> int | None:
        return self._ids.get(token)

    def _vocabulary(self) -> dict[str, int]:
        return self._ids


def load(spec: Spec, threads: int = 0) -> Encoder:
    """Load a tokenizer that encodes on `threads` threads, or on all cores if that is 0."""
    kind = {"sentencepiece": SentencePieceEncoder, "null": NullEncoder, "object": TransformersEncoder}.get(
        spec.kind, TokenizersEncoder
    )
    hint = "check that the file is complete, and is the tokenizer itself and not its config or a Git LFS pointer"
    with library_errors(f"cannot load the tokenizer {spec.name}", hint):
        encoder = kind(spec, threads or os.cpu_count() or 1)
    if encoder.size > 1 << 31:
        raise DataError(
            f"the tokenizer {spec.name} has ids up to {encoder.size - 1:,}, but a corpus stores ids as int32"
        )
    return encoder


@contextlib.contextmanager
def library_errors(message: str, hint: str) -> Iterator[None]:
    """Turn a tokenizer library's exception into a `DataError`."""
    try:
        yield
    except (DataError, MemoryError):
        raise
    except Exception as error:  # `tokenizers` raises plain `Exception`
        raise DataError(message, evidence=str(error)[:300], hint=hint) from None


def with_affixes(encoded: Encoded, affixes: tuple[list[int], list[int]]) -> Encoded:
    """Add special tokens before and after each encoded text."""
    (tokens, lengths), (before, after) = encoded, affixes
    if not before + after:
        return encoded
    ends = np.cumsum(lengths)
    places = np.column_stack([ends - lengths] * len(before) + [ends] * len(after)).ravel()
    return np.insert(tokens, places, np.tile(before + after, len(lengths))), lengths + len(before + after)


def _affixes_of(wrapped: list[int], bare: list[int]) -> tuple[list[int], list[int]]:
    start = next(place for place in range(len(wrapped) + 1) if wrapped[place : place + len(bare)] == bare)
    return wrapped[:start], wrapped[start + len(bare) :]


def _flat(rows: list[list[int]]) -> Encoded:
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    return np.fromiter(itertools.chain.from_iterable(rows), np.uint32, int(lengths.sum())), lengths


def _batches(texts: Iterable[str], characters: int) -> Iterator[list[str]]:
    batch: list[str] = []
    size = 0
    for text in texts:
        batch.append(text)
        if (size := size + len(text) + 16) >= characters:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
