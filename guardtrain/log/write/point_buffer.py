"""The points of a run's curves, from the step that gives them until the log's thread takes them."""

import time
from collections import defaultdict, deque
from collections.abc import Mapping

from guardtrain.log.format.curves import simplify

Point = tuple[float, int, Mapping[str, float]]  # its wall time, its step, and its values by tag

DENSE_STEPS = 10_000  # each of the first steps keeps its point
WINDOW = 100  # later steps are simplified in windows of this many


class PointBuffer:
    """Keeps a point for each step, or a few of each window in a long run. Only `add_step` may be called without a lock.

    Attributes:
        add_step: Takes the point of one step.
        last_time: The wall time of the latest point that `sort_in` has seen.
    """

    def __init__(self) -> None:
        self._unsorted: deque[Point] = deque()
        self.add_step = self._unsorted.append
        self.last_time = time.time()
        self._points: list[Point] = []
        self._window: dict[str, list[tuple[int, float]]] = defaultdict(list)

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
                window[tag].append((step, value))
            if step % WINDOW == WINDOW - 1:
                self._simplify_window()

    def close_window(self) -> None:
        """End the present window early."""
        self.sort_in()
        self._simplify_window()

    def take(self) -> list[Point]:
        """Return the points that are to be written, and forget them."""
        self.close_window()
        points = self._points
        self._points = []
        return points

    def _simplify_window(self) -> None:
        by_step: dict[int, dict[str, float]] = defaultdict(dict)
        for tag, points in self._window.items():
            for step, value in simplify(points):
                by_step[step][tag] = value
        self._points.extend((self.last_time, step, by_step[step]) for step in sorted(by_step))
        self._window.clear()
