"""The decision whether memory climbs from one fit to the next.

There is one level for each fit, and a sweep may have only a few. So this compares single gains, and needs no curve.
"""

from collections.abc import Sequence
from itertools import pairwise, takewhile

from guardtrain.policy.trend.still_growing import are_even, still_growing

_FIT_GAIN_SHARE = 1 / 2  # of the threshold, left by one fit, is worth a collection


def is_worth_collecting(levels: Sequence[float], threshold: float) -> bool:
    """Tell whether the last fit left enough behind to collect garbage before the levels are compared."""
    return levels[-1] - levels[-2] >= _FIT_GAIN_SHARE * threshold or is_climbing(levels, threshold)


def is_climbing(levels: Sequence[float], threshold: float) -> bool:
    """Tell whether the last two or more fits each left about as much behind, and `threshold` together."""
    gains = [after - before for before, after in pairwise(levels)]
    if len(gains) < 2 or not are_even(gains[-2], gains[-1]):
        return False
    in_a_row = takewhile(lambda gain: still_growing(gain, gains[-1]), reversed(gains))
    return sum(in_a_row) >= threshold
