"""The one answer to "is it still growing?"."""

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
    shares = (FLAT_SHARE, GROWING_SHARE, STEADY_SHARE)
    return Trend(sum(gain >= share * expected for share in shares))


def still_growing(gain: float, expected: float) -> bool:
    return trend(gain, expected) >= Trend.GROWING
