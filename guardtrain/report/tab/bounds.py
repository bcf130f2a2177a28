"""The least and the most that a size can have been between two weighings.

A holder that has gained what its rate says, or more, lay between its two sizes. One that has less was emptied at some
step in between, or stopped growing. It then lay under the line that its rate draws forwards from the first weighing,
and above the line that it draws backwards from the second.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from guardtrain.log.format.curves import Floats

_SAME_MIB = 0.01  # weighings are rounded to less than this


class Bounds(NamedTuple):
    """The least and the most of one size at each point of a curve, in MiB."""

    low: Floats
    high: Floats


class Gaps:
    """Tells, for each point of a curve, the weighing before it and the one after it.

    Args:
        places: The place of each weighing on the curve's x-axis, in order. There is at least one.

    Attributes:
        left: The index of the weighing before each point. It is the first's, for a point that `is_before` all.
        right: The index of the weighing after each point. It is the last's, for a point that `is_after` all.
        start: The place at which each point's gap starts. Its `end` is `last_step`, if no weighing follows.
    """

    def __init__(self, places: Floats, points: Floats, last_step: float) -> None:
        following = np.searchsorted(places, points)
        self.places = places
        self.points = points
        self.is_before = points < places[0]
        self.is_after = following == len(places)
        self.right = np.minimum(following, len(places) - 1)
        self.left = np.where(places[self.right] == points, self.right, np.maximum(following - 1, 0))
        self.start = places[self.left]
        self.end = np.where(self.is_after, last_step, places[self.right])

    def between(self, sizes: Floats) -> Bounds:
        """Return the bounds of a size that goes straight from each weighing to the next."""
        ends = (sizes[self.left], sizes[self.right])
        return Bounds(np.minimum(*ends), np.maximum(*ends))


class HolderBounds(NamedTuple):
    """What a holder's weighings allow at each point.

    Attributes:
        rate: Its gain a step in the point's gap.
        dropped: How much less it has at the gap's end than its rate would have given it, if that is of note.
        is_worked_back: Whether the point lies before its first weighing.
        undated: Its first size, at such a point, if it has no rate that would tell when it gained that.
    """

    bounds: Bounds
    rate: Floats
    dropped: Floats
    is_worked_back: NDArray[np.bool_]
    undated: Floats


def bound_holder(gaps: Gaps, sizes: Floats, rates: Floats, tolerance: float) -> HolderBounds:
    """Bound a holder by its own weighings. Before the first and after the last, only its rate gives a most."""
    rate = np.where(_stands_still(gaps.places, sizes, rates)[gaps.left] & ~gaps.is_before, 0.0, rates[gaps.left])
    first = sizes[gaps.left]
    last = sizes[gaps.right]
    forwards = np.maximum(first + rate * (gaps.points - gaps.start), 0)
    backwards = np.maximum(last - rate * (gaps.end - gaps.points), 0)
    is_outside = gaps.is_before | gaps.is_after
    dropped = first + rate * (gaps.end - gaps.start) - last
    dropped = np.where(is_outside | (dropped <= tolerance), 0.0, dropped)
    straight = gaps.between(sizes)
    low = np.select([is_outside, dropped > 0], [np.zeros_like(first), backwards], straight.low)
    high = np.where(is_outside | (dropped > 0), forwards, straight.high)
    undated = np.where(gaps.is_before & (rate == 0), first, 0.0)
    return HolderBounds(Bounds(low, high - undated), rate, dropped, gaps.is_before, undated)


def _stands_still(places: Floats, sizes: Floats, rates: Floats) -> NDArray[np.bool_]:
    """Mark each weighing before or after which a holder is known to have levelled off.

    Two equal sizes prove that if it had no time to be emptied and refilled in between. Three always do.
    """
    is_same = np.pad(np.abs(np.diff(sizes)) < _SAME_MIB, 1)  # for the gap before each weighing, and after the last
    is_short = np.pad(rates[:-1] * np.diff(places) < sizes[:-1], 1)
    is_proven = is_same & (is_short | np.roll(is_same, 1) | np.roll(is_same, -1))
    return np.asarray(is_proven[:-1] | is_proven[1:])
