"""The tables of the coordinator's states."""

import pytest

from muster.coordinator.state import transitions
from muster.coordinator.state.transitions import FOLLOWER_PHASES, GOALS, PHASES, SAVES, State, Trigger
from tests.support.simulation import simulate

TABLES = {"phases": PHASES, "goals": GOALS, "saves": SAVES, "follower": FOLLOWER_PHASES}


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_every_state_has_a_row_and_can_be_reached(table):
    reached = [State(table).value]
    for state in reached:
        reached += [target for target in dict.fromkeys(table[state].values()) if target not in reached]
    assert set(reached) == set(table) == set(type(reached[0]))


def test_a_transition_that_is_not_listed_raises():
    with pytest.raises(RuntimeError, match="STARTING_HOSTS"):
        State(PHASES).fire(Trigger.RESTART)


def test_simulated_jobs_enter_every_state(monkeypatch):
    entered, fire = set(), State.fire

    def record(state, trigger):
        entered.add(state.value)
        fire(state, trigger)
        entered.add(state.value)

    monkeypatch.setattr(transitions.State, "fire", record)
    for seed in range(200):
        simulate(seed)
    assert entered == {*PHASES, *GOALS, *SAVES}
