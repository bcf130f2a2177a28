"""Planning a stretch of calm steps, which read only this process's own memory and the device's."""

import math
from collections.abc import Collection, Mapping

from guardtrain.policy import thresholds
from guardtrain.policy.checkpoint.limits import CalmBand
from guardtrain.sensing import pacing
from guardtrain.sensing.readers import ResourceReader

NO_BAND = CalmBand(level=math.inf, limit=-math.inf)
_CREEP_UNITS = 2  # a new height that is less than this far above the last one may be a slow creep
_READINGS_IN_A_CREEP = 8  # from one such height to the next


class CalmSteps:
    """Works out how long the next full reading can wait: the longer, the longer no resource has reached a new height.

    Attributes:
        length: The number of steps in the stretch that was last allowed.
    """

    def __init__(self) -> None:
        self.length = 0
        self._heights: dict[str, float] = {}
        self._risen_at = 0
        self._steps_of_creep = 0  # how long the last rise took, if it was a slight one
        self._is_settled = False
        self._last_steps = 0
        self._last_time = pacing.now()

    def allow(self, readers: Collection[ResourceReader], steps_run: int, most_steps: float) -> None:
        """Plan a stretch of at most `most_steps`, after a step that had a full reading."""
        now = pacing.now()
        seconds_a_step = (now - self._last_time) / max(1, steps_run - self._last_steps)
        self._last_steps = steps_run
        self._last_time = now
        self._note_heights(readers, steps_run)
        steps_without_rise = steps_run - self._risen_at
        self._is_settled = steps_without_rise >= pacing.MOST_UNREAD_STEPS
        routine = pacing.MOST_UNREAD_STEPS if self._is_settled else thresholds.MOST_CALM_STEPS
        steps_to_routine = routine - 1 - steps_run % routine
        steps_to_next_rise = max(steps_without_rise, self._steps_of_creep // _READINGS_IN_A_CREEP)
        length = min(most_steps, steps_to_next_rise, steps_to_routine)
        if length > 0:
            steps_in_time = pacing.MOST_UNREAD_SECONDS / seconds_a_step if seconds_a_step else math.inf
            length = min(length, steps_in_time, *map(_steps_of_room, readers))
        self.length = max(0, int(length))

    def _note_heights(self, readers: Collection[ResourceReader], steps_run: int) -> None:
        """Note each resource's new height, and how fast the rise was."""
        most_units = 0.0
        for reader in readers:
            units = (reader.level - self._heights.get(reader.name, -math.inf)) / reader.spec.rules.unit
            if units > 1:
                self._heights[reader.name] = reader.level
                most_units = max(most_units, units)
        if most_units:
            self._steps_of_creep = steps_run - self._risen_at if most_units < _CREEP_UNITS else 0
            self._risen_at = steps_run

    def band(self, reader: ResourceReader, bands: Mapping[str, CalmBand]) -> CalmBand:
        """Return the controller's band for a resource, narrowed so that a clear new height ends the stretch too."""
        band = bands.get(reader.name, NO_BAND)
        rules = reader.spec.rules
        allowed_gain = rules.unit if self._is_settled else rules.least_growth
        return CalmBand(min(band.level, self._heights[reader.name] + allowed_gain), band.limit)


def _steps_of_room(reader: ResourceReader) -> float:
    """Return how long a resource could go unread if it began to leak fast right now."""
    rules = reader.spec.rules
    return reader.room / (thresholds.GAPS_OF_ROOM * (rules.sudden_gain or rules.least_growth))
