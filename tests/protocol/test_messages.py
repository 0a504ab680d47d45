"""Messages are named tuples, but do not compare as tuples do."""

import itertools

from muster.protocol import codec, commands, events


def test_messages_of_different_kinds_are_never_equal():
    same_fields = [kind._make([8] * len(kind._fields)) for kind in codec.TYPES_BY_TAG.values()]
    for one, other in itertools.permutations(same_fields, 2):
        assert one != other
        assert (one == other) is False
    assert all(each == type(each)._make(each) for each in same_fields)
    assert len({commands.StopAtCall(8), commands.StopAtCall(8), commands.ForwardSignal(8)}) == 2


def test_a_message_without_fields_is_true():
    assert events.Cleared()
    assert commands.OpenStore()


def test_an_event_survives_a_line_of_a_log():
    stalled = events.Stalled(60.0, ("rank 1 sleeps\nin train.py",), (1,), ("b",))
    line = codec.to_log_line(stalled)
    assert "\n" not in line
    assert codec.from_log_line(line) == stalled
    assert codec.from_log_line(line[:-5]) is None
    assert codec.from_log_line("step 1") is None
