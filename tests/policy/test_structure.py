"""The shape of the decisions: one table of states, and one answer to "is it still growing?"."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guardtrain.policy.leaks.states import TRANSITIONS, State, Trigger
from guardtrain.policy.trend.still_growing import Trend, still_growing, trend
from tests.policy.record import ROOT
from tests.policy.simulated_job import Holder, Job


def test_every_state_can_be_reached_and_can_end():
    def reachable(state):
        found = [state]
        for each in found:
            found += set(TRANSITIONS[each].values()) - set(found)
        return set(found)

    assert reachable(State.RISING) == set(State)
    assert all(State.ENDED in reachable(state) for state in State)
    assert {trigger for row in TRANSITIONS.values() for trigger in row} == set(Trigger)


def test_a_move_that_is_not_in_the_table_is_refused():
    growth = Job([Holder("kept", 0.5)], 100).run().controller._tracker.open["host"]
    with pytest.raises(RuntimeError, match=r"DIAGNOSED has no transition for Trigger\.RUNG_HELPED"):
        growth.move(Trigger.RUNG_HELPED)


def test_the_manual_has_the_table():
    page = (ROOT / "docs/how-it-works/architecture.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| (.*?) \| `(\w+)` \|", page, re.M)
    assert rows == [(state.name, on.value, to.name) for state, row in TRANSITIONS.items() for on, to in row.items()]


@given(st.floats(-1e9, 1e9), st.floats(0, 1e9), st.floats(1, 1e9))
def test_a_larger_gain_never_seems_to_grow_less(gain, more, expected):
    assert trend(gain + more, expected) >= trend(gain, expected)
    assert (trend(0, expected), trend(expected, expected)) == (Trend.FLAT, Trend.STEADY)
    assert still_growing(expected / 2, expected) and not still_growing(expected / 4, expected)
