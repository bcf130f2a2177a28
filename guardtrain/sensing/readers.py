"""The latest reading of one resource, and its levels since the controller last looked."""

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


class Samples:
    """Keeps a level for each step, until they are taken. A step that is left out has the level of the step before."""

    def __init__(self) -> None:
        self.levels: list[float] = []
        self._steps = math.inf
        self._latest = 0.0

    def add(self, steps_run: int, level: float) -> None:
        """Add a step's level. A second level for the same step is passed over."""
        if steps_run == self._steps:
            return
        if steps_run > self._steps + 1:
            self._repeat_until(steps_run - 1)
        self.levels.append(level)
        self._steps = steps_run
        self._latest = level

    def take(self, steps_run: int) -> tuple[float, ...]:
        """Return the levels up to this step, and forget them."""
        if steps_run > self._steps:
            self._repeat_until(steps_run)
        levels = tuple(self.levels)
        self.levels = []
        return levels

    def _repeat_until(self, steps_run: int) -> None:
        self.levels += [self._latest] * int(steps_run - self._steps)
        self._steps = steps_run


class ResourceReader:
    """Turns a sensor's figures into the `Reading` of one resource.

    Only the `Observer` writes to its fields, which saves a call for each resource after every batch.

    Attributes:
        sensor: None if it could not be opened.
        detected: The limit that the sensor has found. `explicit` is the user's limit.
        spilled: The part of `level` that is on disk.
        resting: The level after the last step.
        has_validated: Whether a validation run has come since the last step.
    """

    def __init__(self, spec: ResourceSpec, sensor: Any, device: str = "cpu") -> None:
        self.spec = spec
        self.name = spec.name
        self.sensor = sensor
        self.device = device
        self.level = 0.0
        self.spilled = 0.0
        self.resting = 0.0
        self.detected = math.inf
        self.explicit = math.inf
        self.samples = Samples()
        self.swing = Swing()
        self.has_validated = False
        self.has_spilled_in_validation = False
        self._max_growth = math.inf
        self._needs_limits = spec.option is not None
        self._last_seen = 0.0  # the level at the last step or look
        self._earlier_peak = 0.0  # of the looks in a validation run
        self._after_first_batch = math.nan  # the level after the first batch of the validation run that is under way
        self._gathered = 0.0  # what that run has gained since

    @property
    def limit(self) -> float:
        """The tighter of the user's limit and the detected one."""
        return min(self.explicit, self.detected)

    @property
    def room(self) -> float:
        return self.limit + self.spilled - self.level

    @property
    def sharers(self) -> Sequence[Peer]:
        """The other ranks that draw on the same limit."""
        is_detected = self.sensor is not None and self.spec.is_heap and self.detected < self.explicit
        if not is_detected or self.spec.is_own_limit(self.sensor):
            return ()
        return self.sensor.sharers  # type: ignore[no-any-return]

    @property
    def stands_still(self) -> bool:
        """Tell whether the level has neither risen beyond its noise since the last look, nor fallen by much."""
        rules = self.spec.rules
        levels = self.samples.levels
        return len(levels) > 1 and -rules.least_growth < self.level - levels[0] < rules.unit

    def begin(self) -> None:
        """Take the present level for the one before the first step."""
        self.resting = self.level
        self._last_seen = self.level

    def add_sample(self, steps_run: int) -> None:
        """Take the present level for that of a step which has ended."""
        self.resting = self.level
        self._last_seen = self.level
        self.samples.add(steps_run, self.level)

    def end_step(self, band: CalmBand) -> bool:
        """Return whether the step stayed in its band, with no swing. A new peak just above the level is no swing."""
        has_swung = self.has_validated or self.swing.highest > self.level + self.spec.rules.unit
        self.has_validated = False
        if has_swung:
            return False
        self.swing.highest = 0.0
        return self.level <= band.level and self.limit + self.spilled >= band.limit

    def end_validation_batch(self) -> float:
        """Note what the validation run has gathered, and return the gain since the last look."""
        if math.isnan(self._after_first_batch):
            self._after_first_batch = self.level
        self._gathered = self.level - self._after_first_batch
        return self.level - self._last_seen

    def end_validation(self) -> None:
        """Note that a validation run has ended."""
        if self.has_spilled_in_validation:  # such a run needs no room to be kept for it, since it makes its own
            self.swing.forget_validation()
            self._earlier_peak = 0.0
        else:
            self.swing.end_validation(kept=self.level - self.resting)
        self.has_spilled_in_validation = False
        self._gathered = 0.0
        self._after_first_batch = math.nan

    def set_limits(self, explicit: Size | None, max_growth: Size) -> None:
        """Turn the user's sizes into numbers. A share is of the first limit that is detected."""
        if not self._needs_limits:
            return
        self.explicit = explicit.of(self.detected) if explicit else math.inf
        self._max_growth = max_growth.of(self.limit)
        self._needs_limits = math.isinf(self.detected)

    def reading(self) -> Reading:
        """Return the latest reading. The sensor is not read again."""
        spec = self.spec
        sensor = self.sensor
        if sensor is None:
            return Reading(self.level, explicit=self.explicit, max_growth=self._max_growth, device=self.device)
        capacity, scope = spec.scope(sensor)
        return Reading(
            level=self.level,
            detected=self.detected,
            explicit=self.explicit,
            capacity=capacity,
            scope=scope,
            max_growth=self._max_growth,
            swing=self.swing.size,
            sharers=1 + len(self.sharers),
            sharers_level=sensor.sharers_used if self.sharers else None,
            device=self.device,
            own=spec.own(sensor) if spec.own else None,
            peak=self.swing.highest,
            is_own_limit=spec.is_own_limit(sensor),
            gathered=self._gathered,
            is_enforced=spec.is_enforced(sensor),
            other_limit=spec.other_limit(sensor),
            spilled=self.spilled,
            steps_that_fit=spec.steps_that_fit(sensor),
        )

    def observe(self, moment: Moment) -> Reading:
        """Return the reading for a look.

        A step's reading has the peak since the step before. A validation batch's has the peak since the last look.
        """
        reading = self.reading()
        self._last_seen = self.level
        if moment == "validation_batch":
            self.swing.highest = 0.0
            self._earlier_peak = max(self._earlier_peak, reading.peak)
        elif moment == "step":
            if self._earlier_peak > reading.peak:
                reading = replace(reading, peak=self._earlier_peak)
            self.swing.highest = 0.0
            self._earlier_peak = 0.0
        return reading

    # For a diagnosis

    def each_step(self) -> float:
        """Return the part of the level that is read after every step."""
        return self.spec.each_step(self.sensor) if self.sensor else 0.0

    def exact(self) -> Level:
        """Take a reading with nothing left to a budget, which is slow."""
        if self.sensor is None:
            return Level(0, 0)
        self.sensor.read(exact=True)
        if self.spec.exact is not None:
            return self.spec.exact(self.sensor)
        level = self.spec.read(self.sensor)[0]
        return Level(used=level, allocated=level)

    def allocated(self) -> float:
        """Return what this process has asked for and not freed."""
        if self.spec.allocated and self.sensor:
            return self.spec.allocated(self.sensor)
        return self.exact().allocated

    def requested(self) -> float:
        """Return what is allocated, without the rounding of each block."""
        if self.spec.requested is None:
            return self.allocated()
        self.sensor.read()
        return self.spec.requested(self.sensor)
