"""The layouts that fine-tuning data comes in: how each is recognized, and how its rows become examples."""

import contextlib
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from muster.data.build.request import MalformedRow, text_of
from muster.data.datasets.prompts import examples, known_datasets, messages
from muster.data.datasets.prompts.examples import Dialogue, Exchange, turn
from muster.data.datasets.prompts.messages import Message

Row = dict[str, Any]

# What any row that goes through a chat template may add to it.
_TOOL_COLUMNS = ("tools", "functions")
_SYSTEM_COLUMNS = ("system", "system_prompt")
_CHAT_COLUMNS = (*_TOOL_COLUMNS, *_SYSTEM_COLUMNS, "chat_template_kwargs")
# What an instruction may add to its prompt.
_INPUT_COLUMNS = ("input", "context")
_INSTRUCTION_COLUMNS = (*_INPUT_COLUMNS, *_SYSTEM_COLUMNS, "history")


class Layout(NamedTuple):
    """The columns that hold a row's prompt and answers. An empty name means that the layout has no such column."""

    name: str
    prompt: str
    chosen: str
    rejected: str = ""
    # How plain texts are joined. "spaced": with DeepSpeed-Chat's space before each. "joined": as they are, like TRL.
    # "instruction": by the chat template if there is one, or else with a newline. "chat": the row has no plain text.
    joining: str = "chat"

    @property
    def needed(self) -> tuple[str, ...]:
        """The columns that a row must fill to have this layout."""
        implied = not self.prompt and self.rejected
        return tuple(filter(None, (self.prompt, self.chosen, self.rejected if implied else "")))

    def columns(self, *, templated: bool = True) -> tuple[str, ...]:
        """Return all the columns that are read from a row that goes through the chat template, or that does not."""
        extra = (_INSTRUCTION_COLUMNS if self.joining == "instruction" else ()) + (_CHAT_COLUMNS if templated else ())
        return tuple(dict.fromkeys(filter(None, (self.prompt, self.chosen, self.rejected, *extra))))

    def is_conversational(self, row: Row) -> bool:
        """Return whether a row holds messages."""
        if self.joining == "chat":
            return True
        first, *answers = (row.get(column) for column in (self.prompt, self.chosen, self.rejected) if column)
        if any(isinstance(each, list | dict) for each in (first, *answers)) or messages.looks_like_messages(first):
            return True
        # An answer in plain text may happen to be the JSON of messages, so one such answer alone may decide nothing.
        encoded = list(filter(messages.looks_like_messages, map(messages.parsed, answers)))
        return len(encoded) > 1 or any(_continues_prompt(each, first) for each in encoded)

    def has_chat(self, row: Row) -> bool:
        """Return whether a row's column for a chat holds one. A column named `conversation` may be plain text."""
        column = self.prompt or self.chosen
        return self.joining != "chat" or column == "messages" or messages.looks_like_messages(row.get(column))


def _continues_prompt(answer: Any, prompt: Any) -> bool:
    """Return whether a list of messages is only the assistant's turn, or has the row's prompt as one of its turns."""
    with contextlib.suppress(MalformedRow):
        said = messages.tidy("", answer) if isinstance(answer, list) else []
        return [each["role"] for each in said] == ["assistant"] or any(each.get("content") == prompt for each in said)
    return False


PREFERENCES = Layout("preference pairs", "prompt", "chosen", "rejected", "spaced")
IMPLIED = Layout("preference pairs with an implied prompt", "", "chosen", "rejected", "joined")
_PROMPTS = Layout("prompts", "prompt", "", joining="spaced")
# A row has the first of these whose needed columns it fills.
_LAYOUTS = (
    PREFERENCES,
    Layout("ShareGPT preference pairs", "conversations", "chosen", "rejected"),
    *(
        Layout("preference pairs", prompt, "chosen", "rejected", "instruction")
        for prompt in ("instruction", "question")
    ),
    Layout("preference pairs", "input", "chosen", "rejected", "instruction"),
    Layout("preference pairs", "messages", "chosen", "rejected"),
    Layout("OpenAI's preference pairs", "input", "preferred_output", "non_preferred_output"),
    IMPLIED,
    Layout("messages", "", "messages"),
    Layout("ShareGPT", "", "conversations"),
    Layout("messages", "", "conversation"),
    _PROMPTS,
    Layout("prompt and completion", "prompt", "completion", joining="joined"),
    Layout("Alpaca", "instruction", "output", joining="instruction"),
    Layout("Alpaca", "instruction", "response", joining="instruction"),
)


