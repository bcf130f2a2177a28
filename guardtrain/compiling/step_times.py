"""How long a step takes, without the compiling and without the guard's own work."""

import statistics
from collections import deque
from time import perf_counter

from guardtrain import torch_internals as internals
from guardtrain.policy.observations import StepTime

_TIMED_STEPS = 32  # the time of a step is the median of this many, which leaves out a validation run or a save


class StepTimes:
    """Times the latest steps on one arrangement of rungs."""

    def __init__(self) -> None:
        self._plain: deque[float] = deque(maxlen=_TIMED_STEPS)
        # The steps that compiled, less the time that dynamo tells. In a storm of recompilations there are no others.
        self._less_compiling: deque[float] = deque(maxlen=_TIMED_STEPS)
        self._began = perf_counter()
        self._seconds_compiling = internals.seconds_compiling()

    def begin_step(self) -> None:
        """Start the clock anew, once the guard has done its work between two steps."""
        self._began = perf_counter()

    def end_step(self, is_slowed: bool) -> None:
        """Note a step's time, unless a diagnosis has slowed the step."""
        now = perf_counter()
        seconds = now - self._began
        self._began = now
        total_compiling = internals.seconds_compiling()
        compiling = total_compiling - self._seconds_compiling
        self._seconds_compiling = total_compiling
        if is_slowed:
            return
        if compiling == 0:
            self._plain.append(seconds)
        elif compiling > 0:  # a reset of dynamo makes it negative
            self._less_compiling.append(max(0.0, seconds - compiling))

    def typical(self) -> StepTime | None:
        """Return the time of a step, or None if no step has been timed."""
        if self._plain:
            return StepTime(statistics.median(self._plain))
        if self._less_compiling:
            return StepTime(min(self._less_compiling), is_upper_bound=True)
        return None
