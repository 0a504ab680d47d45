"""Chat templates, rendered as transformers renders them, and where the answers lie in the result."""

import datetime
import functools
import json
import re
from typing import Any, NoReturn

from muster.data.errors import DataError, need
from muster.data.tokens.spec import SPECIAL, Spec

Message = dict[str, Any]


class Refused(Exception):
    """The template will not take this conversation."""


def render(spec: Spec, messages: list[Message], *, prompt: bool = False) -> str:
    """With `prompt`, it ends where the assistant's next answer would begin."""
    tokens = {role: spec.config[role] for role in SPECIAL if spec.config.get(role)}
    template = _compiled(spec.chat_template)
    try:
        return str(
            template.render(messages=messages, add_generation_prompt=prompt, tools=None, documents=None, **tokens)
        )
    except Exception as error:
        raise Refused(str(error)) from None


def answers(spec: Spec, messages: list[Message], whole: str) -> list[int]:
    """Where in `whole` each answer starts and stops, with the token that ends its turn."""
    cuts: list[int] = []
    for turn, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        before = render(spec, messages[:turn], prompt=True) if turn else None
        through = render(spec, messages[: turn + 1])
        if before is not None and through.startswith(before) and whole.startswith(through):
            cuts += [len(before), len(through)]
            continue
        # Some templates write a turn differently once another follows it, for example without its reasoning.
        said = str(message.get("content") or "").rpartition("</think>")[2].strip()
        shared = _shared_start(before or "", whole)
        if said and (start := whole.find(said, max([shared, *cuts]))) >= 0:
            stop = start + len(said)
            cuts += [start, stop + _shared_start(through.rpartition(said)[2], whole[stop:])]
    return cuts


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
    source = re.sub(r"(\{%[-+]?\s*)generation\b", r"\1if true", source)
    source = re.sub(r"(\{%[-+]?\s*)endgeneration\b", r"\1endif", source)
    try:
        return environment.from_string(source)
    except jinja.TemplateError as error:
        raise DataError(f"the chat template is not valid Jinja: {error}") from None


def _refuse(reason: str) -> NoReturn:
    raise Refused(reason)
