"""The past of one resource."""

import math
from collections.abc import Sequence

from guardtrain import thresholds
from guardtrain.growth.detector import Detector, Rise
from guardtrain.growth.forecast import Forecast
from guardtrain.policy.observations import Reading
from guardtrain.policy.settings import ResourceRules


def growth_threshold(rules: ResourceRules, reading: Reading) -> float:
    """How large a steady rise must be to count. With little room there is no waiting for the usual size."""
    for_the_room = max(rules.least_growth, thresholds.GROWTH_SHARE_OF_ROOM * reading.room)
    return min(rules.growth, reading.max_growth, for_the_room)


class ResourceHistory:
    """A resource's latest reading, its curve, and the latest rise in it that no growth has taken up."""

    def __init__(self, name: str, rules: ResourceRules, reading: Reading) -> None:
        self.name, self.rules, self.reading = name, rules, reading
        self.detector = Detector()
        self.resting = reading.level  # after the last step
        self.steps_run = 0
        self._rise: Rise | None = None

    @property
    def count(self) -> int:
        """The samples on the curve."""
        return self.detector.count

    @property
    def threshold(self) -> float:
        return growth_threshold(self.rules, self.reading)

    def update(self, reading: Reading, samples: Sequence[float] = ()) -> None:
        self.reading = reading
        add, threshold = self.detector.add, self.threshold
        for sample in samples:
            self._rise = add(sample, threshold) or self._rise
        if samples:
            self.resting, self.steps_run = samples[-1], self.steps_run + len(samples)

    def end_cycle(self) -> None:
        """An epoch or a validation run has ended."""
        self._rise = self.detector.end_cycle(self.threshold) or self._rise

    def take_rise(self) -> Rise | None:
        """The latest rise, unless it is other jobs': diagnosing that would only hold up this job's own."""
        rise, self._rise, reading = self._rise, None, self.reading
        if rise is None or reading.own is None:
            return rise
        return rise if reading.own >= thresholds.OWN_GROWTH_SHARE * (reading.level - rise.base) else None

    def forget(self) -> None:
        """Start a new curve, since a remedy has made the old one no guide."""
        self.detector, self._rise = Detector(), None

    def forecast(self, rate: float, *, since: int, save: float = 0.0, remaining_bound: float = math.inf) -> Forecast:
        reading = self.reading
        high = max(reading.level, self.detector.next_high(since))
        return Forecast(reading.level, high, rate, reading.limit, reading.swing, save, remaining_bound)
