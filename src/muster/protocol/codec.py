"""Encodes messages as JSON. Decoding checks every value against its annotation, so a reader can trust the types."""

import functools
import json
import types
import typing
from typing import Any

from muster.protocol import commands, debugger, events, handshake, hardware, profiles, snapshots
from muster.protocol.events import Entry, Event
from muster.protocol.stacks import Stack
from muster.protocol.verdict import FailedAttempt, Verdict

Message = commands.Command | Event | Entry | events.Output | events.FilesWanted | handshake.Handshake

LOG_LINE_MARK = "muster-verdict:"


class Malformed(ValueError):
    """The bytes are not a valid message."""


class Unknown(Malformed):
    """A message of a kind that this version does not have."""


# The tag is the value of "is" in a message's JSON. Recorded runs hold these tags, so a class may be renamed but its tag
# may not. An `Entry` has no tag of its own: it is written as its event, with "at" and "host" added.
TYPES_BY_TAG: dict[str, type] = {
    # Events that a run records.
    "Opened": events.RunOpened,
    "Queued": events.Submitted,
    "Joined": events.Joined,
    "Gathered": events.RendezvousComplete,
    "Planned": events.Planned,
    "Arrived": events.Arrived,
    "Probed": events.Probed,
    "Checked": events.Checked,
    "StoreOpened": events.StoreOpened,
    "Started": events.Started,
    "Imported": events.Imported,
    "Raised": events.Raised,
    "Exited": events.Exited,
    "LossNotFinite": events.LossNotFinite,
    "Warned": events.SignalForwarded,
    "Inner": events.NestedJob,
    "GroupJoined": events.GroupJoined,
    "GroupRaised": events.GroupRaised,
    "GroupLeft": events.GroupLeft,
    "Broke": events.InternalError,
    "Cleared": events.Cleared,
    "Unkillable": events.Unkillable,
    "Notice": events.Notice,
    "Interrupted": events.Interrupted,
    "Lost": events.HostLost,
    "Retrying": events.Retrying,
    "Stalled": events.Stalled,
    "Moving": events.StallEnded,
    "Straggling": events.Straggling,
    "Setback": FailedAttempt,
    "HealthReport": hardware.HealthReport,
    "AttemptBegun": events.AttemptBegun,
    "MemoryFreed": hardware.MemoryFreed,
    "Paused": debugger.Paused,
    "Resumed": debugger.Resumed,
    "Verdict": Verdict,
    # The handshake of hosts that join, which may have different versions.
    "Greeting": handshake.Greeting,
    "Hello": handshake.Hello,
    "Welcome": handshake.Welcome,
    "Rejected": handshake.Rejected,
    # Messages that agents send, and that `events.jsonl` does not hold.
    "Stack": Stack,
    "InnerStack": events.NestedStack,
    "Pulse": events.Heartbeat,
    "GroupPulse": events.GroupHeartbeat,
    "Gauged": events.HostUsage,
    "Held": events.ShouldStopHeld,
    "Preparing": events.Preparing,
    "SnapshotsHeld": snapshots.SnapshotsHeld,
    "SnapshotWritten": snapshots.SnapshotWritten,
    "RankProfile": profiles.RankProfile,
    "TracePiece": profiles.TracePiece,
    "DebuggerOutput": debugger.DebuggerOutput,
    "Output": events.Output,
    "Wanted": events.FilesWanted,
    # Commands to agents.
    "Assign": commands.Assign,
    "Piece": commands.FileChunk,
    "Probe": commands.Probe,
    "OpenStore": commands.OpenStore,
    "Start": commands.Start,
    "Stop": commands.Stop,
    "AskStacks": commands.AskStacks,
    "AskProfile": profiles.AskProfile,
    "Hold": commands.HoldShouldStop,
    "StopAt": commands.StopAtCall,
    "Warn": commands.ForwardSignal,
    "CheckHealth": commands.CheckHealth,
    "WriteSnapshot": snapshots.WriteSnapshot,
    "DebuggerInput": debugger.DebuggerInput,
    "Resize": commands.Resize,
    "Received": commands.OutputReceived,
}
_TAGS_BY_TYPE = {kind: tag for tag, kind in TYPES_BY_TAG.items()}


