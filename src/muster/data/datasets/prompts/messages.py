"""Tidy chat messages and tools, as ShareGPT, the OpenAI API and TRL write them, into the form of transformers."""

import ast
import contextlib
import json
import re
from typing import Any

from muster.data.build.request import MalformedRow

Message = dict[str, Any]

MAX_MESSAGES = 2000
ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")

_TEXT_PARTS = ("text", "input_text", "output_text")
_ROLE_NAMES = {
    **{role: role for role in ROLES},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "ai", "model", "function_call"), "assistant"),
}
# Some templates have their own use for these names, so they are renamed only in chats that are not in their form.
_TOOL_ROLES = ("observation", "function", "function_response", "function-response", "tool_response")
# The fields with which Axolotl and ms-swift keep a turn out of the loss, as the OpenAI API does with a weight of 0.
_LOSS_SWITCHES = ("train", "training", "loss")
# How pandas and `datasets` write an object, or a list of them, into a CSV cell: as Python prints it.
_PRINTED = re.compile(r"\[?\{'\w+': ")
_PRINTED_MESSAGES = re.compile(r"\[\{'(role|content|from|value)': ")
# NumPy prints no comma between two objects, and an inner list as `array([...], dtype=object)`. Strings are matched too,
# so that they are left as they are.
_STRING_OR_NUMPY = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|(\}\s+\{)|array(?=\()|,\s*dtype=\w+""")


def parsed(value: Any) -> Any:
    """Return the list or object that a text holds as JSON or as Python prints it, or else the value itself."""
    value = _from_json(value)
    if isinstance(value, str) and _PRINTED.match(value):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            return ast.literal_eval(_STRING_OR_NUMPY.sub(lambda found: found[1] or ("}, {" if found[2] else ""), value))
    return value


def _from_json(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _listed(value: Any) -> Any:
    """Return a cell's messages as a list, if the cell is an object."""
    if not isinstance(value, dict):
        return value
    if isinstance(value.get("messages"), list):  # a request to the OpenAI API
        return value["messages"]
    roles = value.get("role", value.get("from"))
    if isinstance(roles, list) and all(isinstance(each, list) and len(each) == len(roles) for each in value.values()):
        # `datasets` stores a `Sequence` of objects as one list for each field.
        return [dict(zip(value, fields, strict=True)) for fields in zip(*value.values(), strict=True)]
    return [value]


def looks_like_messages(value: Any) -> bool:
    """Return whether a cell holds a message or a list of them, and not plain text."""
    value = _listed(parsed(value))
    first = parsed(value[0]) if isinstance(value, list) and value else value
    if not isinstance(first, dict):
        # Printed messages that cannot be read back are to be refused, and not trained on as text.
        return isinstance(value, str) and bool(_PRINTED_MESSAGES.match(value))
    return {"from", "value"} <= first.keys() or ("role" in first and bool({"content", "tool_calls"} & first.keys()))


def tidy(column: str, value: Any) -> list[Message]:
    """Return a cell's messages with the usual roles and keys, parsed arguments and no null fields."""
    value = _listed(parsed(value))
    if not isinstance(value, list):
        raise MalformedRow(f"{column} is not a list", repr(value)[:100])
    if len(value) > MAX_MESSAGES:
        raise MalformedRow(f"more than {MAX_MESSAGES:,} messages")
    given = [parsed(each) for each in value]
    if not all(isinstance(each, dict) for each in given):
        raise _not_messages(column, given)
    foreign = any(
        each.get("from") or each.get("function_call") or each.get("role") == "function_call" for each in given
    )
    return [_tidy_message(column, each, foreign) for each in given]


def _tidy_message(column: str, given: Message, foreign: bool) -> Message:
    renamed = {"from": "role", "value": "content"} if given.get("role") is None else {}
    message = {renamed.get(key, key): value for key, value in given.items() if value is not None}
    if not isinstance(message.get("role"), str):
        raise _not_messages(column, given)
    role = message["role"].strip().lower()
    message["role"] = "tool" if foreign and role in _TOOL_ROLES else _ROLE_NAMES.get(role, message["role"])

    calls = message.pop("content", None) if role == "function_call" else message.pop("function_call", None)
    if calls:
        message["tool_calls"] = [wrapped(call) for call in _objects("a function call", calls)]
    if calls := parsed(message.pop("tool_calls", None)):  # an empty list is left out, since templates test for the key
        message["tool_calls"] = [_tidy_call(call) for call in _objects("tool_calls", calls)]

    if reasonings := [message[key] for key in REASONING_FIELDS if key in message]:
        reasoning = next(filter(None, reasonings), reasonings[0])
        # transformers also gives it both names that templates read.
        message |= {"thinking": message.get("thinking") or reasoning, "reasoning_content": reasoning}
    if message.get("weight") in ("0", "0.0") or any(message.get(key) in (False, "false") for key in _LOSS_SWITCHES):
        message["weight"] = 0
    if message["role"] == "tool" and not isinstance(message.get("content", ""), str | list):
        message["content"] = json.dumps(message["content"], ensure_ascii=False, default=str)
    if message["role"] == "assistant" and not calls:
        message.setdefault("content", message.get("refusal", ""))
    if not isinstance(message.get("content", "" if calls else None), str | list):
        raise _not_messages(column, given)
    return message


def _tidy_call(call: dict[str, Any]) -> dict[str, Any]:
    function = parsed(call.get("function", call))
    if not isinstance(function, dict):
        raise MalformedRow("a tool call's function is not an object", repr(call)[:100])
    if "arguments" in function:  # the OpenAI API writes them as JSON text, and templates expect an object
        function = function | {"arguments": _from_json(function["arguments"] or {})}
    return call | {"function": function} if "function" in call else function


def joined_parts(message: Message) -> Message:
    """Return a message with its content as one text, if it is a list of parts that are all text."""
    parts = message.get("content")
    if isinstance(parts, list) and all(isinstance(part, dict) and part.get("type") in _TEXT_PARTS for part in parts):
        return message | {"content": "".join(str(part.get("text") or "") for part in parts)}
    return message


def tidy_tools(column: str, value: Any) -> list[dict[str, Any]]:
    """Return the JSON schemas of a row's tools."""
    return _objects(column, value) if parsed(value) else []


def tools_of_request(value: Any) -> Any:
    """Return the tools of a cell that holds a whole request to the OpenAI API, or else None."""
    if isinstance(value, str) and value.lstrip().startswith("{"):  # A list of messages need not be parsed again.
        value = parsed(value)
    return value.get("tools") if isinstance(value, dict) else None


def has_padded_schemas(tools: list[dict[str, Any]]) -> bool:
    """Return whether a parameter's schema is null, which shows that the row was exported from a table of structs."""
    return any(None in properties_of(tool).values() for tool in tools)


def with_integers(message: Message, tools: list[dict[str, Any]]) -> Message:
    """Write 5.0 as 5 where a tool takes an integer. In a table, one float makes floats of its key's numbers."""
    if "tool_calls" not in message:
        return message

    def change(call: dict[str, Any]) -> dict[str, Any]:
        function = function_of(call)
        arguments = function.get("arguments")
        tool = next((each for each in tools if function_of(each).get("name") == function.get("name")), None)
        if tool is None or not isinstance(arguments, dict):
            return call
        return with_function(call, {"arguments": _integers(arguments, {"properties": properties_of(tool)})})

    return message | {"tool_calls": list(map(change, message["tool_calls"]))}


def _integers(value: Any, schema: Any) -> Any:
    if not isinstance(schema, dict):
        return value
    if isinstance(value, dict) and isinstance(properties := schema.get("properties"), dict):
        return {key: _integers(each, properties.get(key)) for key, each in value.items()}
    if isinstance(value, list):
        return [_integers(each, schema.get("items")) for each in value]
    return int(value) if isinstance(value, float) and value.is_integer() and schema.get("type") == "integer" else value


def without_nulls(value: Any) -> Any:
    """Return a value with the null fields of its objects removed, at every depth."""
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return [without_nulls(each) for each in value] if isinstance(value, list) else value


def function_of(tool_or_call: dict[str, Any]) -> dict[str, Any]:
    """Return the part of a tool or a call that has its name, whether or not it is wrapped."""
    inner = tool_or_call.get("function")
    return inner if isinstance(inner, dict) else tool_or_call


def with_function(tool_or_call: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Return a tool or a call with some fields of its function changed."""
    function = function_of(tool_or_call)
    return tool_or_call | (changes if function is tool_or_call else {"function": function | changes})


def properties_of(tool: dict[str, Any]) -> dict[str, Any]:
    """Return the schemas of a tool's parameters, by name."""
    parameters = function_of(tool).get("parameters")
    properties = parameters.get("properties") if isinstance(parameters, dict) else None
    return properties if isinstance(properties, dict) else {}


def wrapped(tool_or_call: dict[str, Any]) -> dict[str, Any]:
    """Return a tool or a call in the form `{"type": "function", "function": {...}}`."""
    if "function" in tool_or_call:
        return {"type": "function"} | tool_or_call
    outer: dict[str, Any] = {key: tool_or_call[key] for key in ("type", "id") if key in tool_or_call}
    return {"type": "function", **outer, "function": {k: v for k, v in tool_or_call.items() if k not in outer}}


def _objects(what: str, value: Any) -> list[dict[str, Any]]:
    value = parsed(value)
    found = [parsed(each) for each in value] if isinstance(value, list) else [value]
    if not all(isinstance(each, dict) for each in found):
        raise MalformedRow(f"{what} is not a list of objects", repr(value)[:100])
    return found


def _not_messages(column: str, value: Any) -> MalformedRow:
    return MalformedRow(f"{column} is not a list of objects with a role and content", repr(value)[:100])
