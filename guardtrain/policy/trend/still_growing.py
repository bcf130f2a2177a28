"""The one answer to "is it still growing?"."""

from enum import IntEnum

from guardtrain.policy import thresholds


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
    shares = (thresholds.FLAT_SHARE, thresholds.GROWING_SHARE, thresholds.STEADY_SHARE)
    return Trend(sum(gain >= share * expected for share in shares))


def still_growing(gain: float, expected: float) -> bool:
    return trend(gain, expected) >= Trend.GROWING
