"""The decision whether a stream can be read forward to a checkpoint's position, and still leave room to train."""

import math

from guardtrain.common.sizes import MIB
from guardtrain.policy.observations import Reading

_NOISE_BYTES = 6 * MIB  # a heap's uneven growth stays under this
_DOUBT_SHARE = 1 / 2  # of the room may go to a buffer that fills slowly, before a stream is taken to leak
_MOST_SHARE = 3 / 4  # of the room: with more, each restart would train only a few steps


class ReadingForward:
    """The host's memory while a stream is read forward.

    What the first batch takes does not count, since a shuffle buffer fills before that batch.
    """

    def __init__(self) -> None:
        self._first_level = 0.0
        self._first_room = math.inf
        self._highest = 0.0
        self._risen_at = 0

    def may_continue(self, host: Reading, batches_read: int, batches_to_go: int) -> bool:
        """Take the reading after a batch, and tell whether the remaining batches will leave room to train."""
        if batches_read == 1:
            self._first_level = host.level
            self._first_room = host.room
            self._highest = host.level
        if host.level > self._highest:
            self._highest = host.level
            self._risen_at = batches_read
        gain = host.level - self._first_level
        if gain <= max(_NOISE_BYTES, _DOUBT_SHARE * self._first_room):
            return True
        is_still_rising = self._risen_at == batches_read
        to_come = gain / batches_read * batches_to_go if is_still_rising else 0.0
        return gain + to_come < _MOST_SHARE * self._first_room
