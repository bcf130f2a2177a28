"""How far a SIMULATED job steps down, and when."""

import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guardtrain.common.sizes import MIB
from guardtrain.diagnosis.probes.parts import parts_that_explain
from guardtrain.policy.actions import SetRung
from guardtrain.policy.arrangement import TOP, Arrangement, Placement, on_rung
from guardtrain.policy.findings import GrowingPart, Recompiles
from guardtrain.policy.observations import Diagnosed
from guardtrain.policy.settings import RungTraits
from tests.policy.simulated_job import LADDER, Holder, Job, in_compiled_code

PARTS = ("encoder", "decoder", "teacher")
SHAPES, COUNTER = Recompiles("shape", "x"), Recompiles("value", "self.stage")
WITH_GRAPHS = (RungTraits("inductor:max-autotune", can_drop_cuda_graphs=True), *LADDER)

placements = st.builds(Placement, st.integers(0, 3), st.booleans(), st.booleans())
arrangements = st.builds(Arrangement.of, placements, st.dictionaries(st.sampled_from(PARTS), placements))


def leak(*, seen_in=(), recompiles=None, mib=0.5, **options):
    holder = in_compiled_code(mib, **options)
    holder.traits |= {"parts": tuple(GrowingPart(each, recompiles) for each in seen_in), "recompiles": recompiles}
    return holder


def tried(job):
    return list(dict.fromkeys(each.wanted for each in job.actions if isinstance(each, SetRung)))


def with_parts(**indices):
    return TOP.with_parts({name: Placement(index) for name, index in indices.items()})


@pytest.mark.slow
@given(st.sampled_from([16, 32, 64, 100, 256, 2000]), st.integers(100, 1500), st.integers(0, 200), st.floats(0, 1))
def test_the_first_step_down_comes_between_max_growth_and_a_quarter_more(max_growth, steps, start, noise_mib):
    holder = in_compiled_code(max_growth / steps, start=start)
    options = {"max_growth_mib": max_growth, "noise_mib": noise_mib, "room_mib": 1e6, "rungs": LADDER}
    job = Job([holder], start + 2 * steps, **options).run()
    assert 0.9 < (job.step_of("fallback") + 1 - start) / steps < 1.25


@pytest.mark.slow
@given(st.floats(0.01, 0.32), st.floats(8, 28))
def test_a_rise_that_ends_below_max_growth_is_never_spoken_of(mib, total):
    job = Job([in_compiled_code(mib, end=total / mib)], int(3 * total / mib), max_growth_mib=32, rungs=LADDER).run()
    assert (job.told, job.diagnoses, job.arrangement) == ([], [], TOP)


def test_a_measured_part_goes_down_the_ladder_alone():
    job = Job([leak(part="decoder", seen_in=["decoder"], rungs=(0, 1))], 300, rungs=LADDER, parts=PARTS).run()
    assert tried(job) == [with_parts(decoder=1), with_parts(decoder=2)] and job.wish.settled == with_parts(decoder=2)


@pytest.mark.slow
@given(st.sets(st.sampled_from(PARTS), min_size=1), st.sets(st.sampled_from(PARTS), max_size=2), st.integers(1, 2))
def test_whatever_was_measured_every_part_that_leaks_ends_on_a_sound_rung(leaky, seen_in, sound):
    holders = [leak(part=each, seen_in=sorted(seen_in), rungs=range(sound)) for each in sorted(leaky)]
    for holder in holders:
        holder.name = holder.part
    job = Job(holders, 1200, rungs=LADDER, parts=PARTS).run()
    assert job.arrangement == job.wish.settled
    assert not any(holder.grows_in(job.arrangement) for holder in holders)
    assert all(job.arrangement.placement(each) == Placement() for each in set(PARTS) - leaky - seen_in)


def test_too_many_parts_are_not_tried_in_turn():
    job = Job([leak(part="0")], 400, rungs=LADDER, parts=tuple("0123456")).run()
    assert tried(job) == [on_rung(1)]


@pytest.mark.slow
def test_a_run_that_ends_while_parts_go_back_up_settles_where_the_growth_had_ended():
    whole = Job([leak(part="decoder")], 300, rungs=LADDER, parts=PARTS).run()
    for steps in range(whole.step_of("restore") + 1, whole.step_of("leak") + 1):
        job = Job([holder := leak(part="decoder")], steps, rungs=LADDER, parts=PARTS).run()
        assert not holder.grows_in(job.wish.settled) and job.diagnoses[0].cause == "compile", steps


def test_a_storm_of_shapes_tries_dynamic_shapes_first_and_then_the_ladder():
    cured = Job([leak(recompiles=SHAPES, ended_by="is_dynamic")], 300, rungs=LADDER, parts=PARTS).run()
    assert tried(cured) == [Arrangement(Placement(is_dynamic=True))]
    uncured = Job([leak(recompiles=SHAPES)], 300, rungs=LADDER, parts=PARTS).run()
    assert tried(uncured) == [*tried(cured), Arrangement(Placement(1, is_dynamic=True))]


