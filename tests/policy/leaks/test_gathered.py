"""Outputs that are gathered until an epoch's end, on simulated jobs."""

import logging
import math
from dataclasses import replace

import pytest

from guardtrain.common.sizes import MIB
from guardtrain.diagnosis.advice.causes import TOO_BIG_ADVICE
from guardtrain.policy.observations import Schedule
from guardtrain.policy.reports import TooBig
from tests.policy.simulated_job import Holder, Job


def outputs(emptied="epoch", mib=0.5, **options):
    return Holder("outputs", mib, emptied=emptied, traits={"is_gathered": True}, **options)


def too_big(job):
    return [action for action in job.actions if isinstance(action, TooBig)]


def with_schedule(job, schedule):
    observe = job._observe
    job._observe = lambda moment: replace(observe(moment), schedule=schedule)
    return job


@pytest.mark.parametrize("epochs", [1, 2, 3])
def test_outputs_that_do_not_fit_get_one_warning_with_the_room_that_they_need(epochs):
    job = Job([outputs()], epochs * 300, 300, room_mib=100, may_stop=False).run()
    (report,) = too_big(job)
    assert (report.needs, report.room) == pytest.approx((150 * MIB, 100 * MIB), rel=0.02)
    assert job.kinds == ["growth", "notice"]
    card = job.told[1][1]
    assert (card.level, card.verdict, card.diagnosis.advice) == (logging.WARNING, None, TOO_BIG_ADVICE)
    assert "too big" in card.card.headline
    assert not any(word in message.text for _, message in job.told for word in ("leak", "clear"))


@pytest.mark.slow
def test_they_are_no_leak_wherever_the_diagnosis_falls():
    for epoch in range(20, 130, 3):
        job = Job([outputs()], 3 * epoch, epoch, room_mib=epoch / 3, may_stop=False).run()
        assert "leak" not in job.kinds and len(too_big(job)) <= 1, epoch


@pytest.mark.parametrize("epochs", [1, 2])
def test_nothing_is_said_of_outputs_that_fit(epochs):
    assert Job([outputs()], epochs * 200, 200, room_mib=120).run().kinds == ["growth"]


def test_an_ignored_holder_is_not_too_big():
    assert Job([outputs()], 300, 300, room_mib=100, may_stop=False, ignore=("outputs",)).run().kinds == ["growth"]


@pytest.mark.parametrize(("epoch", "room_mib", "cards"), [(100, 40, 1), (100, 70, 0), (100, 1000, 0), (10, 70, 0)])
def test_a_holder_that_outlives_an_epoch_is_a_leak_as_soon_as_any_other(epoch, room_mib, cards):
    presumed = Job([outputs(emptied=None)], 300, epoch, room_mib, may_stop=False).run()
    other = Job([Holder("outputs", 0.5)], 300, epoch, may_stop=False).run()
    assert len(too_big(presumed)) == cards
    assert presumed.step_of("leak") <= other.step_of("leak") + 2
    assert presumed.told[-1][1].diagnosis.advice.startswith("clear it")
    assert presumed.diagnoses[0].advice.startswith("clear it")


def test_a_holder_that_was_seen_to_be_emptied_is_gathered_though_its_diagnosis_does_not_say_so():
    holder = Holder("outputs", 0.5, emptied="epoch", later=(200, 2), traits={"age": 10})
    job = Job([holder], 400, 200, room_mib=300, may_stop=False).run()
    assert job.kinds == ["growth", "notice"] and len(too_big(job)) == 1


def test_an_epoch_of_unknown_length_gets_its_card_when_half_the_room_is_gone():
    job = with_schedule(Job([outputs()], 180, room_mib=100), Schedule(None, None)).run()
    (report,) = too_big(job)
    assert report.needs is None and report.held == pytest.approx(50 * MIB, rel=0.1)
    assert "leak" not in job.kinds


def test_an_endless_epoch_empties_nothing():
    job = with_schedule(Job([outputs(emptied=None)], 150, room_mib=100), Schedule(math.inf, math.inf)).run()
    assert job.kinds == ["growth", "leak"]


def test_a_job_is_stopped_as_it_is_for_a_leak():
    gathered = Job([outputs()], 600, 300, room_mib=100).run()
    leaking = Job([Holder("outputs", 0.5)], 600, 300, room_mib=100).run()
    assert gathered.stopped_at == leaking.stopped_at is not None
    assert gathered.controller._tracker.is_leaking("host")
    assert gathered.controller.main_account("host").finding.is_gathered
