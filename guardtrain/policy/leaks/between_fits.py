"""Whether memory climbs from one fit to the next."""

from collections.abc import Sequence
from itertools import pairwise, takewhile

from guardtrain.policy.trend.still_growing import still_growing

FIT_GAIN_SHARE = 1 / 2  # of the threshold, left by one fit, is worth a collection


def is_worth_collecting(levels: Sequence[float], threshold: float) -> bool:
    return levels[-1] - levels[-2] >= FIT_GAIN_SHARE * threshold or is_climbing(levels, threshold)


def is_climbing(levels: Sequence[float], threshold: float) -> bool:
    """Whether the last two or more fits each left about as much behind, and `threshold` together."""
    gains = [after - before for before, after in pairwise(levels)][::-1]
    alike = list(takewhile(lambda gain: gain > 0 and still_growing(gain, gains[0]), gains))
    return len(alike) >= 2 and sum(alike) >= threshold and still_growing(gains[0], gains[1])
