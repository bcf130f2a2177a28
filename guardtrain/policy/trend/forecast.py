"""The number of steps until a limit, and the swing above the resting level that a step needs."""

import math
from dataclasses import dataclass

_SWING_KEPT_SHARE = 0.9  # steps differ, so a large swing is forgotten only by degrees


@dataclass(frozen=True)
class Forecast:
    """Where one growing quantity is heading, all in its own unit.

    Attributes:
        level: Its level between steps.
        high: The level that one more of its leaps would reach; at least `level`.
        rate: Its gain a step.
        swing: What a step or a validation run needs on top, for a moment.
        save: What a checkpoint needs on top.
        remaining_bound: The most that it can still gain, if its holders are bounded.
    """

    level: float
    high: float
    rate: float
    limit: float
    swing: float = 0.0
    save: float = 0.0
    remaining_bound: float = math.inf

    @property
    def steps_left(self) -> float:
        """The steps until a step no longer fits under the limit."""
        return self._steps_until(self.limit - self.swing - self.level)

    @property
    def steps_to_save(self) -> float:
        """The steps until either a step or a checkpoint might no longer fit."""
        return self._steps_until(self.limit - max(self.swing, self.save) - self.high)

    def _steps_until(self, room: float) -> float:
        if self.rate <= 0 or self.remaining_bound < room:
            return math.inf
        return max(0.0, room / self.rate)


class Swing:
    """How far above its resting level a quantity goes, learnt from a peak counter that is never reset.

    Attributes:
        highest: The highest level that was seen within a step or a validation run, since its owner last set it to 0.
        level: The latest level. Its owner may just set it, while the counter stands still.
    """

    def __init__(self) -> None:
        self.level = 0.0
        self.highest = 0.0
        self._peak: float | None = None
        self._training = 0.0
        self._validation = 0.0
        self._last_validation = 0.0

    def observe(self, level: float, peak: float, above_now: float, validation_gain: float | None = None) -> None:
        """Take a reading of the peak counter.

        Args:
            above_now: How far the counter is above the present level.
            validation_gain: In validation, how far the present level is above the last training step's.
        """
        has_moved = self._peak is not None and peak > self._peak
        given_back = max(0.0, self.level - level)
        self._peak = peak
        self.level = level
        seen_above = above_now if has_moved else 0.0  # a counter that stood still tells of an earlier step
        if has_moved or validation_gain is not None:
            self.highest = max(self.highest, level + seen_above)
        if validation_gain is not None:
            self._validation = max(self._validation, validation_gain + seen_above)
        elif has_moved:
            self._training = max(above_now - given_back, _SWING_KEPT_SHARE * self._training)
        elif self._training > above_now:  # the counter stood still, so this step's swing was no larger
            self._training = max(0.0, above_now, _SWING_KEPT_SHARE * self._training)

    def pass_over(self) -> None:
        """Ignore the counter's next move, which is not the job's."""
        self._peak = None

    def end_validation(self, kept: float) -> None:
        """Take off what a validation run left behind, which is part of the resting level from now on."""
        self._validation = max(self._last_validation, self._validation - max(0.0, kept))
        self._last_validation = self._validation

    def forget_validation(self) -> None:
        """Allow for nothing of the validation runs so far."""
        self._validation = 0.0
        self._last_validation = 0.0
        self.highest = 0.0

    @property
    def size(self) -> float:
        """The swing to allow for: that of a step or of a validation run, whichever is larger."""
        return max(self._training, self._validation)
