"""Growth against leak, on simulated jobs."""

import logging
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guardtrain.common.sizes import MIB
from guardtrain.policy.actions import Diagnose
from guardtrain.policy.controller import Controller
from guardtrain.policy.findings import HolderPath
from guardtrain.policy.leaks.diagnosing import STEPS_A_DIAGNOSIS
from guardtrain.policy.observations import Observation, Reading, Schedule
from guardtrain.policy.settings import Settings
from guardtrain.sensing.resources import RULES
from tests.policy.simulated_job import LADDER, Holder, Job

seeds = st.integers(0, 1000)


def leaks(job):
    return [message.diagnosis.holder for _, message in job.told if message.kind == "leak"]


@pytest.mark.slow
@given(seeds, st.floats(0, 30), st.none() | st.integers(5, 200))
def test_noise_alone_leads_to_no_action(seed, noise_mib, epoch):
    assert Job([], 600, epoch, max_growth_mib=64, noise_mib=noise_mib, seed=seed).run().actions == []


@pytest.mark.long
@given(seeds, st.floats(0.25, 40), st.integers(0, 100), st.integers(5, 80))
def test_a_steady_leak_gets_one_card_and_one_warning(seed, mib, start, epoch):
    job = Job([Holder("kept", mib, start)], 400, epoch, noise_mib=mib / 2, seed=seed).run()
    assert job.kinds == ["growth", "leak"]
    assert job.told[1][1].level == logging.WARNING


@pytest.mark.long
@pytest.mark.parametrize("epochs", [2, 3])
def test_what_each_epoch_gives_back_is_no_leak_wherever_the_diagnosis_falls(epochs):
    for epoch in range(20, 130):
        job = Job([Holder("kept", 0.5, emptied="epoch")], epochs * epoch, epoch).run()
        assert "leak" not in job.kinds, epoch


def test_only_the_holder_that_outlives_the_epoch_is_a_leak():
    assert leaks(Job([Holder("kept", 0.3, emptied="epoch"), Holder("forever", 0.5)], 400, 100).run()) == [
        "model.forever"
    ]


def test_growth_in_a_last_epoch_is_unconfirmed_unless_the_limit_comes_first():
    jobs = [Job([Holder("kept", 0.5)], 400, room_mib=room).run() for room in (1000, 150)]
    assert [job.told[1][1].verdict for job in jobs] == ["unconfirmed", "leak"]


@pytest.mark.parametrize(("room_mib", "kinds"), [(1000, ["growth"]), (70, ["growth", "leak"])])
def test_a_bounded_holder_is_a_leak_only_if_its_bound_does_not_fit(room_mib, kinds):
    assert Job([Holder("kept", 0.5, capacity=150)], 220, 30, room_mib).run().kinds == kinds


def test_a_bound_that_the_holder_has_passed_is_not_believed_again():
    misread = Holder("kept", 0.5, traits={"remaining_bound": 4 * MIB})
    assert leaks(Job([misread], 400, 20).run()) == ["model.kept"]


def test_an_ignored_holder_is_forecast_but_no_leak():
    job = Job([Holder("kept", 0.5)], 120, 20, ignore=("*.kept",)).run()
    assert job.kinds == ["growth"] and job.diagnoses[0].steps_left > 0


def test_a_buffer_that_is_flushed_in_mid_epoch_is_withdrawn():
    job = Job([Holder("kept", 0.5, emptied=120)], 500).run()
    assert (job.kinds, job.diagnoses) == (["growth", "leak", "notice"], [])
    assert job.step_of("notice") < 200


def test_a_leak_that_levels_off_is_withdrawn():
    job = Job([Holder("kept", 0.5, end=90)], 250).run()
    assert (job.kinds, job.diagnoses, job.controller.is_idle) == (["growth", "leak", "notice"], [], True)
    assert "is withdrawn" in job.told[-1][1].text


@pytest.mark.parametrize("step", range(25, 60, 3))
def test_a_leak_is_not_withdrawn_for_filling_what_was_freed(step):
    assert Job([Holder("kept", 0.5)], 200, holes=(step, 40)).run().kinds == ["growth", "leak"]


def test_a_leak_that_starts_late():
    job = Job([Holder("kept", 0.5, start=301)], 420).run()
    assert job.kinds == ["growth", "leak"]
    assert 300 < job.step_of("growth") < 380


def test_a_second_leak_that_joins_later_is_found_too():
    job = Job([Holder("kept", 0.25), Holder("later", 1, start=151)], 260).run()
    assert [each.holder for each in job.diagnoses] == ["model.later", "model.kept"]
    assert leaks(job) == ["model.kept", "model.later"]


def test_what_may_be_a_cache_of_kernels_has_to_keep_its_rate_for_longer():
    def native(may_be_kernel_cache, **options):
        traits = {"cause": "native", "may_be_kernel_cache": may_be_kernel_cache}
        return Job([Holder("native", 0.5, traits=traits, **options)], 300, 20, room_mib=60, may_stop=False).run()

    assert native(True).step_of("leak") > 2 * native(False).step_of("leak")
    assert native(True, end=70).kinds == ["growth"]


MAY_LEVEL_OFF = {"is_endless": False}


@pytest.mark.slow
@given(seeds, st.integers(60, 280), st.none() | st.integers(10, 80))
def test_a_holder_that_fills_and_stops_while_there_is_room_is_never_a_leak(seed, end, epoch):
    cache = Holder("cache", 0.5, end=end, traits=MAY_LEVEL_OFF)
    assert "leak" not in Job([cache], 400, epoch, noise_mib=0.25, seed=seed).run().kinds


