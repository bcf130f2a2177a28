"""What a trend does not show: the stairs and peaks of a series, and whether it still reaches new heights.

A *stair* is a gain in one step that stays. A *peak* is taken and given back within a step. Both are *leaps*.
"""

import math
import statistics
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from guardtrain.policy import thresholds

LAPSE_FACTOR = 3  # what has stayed away this many times as long as before is not expected again
_LEAPS_TO_RECUR = 3  # two leaps may be a first compilation and a first validation
_ALIKE_SHARE = 0.6  # a table that doubles is not like its last size, and batches of random lengths are
_INCREASE_FACTOR = 2.2  # times the last increase: a table that doubles needs 2
_BURST_SHARE = 1 / 4  # of the usual gain: a series with a step that gains less comes in bursts
_SPEEDING_UP_FACTOR = 4  # times the usual gain: a last gain that is larger is a stair


class Leap(NamedTuple):
    """A stair or a peak in one step, or in the validation run or the epoch's end before it."""

    step: int
    size: float
    is_in_validation: bool = False


class Recurrence(NamedTuple):
    """The latest two or three leaps of about one size, oldest first."""

    leaps: Sequence[Leap]

    @property
    def gaps(self) -> list[int]:
        return [after.step - before.step for before, after in pairwise(self.leaps)]

    @property
    def is_established(self) -> bool:
        """True if the leap has come often enough to be counted on."""
        return len(self.leaps) >= _LEAPS_TO_RECUR

    @property
    def is_regular(self) -> bool:
        return len(set(self.gaps)) == 1

    @property
    def longest_wait(self) -> int:
        """The number of steps within which the leap comes again, if it ever does."""
        return LAPSE_FACTOR * max(self.gaps)

    @property
    def next_step(self) -> int:
        return self.leaps[-1].step + self.gaps[-1]

    @property
    def least_size(self) -> float:
        return min(leap.size for leap in self.leaps)

    @property
    def next_size(self) -> float:
        before, last = self.leaps[-2:]
        return last.size + max(0.0, last.size - before.size)


class Leaps:
    """The latest few stairs, or peaks, of each size, so that many small ones do not push out a rare large one."""

    def __init__(self) -> None:
        self._times_matched: dict[Leap, int] = {}  # by later leaps that were about as large, or larger

    def add(self, leap: Leap) -> None:
        for earlier in list(self._times_matched):
            if earlier.size <= leap.size / _ALIKE_SHARE:
                self._times_matched[earlier] += 1
                if self._times_matched[earlier] >= _LEAPS_TO_RECUR:
                    del self._times_matched[earlier]
        self._times_matched[leap] = 0

    def largest(self, *, with_validation: bool = True) -> float:
        return max((leap.size for leap in self._known(with_validation=with_validation)), default=0.0)

    def may_take(self, step: int, *, with_validation: bool) -> float:
        """Return the most that the next leap may take. One that stands out may be a table that doubles again."""
        sizes = (leap.size for leap in self._known(with_validation=with_validation) if _is_recent(leap.step, step))
        second, largest = sorted([0.0, 0.0, *sizes])[-2:]
        return largest + _INCREASE_FACTOR * min(largest / 2, largest - second)

    def recurrences(self, step: int) -> Iterator[Recurrence]:
        """Yield the leaps that come round, and have not stayed away for much longer than they did before."""
        for latest in self._times_matched:
            least = _ALIKE_SHARE * latest.size
            most = latest.size / _ALIKE_SHARE
            alike = [leap for leap in self._times_matched if least <= leap.size <= most]
            if len(alike) < 2 or alike[-1] is not latest:
                continue
            recurrence = Recurrence(alike[-_LEAPS_TO_RECUR:])
            if step - latest.step <= recurrence.longest_wait:
                yield recurrence

    def _known(self, *, with_validation: bool) -> Iterator[Leap]:
        return (leap for leap in self._times_matched if with_validation or not leap.is_in_validation)


class _Record(NamedTuple):
    """A peak that was higher than all before it."""

    step: int
    height: float


class Heights:
    """How far a series has climbed since its warm-up, between steps or in its peaks.

    Args:
        noise: The least gain that makes a new height.

    Attributes:
        top: The highest level between steps.
        risen_at: The last step in which `top` made a new height.
    """

    def __init__(self, noise: float) -> None:
        self.top = -math.inf
        self.risen_at = 0
        self._noise = noise
        self._lowest = math.inf
        self._top_when_warm = -math.inf
        self._top_when_risen = -math.inf
        self._records: list[_Record] = []  # of a row at even gaps: the first, and the latest two

    def add(self, step: int, levels: Sequence[float]) -> None:
        """Take the levels after the steps up to `step`."""
        self.top = max(self.top, *levels)
        if step <= thresholds.FIRST_STEPS:
            self._top_when_warm = self.top
        self._lowest = min(self._lowest, *levels)
        if self.top >= self._top_when_risen + self._noise:
            self._top_when_risen = self.top
            self.risen_at = step

    def add_peak(self, step: int, height: float) -> None:
        """Take a peak. Only records at even gaps count, since inputs of random sizes set a record now and then too."""
        records = self._records
        if step <= thresholds.WARM_UP_STEPS or (records and height <= records[-1].height):
            return
        if len(records) > 1 and step - records[-1].step != records[-1].step - records[-2].step:
            del records[:-1]
        records.append(_Record(step, height))
        del records[1:-2]

    def above_lowest(self, level: float) -> float:
        return max(0.0, level - self._lowest)

    def climbed(self, step: int) -> float:
        """Return how far the level between steps has climbed, or 0 if it has made no new height for a long time."""
        return self.top - self._top_when_warm if _is_recent(self.risen_at, step) else 0.0

    def peaks_climbed(self, step: int) -> float:
        """Return how far the peaks have climbed in a row of records at even gaps, or 0 if there is no such row."""
        records = self._records
        is_row = len(records) >= _LEAPS_TO_RECUR or self._is_even_with_start()
        if is_row and _is_recent(records[-1].step, step):
            return records[-1].height - records[0].height
        return 0.0

    def _is_even_with_start(self) -> bool:
        """Tell whether the run's start and two records lie at even gaps, so that the start stands for a third.

        Otherwise a peak that grows with each epoch, and is fatal the third time, would give no sign.
        """
        if len(self._records) != 2:
            return False
        first, second = self._records
        return first.step > thresholds.FIRST_STEPS and abs(second.step - 2 * first.step) <= 1


def next_gain(levels: Sequence[float], noise: float) -> float:
    """Return what a series is sure to gain in its next step. Bursts and stairs count for nothing."""
    gains = [after - before for before, after in pairwise(levels)]
    usual = max(0.0, statistics.median_low(gains)) if gains else 0.0
    if len(gains) < 2 or min(gains) <= _BURST_SHARE * usual:
        return min(usual, noise)
    is_speeding_up = gains == sorted(gains) and gains[-1] < _SPEEDING_UP_FACTOR * usual
    return gains[-1] if is_speeding_up else usual


def _is_recent(then: int, step: int) -> bool:
    """Tell whether what happened at step `then` may still come again: it may take about as long as it took once."""
    return then > thresholds.WARM_UP_STEPS and step <= LAPSE_FACTOR * then
