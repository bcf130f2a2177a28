"""When fresh DataLoader workers are better than a stop."""

import math
from collections import deque

from guardtrain.policy import thresholds
from guardtrain.policy.history import ResourceHistory
from guardtrain.policy.observations import Observation
from guardtrain.policy.trend.detector import Detector, Rise

RECYCLED_SHARE = 1 / 4  # of what has grown has to be in the workers, or new ones would only put the stop off a little
RECYCLE_ROOM_SHARE = 1 / 5  # of their gain is left as room, since their readings lag and they load ahead
LEAST_WORKER_STEPS = 4  # workers that fill the room faster than this are too large for it from their start


class Recycling:
    """Follows what the present workers have gained. New ones lose their caches, so it waits until the limit is near.

    Attributes:
        count: How often they have been replaced.
    """

    _curve: Detector
    _lowest: float
    _level: float

    def __init__(self) -> None:
        self.count = 0
        self._has_failed = False
        self._begin()

    def add(self, children: tuple[float, ...]) -> None:
        if children:
            self._curve.add(children)
            self._lowest, self._level = min(self._lowest, *children), children[-1]
            self._latest.extend(children)

    def is_due(self, host: ResourceHistory, now: Observation, *, must_stop: bool) -> bool:
        gain, room, least = self._level - self._lowest, host.reading.room, host.rules.least_growth
        enough = max(host.threshold, RECYCLED_SHARE * host.heights.above_lowest(host.reading.level))
        is_young = self.count and self._curve.count < LEAST_WORKER_STEPS
        if self._has_failed or is_young or not now.can_recycle:
            return False
        # Workers that fill the room in a few steps show no trend, and have loaded much ahead by their first reading.
        if must_stop and self._level >= enough and self._level - min(self._latest) >= least:
            return True
        if gain < enough:
            return False
        if (rise := self._curve.trend(least) or self._curve.surge(least)) is None:
            return must_stop and host.reading.level > host.reading.explicit
        to_go, to_epoch = now.schedule.steps_to_go, now.schedule.steps_to_next_epoch
        may_outlast_epoch = to_epoch is None or not host.may_be_given_back
        steps = min(math.inf if to_go is None else to_go, math.inf if may_outlast_epoch else to_epoch or 0)
        rate = host.reading.sharers * rise.rate
        is_near = room <= host.reading.sharers * RECYCLE_ROOM_SHARE * gain + 2 * rate
        return must_stop or (is_near and thresholds.GAIN_MARGIN * rate * steps >= room)

    def rise_on(self, host: ResourceHistory) -> Rise:
        """Their whole gain, as a part of that curve."""
        gain, steps = self._level - self._lowest, self._curve.count
        return Rise(max(0, host.count - steps), host.reading.level - gain, gain / steps, 1)

    def note(self, given_back: float) -> None:
        """If that is little, the growth was in other children."""
        self.count += 1
        self._has_failed = given_back < thresholds.RELEASE_WORKED_SHARE * (self._level - self._lowest)
        self._begin()

    def _begin(self) -> None:
        self._curve, self._lowest, self._level = Detector(), math.inf, 0.0
        self._latest: deque[float] = deque(maxlen=LEAST_WORKER_STEPS)
