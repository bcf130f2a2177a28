"""The rule that calls a growth a leak."""

import math

from hypothesis import given
from hypothesis import strategies as st

from guardtrain.policy.leaks.verdicts import judge

steps = st.one_of(st.integers(0, 10**6), st.just(math.inf))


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