def names_instructions(columns: Sequence[str]) -> bool:
    """Return whether three columns are an instruction, its input and an answer, and not a prompt and two answers."""
    return len(columns) == 3 and columns[1].lower() in _INPUT_COLUMNS


def candidates(columns: tuple[str, ...], phase: int) -> tuple[Layout, ...]:
    """Return the layouts that a row may have, given the columns that the user named, if any."""
    if not columns:
        return tuple(layout for layout in _LAYOUTS if phase == 3 or layout != _PROMPTS)
    if names_instructions(columns):
        return (Layout("Alpaca", columns[0], columns[2], joining="instruction"),)
    if phase == 3 and columns != ("messages",):
        return (Layout("prompts", columns[0], "", joining="spaced"),)
    if len(columns) == 1:
        return (Layout("messages", "", columns[0]),)
    rejected = columns[2] if phase == 2 and len(columns) > 2 else ""
    return (Layout("prompt and answer", columns[0], columns[1], rejected, "spaced"),)


def recognize(row: Row, layouts: Iterable[Layout]) -> Layout | None:
    """Return the first layout whose needed columns a row fills."""
    for layout in layouts:
        # An empty text counts only in DeepSpeed-Chat's layout, which trains on it.
        empty: tuple[Any, ...] = (None, []) if layout.joining == "spaced" else (None, [], "")
        needed = layout.needed
        if layout.joining == "instruction" and layout.prompt == "instruction" and row.get("input"):
            needed = needed[1:] if row.get("instruction") == "" else needed
        if all(row.get(column) not in empty for column in needed):
            return layout
    return None


def read(row: Row, layout: Layout, *, templated: bool) -> Exchange | Dialogue:
    """Return a row's prompt and answers. With `templated`, plain texts become a dialogue too."""
    if layout.is_conversational(row):
        return _with_chat_columns(_read_messages(row, layout), row, layout)
    prompt, chosen, rejected = (
        text_of(row, column) if column else None for column in (layout.prompt, layout.chosen, layout.rejected)
    )
    if not layout.prompt:
        exchange = examples.split_texts(chosen or "", rejected or "")
    elif layout.joining == "instruction":
        return _read_instruction(row, layout, templated)
    else:
        exchange = Exchange(prompt, prompt, chosen, rejected)
    if templated:
        return _with_chat_columns(examples.as_dialogue(exchange), row, layout)
    return known_datasets.spaced(prompt, chosen, rejected) if layout.joining == "spaced" else _without_blanks(exchange)


def _without_blanks(exchange: Exchange) -> Exchange:
    """Take an answer of only whitespace for a missing one, since it would teach a model to say nothing."""
    chosen, rejected = (each if each and each.strip() else None for each in (exchange.chosen, exchange.rejected))
    return exchange._replace(chosen=chosen, rejected=rejected)


def _read_instruction(row: Row, layout: Layout, templated: bool) -> Exchange | Dialogue:
    asked = _instruction(row, layout)
    chosen, rejected = (text_of(row, column) if column else None for column in (layout.chosen, layout.rejected))
    history = _history(row)
    if templated:
        dialogue = Dialogue(history + turn("user", asked), turn("assistant", chosen), turn("assistant", rejected))
        return _with_chat_columns(dialogue, row, layout)
    earlier = [messages.joined_parts(each).get("content") for each in _system(row) + history]
    if not all(isinstance(text, str) for text in earlier):
        raise MalformedRow("history is not text", "only a chat template can write tool calls or images")
    lead = "\n\n".join([*map(str, earlier), asked]) + "\n"
    return _without_blanks(Exchange(lead, lead, chosen, rejected))


def _instruction(row: Row, layout: Layout) -> str:
    """Return a row's prompt, followed by its input."""
    columns = dict.fromkeys([layout.prompt, *(_INPUT_COLUMNS if layout.joining == "instruction" else ())])
    # pandas gives an empty cell the value NaN, which `json.dumps` then writes.
    filled = (each for each in columns if not (isinstance(row[each], float) and math.isnan(row[each])))
    return "\n\n".join(filter(None, (text_of(row, column) for column in filled if column != layout.chosen)))


