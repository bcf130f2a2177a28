"""What is read, and when.

**Every batch** reads this process's count of page faults and its peak, and torch's counters for the device. It reads
the process's memory too, after a new peak or more than `MOST_UNREAD_FAULTS`. A step that reads no more is *calm*.

**A full reading** also takes each reading of the table below that is due. Every batch has one while anything grows,
near a limit, and under a ulimit. Otherwise the gap widens to `MOST_UNREAD_STEPS` or `MOST_UNREAD_SECONDS`. A new peak,
a new worker, a compilation or a `LARGE_MOVE` of RSS ends the gap at once.

**A look** shows the controller what has been read. It follows every full reading that finds something new, and comes
after `MOST_STEPS_BETWEEN_LOOKS` at the latest.

The readings in the table cost more in a larger process, so each has a `Pacer`, which times it. There are two budgets
and one rule: a reading may take `CALM_BUDGET` of the run's time, or `BUSY_BUDGET` while its value moves, and it is
taken at once after a large move in its *gauge*, which is a cheap figure that tends to move with it.
"""

import math
from collections.abc import Sequence
from time import monotonic as now
from time import thread_time as cpu_time
from typing import NamedTuple

from guardtrain.common.sizes import GIB, MIB

__all__ = ["Pacer", "RecordSpacing", "Rule", "cpu_time", "now"]

CALM_BUDGET = 0.0005
BUSY_BUDGET = 0.1
LARGE_MOVE = 16 * MIB
MOST_UNREAD_FAULTS = 16  # with ordinary pages, they add 64 KiB at most
MOST_UNREAD_STEPS = 128
MOST_UNREAD_SECONDS = 2.0  # other jobs take memory by the clock
MOST_STEPS_BETWEEN_LOOKS = 256  # while no level moves, a rise would take thousands of steps to matter

_LOG_SHARE = 1 / 5  # of either budget, for a reading on which no decision depends


class Rule(NamedTuple):
    """One row of the table, which says when a reading is due.

    Attributes:
        large_move: A move of the gauge by more than this, and by more than `large_share` of its scale, is large.
        can_be_busy: Whether the reading starts on the busy budget, and returns to it whenever its value moves.
        is_for_log: Whether only the log needs the reading, so that it gets a part of the budgets.
    """

    large_move: float = math.inf
    large_share: float = 0.0
    can_be_busy: bool = False
    is_for_log: bool = False


# The comment above each row names the reading, and then its gauge and that gauge's scale.

# Shared memory, descriptors, threads, /dev/shm and the ulimits. Gauge: RSS.
DETAIL = Rule(large_move=LARGE_MOVE, can_be_busy=True)
# The host's limit. Gauge: `used`, against the room that is left.
LIMIT = Rule(large_move=0, large_share=1 / 32)
# The RSS of each worker. It is also read whenever a worker starts or ends.
WORKERS = Rule(can_be_busy=True)
# The pages that workers share with their parent. The exceptions that follow this table can move it.
SHARED_PAGES = Rule(can_be_busy=True)
# The mapped files, under gVisor, whose statm does not tell them apart. It waits until RSS has moved.
SANDBOX_FILES = Rule(can_be_busy=True)
# The device's limit, and what lies outside its allocator. A calm step takes this reading and the next too.
CARD = Rule(can_be_busy=True)
# What is in use in the private pools of CUDA graphs.
PRIVATE_POOLS = Rule(can_be_busy=True)
# The size of a checkpoint, at a look. Gauge: the host's room, against the room at the last estimate.
CHECKPOINT_SIZE = Rule(large_move=0, large_share=1 / 8)
# The list of diagnoses, at a look. Gauge: the number of events.
DIAGNOSES = Rule(large_move=0)
# The sizes of the holders that have been named, on both sides of a validation run or an epoch's end.
HOLDERS = Rule(can_be_busy=True)
# What the memory consists of, as `RecordSpacing` allows. After a large move it gets the busy budget.
CONTENTS = Rule(is_for_log=True)
# The free space that malloc keeps, as a part of the contents. Gauge: anonymous memory, against itself.
FREE_SPACE = Rule(large_move=4 * MIB, large_share=0.02, is_for_log=True)

# Time that passes with few batches, as on a busy machine, does not show that the workers have stopped copying pages.
BATCHES_TO_SHOW_CALM = 24
# While the workers of a small process copy pages, those are counted this often even if the budget does not allow it.
MOST_BATCHES_BETWEEN_COUNTS = 24


