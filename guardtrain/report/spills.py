"""Reading what was spilled. A spill makes `used` fall though nothing was freed, so growth shows only in their sum."""

import numpy as np

from guardtrain.log.format.curves import SPILLED, VALIDATION, Curve, Floats, Steps
from guardtrain.log.format.series import Series


def most_spilled(series: Series) -> float:
    """Return the most that was on disk at once, in MiB."""
    curves = (series.curves.get(tag) for tag in (SPILLED, VALIDATION + SPILLED))
    return max((curve.peak.value for curve in curves if curve), default=0.0)


def with_spilled(used: Curve, spilled: Curve | None) -> Curve:
    """Return the host's curve as it would have been had nothing been spilled. Both curves have the same x-axis."""
    if not (used and spilled):
        return used
    # A step's point may have been read before a spill at that step, and would then count those bytes twice.
    fallen = np.maximum(-np.diff(used.values, prepend=np.inf), 0)
    on_disk = np.minimum(_spilled_at(spilled, used.steps), _spilled_at(spilled, used.steps - 1) + fallen)
    return Curve.of(used.steps, used.values + on_disk)


def spilled_between(spilled: Curve | None, first: int, last: int) -> Curve:
    """Return the points of what was spilled from step `first` to step `last`, with one at each end."""
    spilled = spilled or Curve.of([first], [0.0])
    ends = _spilled_at(spilled, np.array([first, last]))
    inside = spilled.between(first, last)
    return Curve.of([first, *inside.steps, last], [ends[0], *inside.values, ends[1]])


def _spilled_at(spilled: Curve, steps: Steps) -> Floats:
    return np.where(steps < spilled.first.step, 0.0, spilled.held_at(steps))
