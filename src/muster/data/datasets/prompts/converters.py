"""The converters for prompts with answers, and for chats.

Each input row is stored as one document, whole and unpadded. A row that lacks a field is an empty document, so that
rows keep the numbers by which DeepSpeed-Chat splits them. A document's sequences are its alternating spans of prompt
(mode 0) and answer (mode 1). The length, seed and split are applied on reading, so changing them does not tokenize
again.
"""

import contextlib
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from muster.data.build.request import MalformedRow, text_of
from muster.data.corpus.writer import DocumentBlock
from muster.data.datasets.prompts import known_datasets
from muster.data.errors import DataError
from muster.data.tokenizers import chat_template
from muster.data.tokenizers.encoders import Encoder
from muster.data.tokenizers.spec import Spec

OUTPUTS = {1: ("chosen",), 2: ("chosen", "rejected"), 3: ("prompt",)}
MAX_MESSAGES = 2000

# A text, and the offsets in it at which a prompt ends and an answer begins, or the reverse.
Marked = tuple[str, list[int]]


class Exchanges(NamedTuple):
    """The `Converter` for rows with a prompt, a chosen answer and perhaps a rejected answer."""

    named: str  # a key of `KNOWN_DATASETS`, or empty for plain columns
    fields: tuple[str, ...]
    phase: int
    end_token: str | None  # None: the tokenizer's EOS
    sparse: bool = False  # a row may leave out a field that is null, as in JSON
    cells: bool = False  # an empty field is null, as in CSV

    @property
    def columns(self) -> tuple[Sequence[str], Sequence[str]]:
        return ((), self.fields) if self.sparse else (self.fields, ())

    @property
    def outputs(self) -> Sequence[str]:
        return OUTPUTS[self.phase]

    def settings(self) -> dict[str, Any]:
        """Return the settings for the cache key."""
        return {
            "set": self.named,
            "columns": list(self.fields),
            "phase": self.phase,
            "end token": self.end_token,
            "empty is null": self.cells,
        }

    def read(self, row: dict[str, Any]) -> tuple[Any, str]:
        """Return a row's `Exchange`, or the reason if the row lacks a field that this phase needs."""
        if not self.named:
            texts = (text_of(row, field) for field in self.fields)
            exchange = known_datasets.spaced(*(text or None if self.cells else text for text in texts))
        else:
            try:
                exchange = known_datasets.KNOWN_DATASETS[self.named].read(row)
                if not all(isinstance(text, str | None) for text in exchange):
                    raise TypeError("a field is not text")
            except (TypeError, LookupError, ValueError, AttributeError) as error:
                raise MalformedRow(f"not a row of {self.named}", f"{type(error).__name__}: {error}") from None
        if missing := [name for name in ("prompt", *OUTPUTS[self.phase]) if getattr(exchange, name) is None]:
            return None, f"no {missing[0]}"
        return exchange, ""

    def encode(self, items: list[Any], encoder: Encoder) -> Sequence[DocumentBlock]:
        """Tokenize the prompt followed by each answer that this phase uses, or the prompt alone in phase 3."""
        if self.phase == 3:
            return [_encode_rows([item and (item.prompt, []) for item in items], encoder, encoder.affixes)]
        if (end := encoder.eos() if self.end_token is None else self.end_token) is None:
            raise DataError(f"the tokenizer {encoder.spec.name} has no end-of-text token", hint="pass end_token=")
        batches = []
        for answer in OUTPUTS[self.phase]:
            texts = [item and (item.lead + getattr(item, answer) + end, [len(item.lead)]) for item in items]
            batches.append(_encode_rows(texts, encoder, encoder.affixes))
        return batches


class Chats(NamedTuple):
    """The `Converter` for rows with `messages`. The chat template writes every special token, so none is added."""

    tokenizer: Spec
    phase: int

    @property
    def columns(self) -> tuple[Sequence[str], Sequence[str]]:
        return (), ("messages", "tools")

    @property
    def outputs(self) -> Sequence[str]:
        return OUTPUTS[self.phase]

    def settings(self) -> dict[str, Any]:
        return {"chat template": self.tokenizer.chat_template, "phase": self.phase}

    def read(self, row: dict[str, Any]) -> tuple[Any, str]:
        """Render a conversation, and return its text with the offsets of its answers."""
        if not (messages := _list_in(row, "messages")):
            return None, "no messages"
        if not all(map(_is_message, messages)):
            raise MalformedRow("messages is not a list of objects with a role and content", repr(messages)[:100])
        if len(messages) > MAX_MESSAGES:
            raise MalformedRow(f"more than {MAX_MESSAGES:,} messages")
        # Null fields are dropped, as in transformers: Parquet gives every message the fields of all the others.
        messages = [{k: v for k, v in each.items() if v is not None} for each in messages]
        chat = chat_template.Chat(messages, _list_in(row, "tools") or None)
        try:
            if self.phase == 3:
                asked = chat.first(len(messages) - (messages[-1]["role"] == "assistant"))
                if not asked.messages:
                    return None, "no prompt"
                return (chat_template.render(self.tokenizer, asked, prompt=True), []), ""
            whole, cuts = chat_template.render_with_answers(self.tokenizer, chat)
        except chat_template.TemplateError as error:
            raise MalformedRow("the chat template refuses these messages", str(error)[:200]) from None
        return ((whole, cuts), "") if cuts else (None, "no answer from the assistant")

    def encode(self, items: list[Any], encoder: Encoder) -> Sequence[DocumentBlock]:
        return [_encode_rows(items, encoder, ([], []))]


def _list_in(row: dict[str, Any], column: str) -> list[Any]:
    """Return the list in a column, which a table may hold as JSON text."""
    value: Any = row[column] or []
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        value = json.loads(value)
    if not isinstance(value, list):
        raise MalformedRow(f"{column} is not a list", repr(value)[:100])
    return value


def _is_message(message: Any) -> bool:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return False
    return isinstance(message.get("content"), str | list) or bool(message.get("tool_calls"))


def _encode_rows(rows: list[Marked | None], encoder: Encoder, affixes: tuple[list[int], list[int]]) -> DocumentBlock:
    """Tokenize rows into documents, with one sequence for each span of prompt or answer."""
    before, after = (np.array(ids, np.uint32) for ids in affixes)
    tokens, lengths, sizes, modes = [before[:0]], [], [], []
    for row, (ids, cuts) in zip(rows, _tokens_and_offsets(rows, encoder), strict=True):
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


def _tokens_and_offsets(rows: list[Marked | None], encoder: Encoder) -> Iterator[tuple[NDArray[Any], list[int]]]:
    """Yield each text's tokens, and its offsets as token counts. A token that straddles one belongs after it."""
    start = 0
    while start < len(rows):
        texts: list[str] = []
        stop = start
        characters = 0
        while stop < len(rows) and characters < 1 << 20:  # a long chat is encoded once for each of its turns
            text, cuts = rows[stop] or ("", [])
            texts += [text, *(text[:cut] for cut in cuts)]
            characters += len(text) + sum(cuts) + 1
            stop += 1
        ids, lengths = encoder.encode(texts)
        encoded = iter(np.split(ids, np.cumsum(lengths)[:-1]))
        for row in rows[start:stop]:
            whole = next(encoded)
            shared = [_common_prefix_length(whole, next(encoded)) for _ in (row[1] if row else ())]
            yield whole, list(itertools.accumulate(shared, max))
        start = stop


def _common_prefix_length(whole: Any, beginning: Any) -> int:
    size = min(len(whole), len(beginning))
    differing = np.flatnonzero(whole[:size] != beginning[:size])
    return int(differing[0]) if len(differing) else size
