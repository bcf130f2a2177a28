"""The past of one resource."""

import math
from collections import deque
from collections.abc import Sequence

from guardtrain.policy import thresholds
from guardtrain.policy.observations import Reading
from guardtrain.policy.settings import ResourceRules
from guardtrain.policy.trend.detector import Detector, Rise
from guardtrain.policy.trend.forecast import Forecast
from guardtrain.policy.trend.leaps import Heights, Leap, Leaps, next_gain

EARLY_LOOK_SHARE = 1 / 4  # of max_growth: seeing a rise takes up to 1.7 times that, and its diagnosis as much again
SLOPE_STEPS = 9  # levels that rise in a row; a shorter rise may be a burst
STAIR_MARGIN = 1.4  # stairs differ more than a step's peaks do
SIGN_FACTOR = 4  # times the least growth: a flat run's heap settles by less


def growth_threshold(rules: ResourceRules, reading: Reading) -> float:
    """How large a steady rise must be to count. With little room there is no waiting for the usual size."""
    for_the_room = max(rules.least_growth, thresholds.GROWTH_SHARE_OF_ROOM * reading.room)
    return min(rules.growth, reading.max_growth, for_the_room)


class ResourceHistory:
    """A resource's latest reading, its curve, and the latest rise in it that no growth has taken up."""

    def __init__(self, name: str, rules: ResourceRules, reading: Reading) -> None:
        self.name, self.rules, self.reading = name, rules, reading
        self.detector = Detector()
        self.stairs, self.peaks, self.heights = Leaps(), Leaps(), Heights(rules.least_growth)
        self._latest: deque[float] = deque(maxlen=SLOPE_STEPS)
        self.may_be_given_back = True  # unless the last epoch's end did not lower it
        self.grown_at_end = {True: 0.0, False: 0.0}  # the most at an epoch's end, and at a validation run's
        self.resting = reading.level  # after the last step
        self._before = self._top_before = reading.level  # after the step before that, and the highest until then
        self.steps_run, self._epoch_ended_at = 0, -1
        self._after_validation: tuple[int, Reading] | None = None  # with the steps that had run
        self._rise: Rise | None = None

    @property
    def count(self) -> int:
        """The samples on the curve."""
        return self.detector.count

    @property
    def threshold(self) -> float:
        return growth_threshold(self.rules, self.reading)

    @property
    def sign_of_growth(self) -> float:
        """The least rise, of any shape, that makes a run no flat one."""
        return max(self.threshold, min(self.rules.growth, SIGN_FACTOR * self.rules.least_growth))

    @property
    def next_gain(self) -> float:
        return next_gain(self._latest, self.rules.least_growth)

    def is_party_to(self, rise: float) -> bool:
        """Whether this job has a share in it, where other jobs' use shows in the level too."""
        return self.reading.own is None or self.reading.own >= thresholds.OWN_GROWTH_SHARE * rise

    def update(self, reading: Reading, samples: Sequence[float] = ()) -> None:
        self.reading = reading
        if samples:
            self._rise = self.detector.add(samples, self.threshold) or self._rise
            if self.steps_run == self._epoch_ended_at:
                self.may_be_given_back = samples[0] < self.resting - self.rules.least_growth
            self._latest.extend(samples)
            self.steps_run += len(samples)
            self._before, self.resting = samples[-2] if len(samples) > 1 else self.resting, samples[-1]
            self._top_before = max(self.heights.top, self._before, *samples[:-1])
            self.heights.add(self.steps_run, samples)

    def end_step(self) -> None:
        """Note the latest step's leaps. The steps that had no observation had none."""
        step, least = self.steps_run, self.rules.least_growth
        validated = (
            self._after_validation[1] if self._after_validation and self._after_validation[0] == step - 1 else None
        )
        if (peak := self.reading.peak - max(self._before, self.resting)) >= least:
            self.peaks.add(Leap(step, peak, validated is not None and validated.peak > self.reading.peak - peak / 2))
            self.heights.add_peak(step, self.reading.peak)
        if (stair := self.resting - self._top_before) >= least and step > thresholds.WARM_UP_STEPS:
            self.stairs.add(Leap(step, stair, validated is not None and validated.level > self.resting - stair / 2))

    def may_leap(self, *, with_validation: bool) -> float:
        """The most that the next step might add. An old peak may come again, but an old stair was a one-off."""
        peak, stair = (
            each.may_take(self.steps_run, with_validation=with_validation) for each in (self.peaks, self.stairs)
        )
        return max(peak, self.peaks.largest(with_validation=with_validation)) + STAIR_MARGIN * stair

    def end_cycle(self, *, is_epoch: bool) -> None:
        """An epoch or a validation run has ended."""
        self.grown_at_end[is_epoch] = max(self.grown_at_end[is_epoch], self.heights.above_lowest(self.resting))
        if is_epoch:
            self._epoch_ended_at = self.steps_run
        else:
            self._after_validation = (self.steps_run, self.reading)
        self._rise = self.detector.end_cycle(self.threshold) or self._rise

    def take_rise(self) -> Rise | None:
        """The latest rise, unless it is other jobs': diagnosing that would only hold up this job's own."""
        rise, self._rise = self._rise, None
        return rise if rise is not None and self.is_party_to(self.reading.level - rise.base) else None

    def early_rise(self) -> Rise | None:
        """One that is too small to count. A diagnosis that waited until it did would end well past `max_growth`."""
        threshold = EARLY_LOOK_SHARE * self.reading.max_growth
        return self.detector.steady_rise(threshold) if threshold < self.threshold else None

    def forget(self) -> None:
        """Start a new curve, since a remedy has made the old one no guide."""
        self.detector, self._rise = Detector(), None

    def forecast(self, rate: float, *, since: int, save: float = 0.0, remaining_bound: float = math.inf) -> Forecast:
        reading = self.reading
        high = max(reading.level, self.detector.next_high(since))
        return Forecast(reading.level, high, rate, reading.limit, reading.swing, save, remaining_bound)
