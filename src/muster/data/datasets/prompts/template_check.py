"""Check that a chat template's text holds everything that the conversation does.

Two things must be true of each piece. Its text is in the rendering, so it was not garbled. And when the conversation is
rendered with a label in the piece's place, the label appears, so that a dropped "Yes" is not excused by another "Yes".
"""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from muster.data.datasets.prompts import messages
from muster.data.datasets.prompts.messages import Message
from muster.data.tokenizers import chat_template
from muster.data.tokenizers.chat_template import Chat
from muster.data.tokenizers.spec import Spec

# Templates take these out of a message's text, and write their own form of them.
_SWITCHES = re.compile(r"</?think>|/no_think|/think")
# Some templates, such as OLMo's and Phi-4-mini's, read tools from these fields of a message. Others ignore them.
_OWN_TOOL_FIELDS = {"tools": "a tool's definition", "functions": "a tool's definition", "function_calls": "a tool call"}


class Loss(NamedTuple):
    """A piece of a row that a template drops or garbles."""

    what: str  # its kind, as in "drops a tool call"; skipped rows are counted by this
    piece: str  # its place and its text


class _Piece(NamedTuple):
    kind: str
    place: str
    texts: list[str]  # all of these must be in the rendering
    label: str


def find_losses(spec: Spec, chat: Chat, text: str, *, prompt: bool) -> Iterator[Loss]:
    """Yield the pieces of a conversation that its rendering `text` has lost."""
    pieces: list[_Piece] = []

    def label(kind: str, place: str, texts: list[str]) -> str:
        pieces.append(_Piece(kind, place, [each.strip() for each in texts], f"piece{len(pieces)}label"))
        return pieces[-1].label

    labelled = chat._replace(
        messages=[
            _label_message(message, f"message {number}", label, last=number == len(chat.messages) and not prompt)
            for number, message in enumerate(chat.messages, 1)
        ],
        tools=chat.tools and [_label_tool(tool, label) for tool in chat.tools],
    )
    try:
        probe = chat_template.render(spec, labelled, prompt=prompt)
    except chat_template.TemplateError:  # the template inspects values that were replaced
        probe = None
    for piece in pieces:
        missing = [each for each in piece.texts if not _appears(each, text)]
        dropped = probe is not None and piece.label not in probe
        if missing or dropped:
            shown = (missing or piece.texts)[0]
            yield Loss(f"{'drops' if dropped else 'garbles'} {piece.kind}", f"{piece.place}: {shown[:80]!r}")
    yield from _lost_media(spec, chat, text, prompt)
    for what, wrong, place in _wrong_forms(chat):
        if wrong in text and not any(wrong in each for piece in pieces for each in piece.texts):
            yield Loss(f"garbles {what}", f"{place} comes out as {wrong[:80]}")


def _lost_media(spec: Spec, chat: Chat, text: str, prompt: bool) -> Iterator[Loss]:
    """Yield the messages whose parts that are not text, such as images, make no difference to the rendering."""
    for index, message in enumerate(chat.messages):
        parts = message["content"] if isinstance(message.get("content"), list) else []
        if media := [part for part in parts if isinstance(part, dict) and "type" in part and "text" not in part]:
            changed = list(chat.messages)
            changed[index] = message | {"content": [part for part in parts if part not in media]}
            with contextlib.suppress(chat_template.TemplateError):
                if chat_template.render(spec, chat._replace(messages=changed), prompt=prompt) == text:
                    yield Loss("drops a part that is not text", f"message {index + 1}: {media[0]['type']!r}")


_Label = Callable[[str, str, list[str]], str]


