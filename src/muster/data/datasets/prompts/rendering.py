"""Put a dialogue through a chat template, check the result, and mark its answers."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

from muster.data.build.request import MalformedRow
from muster.data.datasets.prompts import messages, template_check
from muster.data.datasets.prompts.examples import Dialogue, turn
from muster.data.datasets.prompts.messages import Message
from muster.data.datasets.prompts.spans import Marked
from muster.data.datasets.prompts.template_check import Loss
from muster.data.tokenizers import chat_template
from muster.data.tokenizers.chat_template import Chat, TemplateError
from muster.data.tokenizers.spec import Spec
from muster.data.tokenizers.special_tokens import SpecialTokens

_FIX = "use a model whose template can write this, change the row"
_OVERRIDE = "go on regardless with --allow-lossy-template (allow_lossy_template=True in Python)"


class Renderer:
    """Renders dialogues with one tokenizer's chat template."""

    def __init__(self, spec: Spec, special: SpecialTokens, allow_loss: bool) -> None:
        self._spec, self._special, self._allow_loss = spec, special, allow_loss

    def prompt(self, dialogue: Dialogue, asked: list[Message]) -> Marked:
        """Return the text of some messages, up to where the assistant's next answer would begin."""
        _, text, _ = self._render(Chat(asked, dialogue.tools, dialogue.variables), prompt=True)
        return Marked(text, [])

    def answered(self, dialogue: Dialogue, answer: list[Message]) -> Marked:
        """Return the text of a dialogue's prompt and one of its answers, with the assistant's turns of that marked."""
        chat = Chat(dialogue.prompt + answer, dialogue.tools, dialogue.variables)
        chat, text, tags = self._render(chat, prompt=False)
        turns = [number for number, message in enumerate(chat.messages) if message["role"] == "assistant"]
        # In the OpenAI API's files, a weight of 0 keeps a turn out of the loss.
        trained = [n for n in turns if n >= len(dialogue.prompt) and chat.messages[n].get("weight") != 0]
        tagged = _joined_spans(tags)
        spans: list[tuple[int, ...]]
        if tagged and trained == turns:
            spans = list(tagged)
        elif len(tagged) == len(turns):
            spans = [span for number, span in zip(turns, tagged, strict=True) if number in trained]
        else:
            spans = [self._turn_span(chat, number, text) for number in trained]
        if not self._allow_loss:
            self._check_answers(chat, trained, spans)
            _check_speakers(chat.messages, len(dialogue.prompt))
        cuts: list[int] = []
        for start, stop in filter(None, spans):
            cuts += [start, self._special.end_of_turn(text, start, stop) or stop]
        return Marked(text, list(itertools.accumulate(cuts, max)))

    def ends_its_turns(self) -> bool:
        """Return whether the template writes a special token after the last answer, so that a model learns to stop."""
        with contextlib.suppress(MalformedRow):
            text, cuts, _ = self.answered(Dialogue([], [], []), turn("user", "Question") + turn("assistant", "Answer"))
            return not cuts or self._special.end_of_turn(text, *cuts[-2:]) is not None
        return True

    def _render(self, given: Chat, *, prompt: bool) -> tuple[Chat, str, list[int]]:
        """Return the first form of a chat that the template renders whole, its text, and the offsets of its tags."""
        refusals: list[str] = []
        lossy: list[tuple[list[Loss], tuple[Chat, str, list[int]]]] = []
        for form in _forms(given):
            try:
                chat, (text, tags) = form, self._text(form, prompt)
                if (single := self._without_repeated_tokens(form, text)) != form:
                    chat, (text, tags) = single, self._text(single, prompt)
            except TemplateError as error:
                refusals.append(str(error)[:200])
                continue
            losses = list(template_check.find_losses(self._spec, chat, text, prompt=prompt))
            if not losses:
                return chat, text, tags
            lossy.append((losses, (chat, text, tags)))
        if not lossy:
            # A form that lacks a key fails before the template reaches its own, clearer complaint.
            refusal = min(refusals, key=lambda each: "has no attribute" in each)
            raise MalformedRow("the chat template refuses these messages", f"{refusal}\n{self._name(given)}", _FIX)
        losses, result = min(lossy, key=lambda each: len(each[0]))
        if not self._allow_loss:
            evidence = [f"it {loss.what}, in {loss.piece}" for loss in losses[:4]]
            fix = f"{_FIX}, {_OVERRIDE}"
            raise MalformedRow(f"the chat template {losses[0].what}", "\n".join([*evidence, self._name(given)]), fix)
        return result

    def _text(self, chat: Chat, prompt: bool) -> tuple[str, list[int]]:
        if prompt:
            return chat_template.render(self._spec, chat, prompt=True), []
        return chat_template.render_with_tags(self._spec, chat)

    def _name(self, chat: Chat) -> str:
        which = "tool_use template" if chat.tools and self._spec.tool_template else "template"
        return f"the {which} is that of {self._spec.name}"

    def _without_repeated_tokens(self, chat: Chat, text: str) -> Chat:
        """Remove a BOS or an end-of-turn token from the messages' texts, where the template writes it too."""
        bos = self._spec.config.get("bos_token")
        result: list[Message] = []
        for message in chat.messages:
            content = message.get("content")
            if isinstance(content, str):
                if not result and bos and content.startswith(bos) and text.startswith(bos) and text.count(bos) > 1:
                    content = content.removeprefix(bos)
                while end := self._special.trailing(trimmed := content.rstrip()):
                    if end + end not in text and f"{end}{content[len(trimmed) :]}{end}" not in text:
                        break
                    content = trimmed.removesuffix(end)
                message = message | {"content": content}
            result.append(message)
        return chat._replace(messages=result)

    def _turn_span(self, chat: Chat, number: int, text: str) -> tuple[int, ...]:
        with contextlib.suppress(TemplateError):
            span = chat_template.turn_span(self._spec, chat, number, text)
            return span and self._without_tool_result(chat, number, text, *span)
        # gpt-oss refuses a tool's result once its call is replaced. The text differs only by the reasoning it dropped.
        plain = [{k: v for k, v in each.items() if k not in messages.REASONING_FIELDS} for each in chat.messages]
        with contextlib.suppress(TemplateError):
            return chat_template.turn_span(self._spec, chat._replace(messages=plain), number, text)
        return ()

    def _without_tool_result(self, chat: Chat, number: int, text: str, start: int, stop: int) -> tuple[int, int]:
        """Shorten a call's span if the template writes the tool's result inside the same turn, as Gemma 4's does."""
        result = chat.messages[number + 1].get("content") if number + 1 < len(chat.messages) else None
        if "tool_calls" in chat.messages[number] and isinstance(result, str) and result.strip():
            end = chat_template.common_prefix_length(chat_template.render(self._spec, chat.first(number + 1)), text)
            if start < end < stop and result.strip() in text[end:stop] and _calls_are_in(chat, number, text[start:end]):
                return start, end
        return start, stop

    def _check_answers(self, chat: Chat, trained: list[int], spans: list[tuple[int, ...]]) -> None:
        empty = [number for number in trained if not _says_something(chat.messages[number])]
        if len(spans) == len(trained):
            empty += [number for number, span in zip(trained, spans, strict=True) if not span or span[0] >= span[1]]
        if empty:
            evidence = f"message {empty[0] + 1} (assistant) gives no text to train on\n{self._name(chat)}"
            raise MalformedRow("an answer comes out empty", evidence, f"fix the row, {_OVERRIDE}")


