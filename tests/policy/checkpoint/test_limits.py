"""When a job is saved, and when it is stopped, on SIMULATED jobs."""

import pytest

from guardtrain.policy.actions import Checkpoint, NoteCheckpointFolders
from tests.policy import made_up_jobs
from tests.policy.capped_job import CappedJob, Part

SEEDS = [range(first, first + 250) for first in range(0, 1000, 250)]


def leak(mib):
    return Part(lambda step: mib)


@pytest.mark.long
@pytest.mark.parametrize("seeds", SEEDS, ids=str)
def test_every_made_up_job_that_fits_finishes(seeds):
    assert list(filter(None, map(made_up_jobs.fault_of_fitting, seeds))) == []


@pytest.mark.long
@pytest.mark.parametrize("seeds", SEEDS, ids=str)
def test_every_doomed_one_that_gave_a_sign_has_70_percent_of_its_steps_saved(seeds):
    assert list(filter(None, map(made_up_jobs.fault_of_doomed, seeds))) == []


@pytest.mark.slow
def test_most_doomed_ones_give_a_sign():
    assert sum(made_up_jobs.doomed_one(seed)[-1] for seed in range(200)) > 140


@pytest.mark.parametrize(
    "parts",
    [
        [Part(peak=lambda step: 950)],
        [Part(peak=lambda step: 500 + step * 7919 % 450)],
        [Part(peak=lambda step: 950, where="validation")],
        [Part(lambda step: 480 * (step in (0, 5)))],
        [leak(0.5)],
    ],
    ids=["a high peak", "peaks of all sizes", "a validation's peak", "a warm-up", "a leak with plenty of room"],
)
def test_no_save_for(parts):
    job = CappedJob(steps=600, epoch=50, validation=5, room_mib=1000, noise_mib=3, parts=parts, save_seconds=0).run()
    assert (job.end, job.saves) == ("finished", [])


def test_saves_come_closer_as_the_room_shrinks():
    job = CappedJob(steps=3000, room_mib=2000, parts=[leak(1)]).run()
    steps = [step for step, _ in job.saves]
    assert steps[0] == pytest.approx(1000, abs=10) and 4 < len(steps) < 15
    assert steps[-1] - steps[-2] < (steps[1] - steps[0]) / 2
    assert (job.end, job.saved) == ("stopped", pytest.approx(1993, abs=2))


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [1, 10, 30, 300])
def test_outside_the_last_stretch_they_take_a_twentieth_of_the_time_at_most(seconds):
    job = CappedJob(steps=3000, epoch=20, validation=2, room_mib=2000, parts=[leak(1)], save_seconds=seconds).run()
    early = [step for step, _ in job.saves if step < 0.85 * job.steps_run]
    assert len(early) * seconds <= 0.05 * job.steps_run
    assert job.saves[-1][0] > 0.7 * job.steps_run


def test_what_a_save_costs_decides_how_many_there_are_but_not_when_the_job_stops():
    cheap = CappedJob(steps=1000, room_mib=600, parts=[leak(1)], save_seconds=0.1).run()
    dear = CappedJob(steps=1000, room_mib=600, parts=[leak(1)], save_seconds=1000).run()
    assert (cheap.end, cheap.steps_run) == ("stopped", dear.steps_run)
    assert 0 < len(dear.saves) < len(cheap.saves)
    assert all(is_needed for _, is_needed in dear.saves)


def test_a_sawtooth_that_has_fitted_is_soon_left_alone():
    sawtooth = Part(lambda step: 9.5, emptied="epoch")
    job = CappedJob(steps=3000, epoch=100, room_mib=1000, parts=[sawtooth], save_seconds=0).run()
    assert job.end == "finished" and 0 < job.saves[-1][0] <= 300


def test_the_users_own_checkpoints_count():
    job = CappedJob(steps=3000, room_mib=1000, parts=[leak(1)], users_every=20).run()
    assert (job.count(Checkpoint), job.count(NoteCheckpointFolders), job.end) == (0, 1, "stopped")


@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.parametrize("where", ["step", "epoch"])
def test_a_stair_that_comes_round_is_saved_just_before_and_is_no_reason_to_stop(where, lag):
    stairs = Part(lambda step: 220 * (step % 100 == 99), where=where)
    job = CappedJob(steps=1000, epoch=100, room_mib=1000, parts=[stairs], save_seconds=1000, lag=lag).run()
    assert (job.end, job.saved) == ("killed", job.steps_run - 1)


def test_two_peaks_that_grow_are_a_sign():
    peaks = Part(peak=lambda step: (step % 200 == 199) * (200 + 300 * (step // 200)))
    job = CappedJob(steps=1000, room_mib=700, parts=[peaks], save_seconds=1000).run()
    assert job.end == "killed" and job.saved >= 0.8 * job.steps_run


def test_peaks_at_no_set_time_are_no_reason_to_stop():
    peaks = Part(peak=lambda step: 500 * (step in (150, 210, 300)))
    job = CappedJob(steps=900, room_mib=1000, parts=[leak(1), peaks]).run()
    assert job.end == "finished"


def test_a_peak_that_comes_round_on_a_leak_is_stopped_just_before():
    job = CappedJob(steps=2000, room_mib=1000, parts=[leak(1), Part(peak=lambda step: 250 * (step % 100 == 99))]).run()
    assert (job.end, job.saved) == ("stopped", 798)


@pytest.mark.parametrize(("capacity", "end", "saved"), [(10_000, "stopped", 695), (900, "finished", 690)])
def test_a_writer_that_needs_room_is_used_while_it_fits(capacity, end, saved):
    part = Part(lambda step: 1, capacity=capacity, shows_bound=True)
    job = CappedJob(steps=2000, room_mib=1000, parts=[part], save_mib=290, save_seconds=1000).run()
    assert (job.end, job.saved) == (end, pytest.approx(saved, abs=15))


def test_with_warn_nothing_is_saved():
    job = CappedJob(steps=3000, room_mib=1000, parts=[leak(1)], may_stop=False).run()
    assert (job.end, job.saves) == ("killed", [])
