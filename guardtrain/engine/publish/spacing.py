"""Spacing the log's larger records, so that their number grows only with the logarithm of a run's length."""

from collections.abc import Sequence

_STEPS_SHARE = 0.005
_RISE_SHARE = 0.02
_LEAST_RISE_MIB = 4


class Spacing:
    """A record is due after a share of the steps so far, or at a new height. Both shares are times `sparseness`."""

    def __init__(self, sparseness: float = 1.0) -> None:
        self._sparseness = sparseness
        self._steps = 0
        self._highest: Sequence[float] = (0, 0)

    def has_waited(self, steps: int) -> bool:
        return steps - self._steps >= max(1, _STEPS_SHARE * self._sparseness * self._steps)

    def has_risen(self, levels_mib: Sequence[float]) -> bool:
        pairs = zip(levels_mib, self._highest, strict=True)
        return any(
            level - top > max(_LEAST_RISE_MIB, _RISE_SHARE * self._sparseness**0.5 * top) for level, top in pairs
        )

    def note(self, steps: int, levels_mib: Sequence[float]) -> None:
        self._steps, self._highest = steps, tuple(map(max, self._highest, levels_mib))
