"""Whether batches that fail to allocate are still the exception."""

from collections import deque

MOST_SKIPS_IN_A_ROW = 4  # a few oversized batches may come together, as in data that is sorted by length
SKIP_WINDOW_BATCHES = 100  # over which failures are counted
MOST_SKIPS_IN_WINDOW = 20  # with more, the job would train on other data than it was given


class FailureCount:
    def __init__(self) -> None:
        self._latest: deque[bool] = deque(maxlen=SKIP_WINDOW_BATCHES)
        self.in_a_row = 0

    def add(self, *, has_failed: bool) -> None:
        self._latest.append(has_failed)
        self.in_a_row = self.in_a_row + 1 if has_failed else 0

    @property
    def lately(self) -> tuple[int, int]:
        """So many of so many."""
        return sum(self._latest), len(self._latest)

    @property
    def is_too_many(self) -> bool:
        return self.in_a_row > MOST_SKIPS_IN_A_ROW or self.lately[0] > MOST_SKIPS_IN_WINDOW
