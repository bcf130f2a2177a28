"""The past of one resource: its curve, its leaps, and the ends of its epochs and validation runs."""

import math
from collections import deque
from collections.abc import Sequence
from enum import Enum

from guardtrain.policy import thresholds
from guardtrain.policy.observations import Reading, Schedule
from guardtrain.policy.settings import ResourceRules
from guardtrain.policy.trend.detector import Detector, Rise
from guardtrain.policy.trend.forecast import Forecast
from guardtrain.policy.trend.leaps import Heights, Leap, Leaps, next_gain

_GROWTH_SHARE_OF_ROOM = 1 / 4  # leaves three quarters of the room in which to diagnose and act
_EARLY_LOOK_SHARE = 1 / 4  # of max_growth: seeing a rise takes up to 1.7 times that, and its diagnosis as much again
_SLOPE_STEPS = 9  # the levels that must rise in a row to be a slope, since a shorter rise may be a burst
_EPOCHS_KEPT = 3  # two epochs' gain is steadier than one's, and still follows a change
_OWN_SHARE_OF_RISE = 1 / 8  # a job that holds less of a machine-wide rise is no party to it


class CycleEnd(Enum):
    """A moment that comes round, at which a job may copy, join or give back what it has gathered."""

    VALIDATION = "a validation run"
    EPOCH = "an epoch's end"


def growth_threshold(rules: ResourceRules, reading: Reading) -> float:
    """Return how large a steady rise must be to count. With little room, there is no waiting for the usual size."""
    for_the_room = max(rules.least_growth, _GROWTH_SHARE_OF_ROOM * reading.room)
    return min(rules.growth, reading.max_growth, for_the_room)


