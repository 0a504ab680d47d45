"""The report's useful time, axes and rates, from recorded events."""

import collections

import pytest
from hypothesis import given
from hypothesis import strategies as st

from muster.display.report import figures, plots, timeline
from muster.protocol import events
from muster.protocol.debugger import Paused, Resumed
from muster.protocol.verdict import Cause, FailedAttempt
from muster.runs.metrics import Point


@pytest.mark.parametrize(("lost", "last"), [(1, "useful"), (0, "stopping")])
def test_the_loss_of_a_spare_does_not_end_useful_time(lost, last):
    plan = events.Planned(1, (events.PlannedHost("a", 0, 1),), spares=("b",))
    story = [(None, plan), (0, events.Started((1,))), (lost, events.HostLost("it went silent"))]
    entries = [events.Entry(at, host, event) for at, (host, event) in enumerate(story)]
    assert timeline.spans(entries, [], 0, 100)[-1].kind == last


def test_the_time_that_a_lost_host_cost_is_the_verdicts_and_is_not_useful():
    # The host dies at 10 s and is missed at 16. The next attempt moves at 18, and is back at the same step at 24.
    failed = FailedAttempt(1, Cause("host-lost", "", ""), seconds=16, step=100, cost=6.5)
    story = [
        (0, None, events.Planned(1, (events.PlannedHost("a", 0, 1),))),
        (0, 0, events.Started((1,))),
        (16, 0, events.HostLost("nothing was heard from it", fell_silent=True)),
        (16.5, None, failed),
        (17, None, events.Planned(2, (events.PlannedHost("b", 0, 1),))),
        (17, 0, events.Started((1,))),
        (24, None, failed._replace(cost=14)),
    ]
    history = [Point(at, 1, True, min(10 * at, 100)) for at in range(17)]
    history += [Point(at, 2, True, 10 * at - 140) for at in range(18, 31, 4)]
    totals = collections.Counter()
    for span in timeline.spans([events.Entry(*each) for each in story], history, 0, 30):
        totals[span.kind] += span.end - span.begin
    assert totals == {"useful": 16, "stalled": 6, "stopping": 1, "starting": 1, "redone": 6}


def test_time_at_a_breakpoint_is_not_useful():
    story = [(0, events.Planned(1, (events.PlannedHost("a", 0, 2),))), (0, events.Started((1, 2)))]
    story += [(2, Paused(0, "a.py:1")), (3, Paused(1, "a.py:1")), (4, Resumed(0)), (5, Resumed(1))]
    story += [(5.01, Paused(1, "a.py:2")), (6, Resumed(1)), (9, Paused(0, "a.py:1"))]
    found = timeline.spans([events.Entry(at, 0, event) for at, event in story], [], 0, 20)
    assert [span[:3] for span in found] == [("useful", 0, 2), ("paused", 2, 6), ("useful", 6, 9), ("paused", 9, 20)]


def test_counted_steps_are_not_taken_for_repeated_ones():
    started = [(events.Planned(attempt, (events.PlannedHost("a", 0, 1),)), events.Started((1,))) for attempt in (1, 2)]
    entries = [events.Entry(10 * index, 0, event) for index, pair in enumerate(started) for event in pair]
    history = [Point(at, 1 + at // 10, True, at % 10, is_counted=True) for at in range(20)]
    assert {span.kind for span in timeline.spans(entries, history, 0, 20)} == {"useful"}


def test_a_sudden_drop_in_speed_is_drawn_as_one():
    history = [Point(at, 1, True, 25 * min(at, 12) + 5 * max(at - 12, 0)) for at in range(30)]
    assert {(point.at <= 12, rate) for point, rate in figures.step_rates(history) if point.at != 12} == {
        (True, 25),
        (False, 5),
    }


def test_a_constant_gets_an_axis_of_its_own_size():
    assert list(plots.value_axis([0.05, 0.05], from_zero=False).ticks.values()) == ["0", "0.02", "0.04", "0.06"]


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1), st.booleans(), st.floats(1e-3, 1e8))
def test_any_axis_has_a_few_ticks_with_different_labels(values, from_zero, seconds):
    axis = plots.value_axis(values, from_zero=from_zero)
    assert 2 <= len(set(axis.ticks.values())) == len(axis.ticks) <= 7
    assert axis.share(min(values)) <= axis.share(max(values))
    assert 1 <= len(plots.time_axis(seconds).ticks) <= 6
