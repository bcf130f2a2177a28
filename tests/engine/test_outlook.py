"""The words of the Outlook row for a run that finishes before its limit."""

from types import SimpleNamespace

import pytest

from guardtrain.engine.words import _outlook
from guardtrain.sensing.resources import BY_NAME


@pytest.mark.parametrize("resource", BY_NAME)
def test_only_memory_is_said_to_run_out(resource):
    reading = SimpleNamespace(is_explicit=False, capacity=1024, scope="machine", spilled=0)
    account = SimpleNamespace(steps_left=500, resource=resource, reading=reading)
    now = SimpleNamespace(seconds_a_step=None, schedule=SimpleNamespace(steps_to_go=100))
    danger = "memory runs out" if BY_NAME[resource].is_memory else "the limit is reached"
    assert _outlook(account, now).startswith(f"the run will finish before {danger}. It would reach the ")
