"""Chat templates, rendered as transformers renders them, and where the answers lie in the result."""

import contextlib
import datetime
import functools
import itertools
import json
import re
from typing import Any, NamedTuple, NoReturn

from muster.data.errors import DataError, need
from muster.data.tokenizers.spec import SPECIAL, Spec

# Made of characters that Unicode keeps out of all text.
_MARK, _STAND_IN = "\ufdd0\ufdd1", "\ufdd2\ufdd3"


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    tools: list[Any] | None = None

    def first(self, count: int) -> "Chat":
        return self._replace(messages=self.messages[:count])


class Refused(Exception):
    """The template will not take this conversation."""


def render(spec: Spec, chat: Chat, *, prompt: bool = False) -> str:
    """With `prompt`, it ends where the assistant's next answer would begin."""
    return _render(spec, chat, prompt).replace(_MARK, "")


def with_answers(spec: Spec, chat: Chat) -> tuple[str, list[int]]:
    """The text, and where in it each answer starts and stops, with the token that ends its turn."""
    stretches = _render(spec, chat, False).split(_MARK)
    whole = "".join(stretches)
    if len(stretches) > 1:  # the template says so itself
        return whole, list(itertools.accumulate(map(len, stretches[:-1])))
    turns = [turn for turn, message in enumerate(chat.messages) if message["role"] == "assistant"]
    return whole, [
        cut for turn in turns for cut in _appended(spec, chat, turn, whole) or _found(spec, chat, turn, whole)
    ]


def _appended(spec: Spec, chat: Chat, turn: int, whole: str) -> tuple[int, ...]:
    """What the turn adds to the prompt before it, where each text only continues the last."""
    try:
        before, through = render(spec, chat.first(turn), prompt=True), render(spec, chat.first(turn + 1))
    except Refused:
        return ()
    return (len(before), len(through)) if through.startswith(before) and whole.startswith(through) else ()


def _found(spec: Spec, chat: Chat, turn: int, whole: str) -> tuple[int, ...]:
    """Some templates drop an earlier turn's reasoning, or move the system prompt. Then the answer is what changes when
    the turn says something else."""
    other = [*chat.messages[:turn], {"role": "assistant", "content": _STAND_IN}, *chat.messages[turn + 1 :]]
    chat = chat._replace(messages=other)
    before, shown, after = render(spec, chat).partition(_STAND_IN)
    if not shown:
        return ()
    start = _shared_start(before, whole)
    stop = len(whole) - _shared_start(after[::-1], whole[start:][::-1])
    with contextlib.suppress(Refused):
        stop += _shared_start(render(spec, chat.first(turn + 1)).partition(_STAND_IN)[2], whole[stop:])
    return start, stop


def _render(spec: Spec, chat: Chat, prompt: bool) -> str:
    tokens = {role: spec.config[role] for role in SPECIAL if spec.config.get(role)}
    template = _compiled(spec.chat_template)
    try:
        return str(template.render(**chat._asdict(), add_generation_prompt=prompt, documents=None, **tokens))
    except Exception as error:
        raise Refused(str(error)) from None


def _shared_start(one: str, other: str) -> int:
    if other.startswith(one):
        return len(one)
    return next((place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), len(other))


@functools.cache
def _compiled(source: str) -> Any:
    jinja = need("jinja2")
    environment = need("jinja2.sandbox").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    # A fixed day, or the same input would give other tokens tomorrow.
    environment.globals.update(raise_exception=_refuse, strftime_now=datetime.date(2024, 7, 26).strftime)
    # `generation` is transformers' own tag, which marks answers and changes no text.
    environment.filters["marked"] = lambda text: _MARK + text + _MARK
    source = re.sub(r"(\{%[-+]?\s*)generation\b", r"\1filter marked", source)
    source = re.sub(r"(\{%[-+]?\s*)endgeneration\b", r"\1endfilter", source)
    try:
        return environment.from_string(source)
    except jinja.TemplateError as error:
        raise DataError(
            f"the chat template is not valid Jinja: {error}", hint="mend the tokenizer's template"
        ) from None


def _refuse(reason: str) -> NoReturn:
    raise Refused(reason)
