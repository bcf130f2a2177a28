"""The latest reading of one resource."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from guardtrain.common.sizes import Size
from guardtrain.policy.checkpoint.limits import CalmBand
from guardtrain.policy.observations import Moment, Reading
from guardtrain.policy.trend.forecast import Swing
from guardtrain.sensing.node import Peer
from guardtrain.sensing.resources.spec import Level, ResourceSpec
from guardtrain.sensing.samples import Samples


class ResourceReader:
    """The `Observer` sets `level` and `detected` after every batch.

    Attributes:
        sensor: None if it could not be opened.
        resting: The level after the last step.
        last_seen: The level at the last step or observation.
        gathered: What the validation run that is under way has gained since `after_first_batch`.
        has_validated: Whether a validation run has come since the last step.
    """

    def __init__(self, spec: ResourceSpec, sensor: Any, device: str = "cpu") -> None:
        self.spec, self.name, self.sensor, self.device = spec, spec.name, sensor, device
        self.read, self.peak = spec.read, spec.peak
        self.level = self.resting = self.last_seen = self._earlier_peak = 0.0
        self.detected = self.explicit = self._max_growth = math.inf
        self.gathered, self.after_first_batch = 0.0, math.nan
        self.samples = Samples()
        self.swing, self.has_validated = Swing(), False
        self._needs_limits = spec.option is not None

    @property
    def limit(self) -> float:
        return min(self.explicit, self.detected)

    @property
    def sharers(self) -> Sequence[Peer]:
        """The other ranks that draw on its limit."""
        is_shared = self.sensor is not None and self.spec.is_heap and self.detected < self.explicit
        return self.sensor.sharers if is_shared and not self.spec.is_own_limit(self.sensor) else ()

    @property
    def stands_still(self) -> bool:
        """Whether it has not risen by more than its noise since the last observation, nor fallen by much."""
        rules, levels = self.spec.rules, self.samples.levels
        return len(levels) > 1 and -rules.least_growth < self.level - levels[0] < rules.unit

    def add_sample(self, steps_run: int) -> None:
        self.resting = self.last_seen = self.level
        self.samples.add(steps_run, self.level)

    def end_step(self, band: CalmBand) -> bool:
        """Returns whether the step was calm. A new peak that is hardly above the level is no swing."""
        has_swung = self.has_validated or self.swing.highest > self.level + self.spec.rules.unit
        self.has_validated = False
        if not has_swung:
            self.swing.highest = 0.0
        return not has_swung and self.level <= band.level and self.detected >= band.limit

    def set_limits(self, explicit: Size | None, max_growth: Size) -> None:
        """A share is of the first limit that is detected."""
        if self._needs_limits:
            self.explicit = explicit.of(self.detected) if explicit else math.inf
            self._max_growth, self._needs_limits = max_growth.of(self.limit), math.isinf(self.detected)

    def reading(self) -> Reading:
        capacity, scope = self.spec.scope(self.sensor) if self.sensor else (math.inf, "")
        is_own_limit = self.sensor is not None and self.spec.is_own_limit(self.sensor)
        limits = (self.detected, self.explicit, capacity, scope, self._max_growth)
        own = self.spec.own(self.sensor) if self.spec.own and self.sensor else None
        return Reading(
            self.level,
            *limits,
            self.swing.size,
            1 + len(self.sharers),
            self.device,
            own,
            self.swing.highest,
            is_own_limit,
            self.gathered,
            is_enforced=self.sensor is None or self.spec.is_enforced(self.sensor),
            other_limit=self.spec.other_limit(self.sensor) if self.sensor else None,
        )

    def observe(self, moment: Moment) -> Reading:
        """A step's reading has the peak since the step before. A validation batch's has that since the last look."""
        reading, self.last_seen = self.reading(), self.level
        if moment == "validation_batch":
            self.swing.highest, self._earlier_peak = 0.0, max(self._earlier_peak, reading.peak)
        elif moment == "step":
            reading = replace(reading, peak=self._earlier_peak) if self._earlier_peak > reading.peak else reading
            self.swing.highest = self._earlier_peak = 0.0
        return reading

    def each_step(self) -> float:
        return self.spec.each_step(self.sensor) if self.sensor else 0.0

    def exact(self) -> Level:
        """A reading with nothing left to a time budget. Slow."""
        if self.sensor is None:
            return Level(0, 0)
        self.sensor.read(exact=True)
        if self.spec.exact is not None:
            return self.spec.exact(self.sensor)
        level = self.spec.read(self.sensor)[0]
        return Level(level, level)

    def allocated(self) -> float:
        return self.spec.allocated(self.sensor) if self.spec.allocated and self.sensor else self.exact().allocated

    def requested(self) -> float:
        if self.spec.requested is None:
            return self.allocated()
        self.sensor.read()
        return self.spec.requested(self.sensor)
