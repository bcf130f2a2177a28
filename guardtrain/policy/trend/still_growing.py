"""The one answer to "is it still growing?", which compares a gain with the gain that was expected."""

from enum import IntEnum

FLAT_SHARE = 0.15  # a flat curve's noise stays under this, and a leak that fills holes in the heap seldom does
GROWING_SHARE = 1 / 3  # leaves room for a heap that spread while the expected rate was measured
STEADY_SHARE = 0.7  # a cache that is filling up has fallen under this, where a leak has not


class Trend(IntEnum):
    """How a gain compares with the gain that was expected.

    A growth is given up only when `FLAT`, and acted on only when at least `GROWING`, so that noise between the two
    does neither. `STEADY` is asked for where a curve that slows would be healthy.
    """

    FLAT = 0
    FADING = 1
    GROWING = 2
    STEADY = 3


def trend(gain: float, expected: float) -> Trend:
    """Grade a gain against the gain that was expected."""
    shares_reached = [share for share in (FLAT_SHARE, GROWING_SHARE, STEADY_SHARE) if gain >= share * expected]
    return Trend(len(shares_reached))


def still_growing(gain: float, expected: float) -> bool:
    """Tell whether a gain is enough of the expected gain to be acted on."""
    return trend(gain, expected) >= Trend.GROWING


def are_even(first: float, second: float) -> bool:
    """Tell whether two gains in a row are growth: neither is a jump that dwarfs the other."""
    smaller = min(first, second)
    return smaller > 0 and still_growing(smaller, max(first, second))
