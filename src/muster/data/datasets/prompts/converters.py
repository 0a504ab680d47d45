"""The converter for prompts with answers, and for chats.

Each input row is stored as one document, whole and unpadded. A row that lacks a field is an empty document, so that
rows keep the numbers by which DeepSpeed-Chat splits them. A document's sequences are its alternating spans of prompt
(mode 0) and answer (mode 1). The length, seed and split are applied on reading, so changing them does not tokenize
again.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from muster import formatting
from muster.data.build.request import MalformedRow
from muster.data.corpus.writer import DocumentBlock
from muster.data.datasets.prompts import known_datasets, layouts, messages
from muster.data.datasets.prompts.examples import Dialogue, Exchange
from muster.data.datasets.prompts.layouts import Layout
from muster.data.datasets.prompts.rendering import Renderer
from muster.data.datasets.prompts.spans import Marked, encode_rows
from muster.data.errors import DataError
from muster.data.tokenizers.encoders import Encoder
from muster.data.tokenizers.spec import Spec
from muster.data.tokenizers.special_tokens import SpecialTokens

OUTPUTS = {1: ("chosen",), 2: ("chosen", "rejected"), 3: ("prompt",)}
# Part of the cache key. Increase it when the same rows would give other tokens.
_VERSION = 4


class Options(NamedTuple):
    """The user's choices that decide which tokens a row gives."""

    phase: int = 1
    columns: tuple[str, ...] = ()
    end_token: str | None = None  # None: the tokenizer's EOS
    as_chat: bool | None = None
    allow_lossy_template: bool = False

    def is_templated(self, layout: Layout, has_template: bool) -> bool:
        """Return whether a layout's plain texts go through the chat template."""
        return (layout.joining == "instruction" and has_template) if self.as_chat is None else self.as_chat