def _label_message(message: Message, place: str, label: _Label, *, last: bool) -> Message:
    """Return a message with a label for each piece. Reasoning is a piece only in the `last` message."""
    role = message["role"]
    kind = f"the {role}'s message" if role in messages.ROLES else "a message of another role"
    place = f"{place} ({role})"
    result = dict(message)

    def label_text(text: str) -> str:
        reasoning, end, answer = text.rpartition("</think>") if role == "assistant" else ("", "", text)
        start = ""
        if end and last and reasoning.replace("<think>", "").strip():
            start = f"<think>{label('the reasoning', place, _SWITCHES.split(reasoning))}</think>"
        texts = [each for each in _SWITCHES.split(answer) if each.strip()]
        return start + (label(kind, place, texts) if texts else answer)

    def label_part(part: Any) -> Any:
        if isinstance(part, dict) and isinstance(part.get("text"), str):
            return part | {"text": label_text(part["text"])}
        return label_text(part) if isinstance(part, str) else part

    content = message.get("content")
    if content is not None:
        result["content"] = list(map(label_part, content)) if isinstance(content, list) else label_text(content)
    if last and isinstance(reasoning := message.get("reasoning_content"), str) and reasoning.strip():
        found = label("the reasoning", place, _SWITCHES.split(reasoning))
        result |= {key: found for key in messages.REASONING_FIELDS if key in message}
    if "tool_calls" in message:
        result["tool_calls"] = [_label_call(call, place, label) for call in message["tool_calls"]]
    for field, what in _OWN_TOOL_FIELDS.items():
        if isinstance(value := message.get(field), str) and messages.parsed(value.strip()):
            result[field] = label(what, f"{place}, {field}", [value])
        elif isinstance(value, list) and all(isinstance(each, dict) for each in value):
            is_call = field == "function_calls"
            result[field] = [_label_call(each, place, label) if is_call else _label_tool(each, label) for each in value]
    return result


def _label_call(call: dict[str, Any], place: str, label: _Label) -> dict[str, Any]:
    function = messages.function_of(call)
    changes: dict[str, Any] = {"name": label("a tool call", place, [str(function.get("name", ""))])}
    arguments = function.get("arguments")
    if isinstance(arguments, dict) and arguments:
        changes["arguments"] = {
            name: label("a tool call's arguments", place, [name, *_leaves(value)]) for name, value in arguments.items()
        }
    elif isinstance(arguments, str) and arguments:
        changes["arguments"] = label("a tool call's arguments", place, [arguments])
    return messages.with_function(call, changes)


def _label_tool(tool: dict[str, Any], label: _Label) -> dict[str, Any]:
    function = messages.function_of(tool)
    if "name" not in function:
        return tool
    texts = [str(function["name"]), str(function.get("description") or ""), *messages.properties_of(tool)]
    return messages.with_function(tool, {"name": label("a tool's definition", f"the tool {function['name']}", texts)})


def _leaves(value: Any) -> Iterator[str]:
    """Yield the keys, strings and numbers in a value. Templates spell true, false and null in their own ways."""
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    if isinstance(value, list):
        for each in value:
            yield from _leaves(each)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def _appears(piece: str, text: str) -> bool:
    """Return whether a piece is in a text, as it is or inside a quoted string."""
    if piece in text:
        return True
    escaped = piece.replace("\\", "\\\\").replace("\n", "\\n").replace("\r", "\\r").replace("'", "\\'")
    forms = (json.dumps(piece, ensure_ascii=False)[1:-1], json.dumps(piece)[1:-1], repr(piece)[1:-1], escaped)
    return any(form in text for form in forms)


def _wrong_forms(chat: Chat) -> Iterator[tuple[str, str, str]]:
    """Yield what a template writes when it is given a value of a type that it does not expect."""
    for number, message in enumerate(chat.messages, 1):
        content = message.get("content")
        if isinstance(content, list) and any(isinstance(part, dict) and "type" in part for part in content):
            yield "a message's parts", repr(content), f"message {number}"
        for call in message.get("tool_calls", ()):
            arguments = messages.function_of(call).get("arguments")
            if arguments and isinstance(arguments, dict | str):
                wrong = repr(arguments) if isinstance(arguments, dict) else json.dumps(arguments, ensure_ascii=False)
                yield "a tool call's arguments", wrong, f"the call in message {number}"