def _history(row: Row) -> list[Message]:
    """Return the earlier turns of an instruction, which are pairs of a question and its answer."""
    history = messages.parsed(row["history"]) or []
    if messages.looks_like_messages(history):
        return messages.tidy("history", history)
    if not isinstance(history, list) or not all(map(_is_pair_of_texts, history)):
        raise MalformedRow("history is not a list of pairs of texts", repr(history)[:100])
    return [each for asked, answered in history for each in turn("user", asked) + turn("assistant", answered)]


def _is_pair_of_texts(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(isinstance(each, str) for each in value)


def _system(row: Row) -> list[Message]:
    """Return the message of a row's system prompt. A value that is not text, such as pandas' NaN, is none."""
    given = [messages.joined_parts({"content": row[column]})["content"] for column in _SYSTEM_COLUMNS]
    return turn("system", next((each for each in given if each and isinstance(each, str)), None))


def _read_messages(row: Row, layout: Layout) -> Dialogue:
    if not (layout.prompt or layout.rejected):
        return Dialogue([], messages.tidy(layout.chosen, row[layout.chosen]), [])

    def side(column: str, role: str) -> list[Message]:
        value = row[column] if column else None
        if value is None or (isinstance(value, str) and not messages.looks_like_messages(value)):
            return turn(role, _instruction(row, layout) if column and role == "user" else value)
        return messages.tidy(column, value)

    prompt = side(layout.prompt, "user")
    chosen, rejected = side(layout.chosen, "assistant"), side(layout.rejected, "assistant")
    if not chosen:
        return Dialogue(prompt, [], rejected)
    if not prompt:
        return examples.split_chats(chosen, rejected)
    if layout.chosen == "chosen" and prompt[-1:] == chosen[-1:]:  # The column holds the whole chosen chat.
        prompt = prompt[:-1]
    repeats = [_starts_with_prompt(answer, prompt) for answer in (chosen, rejected)]
    if not any(repeats):
        return Dialogue((_history(row) if layout.joining == "instruction" else []) + prompt, chosen, rejected)
    # Many datasets repeat the prompt at the start of each answer, and some only at the start of one.
    whole = chosen if repeats[0] else rejected
    if rejected and not all(repeats):
        asked = whole[: max((end for end, each in enumerate(whole, 1) if each["role"] == "user"), default=1)]
        chosen, rejected = (chosen, asked + rejected) if repeats[0] else (asked + chosen, rejected)
    dialogue = examples.split_chats(chosen, rejected)
    if prompt[0]["role"] == "system" and whole[0]["role"] != "system":
        return dialogue._replace(prompt=prompt[:1] + dialogue.prompt)
    return dialogue


def _starts_with_prompt(answer: list[Message], prompt: list[Message]) -> bool:
    if len(answer) < 2 or not prompt:
        return False
    asked = prompt[1:] if prompt[0]["role"] == "system" else prompt  # The answer may leave the system prompt out.
    if answer[: len(prompt)] == prompt or (asked and answer[: len(asked)] == asked):
        return True
    # After a prompt that ends with a question, an answer cannot start with another one.
    return answer[0]["role"] in ("system", "user") and (len(prompt) == 1 or answer[0] == prompt[0])


def _with_chat_columns(dialogue: Dialogue, row: Row, layout: Layout) -> Dialogue:
    """Add a row's system prompt, tools and template variables to its dialogue."""
    tools = messages.tidy_tools("tools", row["tools"] or messages.tools_of_request(row[layout.needed[0]]))
    if "conversations" in layout.needed:
        tools = list(map(messages.wrapped, tools))
    if not tools and isinstance(messages.parsed(row["functions"]), list):
        tools = list(map(messages.wrapped, messages.tidy_tools("functions", row["functions"])))
    variables = messages.parsed(row["chat_template_kwargs"]) or None
    if not isinstance(variables, dict | None):
        raise MalformedRow("chat_template_kwargs is not an object", repr(variables)[:100])
    prompt, system = dialogue.prompt, _system(row)
    if not any(each["role"] in ("system", "developer") for each in (prompt or dialogue.chosen)[:1]):
        prompt = system + prompt
    prompt, chosen, rejected = (
        [messages.with_integers(each, tools) for each in side] for side in (prompt, dialogue.chosen, dialogue.rejected)
    )
    dialogue = Dialogue(prompt, chosen, rejected, tools or None, variables)
    return Dialogue(*map(messages.without_nulls, dialogue)) if messages.has_padded_schemas(tools) else dialogue
