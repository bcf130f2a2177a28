"""The rules that choose a rung."""

from hypothesis import given
from hypothesis import strategies as st

from guardtrain.compiling.fallback import traits_of
from guardtrain.compiling.rungs import build_ladder
from guardtrain.policy.compiling.measuring import best_rung
from guardtrain.policy.compiling.rungs import next_rung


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
