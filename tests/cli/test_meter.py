import pytest

from guardtrain.cli.compare.meter import judge_growth
from guardtrain.common.sizes import KIB


@pytest.mark.parametrize(
    ("readings_kib", "rate_kib", "leaks"),
    [
        ([0, 100, 200, 300, 400, 500], 10, True),
        ([0, 100, 200, 150, 250, 350], 10, True),
        ([0, 0, 0, 9000, 9000, 9000], 0, False),
        ([0, 500, 0, 500, 0, 500], 50, False),
        ([0, 10, 20, 30, 40, 50], 1, False),
        ([0, 0, 5000, 5000, 5000, 10000], 200, True),
    ],
    ids=["steady", "one dip", "one jump", "sawtooth", "too small", "lumps"],
)
def test_only_a_steady_rise_is_a_leak(readings_kib, rate_kib, leaks):
    assert judge_growth([KIB * each for each in readings_kib], 10) == (rate_kib * KIB, leaks)
