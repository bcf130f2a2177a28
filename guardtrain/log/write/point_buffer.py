"""The points of a run's curves, from the step that gives them until the log's thread takes them."""

import math
import time
from collections import deque
from collections.abc import Mapping

Point = tuple[float, int, Mapping[str, float]]  # its wall time, its step, and its values by tag

DENSE_STEPS = 10_000
WINDOW = 100


class PointBuffer:
    """Keeps a point for each step, or window maxima in a long run. Only `add_step` may be called without a lock.

    Attributes:
        add_step: Takes the point of one step.
        last_time: Of the latest that `sort_in` has seen.
    """

    def __init__(self) -> None:
        self._unsorted: deque[Point] = deque()
        self.add_step = self._unsorted.append
        self.last_time = time.time()
        self._points: list[Point] = []
        self._window: dict[str, tuple[float, int]] = {}

    def add_sparse(self, point: Point) -> None:
        self.sort_in()
        self._points.append(point)

    def sort_in(self) -> None:
        """Call it now and then, so that a long run's points do not pile up while the disk is slow."""
        window = self._window
        for point in [self._unsorted.popleft() for _ in range(len(self._unsorted))]:
            self.last_time, step, scalars = point
            if step < DENSE_STEPS:
                self._points.append(point)
                continue
            for tag, value in scalars.items():
                if value >= window.get(tag, (-math.inf,))[0]:
                    window[tag] = (value, step)
            if step % WINDOW == WINDOW - 1:
                self._keep_maxima()

    def close_window(self) -> None:
        self.sort_in()
        self._keep_maxima()

    def take(self) -> list[Point]:
        self.close_window()
        points, self._points = self._points, []
        return points

    def _keep_maxima(self) -> None:
        by_step: dict[int, dict[str, float]] = {}
        for tag, (value, step) in self._window.items():
            by_step.setdefault(step, {})[tag] = value
        self._points.extend((self.last_time, step, scalars) for step, scalars in by_step.items())
        self._window.clear()
