"""When a job is stopped: the rule, and SIMULATED jobs."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guardtrain.common.sizes import GIB, MIB
from guardtrain.policy.actions import Stop, WarnOfLimit
from guardtrain.policy.checkpoint.stop import Demand, must_stop
from guardtrain.policy.observations import Schedule
from tests.policy.simulated_job import Holder, Job

steps = st.one_of(st.integers(0, 10**6), st.just(math.inf))


sizes = st.integers(0, 64 * GIB)


@given(st.integers(1, 64 * GIB), sizes, st.none() | steps)
def test_a_flat_run_is_never_stopped(room, save, to_go):
    assert not must_stop(Demand(0), Schedule(to_go, math.inf), room=room, save=save, lag=1)


@given(st.integers(MIB, 200 * MIB), st.integers(0, GIB), st.integers(1, 3000), st.integers(0, 1))
def test_a_leak_either_finishes_or_stops_with_room_to_save(rate, save, total, lag):
    for step in range(total):
        room, to_go = 3 * GIB - rate * step, total - 1 - step
        assert room >= 0
        if must_stop(Demand(rate), Schedule(to_go, math.inf), room=room, save=save, lag=lag):
            assert save + lag * rate <= room <= save + 1.1 * (1 + lag) * rate
            assert rate * to_go >= room
            break


@pytest.mark.slow
@given(st.floats(0.25, 20), st.integers(200, 600), st.integers(0, 100), st.integers(0, 200), st.booleans())
def test_a_doomed_job_is_stopped_or_warned_once_and_in_time(mib, room_mib, start, fails_at, may_stop):
    steps = start + int(1.5 * room_mib / mib) + 5
    job = Job([Holder("kept", mib, start)], steps, 50, room_mib, may_stop=may_stop, fails={"diagnosis": fails_at}).run()
    assert (job.count(Stop), job.count(WarnOfLimit)) == (may_stop, not may_stop)
    (reason,) = (each.reason for each in job.actions if isinstance(each, (Stop, WarnOfLimit)))
    assert 0 < reason.reading.room <= (14 + 2.2 * mib) * MIB


@pytest.mark.slow
@given(st.floats(0.25, 5), st.integers(100, 400))
def test_a_job_that_will_finish_is_not_stopped(mib, steps):
    assert Job([Holder("kept", mib)], steps, room_mib=1.1 * mib * (steps + 1)).run().stopped_at is None
