"""Messages as JSON. Decoding checks every value against its annotation, so a reader can trust the types."""

import functools
import json
import types
import typing
from typing import Any

from muster.agent.events import Entry, Event, Message


class Malformed(ValueError):
    pass


class Unknown(Malformed):
    """A message of a kind that this version does not have."""


_TYPES = {kind.__name__: kind for kind in typing.get_args(Message)}


def encode(message: Message) -> bytes:
    if isinstance(message, Entry):
        fields = {"at": round(message.at, 3), "host": message.host, **_tagged(message.event)}
    else:
        fields = _tagged(message)
    # ASCII escapes carry the lone surrogates that stand for bytes which are not UTF-8.
    return json.dumps(fields, separators=(",", ":")).encode("ascii")


def decode(data: bytes) -> Message:
    try:
        fields = json.loads(data)
        kind = _TYPES.get(fields["is"])
    except (ValueError, KeyError, TypeError, RecursionError):
        raise Malformed("not a message") from None
    if kind is None:
        raise Unknown(f"unknown message {str(fields['is'])[:40]!r}")
    message: Message = build(kind, fields)
    if "at" not in fields:
        return message
    if not isinstance(message, Event):
        raise Malformed(f"{kind.__name__} is not an event")
    return Entry(build(float, fields["at"]), build(int | None, fields.get("host")), message)


def _tagged(message: Any) -> dict[str, Any]:
    return {"is": type(message).__name__, **plain(message)}


def plain(value: Any) -> Any:
    if hasattr(value, "_fields"):
        return {name: plain(item) for name, item in zip(value._fields, value, strict=True)}
    return [plain(item) for item in value] if isinstance(value, tuple) else value


def build(kind: Any, value: Any) -> Any:
    """`value` as an instance of the annotation `kind`. Fields that a record does not have are passed over."""
    if type(value) is kind and (kind is not float or abs(value) < 1e18):
        return value
    if kind is float and type(value) is int and abs(value) < 1e18:
        return float(value)
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if origin is tuple and isinstance(value, list | tuple):
        return tuple(build(args[0], item) for item in value)
    if origin is dict and isinstance(value, dict):
        return {key: build(args[1], item) for key, item in value.items()}
    if origin is typing.Literal and value in args:
        return value
    if origin in (types.UnionType, typing.Union):
        for option in args:
            try:
                return build(option, value)
            except Malformed:
                continue
    if hasattr(kind, "_fields") and isinstance(value, dict):
        fields = {name: build(field, value[name]) for name, field in _annotations(kind).items() if name in value}
        if len(fields.keys() | kind._field_defaults.keys()) == len(kind._fields):
            return kind(**fields)
    raise Malformed(f"expected {getattr(kind, '__name__', kind)}, got {type(value).__name__}")


_annotations = functools.cache(typing.get_type_hints)
