"""How a curve grew at its end, as the report reads it."""

import random
from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guardtrain.log.format.curves import main_tag
from guardtrain.log.format.stage_log import StageLog
from guardtrain.policy.trend.detector import Detector
from guardtrain.report.last_growth import LEAST_RISE_MIB, last_level

SEEDS = st.integers(0, 2**32)


def rise_at_the_end(values, steps=None):
    stage = StageLog()
    stage.series.add_points(main_tag("host"), steps or range(len(values)), values)
    return last_level(stage).rise


def with_noise(levels, noise, seed):
    dice = random.Random(seed)
    return [level + noise * dice.random() for level in levels]


@given(st.integers(30, 5000), SEEDS, st.floats(0, 30), st.floats(0, 0.5), st.sampled_from([1, 6, 20]))
def test_a_rise_and_its_rate_are_found_through_noise_stairs_and_a_warm_up(steps, seed, noise, start, stairs):
    rate = 600 / steps
    stair = 1 if stairs == 1 else max(1, steps // 2 // stairs)
    levels = [500 * min(1, step / 3) + rate * stair * (max(0, step - start * steps) // stair) for step in range(steps)]
    rise = rise_at_the_end(with_noise(levels, noise, seed))
    if rise.unit is None:  # the last step was a stair
        assert stair > 1 and rise.amount == pytest.approx(rate * stair, abs=noise + 0.01)
    else:
        assert rise.amount == pytest.approx(rate, rel=0.5)


@given(st.integers(40, 3000), st.integers(2, 4), st.floats(0.1, 0.99), st.integers(1, 3), st.booleans(), SEEDS)
def test_a_few_large_stairs_are_a_rise_whenever_the_kill_comes(epoch, stairs, share, width, has_peaks, seed):
    levels = []
    for step in range(int(epoch * (stairs + share))):
        climbed = sum(max(0, step - lag) // epoch for lag in range(width)) / width
        peak = 9000 if has_peaks and step % epoch == epoch - 1 else 0
        levels.append(2000 + 3000 * climbed + peak)
    rise = rise_at_the_end(with_noise(levels, 50, seed))
    assert rise.unit == "step" and 1 / 2 < rise.amount / (3000 / epoch) < 2  # the detector's windows span few stairs


@given(st.integers(200, 5000), SEEDS, st.floats(0, 300), st.floats(0.05, 0.9), st.floats(0, 1))
def test_noise_a_warm_up_and_one_jump_are_no_rise(steps, seed, noise, jump_at, drift):
    levels = [500 * min(1, step / 9) + 300 * (step > jump_at * steps) + drift * step / steps for step in range(steps)]
    assert rise_at_the_end(with_noise(levels, noise, seed)) is None


@pytest.mark.slow
@given(st.lists(st.tuples(st.integers(5, 30), st.floats(-1, 3)), min_size=1, max_size=6), st.floats(0, 4), SEEDS)
def test_the_report_agrees_with_the_guards_detector_wherever_the_log_ends(slopes, noise, seed):
    """No step gains enough to be a stair or a jump, and the noise stays under the least rise."""
    levels = with_noise(accumulate(gain for steps, gain in slopes for _ in range(steps)), noise, seed)
    detector = Detector()
    for count, level in enumerate(levels, start=1):
        announced = detector.add([level], LEAST_RISE_MIB)
        seen = announced or detector.steady_rise(LEAST_RISE_MIB) or detector.trend(LEAST_RISE_MIB)
        rise = rise_at_the_end(levels[:count])
        if seen is not None:
            assert rise is not None and rise.unit == "step"
        elif detector.surge(LEAST_RISE_MIB) is None:
            assert rise is None


def test_climbing_back_in_a_sawtooth_is_no_rise_until_it_passes_the_last_tooth():
    teeth = [1000.0 + 5 * (step % 100) for step in range(400)]
    assert rise_at_the_end(teeth[:380]) is None
    assert rise_at_the_end(teeth + [1500.0 + 5 * step for step in range(20)]) == (5, "step")


def test_the_rate_is_by_step_where_the_log_has_a_point_for_each_window():
    steps = [*range(1000), *range(1000, 50_000, 100)]
    assert rise_at_the_end([step / 10 for step in steps], steps) == (pytest.approx(0.1), "step")


@pytest.mark.parametrize("rate", [0, 1])
def test_a_last_jump_says_more_than_the_slope_before_it(rate):
    levels = [500.0 + rate * step for step in range(100)]
    assert rise_at_the_end([*levels, levels[-1] + 900]) == (900, None)
