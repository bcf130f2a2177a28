"""Curves of any length in bounded memory, with no peak lost, and their tags."""

from collections.abc import Collection

import numpy as np
from numpy.typing import ArrayLike, NDArray

Steps = NDArray[np.int64]
Values = NDArray[np.float64]

MOST_POINTS = 2**18
_HIGHEST_STEP = 2**53  # a browser counts no further, so a higher one is damage
VALIDATION = "validation/"  # begins the tags whose x-axis counts a fit's validation batches
STEPS_LEFT, RUNG, GRAPHS = "memory/steps_left", "compile/rung", "compile/graphs"


class Curve:
    """Points in the order of their steps. Past `most_points`, it keeps the highest of each stretch of steps."""

    def __init__(self, most_points: int = MOST_POINTS) -> None:
        self._most_points = most_points
        self.steps: Steps = np.empty(0, np.int64)
        self.values: Values = np.empty(0)

    @classmethod
    def of(cls, steps: ArrayLike, values: ArrayLike) -> "Curve":
        return cls().extend(steps, values)

    def __len__(self) -> int:
        return len(self.steps)

    def extend(self, steps: ArrayLike, values: ArrayLike) -> "Curve":
        """Points that are not finite are left out."""
        steps, values = np.asarray(steps, np.int64), np.asarray(values, np.float64)
        is_sound = np.isfinite(values) & (steps >= 0) & (steps < _HIGHEST_STEP)
        steps, values = np.concatenate([self.steps, steps[is_sound]]), np.concatenate([self.values, values[is_sound]])
        if (steps[1:] < steps[:-1]).any():
            order = np.argsort(steps, kind="stable")
            steps, values = steps[order], values[order]
        if len(steps) > self._most_points:
            kept = _highest(steps, values, self._most_points // 2)
            steps, values = steps[kept], values[kept]
        self.steps, self.values = steps, values
        return self

    def with_points(self, steps: ArrayLike, values: ArrayLike) -> "Curve":
        """A copy."""
        return Curve.of(self.steps, self.values).extend(steps, values)

    def between(self, first: float, last: float) -> "Curve":
        inside = (self.steps >= first) & (self.steps <= last)
        return Curve.of(self.steps[inside], self.values[inside])

    def outline(self, most_points: int, window: tuple[float, float] | None = None) -> "Curve":
        """The highest and the lowest point of each stretch, and as many more within `window`."""
        kept = np.zeros(len(self), bool)
        for first, stop in {(0, len(self)), tuple(np.searchsorted(self.steps, window)) if window else (0, 0)}:
            steps, values = self.steps[first:stop], self.values[first:stop]
            for sign in (1, -1):
                kept[first:stop] |= len(steps) <= most_points or _highest(steps, sign * values, most_points // 2)
        return Curve.of(self.steps[kept], self.values[kept])

    def held_at(self, steps: Steps) -> Values:
        """For a curve that is written only when it changes."""
        return self.values[np.maximum(np.searchsorted(self.steps, steps, side="right") - 1, 0)]

    @property
    def points(self) -> list[tuple[int, float]]:
        return list(zip(self.steps.tolist(), self.values.tolist(), strict=True))

    @property
    def first(self) -> tuple[int, float]:
        return self._point(0)

    @property
    def last(self) -> tuple[int, float]:
        return self._point(-1)

    @property
    def peak(self) -> tuple[int, float]:
        return self._point(int(self.values.argmax()))

    def _point(self, index: int) -> tuple[int, float]:
        return int(self.steps[index]), float(self.values[index])


def _highest(steps: Steps, values: Values, most: int) -> NDArray[np.bool_]:
    """Marks both ends, and the first highest point of each of about `most` stretches."""
    stretches = steps >> (int(steps[-1] - steps[0]) // most).bit_length()
    starts = np.flatnonzero(np.diff(stretches, prepend=-1))
    tops = np.flatnonzero(values == np.repeat(np.maximum.reduceat(values, starts), np.diff(starts, append=len(steps))))
    kept = np.zeros(len(steps), bool)
    kept[tops[np.diff(stretches[tops], prepend=-1) > 0]] = kept[[0, -1]] = True
    return kept


def size_tag(device: str, name: str) -> str:
    return f"memory/{device}/{name}_mib"


def main_tag(device: str) -> str:
    """The curve of the host or a device that has a point for every step."""
    return size_tag(device, "used" if device == "host" else "allocated")


def worst_rank_tag(device: str) -> str:
    return main_tag(device).removesuffix("_mib") + "_worst_rank_mib"


def is_our_tag(tag: str) -> bool:
    tag = tag.removeprefix(VALIDATION)
    is_size = tag.startswith("memory/") and tag.endswith("_mib") and tag.count("/") == 2
    return is_size or tag in (STEPS_LEFT, RUNG, GRAPHS)


def devices(tags: Collection[str]) -> list[str]:
    """``"host"``, then each kind of device that has a curve."""
    tags = [tag.removeprefix(VALIDATION) for tag in tags]
    kinds = {tag.split("/")[1] for tag in tags if tag.startswith("memory/") and tag.endswith("/allocated_mib")}
    return ["host", *sorted(kind for kind in kinds if kind.isalnum() and kind != "host")]


def device_title(device: str) -> str:
    return "Host" if device == "host" else device.upper()
