"""Tokenize prompts and chats as Muster's first release did, faults included, to recognize the states that it saved.

A loader's state or a checkpoint holds only a hash of the tokens. Where tokens have since been corrected, making the old
ones again is the only way to tell the same data from other data. Nothing is trained on them. Do not fix this module.
"""

import contextlib
import itertools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from muster.data.build.request import BuildRequest, MalformedRow, text_of
from muster.data.corpus.writer import DocumentBlock
from muster.data.datasets.prompts import known_datasets, messages, reading
from muster.data.datasets.prompts.converters import OUTPUTS, Options
from muster.data.datasets.prompts.inputs import Files
from muster.data.datasets.prompts.spans import Marked, encode_rows
from muster.data.errors import DataError
from muster.data.formats import base, registry
from muster.data.tokenizers import chat_template
from muster.data.tokenizers.encoders import Encoder
from muster.data.tokenizers.spec import Spec


def request(files: Files, tokenizer: Spec, options: Options, skip_malformed: bool) -> tuple[BuildRequest, bool]:
    """Return the request that the first release made for a dataset's train files, and whether their rows are chats."""
    tokenizer = tokenizer._replace(tool_template="", template_tokens=())
    tokenizer = tokenizer.configured(spelled=True) if tokenizer.kind == "sentencepiece" else tokenizer
    first, given, phase = files.train[0], options.columns, options.phase
    needed = known_datasets.PREFERENCES[: {1: 2, 2: 3, 3: 1}[phase]]
    converter: _Exchanges | _Chats
    if files.named:
        converter = _Exchanges(
            files.named, known_datasets.KNOWN_DATASETS[files.named].columns, phase, options.end_token
        )
    elif given == ("messages",) or (not given and _has_column(first, "messages") and not _has_column(first, "chosen")):
        converter = _Chats(tokenizer, phase)
    else:
        formats = {source.format for source in files.train + files.valid}
        sparse, cells = formats <= {"json", "jsonl"}, bool(formats & {"csv", "tsv"})
        converter = _Exchanges("", (given or needed)[: len(needed)], phase, options.end_token, sparse, cells)
    chats = isinstance(converter, _Chats)
    if chats and phase == 2:
        raise DataError("phase 2 took no chats")
    build = BuildRequest(files.train, tokenizer, converter, skip_malformed, "", True, reading.MAX_SHARD_SIZE)
    return build, chats


def _has_column(source: base.Source, column: str) -> bool:
    if "json" not in source.format:
        return column in (name.strip().lower() for name in registry.columns(source))
    rows = registry.open_reader(registry.chunks(source, source.size)[0], (), [column], skip=lambda _: None)
    return any(row[column] is not None for _, row in itertools.islice(rows, 20))


class _Exchanges(NamedTuple):
    named: str
    fields: tuple[str, ...]
    phase: int
    end_token: str | None
    sparse: bool = False
    cells: bool = False

    @property
    def columns(self) -> tuple[Sequence[str], Sequence[str]]:
        return ((), self.fields) if self.sparse else (self.fields, ())

    @property
    def outputs(self) -> Sequence[str]:
        return OUTPUTS[self.phase]

    def settings(self) -> dict[str, Any]:
        names = ("set", "columns", "phase", "end token", "empty is null")
        return dict(zip(names, (self.named, list(self.fields), self.phase, self.end_token, self.cells), strict=True))

    def read(self, row: dict[str, Any]) -> tuple[Any, str]:
        if self.named:
            exchange = known_datasets.read(self.named, row)
        else:
            texts = (text_of(row, field) for field in self.fields)
            exchange = known_datasets.spaced(*(text or None if self.cells else text for text in texts))
        missing = [name for name in ("prompt", *self.outputs) if getattr(exchange, name) is None]
        return (None, f"no {missing[0]}") if missing else (exchange, "")

    def encode(self, items: list[Any], encoder: Encoder) -> Sequence[DocumentBlock]:
        end = (encoder.eos() if self.end_token is None else self.end_token) or ""

        def text(item: Any, name: str) -> Marked:
            if self.phase == 3:
                return Marked(item.prompt, [], True)
            return Marked(item.lead + getattr(item, name) + end, [len(item.lead)], True)

        return [encode_rows([item and text(item, name) for item in items], encoder) for name in self.outputs]


class _Chats(NamedTuple):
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
        if not (given := _list_in(row, "messages")):
            return None, "no messages"
        if not all(map(_is_message, given)) or len(given) > messages.MAX_MESSAGES:
            raise MalformedRow("messages is not a list of objects with a role and content")
        given = [{key: value for key, value in each.items() if value is not None} for each in given]
        chat = chat_template.Chat(given, _list_in(row, "tools") or None)
        try:
            if self.phase == 3:
                asked = chat.first(len(given) - (given[-1]["role"] == "assistant"))
                if not asked.messages:
                    return None, "no prompt"
                return Marked(chat_template.render(self.tokenizer, asked, prompt=True), []), ""
            whole, cuts = chat_template.render_with_tags(self.tokenizer, chat)
            turns = [turn for turn, message in enumerate(given) if message["role"] == "assistant"]
            cuts = cuts or [cut for turn in turns for cut in _turn_span(self.tokenizer, chat, turn, whole)]
        except chat_template.TemplateError:
            raise MalformedRow("the chat template refuses these messages") from None
        return (Marked(whole, cuts), "") if cuts else (None, "no answer from the assistant")

    def encode(self, items: list[Any], encoder: Encoder) -> Sequence[DocumentBlock]:
        return [encode_rows(items, encoder)]


def _turn_span(*place: Any) -> tuple[int, ...]:
    return chat_template.appended_span(*place) or chat_template.replaced_span(*place)


def _list_in(row: dict[str, Any], column: str) -> list[Any]:
    value: Any = row[column] or []
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        value = json.loads(value)
    if not isinstance(value, list):
        raise MalformedRow(f"{column} is not a list")
    return value


def _is_message(message: Any) -> bool:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return False
    return isinstance(message.get("content"), str | list) or bool(message.get("tool_calls"))
