"""When workers are replaced, on SIMULATED jobs."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guardtrain.policy.actions import Recycle
from tests.policy.simulated_job import LADDER, Holder, Job, in_compiled_code


def in_workers(mib, **options):
    return Holder("workers", mib, is_in_workers=True, **options)


@pytest.mark.slow
@settings(max_examples=12)
@given(st.sampled_from([2, 7, 20]), st.integers(200, 600), st.floats(0, 3), st.integers(0, 99))
def test_leaking_workers_are_replaced_near_the_limit_and_have_one_card(mib, room, noise, seed):
    job = Job([in_workers(mib)], int(10 * room / mib), room_mib=room, noise_mib=noise, seed=seed).run()
    assert job.stopped_at is None and 9 <= job.count(Recycle) == job.kinds.count("release") <= 16
    assert job.kinds.count("leak") == 1 and "notice" not in job.kinds


def test_the_leak_is_named_and_stays_named():
    job = Job([in_workers(1)], 2000, room_mib=400).run()
    assert job.kinds[:3] == ["growth", "leak", "release"] and job.diagnoses[0].cause == "dataloader_workers"


@pytest.mark.slow
@pytest.mark.parametrize(
    "job",
    [
        Job([in_workers(1)], 350, room_mib=400),
        Job([in_workers(1, capacity=300)], 2000, room_mib=400),
        Job([in_workers(1, emptied="epoch")], 2000, epoch=350, room_mib=400),
        Job([in_workers(1)], 2000, room_mib=400, may_stop=False),
        Job([in_workers(4, capacity=10), Holder("kept", 1)], 2000, room_mib=400),
    ],
)
def test_not_if_they_fit_or_the_guard_only_warns_or_the_leak_is_elsewhere(job):
    assert job.run().count(Recycle) == 0


def test_children_that_are_no_workers_get_one_try_and_then_a_stop():
    job = Job([in_workers(1, released=0)], 2000, room_mib=400).run()
    assert job.count(Recycle) == 1 and 350 < job.stopped_at < 400


def test_a_leak_beside_theirs_still_ends_in_a_stop():
    job = Job([in_workers(2), Holder("kept", 0.5)], 5000, room_mib=400).run()
    assert job.count(Recycle) >= 2 and 500 < job.stopped_at < 800


def beside_a_recount(epoch):
    return Job([in_workers(2), Holder("kept", 0.5, emptied="epoch")], 250, epoch, room_mib=200)


def beside_a_flat_spell(step):
    return Job([in_workers(2)], 150, room_mib=200, holes=(60 + step, 30))


def beside_a_trial(step):
    return Job([in_workers(3), in_compiled_code(3, start=step)], 100, room_mib=120, rungs=LADDER)


@pytest.mark.slow
@pytest.mark.parametrize("make_job", [beside_a_recount, beside_a_flat_spell, beside_a_trial])
def test_workers_can_be_replaced_in_the_step_of_a_review(make_job):
    jobs = [make_job(timing).run() for timing in range(15, 29)]  # in some of these, the two coincide
    assert all(job.count(Recycle) == job.kinds.count("release") for job in jobs)
    assert any(job.count(Recycle) for job in jobs)
