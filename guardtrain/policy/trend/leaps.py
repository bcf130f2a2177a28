"""What a trend does not show: the stairs and peaks of a series, and whether it still reaches new heights."""

import math
import statistics
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from guardtrain.policy import thresholds

ALIKE_LEAP_SHARE = 0.6  # a table that doubles is not like its last size, and batches of random lengths are
LEAP_INCREASE_FACTOR = 2.2  # times the last increase: a table that doubles needs 2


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
    def is_regular(self) -> bool:
        return len(set(self.gaps)) == 1

    @property
    def next_step(self) -> int:
        return self.leaps[-1].step + self.gaps[-1]

    @property
    def least_size(self) -> float:
        return min(each.size for each in self.leaps)

    @property
    def next_size(self) -> float:
        before, last = self.leaps[-2:]
        return last.size + max(0.0, last.size - before.size)


class Leaps:
    """The latest few stairs, or peaks, of each size, so that many small ones do not push out a rare large one."""

    def __init__(self) -> None:
        self._outdone: dict[Leap, int] = {}  # by how many later ones

    def add(self, leap: Leap) -> None:
        largest_outdone = leap.size / ALIKE_LEAP_SHARE
        counts = ((each, count + (each.size <= largest_outdone)) for each, count in self._outdone.items())
        self._outdone = {each: count for each, count in counts if count < thresholds.LEAPS_TO_RECUR} | {leap: 0}

    def largest(self, *, with_validation: bool = True) -> float:
        return max((each.size for each in self._known(with_validation)), default=0.0)

    def may_take(self, step: int, *, with_validation: bool) -> float:
        """The largest recent one, and more by as much as that stands out: it may be a table that doubles."""
        sizes = (each.size for each in self._known(with_validation) if _is_recent(each.step, step))
        second, largest = sorted([0.0, 0.0, *sizes])[-2:]
        return largest + LEAP_INCREASE_FACTOR * min(largest / 2, largest - second)

    def recurrences(self, step: int) -> Iterator[Recurrence]:
        """Those that have not stayed away for much longer than they did before."""
        for latest in self._outdone:
            share = ALIKE_LEAP_SHARE
            alike = [each for each in self._outdone if share * latest.size <= each.size <= latest.size / share]
            recurrence = Recurrence(alike[-thresholds.LEAPS_TO_RECUR :])
            is_series = len(alike) > 1 and alike[-1] is latest
            if is_series and step - latest.step <= thresholds.LAPSE_FACTOR * max(recurrence.gaps):
                yield recurrence

    def _known(self, with_validation: bool) -> Iterator[Leap]:
        return (each for each in self._outdone if with_validation or not each.is_in_validation)


class Heights:
    """How far a series has climbed since its warm-up, between steps or in its peaks.

    Args:
        noise: A smaller gain is no new height.

    Attributes:
        top: The highest level between steps.
        risen_at: The last step in which that rose.
    """

    def __init__(self, noise: float) -> None:
        self.top = -math.inf
        self._noise, self._lowest, self._warm_top = noise, math.inf, -math.inf
        self._noted, self.risen_at = -math.inf, 0
        self._peaks: list[tuple[int, float]] = []  # of a run at even gaps: the first, and the latest two

    def add(self, step: int, levels: Sequence[float]) -> None:
        """Take the levels after the steps up to `step`."""
        self.top = max(self.top, *levels)
        if step <= thresholds.FIRST_STEPS:
            self._warm_top = self.top
        self._lowest = min(self._lowest, *levels)
        if self.top >= self._noted + self._noise:
            self._noted, self.risen_at = self.top, step

    def add_peak(self, step: int, height: float) -> None:
        """Inputs of random sizes set a record now and then too, but not at even gaps."""
        peaks = self._peaks
        if step <= thresholds.WARM_UP_STEPS or (peaks and height <= peaks[-1][1]):
            return
        if len(peaks) > 1 and step - peaks[-1][0] != peaks[-1][0] - peaks[-2][0]:
            del peaks[:-1]
        peaks.append((step, height))
        del peaks[1:-2]

    def above_lowest(self, level: float) -> float:
        return max(0.0, level - self._lowest)

    def climbed(self, step: int) -> float:
        """Between steps; 0 if it has reached no new height for a long time."""
        return self.top - self._warm_top if _is_recent(self.risen_at, step) else 0.0

    def peaks_climbed(self, step: int) -> float:
        peaks = self._peaks
        # The run's start stands for a third, if the first of two came after as many steps as lie between them.
        is_pair = len(peaks) == 2 and peaks[0][0] > thresholds.FIRST_STEPS and abs(peaks[1][0] - 2 * peaks[0][0]) <= 1
        is_run = (is_pair or len(peaks) >= thresholds.LEAPS_TO_RECUR) and _is_recent(peaks[-1][0], step)
        return peaks[-1][1] - peaks[0][1] if is_run else 0.0


def next_gain(levels: Sequence[float], noise: float) -> float:
    """What a series is sure to gain in its next step, from its latest levels. Bursts and stairs count for nothing."""
    gains = [after - before for before, after in pairwise(levels)]
    usual = max(0.0, statistics.median_low(gains)) if gains else 0.0
    if len(gains) < 2 or min(gains) <= thresholds.UNEVEN_GAIN_SHARE * usual:
        return min(usual, noise)
    is_speeding_up = gains == sorted(gains) and thresholds.UNEVEN_GAIN_SHARE * gains[-1] < usual
    return gains[-1] if is_speeding_up else usual


def _is_recent(then: int, step: int) -> bool:
    """What took this long to come once may take about as long to come again."""
    return then > thresholds.WARM_UP_STEPS and step <= thresholds.LAPSE_FACTOR * then
