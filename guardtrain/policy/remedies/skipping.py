"""Whether batches that fail to allocate are still the exception."""

from collections import deque

from guardtrain.policy import thresholds


class FailureCount:
    def __init__(self) -> None:
        self._latest: deque[bool] = deque(maxlen=thresholds.SKIP_WINDOW_BATCHES)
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
        return self.in_a_row > thresholds.MOST_SKIPS_IN_A_ROW or self.lately[0] > thresholds.MOST_SKIPS_IN_WINDOW
