"""Finding a steady rise in a series, at any time scale, in bounded state."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from guardtrain.policy import thresholds

RISING_GAPS = 5  # of the eight gaps between nine minima: a majority
RISING_GAP_SHARE = 1 / 32  # of the whole rise; a smaller gap is noise
LARGEST_FALL_SHARE = 1 / 10  # of the whole rise; a deeper fall is a sawtooth
LARGEST_JUMP_SHARE = 0.35  # of the whole rise, so that one or two jumps cannot make it up
SECOND_HALF_SHARE = 0.7  # of the first half's gain; less is a curve that levels off
LAST_THIRD_SHARE = 0.2  # of the whole rise, so that it has not just ended
CLIMB_GAP_SHARE = 1 / 6  # of a climb, which each of its three gaps must have: half of an even part
CLIMB_LAST_GAP_SHARE = 0.6  # of the first gap; less is a climb that levels off
NEW_GROUND_SHARE = 1 / 2  # of a rise must lie above every earlier floor, or it is a sawtooth
SURGE_GAP_RATIOS = (0.7, 1.5)  # two gains in a row this much alike are no warm-up

_KEPT = 28  # windows a level: enough for nine blocks of three
_LEVELS = 24
_STEADY, _CLIMB = 9, 4  # the floors that `is_steady` and `is_climbing` take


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
    """Whether nine floors rise throughout: no mere jump or two, no fall, and no levelling off."""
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
    """Whether four floors rise about evenly. It is weaker evidence, for when there is no time to wait for nine."""
    gaps = [after - before for before, after in pairwise(floors)]
    is_even = min(gaps) >= CLIMB_GAP_SHARE * (floors[3] - floors[0])
    return is_even and gaps[2] >= CLIMB_LAST_GAP_SHARE * gaps[0]


class _Floors:
    """The minima of the latest windows. A minimum ignores the peaks of steps, validation and saving."""

    def __init__(self) -> None:
        self.latest: deque[float] = deque(maxlen=_KEPT)
        self._highest_dropped = -math.inf

    def extend(self, floors: Sequence[float]) -> None:
        if (dropped := len(self.latest) + len(floors) - _KEPT) > 0:
            highest = self.latest[0] if len(floors) == 1 else max([*self.latest, *floors][:dropped])
            if highest > self._highest_dropped:
                self._highest_dropped = highest
        self.latest.extend(floors)

    def rising(
        self, count: int, group: int, threshold: float, rule: Callable[[Sequence[float]], bool]
    ) -> list[float] | None:
        """The floors of the last `count` blocks of `group` windows, if they rise by `threshold` and obey `rule`."""
        windows = list(self.latest)
        first = len(windows) - count * group
        if first < 0:
            return None
        floors = [min(windows[at : at + group]) for at in range(first, len(windows), group)]
        total = floors[-1] - floors[0]
        if total < threshold or not rule(floors):
            return None
        # Climbing back to where the series has been before is a sawtooth, or noise.
        new_ground = floors[-1] - max([self._highest_dropped, *windows[:first]])
        return floors if new_ground >= NEW_GROUND_SHARE * total else None


class Detector:
    """Keeps window minima of a series at every power-of-two width, and across epochs and validation runs."""

    def __init__(self) -> None:
        self.count = 0
        self.cycle_length: int | None = None
        self._levels = [_Floors()]
        self._lowest = math.inf
        self._cycles = _Floors()
        self._cycle_floor = math.inf
        self._cycle_starts = deque([0], maxlen=5)
        self.highest = -math.inf
        self._highest_at = 0
        self._jumps: deque[tuple[int, float]] = deque(maxlen=64)

    def add(self, samples: Sequence[float], threshold: float = math.inf) -> Rise | None:
        """Take the next samples, and return the last rise of at least `threshold` that one of them completes.

        The outcome does not depend on how a series is split, but many samples at once cost far less.
        """
        if not samples:
            return None
        before = self.count
        rises: dict[int, Rise] = {}
        if (lowest := min(samples)) < self._cycle_floor:
            self._cycle_floor, self._lowest = lowest, min(self._lowest, lowest)
        if (highest := max(samples)) > self.highest:
            for count, sample in enumerate(samples, before + 1):
                if sample > self.highest:
                    self._note_high(sample, count)
        floors, may_rise = samples, highest - self._lowest >= threshold
        for level in range(_LEVELS):
            if level == len(self._levels):
                self._levels.append(_Floors())
            kept = self._levels[level]
            unpaired = [kept.latest[-1], *floors] if before >> level & 1 else floors
            if may_rise and highest - min(min(kept.latest, default=lowest), min(floors)) >= threshold:
                rises = self._look_for_rises(level, floors, before, threshold) | rises  # the narrowest come first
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
        """The shortest steady rise of at least `threshold` that reaches up to now."""
        rises = (self._rise_at(level, _STEADY, threshold, is_steady) for level in range(len(self._levels)))
        return next(filter(None, rises), None)

    def trend(self, threshold: float) -> Rise | None:
        """The shortest climb of at least `threshold` that reaches up to now."""
        climbs = (self._rise_at(level, _CLIMB, threshold, is_climbing) for level in range(len(self._levels)))
        return next(filter(None, climbs), None) or self._rise_over_cycles(threshold)

    def surge(self, threshold: float) -> Rise | None:
        """Two even gains in a row that come to `threshold`: all that can be known of a leak after three samples."""
        last = list(self._levels[0].latest)[-3:]
        if len(last) < 3 or last[2] < self.highest or last[2] - last[0] < threshold:
            return None
        first, second = last[1] - last[0], last[2] - last[1]
        least, most = (ratio * first for ratio in SURGE_GAP_RATIOS)
        return Rise(self.count - 3, last[0], (first + second) / 2, 1) if least <= second <= most else None

    def rate(self, span: int) -> float:
        """The gain a sample over the last `span` samples, from the floors of their first and last thirds."""
        level = min(max(0, math.ceil(math.log2(max(1, span) / _KEPT))), len(self._levels) - 1)
        windows = list(self._levels[level].latest)[-max(2, span >> level) :]
        if len(windows) < 2:
            return 0.0
        third = max(1, len(windows) // 3)
        return (min(windows[-third:]) - min(windows[:third])) / ((len(windows) - third) << level)

    def history(self) -> list[tuple[int, float]]:
        """A few floors of the past, oldest first, each with how many samples ago it was."""
        past = [
            (self.count % (1 << at) + (1 << at), level.latest[-1])
            for at, level in enumerate(self._levels)
            if level.latest
        ]
        return past[:: math.ceil(len(past) / 5) or 1][::-1]

    @property
    def largest_jump(self) -> float:
        return self._jumps[0][1] if self._jumps else 0.0

    def next_high(self, since: int) -> float:
        """The highest sample, plus the largest leap to a new high from sample `since` on; 0 if there was none."""
        if self._highest_at < since:
            return 0.0
        return self.highest + next((jump for at, jump in self._jumps if at >= since), 0.0)

    def _look_for_rises(self, level: int, floors: Sequence[float], before: int, threshold: float) -> dict[int, Rise]:
        """Adds them one by one. Gives each rise by the count of samples at its end, which was `before` until now."""
        kept, rises = self._levels[level], {}
        for windows, floor in enumerate(floors, (before >> level) + 1):
            kept.extend([floor])
            self.count = windows << level
            is_high = floor - min(kept.latest) >= threshold
            if is_high and (rise := self._rise_at(level, _STEADY, threshold, is_steady)):
                rises[self.count] = rise
        return rises

    def _note_high(self, value: float, count: int) -> None:
        jump = value - self.highest if count > thresholds.WARM_UP_STEPS else 0.0
        while self._jumps and self._jumps[-1][1] <= jump:
            self._jumps.pop()
        self._jumps.append((count, jump))
        self.highest, self._highest_at = value, count

    def _rise_at(
        self, level: int, count: int, threshold: float, rule: Callable[[Sequence[float]], bool]
    ) -> Rise | None:
        for group in (2, 3) if level else (1, 2, 3):
            if floors := self._levels[level].rising(count, group, threshold, rule):
                block = group << level
                recent = floors[count // 3 :]  # the first blocks may predate a rise that began late
                rate = (recent[-1] - recent[0]) / ((len(recent) - 1) * block)
                return Rise((self.count >> level << level) - count * block, floors[0], rate, block)
        return None

    def _rise_over_cycles(self, threshold: float) -> Rise | None:
        floors = self._cycles.rising(_CLIMB, 1, threshold, is_climbing)
        if floors is None:
            return None
        starts = self._cycle_starts
        block = max(after - before for before, after in pairwise(starts))
        return Rise(starts[0], floors[0], (floors[3] - floors[0]) / (starts[3] - starts[0]), block)
