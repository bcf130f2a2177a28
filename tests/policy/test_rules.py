import math

from hypothesis import given
from hypothesis import strategies as st

from guardtrain.common.sizes import GIB, MIB
from guardtrain.compiling.fallback import traits_of
from guardtrain.compiling.rungs import build_ladder
from guardtrain.policy.checkpoint.stop import Demand, must_stop
from guardtrain.policy.compiling.measuring import best_rung
from guardtrain.policy.compiling.rungs import next_rung
from guardtrain.policy.leaks.verdicts import judge
from guardtrain.policy.observations import Schedule

steps = st.one_of(st.integers(0, 10**6), st.just(math.inf))
sizes = st.integers(0, 64 * GIB)
facts = st.fixed_dictionaries(
    {
        "is_excused": st.booleans(),
        "is_never_harmless": st.booleans(),
        "has_holder": st.booleans(),
        "outlived_epoch": st.booleans(),
        "steps_left": steps,
        "steps_to_next_epoch": st.none() | steps,
        "steps_to_go": st.none() | steps,
    }
)


@given(facts)
def test_what_is_excused_is_never_a_leak_and_a_holder_that_outlives_an_epoch_always_is(facts):
    assert judge(**{**facts, "is_excused": True}) is None
    assert judge(**{**facts, "is_excused": False, "has_holder": True, "outlived_epoch": True}) == "leak"


@given(facts, steps, steps)
def test_without_a_holder_an_epoch_proves_nothing_and_only_the_limit_makes_a_warning(facts, left, to_go):
    facts |= {"is_excused": False, "is_never_harmless": False, "has_holder": False, "outlived_epoch": True}
    verdict = judge(**{**facts, "steps_left": left, "steps_to_go": to_go})
    assert verdict == ("leak" if left < to_go else "unconfirmed")


@given(facts, st.integers(0, 1000))
def test_growth_gets_the_benefit_of_the_doubt_while_an_epoch_can_still_end_it(facts, to_epoch):
    facts |= {"is_never_harmless": False, "outlived_epoch": False, "steps_to_next_epoch": to_epoch}
    assert judge(**{**facts, "steps_left": to_epoch + 1}) is None


def test_a_last_epoch_is_unconfirmed_unless_it_meets_the_limit():
    facts = {"is_excused": False, "is_never_harmless": False, "outlived_epoch": False, "steps_to_next_epoch": math.inf}
    facts["has_holder"] = True
    assert judge(**facts, steps_left=1000, steps_to_go=10) == "unconfirmed"
    assert judge(**facts, steps_left=10, steps_to_go=1000) == "leak"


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


@given(st.sampled_from([True, "max-autotune", "aot_eager", None]), st.integers(0, 3), st.booleans(), st.booleans())
def test_the_next_rung_is_lower_and_never_one_that_does_not_fit(top, index, fits, is_eager_best):
    rungs = traits_of(build_ladder(top, None))
    chosen = next_rung(rungs, index, eager_fits=fits, is_eager_best=is_eager_best)
    assert chosen is None or (chosen > index and (fits or not rungs[chosen].is_unfused))
    assert chosen is not None or not fits or index >= len(rungs) - 1


@given(st.dictionaries(st.integers(1, 4), st.floats(0.34, 2), min_size=1), st.booleans())
def test_a_rung_is_kept_only_for_a_clear_gain_and_no_lower_than_needed(shares_left, keeps_recompiling):
    chosen, least = best_rung(shares_left, keeps_recompiling=keeps_recompiling), min(shares_left.values())
    if chosen is None:
        assert least > 0.5
    else:
        assert least <= 0.75
        assert shares_left[chosen] <= least + 0.15
        assert all(share > shares_left[chosen] for index, share in shares_left.items() if index < chosen)
