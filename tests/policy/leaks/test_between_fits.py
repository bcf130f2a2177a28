"""Memory that climbs from one fit to the next."""

import pytest

from guardtrain.policy.leaks.between_fits import is_climbing


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        pytest.param([0, 50, 100], True, id="two fits"),
        pytest.param([0, 90, 140], True, id="a first fit that warms up too"),
        pytest.param([0, 20, 40, 60, 80], True, id="small gains that add up"),
        pytest.param([0, 100], False, id="one fit"),
        pytest.param([0, 100, 105], False, id="a warm-up"),
        pytest.param([0, 5, 105], False, id="a jump"),
        pytest.param([0, 100, 100, 120, 140], False, id="gains that add up only across a flat fit"),
    ],
)
def test_fits_climb_if_the_last_ones_each_left_about_as_much(levels, expected):
    assert is_climbing(levels, threshold=64) is expected