@pytest.mark.parametrize("leaky_rungs", [(0,), (0, 1), (0, 1, 2)])
def test_a_later_trial_keeps_the_dynamic_shapes_that_ended_a_storm(leaky_rungs):
    storm, later = leak(recompiles=SHAPES, ended_by="is_dynamic"), leak(start=150, rungs=leaky_rungs)
    later.name = "later"
    job = Job([storm, later], 600, rungs=LADDER, parts=PARTS).run()
    assert len(tried(job)) > 1 and all(each.whole.is_dynamic for each in [*tried(job), job.wish.settled])
    assert not any("'eager' with dynamic" in message.text for _, message in job.told)


def test_a_storm_that_has_ended_is_not_chased_to_eager_for_a_cache_of_kernels():
    storm, cache = leak(recompiles=SHAPES, ended_by="is_dynamic"), Holder("cache", 0.4, start=0)
    cache.finding = lambda rate: storm.finding(rate)
    job = Job([storm, cache], 110, rungs=LADDER, parts=PARTS).run()
    assert tried(job)[0] == job.wish.settled == Arrangement(Placement(is_dynamic=True))


def test_a_measured_storm_stays_on_dynamic_shapes_however_much_grows_beside_it():
    storm = leak(recompiles=SHAPES, ended_by="is_dynamic")
    storm.traits["cause"] = "compile"
    cache = Holder("cache", 0.5, rungs=(0,), traits={"cause": "native"})
    cache.grows_in = lambda arrangement: arrangement.whole.is_dynamic
    job = Job([storm, cache], 300, rungs=LADDER, parts=PARTS).run()
    assert tried(job)[0] == job.wish.settled == Arrangement(Placement(is_dynamic=True))


@pytest.mark.parametrize("counted", [0.55, 1, 2])
def test_a_storm_is_cured_and_sized_by_the_curve_however_much_of_it_a_short_diagnosis_counts(counted):
    class Miscounted(Job):
        def _advance_diagnosis(self, moment):
            rate = counted * 0.8 * MIB
            return super()._advance_diagnosis(moment) and Diagnosed((storm.finding(rate),), rate)

    storm = leak(recompiles=SHAPES, ended_by="is_dynamic", mib=0.4)
    job = Miscounted([storm, Holder("cache", 0.4)], 110, rungs=LADDER, parts=PARTS).run()
    assert tried(job)[0] == job.wish.settled == Arrangement(Placement(is_dynamic=True))
    assert [each.bytes_per_step for each in job.diagnoses if each.cause == "compile"] == [
        pytest.approx(0.4 * MIB, 0.05)
    ]


def test_a_storm_is_not_charged_with_what_a_holder_beside_it_gains():
    storm = leak(recompiles=SHAPES, ended_by="is_dynamic", mib=0.5)
    job = Job([storm, Holder("outputs", 0.3)], 300, rungs=LADDER, parts=PARTS).run()
    rates = {each.cause: each.bytes_per_step / MIB for each in job.diagnoses}
    assert rates == pytest.approx({"compile": 0.5, "retained_tensors": 0.3}, 0.05)


def test_a_storm_on_a_value_skips_the_rungs_that_would_recompile_too():
    holder = leak(part="decoder", seen_in=["decoder"], recompiles=COUNTER, rungs=(0, 1))
    assert tried(Job([holder], 300, rungs=LADDER, parts=PARTS).run()) == [with_parts(decoder=2)]


@pytest.mark.parametrize(("parts", "placement"), [(PARTS, Placement(lacks_cuda_graphs=True)), ((), Placement(1))])
def test_cuda_graphs_go_first_unless_there_is_a_list(parts, placement):
    holder = leak(ended_by="lacks_cuda_graphs")
    job = Job([holder], 300, rungs=WITH_GRAPHS, parts=parts, has_cuda_graphs=True).run()
    assert tried(job) == [Arrangement(placement)]


def test_near_the_host_limit_nothing_more_is_compiled():
    holder = leak(recompiles=SHAPES, ended_by="is_dynamic")
    assert tried(Job([holder], 300, room_mib=400, rungs=WITH_GRAPHS, parts=PARTS).run()) == [on_rung(3)]


@pytest.mark.parametrize(
    ("gains", "named"),
    [([37, 6, 5], [0]), ([5, 18, 17], [1, 2]), ([24, 1, 9], [0, 2]), ([4, 3, 2], []), ([200, 0, 0], []), ([0] * 3, [])],
)
def test_parts_are_named_only_as_far_as_they_explain_a_growth(gains, named):
    assert parts_that_explain(dict(zip(PARTS, gains, strict=True)), 32) == [PARTS[each] for each in named]


@given(
    st.lists(arrangements, min_size=1, max_size=4).flatmap(lambda each: st.tuples(st.just(each), st.permutations(each)))
)
def test_ranks_come_to_the_same_arrangement_in_any_order_and_no_part_is_above_a_wish(orders):
    one, other = (functools.reduce(Arrangement.join, each) for each in orders)
    assert one == other == Arrangement.from_plain_data(one.as_plain_data())
    assert all(one.placement(name) >= wish.placement(name) for wish in orders[0] for name in (None, *PARTS))
