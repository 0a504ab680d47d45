"""The two forms that every row takes, whatever its layout: an `Exchange` of texts, or a `Dialogue` of messages.

Both have a prompt, a chosen answer and perhaps a rejected answer. A row that is no preference pair has its only answer
in `chosen`.
"""

import re
from typing import Any, NamedTuple

from muster.data.datasets.prompts.messages import Message
from muster.data.tokenizers.chat_template import common_prefix_length

_HH_TURN = re.compile(r"(?:^|\n\n)\s?(Human|Assistant): ?")
_HH_ANSWER = "\n\nAssistant:"


class Exchange(NamedTuple):
    """A prompt and its answers, as plain text. A field is None if the row lacks it."""

    prompt: str | None  # as phase 3 sees it
    lead: str | None  # the text before an answer in phases 1 and 2
    chosen: str | None
    rejected: str | None


class Dialogue(NamedTuple):
    """A prompt and its answers, as messages. Only the assistant's turns of an answer count as answers in the loss."""

    prompt: list[Message]  # empty for a whole chat, so that each of its assistant's turns is an answer
    chosen: list[Message]
    rejected: list[Message]
    tools: list[Any] | None = None
    variables: dict[str, Any] | None = None  # for the chat template


def turn(role: str, content: str | None) -> list[Message]:
    """Return a list of one message, or of none if there is no content."""
    return [{"role": role, "content": content}] if content else []


def split_texts(chosen: str, rejected: str) -> Exchange:
    """Separate two texts from the prompt that both start with."""
    shared = chosen[: common_prefix_length(chosen, rejected)]
    # Two answers often begin alike, so the prompt ends at hh-rlhf's last marker, or else after a whole word.
    if _HH_ANSWER in shared:
        end = shared.rindex(_HH_ANSWER) + len(_HH_ANSWER)
    else:
        end = max(shared.rfind(" "), shared.rfind("\n") + 1, 0) or len(shared)
    return Exchange(shared[:end] or None, shared[:end], chosen[end:], rejected[end:])


def split_chats(chosen: list[Message], rejected: list[Message]) -> Dialogue:
    """Separate two chats from the messages that both start with. Each keeps at least its last message."""
    other = rejected or chosen
    most = min(len(chosen), len(other)) - 1
    end = next((place for place in range(most) if chosen[place] != other[place]), most)
    return Dialogue(chosen[:end], chosen[end:], rejected[end:])


def as_dialogue(exchange: Exchange) -> Dialogue:
    """Return an exchange as turns of a user and an assistant. A transcript, as in hh-rlhf, is split into its turns."""

    def turns(text: str) -> list[Message]:
        _, *pieces = _HH_TURN.split(text)
        speakers = zip(pieces[::2], pieces[1::2], strict=True)
        return [each for who, said in speakers for each in turn("user" if who == "Human" else "assistant", said)]

    prompt, answers = exchange.prompt or "", (exchange.chosen, exchange.rejected)
    if _HH_TURN.match(prompt) and prompt.rstrip().endswith(_HH_ANSWER):
        chosen, rejected = (turns(f"{_HH_ANSWER} {(answer or '').lstrip()}") for answer in answers)
        return Dialogue(turns(prompt), chosen, rejected)
    chosen, rejected = (turn("assistant", answer) for answer in answers)
    return Dialogue(turn("user", prompt), chosen, rejected)
