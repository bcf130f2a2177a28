"""The table of a growth's states."""

import re

import pytest

from guardtrain.policy.leaks.states import TRANSITIONS, State, Trigger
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
    page = (ROOT / "docs/how-it-works/detection.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| (.*?) \| `(\w+)` \|", page, re.M)
    assert rows == [(state.name, on.value, to.name) for state, row in TRANSITIONS.items() for on, to in row.items()]
