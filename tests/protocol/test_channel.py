"""Messages as JSON, and as frames on a byte stream."""

import contextlib
import json
import struct
import types
import typing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from muster.protocol import codec, commands, events
from muster.protocol.channel import MAX_FRAME, Decoder, frame

# As Python holds a path or an argument that is not UTF-8.
texts = st.text(max_size=8) | st.binary(max_size=8).map(lambda data: data.decode(errors="surrogateescape"))
PLAIN = {
    str: texts,
    int: st.integers(-(2**63), 2**63),
    float: st.integers(0, 10**13).map(lambda milliseconds: milliseconds / 1000),
    bytes: st.binary(),
    bool: st.booleans(),
    types.NoneType: st.none(),
}


def values(kind):
    """Follows the annotations, so that a new message or field is covered as soon as it exists."""
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if kind is events.Output:
        return st.builds(kind, st.integers(0, 2**32 - 1), st.sampled_from([1, 2]), st.binary(), st.booleans())
    if origin is typing.Literal:
        return st.sampled_from(args)
    if origin is tuple:
        return st.lists(values(args[0]), max_size=2).map(tuple)
    if origin is dict:
        return st.dictionaries(values(args[0]), values(args[1]), max_size=2)
    if origin:
        return st.one_of(*map(values, args))
    if kind in PLAIN:
        return PLAIN[kind]
    return st.tuples(*map(values, typing.get_type_hints(kind).values())).map(kind._make)


KINDS = typing.get_args(codec.Message)
messages = values(codec.Message)
json_messages = st.one_of(*(values(kind) for kind in KINDS if kind not in (events.Output, commands.FileChunk)))
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=3,
)


def decode_all(*chunks):
    decoder = Decoder()
    return [message for chunk in chunks for message in decoder.feed(chunk)]


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
@settings(max_examples=15)
@given(data=st.data())
def test_every_kind_of_message_survives_the_stream(kind, data):
    message = data.draw(values(kind))
    # Tuples of different kinds can be equal; their reprs cannot.
    assert repr(decode_all(frame(message))) == repr([message])


@given(json_messages)
def test_a_message_is_one_line_of_ascii(message):
    assert codec.encode(message).decode("ascii").replace("\x7f", "").isprintable()


@given(st.lists(messages, max_size=4), st.integers(1, 300))
def test_how_the_stream_is_chunked_makes_no_difference(sent, size):
    stream = b"".join(map(frame, sent))
    assert repr(decode_all(*(stream[at : at + size] for at in range(0, len(stream), size)))) == repr(sent)


@given(messages, st.integers(0))
def test_part_of_a_frame_is_neither_a_message_nor_an_error(message, cut):
    framed = frame(message)
    assert decode_all(framed[: cut % len(framed)]) == []


@given(messages, st.integers(0), st.binary(min_size=1, max_size=6))
def test_a_damaged_frame_is_at_worst_malformed(message, at, junk):
    framed = frame(message)
    at %= len(framed)
    with contextlib.suppress(codec.Malformed):
        assert all(isinstance(found, KINDS) for found in decode_all(framed[:at] + junk + framed[at + len(junk) :]))


@given(json_messages, json_values, st.data())
def test_a_wrong_value_in_any_field_is_at_worst_malformed(message, value, data):
    fields = json.loads(codec.encode(message))
    fields[data.draw(st.sampled_from([*fields, "at"]))] = value
    try:
        decoded = codec.decode(json.dumps(fields).encode())
    except codec.Malformed:
        return
    assert type(codec.decode(codec.encode(decoded))) is type(decoded)


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"\xff\xfe\xfd",
        b"null",
        b'["is"]',
        b'{"is":[]}',
        b'{"is":"Notice"}',
        b'{"is":"Notice","text":5}',
        b'{"is":"Received","size":true}',
        b'{"is":"Received","size":1.5}',
        b'{"is":"Stop","signal":15,"grace":NaN}',
        b'{"is":"Stop","signal":15,"grace":1e999}',
        b'{"is":"Started","pids":["1"]}',
        b'{"is":"Interrupted","signal":2,"by":"accident"}',
        b'{"is":"OpenStore","at":1}',
        b'{"is":"Output","rank":0,"stream":1,"data":"text"}',
        pytest.param(b"[" * 100_000, id="deep"),
        pytest.param(b'{"is":"Stop","signal":15,"grace":' + b"9" * 400 + b"}", id="huge"),
    ],
)
def test_what_is_not_a_message_is_malformed(data):
    with pytest.raises(codec.Malformed):
        codec.decode(data)


@pytest.mark.parametrize(
    "stream",
    [
        b"Welcome to Ubuntu\n",
        bytes(5),
        struct.pack("<IB", MAX_FRAME + 1, 1),
        struct.pack("<IB", 2, 2) + b"ab",
    ],
    ids=["login-banner", "zeros", "too-long", "short-output"],
)
def test_what_is_not_a_frame_is_refused_without_waiting_for_more(stream):
    with pytest.raises(codec.Malformed):
        decode_all(stream)


def test_versions_may_differ_in_fields_and_kinds():
    assert codec.decode(b'{"is":"Exited","rank":1,"status":3,"added_later":{}}') == events.Exited(1, 3)
    with pytest.raises(codec.Unknown):
        codec.decode(b'{"is":"AddedLater"}')