class LargeProcessGate:
    """Tells when to count the pages that a large process shares with its workers.

    One such count takes longer than a short run can pay for, and all new workers copy some pages. So it waits until
    the run has paid for it, unless much may have been copied, or the copies come fast.

    Attributes:
        room: The bytes that are left under the host's limit.
    """

    def __init__(self, time: float) -> None:
        self.room = 0.0
        self._counted_at = time
        self._window_began = time
        self._unseen_before_window = 0.0
        self._starting_readings = 0

    def note_new_workers(self) -> None:
        """Note that workers have started. What they copy as they start does not count as fast."""
        self._starting_readings = _STARTING_READINGS

    def note_count(self, time: float) -> None:
        """Note that the pages have been counted."""
        self._counted_at = time
        self._window_began = time
        self._unseen_before_window = 0.0

    def is_due(self, time: float, *, unseen: float, size: float, processes: int) -> bool:
        """Tell whether to count now.

        Args:
            unseen: The most bytes that can have been copied since the last count, to judge by the page faults.
            size: The bytes that the parent uses.
        """
        of_note = max(48 * MIB, 0.02 * size)
        is_fast = not self._starting_readings and unseen - self._unseen_before_window >= of_note
        if self._starting_readings or time > self._window_began + _FAST_WINDOW_SECONDS:
            self._window_began = time
            self._unseen_before_window = unseen
            self._starting_readings = max(0, self._starting_readings - 1)
        is_large = unseen > min(self.room / 16, size / 4)
        seconds_to_count = _SECONDS_TO_COUNT_A_GIB * processes * size / GIB
        is_paid_for = seconds_to_count < CALM_BUDGET * (time - self._counted_at)
        return unseen >= of_note and (is_fast or is_large or is_paid_for)


_STARTING_READINGS = 12  # new workers copy pages for about this long
_FAST_WINDOW_SECONDS = 10.0
_SECONDS_TO_COUNT_A_GIB = 0.01  # in each process
_LEAST_COST_SECONDS = 1e-5  # the CPU clock may be too coarse to see a reading
_DEAR_SECONDS = 0.03  # a reading that takes this long backs off sooner


class Pacer:
    """Times one reading, and tells when it is due again. Call `begin` and `end` around the reading.

    Attributes:
        due_at: The time by `now` at which the reading's budget allows it again.
        busy_due_at: The time at which the busy budget would allow it.
        gauge: The gauge's value at the last reading.
        is_early: Whether the last reading came before its budget allowed it.
    """

    def __init__(self, rule: Rule) -> None:
        share = _LOG_SHARE if rule.is_for_log else 1.0
        self._rule = rule
        # A gap is the wait before the next reading, as a multiple of the reading's cost.
        self._calm_gap = 1 / (share * CALM_BUDGET)
        self._busy_gap = 1 / (share * BUSY_BUDGET)
        self._gap = self._busy_gap if rule.can_be_busy else self._calm_gap
        self._began = 0.0
        self.due_at = 0.0
        self.busy_due_at = 0.0
        self.gauge = 0.0
        self.is_early = False

    def is_due(self, time: float, gauge: float = 0.0, scale: float = 0.0) -> bool:
        """Tell whether the budget allows the reading at this time, or its gauge has made a large move."""
        if time >= self.due_at:
            return True
        move = abs(gauge - self.gauge)
        return move > self._rule.large_move and move > self._rule.large_share * scale

    def make_due(self) -> None:
        """Have the reading taken at the next chance."""
        self.due_at = 0.0

    def begin(self, gauge: float = 0.0) -> None:
        """Start to time the reading."""
        self.gauge = gauge
        self.is_early = now() < self.due_at
        # CPU time, so that being descheduled in mid-reading does not blind the sensor for long.
        self._began = cpu_time()

    def end(self, *, moved: bool = False) -> None:
        """Set the time of the next reading, which comes sooner if this one found that the value has `moved`."""
        cost = max(cpu_time() - self._began, _LEAST_COST_SECONDS)
        time = now()
        self.busy_due_at = time + cost * self._busy_gap
        if moved:
            self._gap = max(self._gap / 4, self._busy_gap)
        elif self.is_early:
            return  # the value had no time to move, so this is no sign of calm
        else:
            factor = 8 if cost > _DEAR_SECONDS else 2
            self._gap = min(self._gap * factor, self._calm_gap)
        self.due_at = time + cost * self._gap


_RECORD_STEPS_SHARE = 0.005
_RECORD_RISE_SHARE = 0.02
_RECORD_LEAST_RISE_MIB = 4


class RecordSpacing:
    """Spaces the log's larger records, so that their number grows only with the logarithm of a run's length.

    A budget of time would not bound the log's size. So a record is due after a share of the steps so far, or at a new
    height of memory.

    Args:
        sparseness: How many times fewer records are wanted.

    Attributes:
        highest: The highest levels that have been recorded, on the host and on the device.
    """

    def __init__(self, sparseness: float = 1.0) -> None:
        self._steps_share = _RECORD_STEPS_SHARE * sparseness
        self._rise_share = _RECORD_RISE_SHARE * math.sqrt(sparseness)
        self._steps = 0
        self.highest: Sequence[float] = (0, 0)

    def has_waited(self, steps: int) -> bool:
        """Tell whether enough steps have passed since the last record."""
        return steps - self._steps >= max(1, self._steps_share * self._steps)

    def has_risen(self, levels_mib: Sequence[float]) -> bool:
        """Tell whether the host or the device is clearly above the highest level that has been recorded."""
        for level, highest in zip(levels_mib, self.highest, strict=True):
            if level - highest > max(_RECORD_LEAST_RISE_MIB, self._rise_share * highest):
                return True
        return False

    def note_record(self, steps: int, levels_mib: Sequence[float]) -> None:
        """Note that a record has been made."""
        self._steps = steps
        self.highest = tuple(map(max, self.highest, levels_mib))
