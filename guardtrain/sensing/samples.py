"""The levels of one resource that no observation has had yet."""

import math


class Samples:
    """A level for each step, until they are taken. A step that is left out has the level of the one before."""

    def __init__(self) -> None:
        self.levels: list[float] = []
        self._steps, self._latest = math.inf, 0.0

    def add(self, steps_run: int, level: float) -> None:
        """A second level for the same step is passed over."""
        if steps_run != self._steps:
            if steps_run > self._steps + 1:
                self._repeat_until(steps_run - 1)
            self.levels.append(level)
            self._steps, self._latest = steps_run, level

    def take(self, steps_run: int) -> tuple[float, ...]:
        if steps_run > self._steps:
            self._repeat_until(steps_run)
        levels, self.levels = tuple(self.levels), []
        return levels

    def _repeat_until(self, steps_run: int) -> None:
        self.levels += [self._latest] * int(steps_run - self._steps)
        self._steps = steps_run
