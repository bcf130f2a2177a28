"""Whether a stream can be read forward to a checkpoint's position, and leave room to train."""

import math

from guardtrain.policy import thresholds
from guardtrain.policy.observations import Reading

READING_DOUBT_SHARE = 1 / 2  # of the room may go to a buffer that fills slowly, before a stream is taken to leak
READING_MOST_SHARE = 3 / 4  # of the room: with more, each restart would train only a few steps


class ReadingForward:
    """What the first batch takes does not count, since a shuffle buffer fills before it."""

    def __init__(self) -> None:
        self._level, self._room, self._highest, self._risen_at = 0.0, math.inf, 0.0, 0

    def may_go_on(self, host: Reading, batches_read: int, batches_to_go: int) -> bool:
        if batches_read == 1:
            self._level, self._room, self._highest = host.level, host.room, host.level
        if host.level > self._highest:
            self._highest, self._risen_at = host.level, batches_read
        gain = host.level - self._level
        if gain <= max(thresholds.SAVE_SLACK_BYTES, READING_DOUBT_SHARE * self._room):
            return True
        to_come = gain / batches_read * batches_to_go if self._risen_at == batches_read else 0.0
        return gain + to_come < READING_MOST_SHARE * self._room
