"""Growth within one validation run of a fit, which may reach a limit with no step between."""

import math
from collections import deque
from itertools import pairwise
from typing import NamedTuple

from guardtrain.policy import thresholds
from guardtrain.policy.checkpoint.risk import COPY_MARGIN, sign_of_growth
from guardtrain.policy.history import ResourceHistory
from guardtrain.policy.observations import Reading, ValidationProgress
from guardtrain.policy.trend.still_growing import are_even

_LOOKS = 3  # two gains in a row tell growth from a jump


class _Look(NamedTuple):
    """The level after so many batches."""

    batches_run: int
    level: float


class ValidationWatch:
    """One resource during validation runs. It is shown only the batches that have used up some of the room."""

    def __init__(self, history: ResourceHistory) -> None:
        self._history = history
        self._looks: deque[_Look] = deque(maxlen=_LOOKS)
        self._highest_survived = -math.inf

    def look(self, progress: ValidationProgress) -> None:
        """Take the resource's latest reading as that of this batch."""
        if not self._looks:
            self._looks.append(_Look(0, self._history.resting))
        self._looks.append(_Look(progress.batches_run, self._history.reading.level))

    def end(self) -> None:
        """Note that the validation run has ended, and so has fitted."""
        for look in self._looks:
            self._highest_survived = max(self._highest_survived, look.level)
        self._looks.clear()

    @property
    def rate(self) -> float:
        """The gain a batch, or 0 if it is not even: the first batch's jump alone is no growth."""
        if len(self._looks) < _LOOKS or self._gathered < self._history.rules.least_growth:
            return 0.0
        earlier, latest = (
            (after.level - before.level) / (after.batches_run - before.batches_run)
            for before, after in pairwise(self._looks)
        )
        return latest if are_even(earlier, latest) else 0.0

    @property
    def is_risky(self) -> bool:
        """True if the run has grown to a new height, at which there is no room to join what it has gathered."""
        history = self._history
        reading = history.reading
        noise = history.rules.least_growth
        is_new_height = reading.level > max(self._highest_survived, history.heights.top) + noise
        is_rising = reading.level - self._looks[1].level >= noise
        is_large = self._gathered >= sign_of_growth(history)
        has_no_room_to_join = COPY_MARGIN * reading.sharers * self._gathered >= reading.room
        return is_new_height and is_rising and is_large and has_no_room_to_join

    def must_stop(self, reading: Reading, progress: ValidationProgress, save: float) -> bool:
        """Tell whether the rest of the run will not fit, and this is the last batch that leaves `save` for a stop."""
        gain = thresholds.GAIN_MARGIN * reading.sharers * self.rate
        if not gain or progress.batches_to_go <= 0:
            return False
        swing = max(0.0, reading.peak - reading.level)
        if gain * progress.batches_to_go + swing < reading.room:
            return False
        return gain + max(swing, save) >= reading.room

    @property
    def _gathered(self) -> float:
        gathered = self._history.reading.level - self._history.resting
        return gathered if self._history.is_party_to(gathered) else 0.0
