"""When a large process is worth a count of the pages that its workers share. Page faults bound what was copied."""

import math

from guardtrain.common.sizes import GIB, MIB

LARGE = 768 * MIB  # a smaller process is counted whenever the time budget allows
_OF_NOTE, _SHARE_OF_NOTE = 48 * MIB, 0.02
_FAST_SECONDS = 10.0
_STARTING_READINGS = 12
_SECONDS_A_GIB = 0.01  # of each process
_TIME_SHARE = 0.001
_ROOM_SHARE, _SIZE_SHARE = 1 / 16, 1 / 4


class UnseenCopies:
    """Copies of note are counted at once if they come fast, or are large. Others wait until the run has paid for it.

    New workers copy some pages as they start. That is no growth, so it does not count as fast.

    Attributes:
        room: What is left under the host's limit, the user's own included.
    """

    def __init__(self, now: float) -> None:
        self.room = 0.0
        self._faulted, self._parent_used, self._counted_at = 0.0, 0, now
        self._began, self._before, self._starting = now, 0.0, 0

    def start(self, faulted: float, parent_used: int) -> None:
        """There are new workers."""
        self._faulted, self._parent_used, self._starting = faulted, parent_used, _STARTING_READINGS

    def note_count(self, faulted: float, parent_used: int, now: float) -> None:
        self._faulted, self._parent_used, self._before = faulted, parent_used, 0.0
        self._began = self._counted_at = now

    def at_most(self, faulted: float, parent_used: int) -> float:
        """What the parent has freed may live on in its workers."""
        unseen = faulted - self._faulted + max(0, self._parent_used - parent_used)
        return math.inf if math.isnan(unseen) else unseen  # where faults are not known

    def need_a_count(self, unseen: float, parent_used: int, processes: int, now: float) -> bool:
        of_note = max(_OF_NOTE, _SHARE_OF_NOTE * parent_used)
        is_fast = not self._starting and unseen - self._before >= of_note
        if self._starting or now > self._began + _FAST_SECONDS:
            self._began, self._before, self._starting = now, unseen, max(0, self._starting - 1)
        is_large = unseen > min(_ROOM_SHARE * self.room, _SIZE_SHARE * parent_used)
        is_paid_for = _TIME_SHARE * (now - self._counted_at) > _SECONDS_A_GIB * processes * parent_used / GIB
        return unseen >= of_note and (is_fast or is_large or is_paid_for)
