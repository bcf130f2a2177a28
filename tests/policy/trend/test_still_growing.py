"""The one answer to "is it still growing?"."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guardtrain.policy.trend.still_growing import Trend, are_even, still_growing, trend


@given(st.floats(-1e9, 1e9), st.floats(0, 1e9), st.floats(1, 1e9))
def test_a_larger_gain_never_seems_to_grow_less(gain, more, expected):
    assert trend(gain + more, expected) >= trend(gain, expected)
    assert (trend(0, expected), trend(expected, expected)) == (Trend.FLAT, Trend.STEADY)
    assert still_growing(expected / 2, expected) and not still_growing(expected / 4, expected)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [(10, 10, True), (10, 4, True), (10, 3, False), (10, 0, False), (0, 0, False), (-5, -5, False)],
)
def test_two_gains_are_even_unless_one_is_a_jump_or_no_gain(first, second, expected):
    assert are_even(first, second) is expected
    assert are_even(second, first) is expected
