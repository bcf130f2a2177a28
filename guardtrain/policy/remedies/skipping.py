"""The decision whether batches that fail to allocate are still the exception."""

from collections import deque

_MOST_SKIPS_IN_A_ROW = 4  # a few oversized batches may come together, as in data that is sorted by length
_SKIP_WINDOW_BATCHES = 100  # failures are counted over this many of the latest batches
_MOST_SKIPS_IN_WINDOW = 20  # with more, the job would train on other data than it was given


class FailureCount:
    """The latest batches, and which of them failed to allocate."""

    def __init__(self) -> None:
        self._latest: deque[bool] = deque(maxlen=_SKIP_WINDOW_BATCHES)
        self.in_a_row = 0

    def add(self, *, has_failed: bool) -> None:
        self._latest.append(has_failed)
        self.in_a_row = self.in_a_row + 1 if has_failed else 0

    @property
    def lately(self) -> tuple[int, int]:
        """The number of failures among the latest batches, and the number of those batches."""
        return sum(self._latest), len(self._latest)

    @property
    def is_too_many(self) -> bool:
        """True if so many batches fail that skipping them would change what the job trains on."""
        return self.in_a_row > _MOST_SKIPS_IN_A_ROW or sum(self._latest) > _MOST_SKIPS_IN_WINDOW
