import math
import pickle
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guardtrain.common.sizes import GIB, KIB, MIB
from guardtrain.policy.trend.detector import Detector

pytestmark = pytest.mark.slow

THRESHOLD = 64 * MIB
sizes = st.integers(10, 32).map(lambda power: 2**power)  # 1 KiB to 4 GiB
seeds = st.integers(0, 2**16).map(random.Random)


def rises(values, threshold=THRESHOLD):
    detector = Detector()
    return ((step, rise) for step, value in enumerate(values) if (rise := detector.add([30 * GIB + value], threshold)))


@given(sizes, seeds)
def test_flat_noise_is_ignored(size, noise):
    assert not list(rises(noise.uniform(0, size) for _ in range(3000)))


@given(sizes, st.lists(st.integers(0, 2999), min_size=1, max_size=3), seeds)
def test_a_few_jumps_are_ignored(size, jumps, noise):
    values = (size * sum(step >= at for at in jumps) + noise.uniform(0, MIB) for step in range(3000))
    assert not list(rises(values))


@given(sizes, st.integers(1, 200))
def test_a_plateau_is_not_growth_once_it_levels_off(size, scale):
    found = rises(size * (1 - 0.5 ** (step / scale)) for step in range(3000))
    assert all(size * 0.5 ** (step / scale) >= THRESHOLD / 2 for step, _ in found)  # what it has yet to gain


@given(sizes, st.integers(2, 500), seeds)
def test_a_sawtooth_is_ignored_after_its_first_tooth(size, period, noise):
    found = rises(size * (step % period) / period + noise.uniform(0, size / 100) for step in range(3000))
    assert all(step < 1.25 * period for step, _ in found)


@given(sizes, st.integers(1, 300), st.integers(0, 1000), seeds)
def test_a_ramp_is_found_early_with_its_rate(threshold, steps_to_threshold, start, noise):
    rate = threshold / steps_to_threshold
    values = (rate * max(0, step - start) + noise.uniform(0, threshold / 10) for step in range(3000))
    step, rise = next(rises(values, threshold))
    assert start < step <= start + 2 * steps_to_threshold + 12
    assert rise.rate == pytest.approx(rate, rel=0.3)


@given(st.integers(5, 100), st.integers(2, 64))
def test_a_staircase_under_a_sawtooth_is_found_across_epochs(epoch, stair_mib):
    detector = Detector()
    for number in range(200):
        found = [detector.add([(number * stair_mib + 500 * step / epoch) * MIB], THRESHOLD) for step in range(epoch)]
        if (
            rise := detector.end_cycle(THRESHOLD) or (number > 1 and next(filter(None, found), None))
        ) and rise.block >= epoch:
            break
    assert number <= max(4, 20 + 3 * 64 / stair_mib)
    assert rise.rate == pytest.approx(stair_mib * MIB / epoch, rel=0.5)


def test_a_slow_leak_in_a_large_noisy_process_is_found_in_bounded_state():
    detector, noise, first, sizes = Detector(), random.Random(0), None, []
    for start in range(0, 1_000_000, 100):
        samples = [30 * GIB + 16 * KIB * step + noise.random() * 200 * MIB for step in range(start, start + 100)]
        # What it keeps does not depend on the threshold, and looking for a rise is slow.
        rise = detector.add(samples, math.inf if first else THRESHOLD)
        first = first or (rise and (detector.count, rise.rate))
        if detector.count in (10_000, 1_000_000):
            sizes.append(len(pickle.dumps(detector)))
    assert first[0] < 10_000
    assert first[1] == pytest.approx(16 * KIB, rel=0.2)
    assert sizes[1] < sizes[0] + 4 * KIB


@given(sizes, sizes, seeds)
def test_it_does_not_matter_how_a_series_is_split(rate, size, noise):
    singly, in_batches = Detector(), Detector()
    while singly.count < 600:
        steps = range(singly.count, singly.count + noise.choice([0, 1, 2, 7, 32, 256]))
        samples = [rate * min(step, 400) + noise.uniform(0, size) for step in steps]
        found = [rise for each in samples if (rise := singly.add([each], THRESHOLD))]
        assert in_batches.add(samples, THRESHOLD) == (found[-1] if found else None)
        assert in_batches.end_cycle(THRESHOLD) == singly.end_cycle(THRESHOLD)
        assert pickle.dumps(in_batches) == pickle.dumps(singly)


def test_a_fast_leak_is_found_within_a_dozen_steps():
    assert next(rises(200 * MIB * step for step in range(12)))[1].rate == 200 * MIB
