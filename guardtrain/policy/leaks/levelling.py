"""The rules that tell a growth that is over from a leak that only fills holes in the heap for a while.

Both have a flat curve. So a flat spell is measured at both ends by what is allocated, which holes cannot hide.
"""

from guardtrain.policy import thresholds
from guardtrain.policy.leaks.growth import FlatSpell, Growth
from guardtrain.policy.leaks.states import State
from guardtrain.policy.trend.still_growing import Trend, still_growing, trend

_FLAT_BLOCKS = 6  # a shorter lull is common in a leak that comes in leaps
_FLAT_SPAN_FACTOR = 4  # for each earlier withdrawal, so that growth in spells is not withdrawn each time


def has_slowed_unexplained(growth: Growth) -> bool:
    """Tell whether a growth with no findings has slowed. It is then found afresh, at the scale that suits it now."""
    is_unexplained = growth.state is State.DIAGNOSED and not growth.findings
    return is_unexplained and not still_growing(growth.rate, growth.rise.rate)


def looks_flat(growth: Growth, withdrawals: int) -> bool:
    """Tell whether a growth's curve has been flat for longer than a lull."""
    span = growth.blocks(_FLAT_BLOCKS) * _FLAT_SPAN_FACTOR**withdrawals
    return growth.age >= span / 2 and trend(growth.history.detector.rate(span), growth.proven_rate) is Trend.FLAT


def is_measure_due(growth: Growth) -> bool:
    """Tell whether a flat spell begins or ends now. It has to last: a holder that the run's end frees was a leak."""
    if growth.flat_spell is None:
        return True
    length = max(thresholds.LOOK_STEPS, growth.blocks(thresholds.LOOK_BLOCKS))
    return growth.history.count - growth.flat_spell.start >= length


def is_filling_holes(growth: Growth, spell: FlatSpell, allocated: float) -> bool:
    """Tell whether what is allocated has gained, over a flat spell, as the diagnosis foretold."""
    rate = growth.allocated_rate if growth.findings else 0.0
    if rate < thresholds.ALLOCATED_SHARE * growth.proven_rate:
        return False
    steps = growth.history.count - spell.start
    return still_growing(allocated - spell.allocated, steps * rate)
