"""The detector, which finds a steady rise in a series, at any time scale and in bounded state.

It looks only at *floors*: the minima of windows of samples. These ignore the peaks of steps, validation and saving.
*Level* 0 keeps the latest samples, level 1 the minima of pairs of those, and level n has windows of 2**n samples.
So a slow leak shows on a high level in the same shape as a fast leak on a low level.

Whenever a level gains a window, its latest windows are joined into nine *blocks*, of one, two or three windows each.
The blocks' floors are a rise if they gain the threshold, do so evenly (`is_steady`), and reach new ground, which a
sawtooth does not. The floors of whole epochs and validation runs are kept too, for a staircase under a sawtooth.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from guardtrain.policy import thresholds

RISING_GAPS = 5  # of the eight gaps between nine floors must rise: a majority
RISING_GAP_SHARE = 1 / 32  # of the whole rise; a smaller gap is noise
LARGEST_FALL_SHARE = 1 / 10  # of the whole rise; a deeper fall is a sawtooth
LARGEST_JUMP_SHARE = 0.35  # of the whole rise, so that one or two jumps cannot make it up
SECOND_HALF_SHARE = 0.7  # of the first half's gain; less is a curve that levels off
LAST_THIRD_SHARE = 0.2  # of the whole rise, so that it has not just ended
CLIMB_GAP_SHARE = 1 / 6  # of a climb, which each of its three gaps must have: half of an even part
CLIMB_LAST_GAP_SHARE = 0.6  # of the first gap; less is a climb that levels off
NEW_GROUND_SHARE = 1 / 2  # of a rise must lie above every earlier floor, or it is a sawtooth
SURGE_GAP_RATIOS = (0.7, 1.5)  # two gains in a row this much alike are no warm-up

_WINDOWS_KEPT = 28  # on each level: enough for nine blocks of three
_LEVELS = 24
_STEADY_FLOORS = 9
_CLIMB_FLOORS = 4
_JUMPS_KEPT = 64
_HISTORY_POINTS = 5

_Shape = Callable[[Sequence[float]], bool]


@dataclass(frozen=True)
class Rise:
    """A steady rise, in the units of the series.

    Attributes:
        start: The index of the sample at which it was first seen.
        base: The level there.
        rate: The gain a sample.
        block: The number of samples over which it reliably shows.
    """

    start: int
    base: float
    rate: float
    block: int


def is_steady(floors: Sequence[float]) -> bool:
    """Tell whether nine floors rise throughout: no mere jump or two, no fall, and no levelling off."""
    total = floors[8] - floors[0]
    gaps = [after - before for before, after in pairwise(floors)]
    return (
        sum(gap >= RISING_GAP_SHARE * total for gap in gaps) >= RISING_GAPS
        and -LARGEST_FALL_SHARE * total <= min(gaps)
        and max(gaps) <= LARGEST_JUMP_SHARE * total
        and floors[8] - floors[4] >= SECOND_HALF_SHARE * (floors[4] - floors[0])
        and floors[8] - floors[5] >= LAST_THIRD_SHARE * total
    )


def is_climbing(floors: Sequence[float]) -> bool:
    """Tell whether four floors rise about evenly. That is weaker evidence, for when there is no time for nine."""
    gaps = [after - before for before, after in pairwise(floors)]
    is_even = min(gaps) >= CLIMB_GAP_SHARE * (floors[3] - floors[0])
    return is_even and gaps[2] >= CLIMB_LAST_GAP_SHARE * gaps[0]


class _Floors:
    """The minima of the latest windows of one width, and the highest minimum of all earlier windows."""

    def __init__(self) -> None:
        self.latest: deque[float] = deque(maxlen=_WINDOWS_KEPT)
        self._highest_dropped = -math.inf

    def extend(self, floors: Sequence[float]) -> None:
        dropped = len(self.latest) + len(floors) - _WINDOWS_KEPT
        if dropped > 0:
            highest = self.latest[0] if len(floors) == 1 else max([*self.latest, *floors][:dropped])
            if highest > self._highest_dropped:
                self._highest_dropped = highest
        self.latest.extend(floors)

    def rising(self, count: int, group: int, threshold: float, has_shape: _Shape) -> list[float] | None:
        """Return the floors of the last `count` blocks of `group` windows, if they gain `threshold` in that shape."""
        windows = list(self.latest)
        first = len(windows) - count * group
        if first < 0:
            return None
        floors = [min(windows[at : at + group]) for at in range(first, len(windows), group)]
        total = floors[-1] - floors[0]
        if total < threshold or not has_shape(floors):
            return None
        # Climbing back to where the series has been before is a sawtooth, or noise.
        new_ground = floors[-1] - max([self._highest_dropped, *windows[:first]])
        return floors if new_ground >= NEW_GROUND_SHARE * total else None


class Detector:
    """The floors of one series at every power-of-two width, and across epochs and validation runs.

    Attributes:
        count: The number of samples so far.
        cycle_length: The number of samples between the last two calls of `end_cycle`.
        highest: The highest sample.
    """

    def __init__(self) -> None:
        self.count = 0
        self.cycle_length: int | None = None
        self.highest = -math.inf
        self._highest_at = 0
        self._lowest = math.inf
        self._levels = [_Floors()]
        self._cycles = _Floors()
        self._cycle_floor = math.inf
        self._cycle_starts = deque([0], maxlen=_CLIMB_FLOORS + 1)
        # When and by how much a new high was reached. Only the jumps that no later one has equalled are kept.
        self._jumps: deque[tuple[int, float]] = deque(maxlen=_JUMPS_KEPT)

    def add(self, samples: Sequence[float], threshold: float = math.inf) -> Rise | None:
        """Take the next samples, and return the last rise of at least `threshold` that one of them completes.

        The outcome does not depend on how a series is split, but many samples at once cost far less.
        """
        if not samples:
            return None
        before = self.count
        lowest = min(samples)
        highest = max(samples)
        if lowest < self._cycle_floor:
            self._cycle_floor = lowest
            self._lowest = min(self._lowest, lowest)
        if highest > self.highest:
            for count, sample in enumerate(samples, before + 1):
                if sample > self.highest:
                    self._note_high(sample, count)

        rises: dict[int, Rise] = {}
        may_rise = highest - self._lowest >= threshold
        floors = samples
        for level in range(_LEVELS):
            if level == len(self._levels):
                self._levels.append(_Floors())
            kept = self._levels[level]
            has_odd_window = (before >> level) % 2 == 1
            unpaired = [kept.latest[-1], *floors] if has_odd_window else floors
            if may_rise and highest - min(min(kept.latest, default=lowest), min(floors)) >= threshold:
                # Of the rises that end at the same sample, the narrowest is kept.
                rises = self._look_for_rises(level, floors, before, threshold) | rises
            else:
                kept.extend(floors)
            if len(unpaired) < 2:
                break
            floors = [min(unpaired)] if len(unpaired) == 2 else list(map(min, unpaired[::2], unpaired[1::2]))
        self.count = before + len(samples)
        return rises[max(rises)] if rises else None

    def end_cycle(self, threshold: float) -> Rise | None:
        """Mark the end of an epoch or a validation run, and return a rise from each to the next, if any."""
        if self.count == self._cycle_starts[-1]:
            return None
        self.cycle_length = self.count - self._cycle_starts[-1]
        self._cycles.extend([self._cycle_floor])
        self._cycle_floor = math.inf
        self._cycle_starts.append(self.count)
        return self._rise_over_cycles(threshold)

    def steady_rise(self, threshold: float) -> Rise | None:
        """Return the shortest steady rise of at least `threshold` that reaches up to now."""
        return self._shortest_rise(_STEADY_FLOORS, threshold, is_steady)

    def trend(self, threshold: float) -> Rise | None:
        """Return the shortest climb of at least `threshold` that reaches up to now."""
        return self._shortest_rise(_CLIMB_FLOORS, threshold, is_climbing) or self._rise_over_cycles(threshold)

    def surge(self, threshold: float) -> Rise | None:
        """Return the rise of the last three samples, if their two gains are alike and come to `threshold`."""
        last = list(self._levels[0].latest)[-3:]
        if len(last) < 3 or last[2] < self.highest or last[2] - last[0] < threshold:
            return None
        first = last[1] - last[0]
        second = last[2] - last[1]
        least_ratio, most_ratio = SURGE_GAP_RATIOS
        if least_ratio * first <= second <= most_ratio * first:
            return Rise(start=self.count - 3, base=last[0], rate=(first + second) / 2, block=1)
        return None

    def rate(self, span: int) -> float:
        """Return the gain a sample over the last `span` samples, from the floors of their first and last thirds."""
        narrowest_that_spans = max(0, math.ceil(math.log2(max(1, span) / _WINDOWS_KEPT)))
        level = min(narrowest_that_spans, len(self._levels) - 1)
        windows = list(self._levels[level].latest)[-max(2, span >> level) :]
        if len(windows) < 2:
            return 0.0
        third = max(1, len(windows) // 3)
        gain = min(windows[-third:]) - min(windows[:third])
        return gain / ((len(windows) - third) << level)

    def history(self) -> list[tuple[int, float]]:
        """Return a few floors of the past, oldest first, each after how many samples ago it was."""
        past = []
        for level, floors in enumerate(self._levels):
            if floors.latest:
                width = 1 << level
                past.append((self.count % width + width, floors.latest[-1]))
        stride = max(1, math.ceil(len(past) / _HISTORY_POINTS))
        return past[::stride][::-1]

    @property
    def largest_jump(self) -> float:
        """The most by which a sample after the warm-up has passed the highest before it."""
        return self._jumps[0][1] if self._jumps else 0.0

    def next_high(self, since: int) -> float:
        """Return the highest sample plus the largest jump from sample `since` on, or 0 with no new high since."""
        if self._highest_at < since:
            return 0.0
        return self.highest + next((jump for at, jump in self._jumps if at >= since), 0.0)

    def _note_high(self, value: float, count: int) -> None:
        jump = value - self.highest if count > thresholds.WARM_UP_STEPS else 0.0
        while self._jumps and self._jumps[-1][1] <= jump:
            self._jumps.pop()
        self._jumps.append((count, jump))
        self.highest = value
        self._highest_at = count

    def _look_for_rises(self, level: int, floors: Sequence[float], before: int, threshold: float) -> dict[int, Rise]:
        """Add floors to a level one by one, and return each rise by the count of samples at its end.

        Args:
            before: The count of samples before these floors.
        """
        kept = self._levels[level]
        rises = {}
        for windows, floor in enumerate(floors, (before >> level) + 1):
            kept.extend([floor])
            self.count = windows << level
            is_high = floor - min(kept.latest) >= threshold
            if is_high and (rise := self._rise_at(level, _STEADY_FLOORS, threshold, is_steady)):
                rises[self.count] = rise
        return rises

    def _shortest_rise(self, count: int, threshold: float, has_shape: _Shape) -> Rise | None:
        for level in range(len(self._levels)):
            if rise := self._rise_at(level, count, threshold, has_shape):
                return rise
        return None

    def _rise_at(self, level: int, count: int, threshold: float, has_shape: _Shape) -> Rise | None:
        groups = (2, 3) if level else (1, 2, 3)  # single windows are the pairs of the level below
        for group in groups:
            if floors := self._levels[level].rising(count, group, threshold, has_shape):
                block = group << level
                recent = floors[count // 3 :]  # the first blocks may predate a rise that began late
                rate = (recent[-1] - recent[0]) / ((len(recent) - 1) * block)
                end = self.count >> level << level  # of the level's last whole window
                return Rise(start=end - count * block, base=floors[0], rate=rate, block=block)
        return None

    def _rise_over_cycles(self, threshold: float) -> Rise | None:
        floors = self._cycles.rising(_CLIMB_FLOORS, 1, threshold, is_climbing)
        if floors is None:
            return None
        starts = self._cycle_starts
        rate = (floors[3] - floors[0]) / (starts[3] - starts[0])
        longest_cycle = max(after - before for before, after in pairwise(starts))
        return Rise(start=starts[0], base=floors[0], rate=rate, block=longest_cycle)
