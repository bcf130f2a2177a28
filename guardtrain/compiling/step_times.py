"""How long a step takes, without the compiling and without the guard's own work."""

import statistics
from collections import deque
from time import perf_counter

from guardtrain import torch_internals as internals
from guardtrain.policy.observations import StepTime

TIMED_STEPS = 32  # the latest, whose median is the time of a step


class StepTimes:
    """Of the latest steps. Their median leaves out a validation run or a save between two."""

    def __init__(self) -> None:
        self._plain: deque[float] = deque(maxlen=TIMED_STEPS)
        # In a storm there may be no other steps.
        self._less_compiling: deque[float] = deque(maxlen=TIMED_STEPS)
        self._began, self._compiling = perf_counter(), internals.seconds_compiling()

    def begin_step(self) -> None:
        self._began = perf_counter()

    def end_step(self, is_slowed: bool) -> None:
        """A step that `is_slowed` by a diagnosis is left out."""
        before, self._began = self._began, perf_counter()
        compiled_before, self._compiling = self._compiling, internals.seconds_compiling()
        if is_slowed:
            return
        if self._compiling == compiled_before:
            self._plain.append(self._began - before)
        elif self._compiling > compiled_before:  # a reset sets it back
            self._less_compiling.append(max(0.0, self._began - before - (self._compiling - compiled_before)))

    def typical(self) -> StepTime | None:
        if self._plain:
            return StepTime(statistics.median(self._plain))
        return StepTime(min(self._less_compiling), is_upper_bound=True) if self._less_compiling else None
