"""Telling a growth that is over from a leak that only fills holes in the heap for a while."""

from guardtrain.policy import thresholds
from guardtrain.policy.leaks.growth import Growth
from guardtrain.policy.leaks.states import State
from guardtrain.policy.trend.still_growing import Trend, still_growing, trend

FLAT_BLOCKS = 6  # a shorter lull is common in a leak that comes in leaps
FLAT_SPAN_FACTOR = 4  # for each earlier withdrawal, so that growth in spells is not withdrawn each time


def has_slowed_unexplained(growth: Growth) -> bool:
    """Such a rise is found afresh, at the scale that suits it now."""
    is_unexplained = growth.state is State.DIAGNOSED and not growth.findings
    return is_unexplained and not still_growing(growth.rate, growth.rise.rate)


def looks_flat(growth: Growth, withdrawals: int) -> bool:
    span = growth.blocks(FLAT_BLOCKS) * FLAT_SPAN_FACTOR**withdrawals
    return growth.age >= span / 2 and trend(growth.history.detector.rate(span), growth.proven_rate) is Trend.FLAT


def is_measure_due(growth: Growth) -> bool:
    """A flat spell is measured at both ends. It has to last: a holder that is freed as the run ends was a leak."""
    if growth.flat_since is None:
        return True
    length = max(thresholds.LOOK_STEPS, growth.blocks(thresholds.LOOK_BLOCKS))
    return growth.history.count - growth.flat_since[0] >= length


def is_filling_holes(growth: Growth, steps: int, gain: float) -> bool:
    """Whether what is allocated gained as the diagnosis foretold, over a flat spell of `steps`."""
    rate = growth.allocated_rate if growth.findings else 0.0
    return rate >= thresholds.ALLOCATED_SHARE * growth.proven_rate and still_growing(gain, steps * rate)