class ResourceHistory:
    """A resource's latest reading, its curve, and the latest rise in it that no growth has taken up.

    Attributes:
        steps_run: The steps of the whole run. `count` starts again with each new curve.
        resting: The level after the last step.
        may_be_given_back: Whether an epoch's end may lower the level. It is false if the last one did not.
        grown_at_end: The most that the resource had grown at each kind of cycle's end.
        epoch_tops: The count of steps and the highest level so far, at each of the last few epochs' ends.
        ceiling: The level up to which spills are expected to keep the job going, or 0 before the first.
    """

    def __init__(self, name: str, rules: ResourceRules, reading: Reading) -> None:
        self.name = name
        self.rules = rules
        self.reading = reading
        self.detector = Detector()
        self.stairs = Leaps()
        self.peaks = Leaps()
        self.heights = Heights(rules.least_growth)
        self.steps_run = 0
        self.resting = reading.level
        self.may_be_given_back = True
        self.grown_at_end = dict.fromkeys(CycleEnd, 0.0)
        self.epoch_tops: deque[tuple[int, float]] = deque(maxlen=_EPOCHS_KEPT)
        self.ceiling = 0.0
        self._has_spilled = False
        self._lowest_in_memory = reading.resident  # since the last spill
        self._lowest_at = 0
        self._latest: deque[float] = deque(maxlen=_SLOPE_STEPS)
        self._before = reading.level  # after the step before the last
        self._top_before = reading.level  # the highest level until then
        self._epoch_ended_at = -1
        self._validated_at = -1
        self._after_validation: Reading | None = None
        self._rise: Rise | None = None

    @property
    def count(self) -> int:
        """The number of samples on the curve."""
        return self.detector.count

    @property
    def threshold(self) -> float:
        """The size from which a steady rise counts as growth."""
        return growth_threshold(self.rules, self.reading)

    @property
    def next_gain(self) -> float:
        """The gain that the next step is sure to have."""
        return next_gain(self._latest, self.rules.least_growth)

    @property
    def rate_beside_spills(self) -> float:
        """The gain a step of what is in memory, if anything has been spilled.

        The curve need not show it. An epoch's outputs only climb to where they were before, and a ring buffer is flat
        while its entries on disk make way for new ones.
        """
        if not self._has_spilled:
            return 0.0
        return max(self.next_gain, self.grown_in_memory / max(1, self.steps_run - self._lowest_at))

    @property
    def grown_in_memory(self) -> float:
        """How far what is in memory has risen since the last spill."""
        return self.reading.resident - self._lowest_in_memory

    def steps_to_last(self, schedule: Schedule) -> float:
        """Return the steps that the room has to last: until the run ends, or an epoch's end may give it back."""
        to_go = math.inf if schedule.steps_to_go is None else schedule.steps_to_go
        if schedule.steps_to_next_epoch is None or not self.may_be_given_back:
            return to_go
        return min(to_go, schedule.steps_to_next_epoch)

    def is_party_to(self, rise: float) -> bool:
        """Tell whether this job has a share in a rise, where other jobs' use shows in the level too."""
        return self.reading.own is None or self.reading.own >= _OWN_SHARE_OF_RISE * rise

    def update(self, reading: Reading, samples: Sequence[float] = ()) -> None:
        """Take a new reading, and the level after each step since the last reading."""
        self._has_spilled |= reading.spilled > 0
        if reading.resident < self._lowest_in_memory + self.rules.unit:
            self._lowest_in_memory = min(self._lowest_in_memory, reading.resident)
            self._lowest_at = self.steps_run + len(samples)
        self.reading = reading
        if not samples:
            return
        self._rise = self.detector.add(samples, self.threshold) or self._rise
        if self.steps_run == self._epoch_ended_at:
            self.may_be_given_back = samples[0] < self.resting - self.rules.least_growth
        self._latest.extend(samples)
        self.steps_run += len(samples)
        self._before = samples[-2] if len(samples) > 1 else self.resting
        self.resting = samples[-1]
        self._top_before = max(self.heights.top, self._before, *samples[:-1])
        self.heights.add(self.steps_run, samples)

    def end_step(self) -> None:
        """Note the latest step's leaps. The steps that had no observation had no leaps."""
        step = self.steps_run
        # A leap belongs to the validation run before this step if that run had made half of it.
        validated = self._after_validation if self._validated_at == step - 1 else None
        peak = self.reading.peak - max(self._before, self.resting)
        if peak >= self.rules.least_growth:
            is_in_validation = validated is not None and validated.peak > self.reading.peak - peak / 2
            self.peaks.add(Leap(step, peak, is_in_validation))
            self.heights.add_peak(step, self.reading.peak)
        stair = self.resting - self._top_before
        if stair >= self.rules.least_growth and step > thresholds.WARM_UP_STEPS:
            is_in_validation = validated is not None and validated.level > self.resting - stair / 2
            self.stairs.add(Leap(step, stair, is_in_validation))

    def end_cycle(self, kind: CycleEnd) -> None:
        """Note that an epoch or a validation run has ended."""
        self.grown_at_end[kind] = max(self.grown_at_end[kind], self.heights.above_lowest(self.resting))
        if kind is CycleEnd.EPOCH:
            self._epoch_ended_at = self.steps_run
            self.epoch_tops.append((self.steps_run, self.heights.top))
        else:
            self._validated_at = self.steps_run
            self._after_validation = self.reading
        self._rise = self.detector.end_cycle(self.threshold) or self._rise

    def note_spill(self, *, has_moved: bool) -> None:
        """Note that the latest reading is after a spill."""
        self._has_spilled |= has_moved
        self._lowest_in_memory = self.reading.resident
        self._lowest_at = self.steps_run

    def note_spill_after_step(self, *, ceiling: float) -> None:
        """Note how far spills are expected to keep the job going. What this one took itself is no stair."""
        self.ceiling = ceiling
        self.resting = max(self.resting, self.reading.level)

    def take_rise(self) -> Rise | None:
        """Return the latest rise, once. Other jobs' rises are dropped: their diagnosis would hold up this job's."""
        rise = self._rise
        self._rise = None
        if rise is None or not self.is_party_to(self.reading.level - rise.base):
            return None
        return rise

    def early_rise(self) -> Rise | None:
        """Return a rise that is too small to count. A diagnosis that waited would end well past `max_growth`."""
        threshold = _EARLY_LOOK_SHARE * self.reading.max_growth
        return self.detector.steady_rise(threshold) if threshold < self.threshold else None

    def forget(self) -> None:
        """Start a new curve, since a remedy has made the old one no guide."""
        self.detector = Detector()
        self._rise = None

    def forecast(self, rate: float, *, since: int, save: float = 0.0, remaining_bound: float = math.inf) -> Forecast:
        """Return where the resource is heading at `rate`, allowing for the leaps from sample `since` on."""
        reading = self.reading
        return Forecast(
            level=reading.level,
            high=max(reading.level, self.detector.next_high(since)),
            rate=rate,
            limit=reading.level + reading.usable_room,
            swing=reading.swing,
            save=save,
            remaining_bound=remaining_bound,
        )
