"""When fresh DataLoader workers are better than a stop. New workers lose their caches, so they come near the limit."""

import math
from collections import deque

from guardtrain.policy import thresholds
from guardtrain.policy.history import ResourceHistory
from guardtrain.policy.observations import Observation
from guardtrain.policy.trend.detector import Detector, Rise

_IN_WORKERS_SHARE = 1 / 4  # of what has grown has to be in the workers, or new ones would hardly put the stop off
_ROOM_SHARE = 1 / 5  # of the workers' gain is left as room, since their readings lag and they load ahead
_LEAST_WORKER_STEPS = 4  # workers that fill the room faster than this are too large for it from their start
_GIVEN_BACK_SHARE = 1 / 5  # of the children's gain: if new workers give back less, other children hold it


class Recycling:
    """What the present workers have gained.

    Attributes:
        count: How often the workers have been replaced.
    """

    # These describe the present workers, and `_begin_curve` sets them.
    _curve: Detector
    _lowest: float
    _level: float
    _latest: deque[float]

    def __init__(self) -> None:
        self.count = 0
        self._has_failed = False
        self._begin_curve()

    def add(self, children: tuple[float, ...]) -> None:
        """Take the host memory in child processes after each of the latest steps."""
        if children:
            self._curve.add(children)
            self._lowest = min(self._lowest, *children)
            self._level = children[-1]
            self._latest.extend(children)

    def is_due(self, host: ResourceHistory, now: Observation, *, must_stop: bool) -> bool:
        """Tell whether to replace the workers now.

        Args:
            must_stop: Whether the job would otherwise be stopped in this step.
        """
        are_new = self.count > 0 and self._curve.count < _LEAST_WORKER_STEPS
        if self._has_failed or are_new or not now.can_recycle:
            return False
        reading = host.reading
        noise = host.rules.least_growth
        enough = max(host.threshold, _IN_WORKERS_SHARE * host.heights.above_lowest(reading.level))
        # Workers that fill the room in a few steps show no trend, and have loaded much ahead by their first reading.
        if must_stop and self._level >= enough and self._level - min(self._latest) >= noise:
            return True
        if self._gain < enough:
            return False
        rise = self._curve.trend(noise) or self._curve.surge(noise)
        if rise is None:
            return must_stop and reading.resident > reading.explicit
        rate = reading.sharers * rise.rate
        is_near = reading.room <= reading.sharers * _ROOM_SHARE * self._gain + 2 * rate
        will_not_fit = thresholds.GAIN_MARGIN * rate * host.steps_to_last(now.schedule) >= reading.room
        return must_stop or (is_near and will_not_fit)

    def rise_on(self, host: ResourceHistory) -> Rise:
        """Return the workers' whole gain as a rise on the host's curve."""
        steps = self._curve.count
        start = max(0, host.count - steps)
        return Rise(start=start, base=host.reading.level - self._gain, rate=self._gain / steps, block=1)

    def note_replaced(self, given_back: float) -> None:
        """Start on the new workers. If replacing the old ones gave little back, it is not done again."""
        self.count += 1
        self._has_failed = given_back < _GIVEN_BACK_SHARE * self._gain
        self._begin_curve()

    @property
    def _gain(self) -> float:
        return self._level - self._lowest

    def _begin_curve(self) -> None:
        self._curve = Detector()
        self._lowest = math.inf
        self._level = 0.0
        self._latest = deque(maxlen=_LEAST_WORKER_STEPS)
