"""The points of a run's curves, from the step that gives them until the log's thread takes them."""

import time
from collections import deque
from collections.abc import Mapping

Point = tuple[float, int, Mapping[str, float]]  # its wall time, its step, and its values by tag

DENSE_STEPS = 10_000  # each of the first steps keeps its point
WINDOW = 100  # of later steps, only the highest point in each window of this many is kept


class PointBuffer:
    """Keeps a point for each step, or window maxima in a long run. Only `add_step` may be called without a lock.

    Attributes:
        add_step: Takes the point of one step.
        last_time: The wall time of the latest point that `sort_in` has seen.
    """

    def __init__(self) -> None:
        self._unsorted: deque[Point] = deque()
        self.add_step = self._unsorted.append
        self.last_time = time.time()
        self._points: list[Point] = []
        self._window: dict[str, tuple[float, int]] = {}

    def add_sparse(self, point: Point) -> None:
        """Add a point that is kept whatever its step."""
        self.sort_in()
        self._points.append(point)

    def sort_in(self) -> None:
        """Thin out the new points. Call it now and then, so that they do not pile up while the disk is slow."""
        window = self._window
        for _ in range(len(self._unsorted)):  # the training thread may add more meanwhile
            point = self._unsorted.popleft()
            self.last_time, step, scalars = point
            if step < DENSE_STEPS:
                self._points.append(point)
                continue
            for tag, value in scalars.items():
                if tag not in window or value >= window[tag][0]:
                    window[tag] = (value, step)
            if step % WINDOW == WINDOW - 1:
                self._keep_maxima()

    def close_window(self) -> None:
        """End the present window early."""
        self.sort_in()
        self._keep_maxima()

    def take(self) -> list[Point]:
        """Return the points that are to be written, and forget them."""
        self.close_window()
        points = self._points
        self._points = []
        return points

    def _keep_maxima(self) -> None:
        by_step: dict[int, dict[str, float]] = {}
        for tag, (value, step) in self._window.items():
            by_step.setdefault(step, {})[tag] = value
        self._points.extend((self.last_time, step, scalars) for step, scalars in by_step.items())
        self._window.clear()