def test_a_holder_that_has_slowed_is_no_leak_though_the_run_ends_while_it_grows():
    assert Job([Holder("cache", 0.5, later=(150, 0.25), traits=MAY_LEVEL_OFF)], 400, 20).run().kinds == ["growth"]


@pytest.mark.parametrize(
    ("steps", "room_mib", "declared_at"),
    [(400, 10**5, 300), (400, 300, 150), pytest.param(4000, 10**5, 2000, marks=pytest.mark.slow)],
    ids=["most of the run", "a quarter of the room", "many steps"],
)
def test_a_holder_that_might_level_off_is_a_leak_once_it_has_kept_its_pace_for_long(steps, room_mib, declared_at):
    job = Job([Holder("cache", 0.5, traits=MAY_LEVEL_OFF)], steps, 20, room_mib).run()
    assert job.step_of("leak") == pytest.approx(declared_at, abs=15)


@pytest.mark.parametrize(("room_mib", "is_leak"), [(10**4, False), (300, True)])
def test_a_trained_parameter_is_a_leak_only_when_room_gets_short(room_mib, is_leak):
    points = Holder("points", 0.5, traits=MAY_LEVEL_OFF | {"is_trained": True})
    assert ("leak" in Job([points], 400, 20, room_mib).run().kinds) is is_leak


def test_a_run_that_ends_in_mid_diagnosis_still_gets_its_card():
    whole = Job([Holder("kept", 0.5)], 100).run()
    assert Job([Holder("kept", 0.5)], whole.step_of("growth") - 2).run().kinds == ["growth", "leak"]


@pytest.mark.slow
def test_a_long_leak_is_diagnosed_again_only_as_its_steps_pay_for_it():
    job = Job([Holder("kept", 0.5)], 3 * STEPS_A_DIAGNOSIS + 100, 100).run()
    assert (job.kinds, job.count(Diagnose)) == (["growth", "leak"], 3)


@pytest.mark.parametrize("is_own", [False, True])
def test_shared_memory_that_other_jobs_fill_is_not_diagnosed(is_own):
    controller, actions = Controller(Settings(LADDER[-1:]), RULES), []
    for step in range(200):
        level, ahead = step * MIB, Schedule(math.inf, math.inf)
        readings = {"shm": Reading(level, own=level if is_own else MIB), "host": Reading(0)}
        actions += controller.decide(Observation("step", step, readings, {"shm": (level,), "host": (0,)}, ahead))
    assert list(map(type, actions)) == [Diagnose] * is_own


def test_a_recount_that_did_not_reach_its_holder_is_repeated_after_the_next_epoch():
    job = Job([Holder("kept", 0.5)], 600, 100, recounts_from=150).run()
    assert job.kinds == ["growth", "leak"] and 200 < job.step_of("leak") < 250


def test_native_growth_is_unconfirmed_until_the_limit_comes_before_the_end():
    def native(room_mib):
        job = Job([Holder("native", 0.5, traits={"cause": "native"})], 400, 20, room_mib, may_stop=False).run()
        return [message.verdict for _, message in job.told if message.kind == "leak"]

    assert (native(1000), native(150)) == (["unconfirmed"], ["leak"])


@pytest.mark.parametrize(("epoch", "kinds"), [(150, ["growth"]), (None, ["growth", "leak"])])
def test_a_cache_of_samples_is_excused_only_if_they_are_read_again(epoch, kinds):
    cache = Holder("cache", 0.5, capacity=epoch or 300, traits={"is_sample_cache": True})
    assert Job([cache], 300, epoch).run().kinds == kinds


def test_an_unconfirmed_leak_that_becomes_sure_says_so():
    job = Job([Holder("first", 0.25), Holder("later", 2, start=150)], 400, room_mib=450, may_stop=False).run()
    first = [each for _, each in job.told if each.kind == "leak" and each.diagnosis.holder == "model.first"]
    assert [each.verdict for each in first] == ["unconfirmed", "leak"]
    assert "is now confirmed to be leaking" in first[1].text


@pytest.mark.slow
def test_a_later_account_withdraws_the_card_that_it_corrects():
    class FoundLater(Holder):
        def finding(self, rate):
            finding, self.traits = super().finding(rate), {}
            return finding

    holder = FoundLater("kept", 0.5, traits={"cause": "unknown", "details": {"ruled_out": "containers"}})
    job = Job([holder], 2 * STEPS_A_DIAGNOSIS + 100, 100).run()
    cards = [(each.verdict, each.diagnosis.cause) for _, each in job.told if each.verdict]
    assert cards == [("unconfirmed", "unknown"), ("withdrawn", "unknown"), ("leak", "retained_tensors")]
    assert [each.holder for each in job.diagnoses] == ["model.kept"]


@pytest.mark.parametrize(("late_mib", "is_leak"), [(0.4, True), (0.2, False)])
def test_pages_that_workers_copy_are_a_leak_only_while_that_does_not_slow(late_mib, is_leak):
    traits = {"details": {"by_copying": True}, "path": HolderPath("data", ("dataset", ".records"))}
    copied = Holder("copied", 0.4, is_in_workers=True, traits=traits, later=(45, late_mib))
    job = Job([copied], steps=400, epoch=100)
    assert ("leak" in job.run().kinds) is is_leak and "growth" in job.kinds
