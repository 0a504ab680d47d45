"""Render chat templates as transformers does, and find the assistant's answers in the rendered text."""

import contextlib
import datetime
import functools
import itertools
import json
import re
from typing import Any, NamedTuple, NoReturn

from muster.data.errors import DataError, require
from muster.data.tokenizers.spec import SPECIAL, Spec

# These are Unicode noncharacters, so they cannot occur in real text.
_MARK, _PLACEHOLDER = "\ufdd0\ufdd1", "\ufdd2\ufdd3"


class Chat(NamedTuple):
    """One conversation, with the tools that it may call."""

    messages: list[dict[str, Any]]
    tools: list[Any] | None = None
    variables: dict[str, Any] | None = None  # more of them for the template, such as `enable_thinking`

    def first(self, count: int) -> "Chat":
        """Return the conversation up to its first `count` messages."""
        return self._replace(messages=self.messages[:count])


class TemplateError(Exception):
    """The template raised an error for this conversation."""


def render(spec: Spec, chat: Chat, *, prompt: bool = False) -> str:
    """Return a conversation's text. With `prompt`, the text ends where the assistant's next answer would begin."""
    return _render(spec, chat, prompt).replace(_MARK, "")


def render_with_tags(spec: Spec, chat: Chat) -> tuple[str, list[int]]:
    """Return a conversation's text, and the offsets at which its `{% generation %}` blocks, if any, start and stop."""
    segments = _render(spec, chat, False).split(_MARK)
    return "".join(segments), list(itertools.accumulate(map(len, segments[:-1])))


def turn_span(spec: Spec, chat: Chat, turn: int, whole: str) -> tuple[int, ...]:
    """Return the offsets at which an assistant's turn starts and stops in the text `whole`, or () if it is absent."""
    if span := appended_span(spec, chat, turn, whole):
        return span
    span = replaced_span(spec, chat, turn, whole)
    return (_end_of_header(spec, chat, turn, whole[: span[0]]), span[1]) if span and span[0] < span[1] else span


def source_for(spec: Spec, chat: Chat) -> str:
    """Return the template that transformers would choose for a conversation."""
    return (spec.tool_template if chat.tools else "") or spec.chat_template


def appended_span(spec: Spec, chat: Chat, turn: int, whole: str) -> tuple[int, ...]:
    """Return the span that a turn adds to the prompt before it, or () if the template rewrites earlier text."""
    try:
        before, through = render(spec, chat.first(turn), prompt=True), render(spec, chat.first(turn + 1))
    except TemplateError:
        return ()
    return (len(before), len(through)) if through.startswith(before) and whole.startswith(through) else ()


def replaced_span(spec: Spec, chat: Chat, turn: int, whole: str) -> tuple[int, ...]:
    """Return the span that changes when a turn's content is replaced with a placeholder.

    This works for templates that drop an earlier turn's reasoning, or move the system prompt.
    """
    other = [*chat.messages[:turn], {"role": "assistant", "content": _PLACEHOLDER}, *chat.messages[turn + 1 :]]
    chat = chat._replace(messages=other)
    before, shown, after = render(spec, chat).partition(_PLACEHOLDER)
    if not shown:
        return ()
    start = common_prefix_length(before, whole)
    stop = len(whole) - common_prefix_length(after[::-1], whole[start:][::-1])
    with contextlib.suppress(TemplateError):
        stop += common_prefix_length(render(spec, chat.first(turn + 1)).partition(_PLACEHOLDER)[2], whole[stop:])
    return start, stop


def _end_of_header(spec: Spec, chat: Chat, turn: int, before: str) -> int:
    """Return where the generation prompt of a turn ends, in the text before that turn's content.

    The model must write whatever the template puts between the two, such as gpt-oss's `<|channel|>final<|message|>`.
    """
    question = Chat([{"role": "user", "content": "?"}], None, chat.variables)
    try:
        prompted = render(spec, question, prompt=True)
        header = prompted[common_prefix_length(render(spec, question), prompted) :]
    except TemplateError:
        return len(before)
    turns = sum(message["role"] == "assistant" for message in chat.messages[: turn + 1])
    # With fewer headers than turns, the last one may be that of an earlier turn.
    return before.rindex(header) + len(header) if header.strip() and before.count(header) >= turns else len(before)


def _render(spec: Spec, chat: Chat, prompt: bool) -> str:
    tokens = {role: spec.config[role] for role in SPECIAL if spec.config.get(role)}
    variables = {"documents": None, **tokens, **dict(spec.template_tokens), **(chat.variables or {})}
    variables |= {"messages": chat.messages, "tools": chat.tools, "add_generation_prompt": prompt}
    template = _compiled(source_for(spec, chat))
    try:
        return str(template.render(variables))
    except Exception as error:
        raise TemplateError(str(error)) from None


def common_prefix_length(one: str, other: str) -> int:
    """Return the number of characters that two texts both start with."""
    if other.startswith(one):
        return len(one)
    return next((place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), len(other))


@functools.cache
def _compiled(source: str) -> Any:
    jinja = require("jinja2")
    environment = require("jinja2.sandbox").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    # The date is fixed. Otherwise the same input would give different tokens tomorrow.
    environment.globals.update(raise_exception=_raise_exception, strftime_now=datetime.date(2024, 7, 26).strftime)
    # `generation` is transformers' own tag, which marks answers and changes no text.
    environment.filters["marked"] = lambda text: _MARK + text + _MARK
    source = re.sub(r"(\{%[-+]?\s*)generation\b", r"\1filter marked", source)
    source = re.sub(r"(\{%[-+]?\s*)endgeneration\b", r"\1endfilter", source)
    try:
        return environment.from_string(source)
    except jinja.TemplateError as error:
        raise DataError(f"the chat template is not valid Jinja: {error}", hint="fix the tokenizer's template") from None


def _raise_exception(reason: str) -> NoReturn:
    raise TemplateError(reason)