def encode(message: Message) -> bytes:
    """Return a message as one line of JSON."""
    if isinstance(message, Entry):
        fields = {"at": round(message.at, 3), "host": message.host, **_tagged(message.event)}
        fields |= {"during": message.attempt} if message.attempt else {}
    else:
        fields = _tagged(message)
    # ASCII escapes carry the lone surrogates that stand for bytes which are not UTF-8.
    return json.dumps(fields, separators=(",", ":")).encode("ascii")


def decode(data: bytes) -> Message:
    """Return the message that `encode` wrote. Raise `Malformed` for anything else."""
    try:
        fields = json.loads(data)
        kind = TYPES_BY_TAG.get(fields["is"])
    except (ValueError, KeyError, TypeError, RecursionError):
        raise Malformed("not a message") from None
    if kind is None:
        raise Unknown(f"unknown message {str(fields['is'])[:40]!r}")
    message: Message = build(kind, fields)
    if "at" not in fields:
        return message
    if not isinstance(message, Event):
        raise Malformed(f"{kind.__name__} is not an event")
    host, attempt = build(int | None, fields.get("host")), build(int, fields.get("during", 0))
    return Entry(build(float, fields["at"]), host, message, attempt)


def to_log_line(event: Event) -> str:
    """Return the event as a line of a job's log, for a scheduler that returns nothing but the log."""
    return f"{LOG_LINE_MARK} {encode(event).decode()}"


def from_log_line(line: str) -> Message | None:
    """Return the event that `to_log_line` wrote, or None for any other line."""
    try:
        return decode(line.removeprefix(LOG_LINE_MARK).encode()) if line.startswith(LOG_LINE_MARK) else None
    except Malformed:
        return None


def _tagged(message: Any) -> dict[str, Any]:
    return {"is": _TAGS_BY_TYPE[type(message)], **plain(message)}


def plain(value: Any) -> Any:
    """Convert named tuples to dicts and other tuples to lists, at any depth."""
    if hasattr(value, "_fields"):
        return {name: plain(item) for name, item in zip(value._fields, value, strict=True)}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, tuple) else value


def build(kind: Any, value: Any) -> Any:
    """Convert a value from JSON to the annotation `kind`. Fields that a record does not have are ignored."""
    if kind is float and type(value) in (int, float) and abs(value) < 1e18:
        return float(value)
    if kind is not float and type(value) is kind:
        return value
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if origin is tuple and isinstance(value, list | tuple):
        return tuple(build(args[0], item) for item in value)
    if origin is dict and isinstance(value, dict):
        return {key: build(args[1], item) for key, item in value.items()}
    if origin is typing.Literal and value in args:
        return value
    if origin in (types.UnionType, typing.Union):
        return _build_any_of(kind, value)
    return _build_record(kind, value)


def _build_any_of(union: Any, value: Any) -> Any:
    for option in typing.get_args(union):
        try:
            return build(option, value)
        except Malformed:
            continue
    raise _mismatch(union, value)


def _build_record(kind: Any, value: Any) -> Any:
    if hasattr(kind, "_fields") and isinstance(value, dict):
        fields = {name: build(field, value[name]) for name, field in _annotations(kind).items() if name in value}
        if len(fields.keys() | kind._field_defaults.keys()) == len(kind._fields):
            return kind(**fields)
    raise _mismatch(kind, value)


def _mismatch(kind: Any, value: Any) -> Malformed:
    return Malformed(f"expected {getattr(kind, '__name__', kind)}, got {type(value).__name__}")


_annotations = functools.cache(typing.get_type_hints)