def _check_speakers(said: list[Message], first: int) -> None:
    """Refuse an answer under an unknown name, such as "gpt-4", which would be left out of the loss unnoticed."""
    roles = [*(message["role"] for message in said), "user"]
    for number in range(max(first, 1), len(said)):
        if roles[number] not in messages.ROLES and roles[number - 1] == roles[number + 1] == "user":
            evidence = f"message {number + 1} is from {roles[number][:40]!r}, so it would not be in the loss"
            raise MalformedRow("an answer has an unknown role", evidence, f"rename that role to assistant, {_OVERRIDE}")


def _calls_are_in(chat: Chat, number: int, text: str) -> bool:
    return all(str(messages.function_of(call).get("name")) in text for call in chat.messages[number]["tool_calls"])


def _joined_spans(offsets: list[int]) -> list[tuple[int, int]]:
    """Return the spans between pairs of offsets, with empty ones left out and adjacent ones joined."""
    spans: list[tuple[int, int]] = []
    for start, stop in zip(offsets[::2], offsets[1::2], strict=True):
        if spans and spans[-1][1] == start:
            spans[-1] = spans[-1][0], stop
        elif stop > start:
            spans.append((start, stop))
    return spans


def _says_something(message: Message) -> bool:
    content = messages.joined_parts(message).get("content")
    if isinstance(content, str):
        content = content.replace("<think>", "").replace("</think>", "").strip()
    return bool(content or message.get("tool_calls") or message.get("reasoning_content"))


def _forms(chat: Chat) -> Iterator[Chat]:
    """Yield a chat, and then other ways to write the same thing, since templates disagree on the types they take."""
    yield chat
    choices: list[list[Callable[[Message], Message]]] = [
        [_same, messages.joined_parts, _split_into_parts],
        [_same, _wrapped_calls],
        [_same, _arguments_as_text],
        [_same, lambda message: _with_no_content(message, ""), lambda message: _with_no_content(message, None)],
    ]
    # Leave out the changes that do nothing to this chat.
    choices = [[_same, *(f for f in some if list(map(f, chat.messages)) != chat.messages)] for some in choices]
    wrapped_tools = chat.tools and list(map(messages.wrapped, chat.tools))
    for tools in [chat.tools] if wrapped_tools == chat.tools else [chat.tools, wrapped_tools]:
        for changes in itertools.product(*choices):
            changed = chat.messages
            for change in changes:
                changed = list(map(change, changed))
            if (form := chat._replace(messages=changed, tools=tools)) != chat:
                yield form


def _same(message: Message) -> Message:
    return message


def _split_into_parts(message: Message) -> Message:
    content = message.get("content")
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _wrapped_calls(message: Message) -> Message:
    return _with_calls(message, messages.wrapped)


def _arguments_as_text(message: Message) -> Message:
    def change(call: dict[str, Any]) -> dict[str, Any]:
        function = messages.function_of(call)
        if isinstance(function.get("arguments", ""), str):
            return call
        text = json.dumps(function["arguments"], ensure_ascii=False, default=str)
        return messages.with_function(call, {"arguments": text})

    return _with_calls(message, change)


def _with_calls(message: Message, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Message:
    return message | {"tool_calls": list(map(change, message["tool_calls"]))} if "tool_calls" in message else message


def _with_no_content(message: Message, nothing: str | None) -> Message:
    return message | {"content": nothing} if "tool_calls" in message and not message.get("content") else message