class Prompts:
    """The `Converter` for the rows of `prompt_datasets`.

    Args:
        tokenizer: The tokenizer, for its chat template and special tokens.
        options: The user's choices.
        found: The layouts that the rows have.
        required: The columns that every file must have.
        cells: Whether an empty text is a missing field, as it is in CSV.
        named: A key of `KNOWN_DATASETS`, whose reader takes the place of the layouts.
    """

    def __init__(
        self,
        tokenizer: Spec,
        options: Options,
        found: Sequence[Layout],
        required: Sequence[str] = (),
        cells: bool = False,
        named: str = "",
    ) -> None:
        self._tokenizer, self._options, self.layouts = tokenizer, options, tuple(found)
        self._required, self._cells, self._named = tuple(required), cells, named

    @property
    def columns(self) -> tuple[Sequence[str], Sequence[str]]:
        return self._required, tuple(dict.fromkeys(name for layout in self.layouts for name in layout.columns()))

    @property
    def outputs(self) -> Sequence[str]:
        return OUTPUTS[self._options.phase]

    def settings(self) -> dict[str, Any]:
        """Return the settings for the cache key."""
        return {
            "version of the rules": _VERSION,
            "set": self._named,
            "layout": [[*layout] for layout in self.layouts],
            "phase": self._options.phase,
            "end token": self._options.end_token,
            "empty is null": self._cells,
            "as_chat": self._options.as_chat,
            "allow_lossy_template": self._options.allow_lossy_template,
            "chat template": self._tokenizer.chat_template,
            "chat template for tools": self._tokenizer.tool_template,
            "special tokens": dict(self._tokenizer.template_tokens),
        }

    @functools.cached_property
    def _special(self) -> SpecialTokens:
        return SpecialTokens(self._tokenizer)

    @functools.cached_property
    def renderer(self) -> Renderer:
        """The renderer of this converter's dialogues."""
        return Renderer(self._tokenizer, self._special, self._options.allow_lossy_template)

    def example(self, row: dict[str, Any]) -> tuple[Exchange | Dialogue | None, str]:
        """Return a row's prompt and answers, or the reason if it lacks something that this phase needs."""
        example: Exchange | Dialogue
        if self._named:
            example = known_datasets.read(self._named, row)
        else:
            row = {name: value or None for name, value in row.items()} if self._cells else row
            layout = layouts.recognize(row, self.layouts)
            if layout is None:
                return None, f"no {next(name for name in self.layouts[0].needed if not row[name])}"
            templated = self._options.is_templated(layout, bool(self._tokenizer.chat_template))
            example = layouts.read(row, layout, templated=templated)
        reason = self._lack_of_dialogue(example) if isinstance(example, Dialogue) else self._lack_of_exchange(example)
        return (None, reason) if reason else (example, "")

    def _lack_of_exchange(self, exchange: Exchange) -> str:
        return next((f"no {name}" for name in ("prompt", *self.outputs) if getattr(exchange, name) is None), "")

    def _lack_of_dialogue(self, dialogue: Dialogue) -> str:
        if self._options.phase == 3:
            return "" if _asked(dialogue) else "no prompt"
        if dialogue.rejected and not dialogue.prompt and all(each["role"] != "user" for each in dialogue.chosen):
            return "no prompt"
        for name in self.outputs:
            answer = getattr(dialogue, name)
            if not answer:
                return f"no {name}"
            if not any(each["role"] == "assistant" and each.get("weight") != 0 for each in answer):
                unknown = sorted({formatting.shorten(each["role"], 20) for each in answer} - set(messages.ROLES))
                return "no answer from the assistant" + (f", but from {' and '.join(unknown[:2])}" if unknown else "")
        return ""

    def read(self, row: dict[str, Any]) -> tuple[Any, str]:
        """Return a row's `Exchange`, or the `Marked` text of each output of its dialogue."""
        try:
            example, reason = self.example(row)
            if not isinstance(example, Dialogue):
                return example, reason
            if self._options.phase == 3:
                return [self.renderer.prompt(example, _asked(example))], ""
            texts = [self.renderer.answered(example, getattr(example, name)) for name in self.outputs]
        except RecursionError:
            raise MalformedRow("JSON nested too deeply") from None
        return (texts, "") if all(each.cuts for each in texts) else (None, "no answer from the assistant")

    def encode(self, items: list[Any], encoder: Encoder) -> Sequence[DocumentBlock]:
        """Tokenize the prompt followed by each answer that this phase uses, or the prompt alone in phase 3."""
        rows: list[Any] = [self._plain_texts(item, encoder) if isinstance(item, Exchange) else item for item in items]
        return [encode_rows([row and row[output] for row in rows], encoder) for output in range(len(self.outputs))]

    def _plain_texts(self, exchange: Exchange, encoder: Encoder) -> list[Marked]:
        """Join an exchange's texts, without repeating a BOS or EOS that they hold or that the tokenizer adds."""
        before, after = encoder.affixes
        lead = (exchange.prompt if self._options.phase == 3 else exchange.lead) or ""
        # A row that was formatted beforehand must not get DeepSpeed-Chat's spaces.
        first = self._special.leading(lead.removeprefix(" "))
        has_bos = bool(first) and [encoder.id_of(first)] == before[-1:]
        if self._options.phase == 3:
            return [Marked(lead.removeprefix(" ").removeprefix(first) if has_bos else lead, [], True)]

        end = encoder.eos() if self._options.end_token is None else self._options.end_token
        if end is None:
            raise DataError(f"the tokenizer {encoder.spec.name} has no end-of-text token", hint="pass end_token=")
        ending = "" if end and after and [encoder.id_of(end)] == after[:1] else end
        texts = []
        for name in self.outputs:
            start, answer = lead, getattr(exchange, name)
            has_end = bool(end.strip()) and answer.rstrip().endswith(end)
            if first and (has_bos or has_end) and lead.startswith(" "):
                start, answer = lead[1:], answer.removeprefix(" ")
            start = start.removeprefix(first) if has_bos else start
            while end.strip() and answer.rstrip().endswith(end):
                answer = answer.rstrip().removesuffix(end)
            texts.append(Marked(start + answer + ending, [len(start)], True))
        return texts


def _asked(dialogue: Dialogue) -> list[messages.Message]:
    """Return the messages that phase 3 prompts with. Of a whole chat, those are all but its last answer."""
    if any(each["role"] != "system" for each in dialogue.prompt):
        whole = dialogue.prompt
        if dialogue.chosen:
            return whole
    else:
        whole = dialogue.prompt + dialogue.chosen
    return whole[:-1] if whole and whole[-1]["role"] == "assistant" else whole
