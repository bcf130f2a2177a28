"""Growth within one validation run of a fit, which may reach a limit with no step between."""

import math
from collections import deque
from itertools import pairwise

from guardtrain.policy import thresholds
from guardtrain.policy.history import ResourceHistory
from guardtrain.policy.observations import Reading, ValidationProgress

VALIDATION_LOOKS = 3  # two gains in a row tell growth from a jump


class ValidationWatch:
    """One resource. It sees only the batches that have used up a part of the room."""

    def __init__(self, history: ResourceHistory) -> None:
        self._history = history
        self._looks: deque[tuple[int, float]] = deque(maxlen=VALIDATION_LOOKS)
        self._highest_survived = -math.inf

    def look(self, progress: ValidationProgress) -> None:
        if not self._looks:
            self._looks.append((0, self._history.resting))
        self._looks.append((progress.batches_run, self._history.reading.level))

    def end(self) -> None:
        self._highest_survived = max([self._highest_survived, *(level for _, level in self._looks)])
        self._looks.clear()

    @property
    def rate(self) -> float:
        """The gain a batch, or 0 if it is not steady: the first batch's jump alone is no growth."""
        rates = [(high - low) / (last - first) for (first, low), (last, high) in pairwise(self._looks)]
        is_steady = len(rates) > 1 and min(rates) > thresholds.UNEVEN_GAIN_SHARE * max(rates) > 0
        return rates[-1] if is_steady and self._gathered >= self._history.rules.least_growth else 0.0

    @property
    def is_risky(self) -> bool:
        """Whether it has grown to a new height, at which there is no room to join what it has gathered."""
        history = self._history
        reading, levels = history.reading, [level for _, level in self._looks]
        is_new = reading.level > max(self._highest_survived, history.heights.top) + history.rules.least_growth
        has_grown = reading.level - levels[1] >= history.rules.least_growth and self._gathered >= history.sign_of_growth
        return is_new and has_grown and thresholds.COPY_MARGIN * reading.sharers * self._gathered >= reading.room

    def must_stop(self, reading: Reading, progress: ValidationProgress, save: float) -> bool:
        gain = thresholds.GAIN_MARGIN * reading.sharers * self.rate
        swing = reading.peak - reading.level if reading.peak > reading.level else 0.0
        if not gain or gain * progress.batches_to_go + swing < reading.room or progress.batches_to_go <= 0:
            return False
        return gain + max(swing, save) >= reading.room

    @property
    def _gathered(self) -> float:
        history = self._history
        gathered = history.reading.level - history.resting
        return gathered if history.is_party_to(gathered) else 0.0
