"""Curves of any length in bounded memory, with no peak lost, and their tags."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Steps = NDArray[np.int64]
Floats = NDArray[np.float64]
Window = tuple[float, float]  # the first and the last step of a zoom

MOST_POINTS = 2**18  # a curve of this many points takes 4 MiB
UNSEEN_SHARE = 0.005  # a change by less than this share of a curve's height would not show on a chart
_MOST_ADDED = 30  # the points that `simplify` may keep besides the ends and the peak
HIGHEST_STEP = 2**53 - 1  # a browser counts no further, so a higher step is damage

VALIDATION = "validation/"  # begins the tags whose x-axis counts a fit's validation batches
SPILLED = "memory/host/spilled_mib"  # is no part of `used`, and has no point before the first spill
STEPS_LEFT = "memory/steps_left"
RUNG = "compile/rung"
GRAPHS = "compile/graphs"


class CurvePoint(NamedTuple):
    """One point of a curve."""

    step: int
    value: float


class Curve:
    """Points in the order of their steps. Past `most_points`, only its outline is kept."""

    def __init__(self, most_points: int = MOST_POINTS) -> None:
        self._most_points = most_points
        self.steps: Steps = np.empty(0, np.int64)
        self.values: Floats = np.empty(0)

    @classmethod
    def of(cls, steps: ArrayLike, values: ArrayLike) -> "Curve":
        """Make a curve of these points."""
        curve = cls()
        curve.extend(steps, values)
        return curve

    def __len__(self) -> int:
        return len(self.steps)

    def extend(self, steps: ArrayLike, values: ArrayLike) -> None:
        """Add points, leaving out those with a value that is not finite or a step that is out of range."""
        steps = np.asarray(steps, np.int64)
        values = np.asarray(values, np.float64)
        is_sound = np.isfinite(values) & (steps >= 0) & (steps <= HIGHEST_STEP)
        self.steps = np.concatenate([self.steps, steps[is_sound]])
        self.values = np.concatenate([self.values, values[is_sound]])
        if (self.steps[1:] < self.steps[:-1]).any():
            self._select(np.argsort(self.steps, kind="stable"))
        if len(self) > self._most_points:
            self._select(_outline(self.steps, self.values, self._most_points // 4))

    def with_points(self, steps: ArrayLike, values: ArrayLike) -> "Curve":
        """Return a copy that has these points too."""
        curve = self._part(slice(None))
        curve.extend(steps, values)
        return curve

    def between(self, first: float, last: float) -> "Curve":
        """Return the points from step `first` to step `last`, both included."""
        return self._part((self.steps >= first) & (self.steps <= last))

    def outline(self, most_points: int, window: Window | None = None) -> "Curve":
        """Return about `most_points` highs, lows and jumps of the whole curve, and as many more within `window`."""
        kept = _outline(self.steps, self.values, most_points)
        if window:
            inside = slice(*np.searchsorted(self.steps, window))
            kept[inside] |= _outline(self.steps[inside], self.values[inside], most_points)
        return self._part(kept)

    def at(self, step: float) -> float:
        """Return the height of the line through the points. Of several points at one step, the first counts."""
        after = min(int(np.searchsorted(self.steps, step)), len(self) - 1)
        around = slice(max(0, after - 1), after + 1)
        return float(np.interp(step, self.steps[around], self.values[around]))

    def held_at(self, steps: Steps) -> Floats:
        """Return the value in force at each of `steps`, for a curve that is written only when it changes."""
        latest = np.searchsorted(self.steps, steps, side="right") - 1
        return self.values[np.maximum(latest, 0)]

    @property
    def points(self) -> list[tuple[int, float]]:
        return list(zip(self.steps.tolist(), self.values.tolist(), strict=True))

    @property
    def first(self) -> CurvePoint:
        return self._point(0)

    @property
    def last(self) -> CurvePoint:
        return self._point(-1)

    @property
    def peak(self) -> CurvePoint:
        return self._point(int(self.values.argmax()))

    def _point(self, index: int) -> CurvePoint:
        return CurvePoint(int(self.steps[index]), float(self.values[index]))

    def _part(self, chosen: NDArray[np.bool_] | slice) -> "Curve":
        """Return a curve of some of the points, which need no checking."""
        part = Curve()
        part.steps = self.steps[chosen]
        part.values = self.values[chosen]
        return part

    def _select(self, chosen: NDArray[Any]) -> None:
        self.steps = self.steps[chosen]
        self.values = self.values[chosen]


def simplify(points: Sequence[tuple[int, float]]) -> Sequence[tuple[int, float]]:
    """Return the few points that a chart needs to look like all of them, with both ends and the peak.

    The point that is furthest from the line so far is added, for as long as that shows. Each further point has to be
    further off than the one before had to be, so that noise does not fill the log.
    """
    if len(points) <= 2:
        return points
    steps, values = np.array(points).T
    kept = np.zeros(len(points), bool)
    kept[[0, -1, int(values.argmax())]] = True
    unseen = UNSEEN_SHARE * np.abs(values).max()
    for added in range(_MOST_ADDED):
        errors = np.abs(values - np.interp(steps, steps[kept], values[kept]))
        if not errors.max() > unseen * (1 + added / 3):
            break
        kept[errors.argmax()] = True
    return [points[index] for index in np.flatnonzero(kept).tolist()]


def _outline(steps: Steps, values: Floats, most: int) -> NDArray[np.bool_]:
    """Mark about `most` points: the highest and the lowest of each stretch of steps, and the largest jumps."""
    if len(steps) <= most:
        return np.ones(len(steps), bool)
    return _highest(steps, values, most // 2) | _highest(steps, -values, most // 2) | _jumps(values, most // 4)


def _jumps(values: Floats, most: int) -> NDArray[np.bool_]:
    """Mark both ends of the largest jumps, since a jump with only one end would be drawn as a slope."""
    sizes = np.abs(np.diff(values))
    visible = np.flatnonzero(sizes > UNSEEN_SHARE * np.abs(values).max())
    if len(visible) > most:
        visible = visible[np.argpartition(-sizes[visible], most)[:most]]
    kept = np.zeros(len(values), bool)
    kept[visible] = True
    kept[visible + 1] = True
    return kept


def _highest(steps: Steps, values: Floats, most: int) -> NDArray[np.bool_]:
    """Mark both ends, and the first highest point of each of about `most` stretches of steps."""
    # A stretch is a power of two long, so its bounds stay where they are as the curve grows.
    stretches = steps >> (int(steps[-1] - steps[0]) // most).bit_length()
    starts = np.flatnonzero(np.diff(stretches, prepend=-1))
    lengths = np.diff(starts, append=len(steps))
    highs = np.repeat(np.maximum.reduceat(values, starts), lengths)
    tops = np.flatnonzero(values == highs)
    is_first_of_stretch = np.diff(stretches[tops], prepend=-1) > 0
    kept = np.zeros(len(steps), bool)
    kept[tops[is_first_of_stretch]] = True
    kept[[0, -1]] = True
    return kept


def size_tag(device: str, name: str) -> str:
    """Return the tag of a curve in MiB. `device` is ``"host"``, or a kind of device such as ``"cuda"``."""
    return f"memory/{device}/{name}_mib"


def main_tag(device: str) -> str:
    """Return the tag of the curve that has a point for every step."""
    return size_tag(device, "used" if device == "host" else "allocated")


def worst_rank_tag(device: str) -> str:
    """Return the tag of the main curve's highest value among all ranks."""
    return main_tag(device).removesuffix("_mib") + "_worst_rank_mib"


def is_our_tag(tag: str) -> bool:
    """Tell whether a tag is that of one of the guard's curves."""
    tag = tag.removeprefix(VALIDATION)
    is_size = tag.startswith("memory/") and tag.endswith("_mib") and tag.count("/") == 2
    return is_size or tag in (STEPS_LEFT, RUNG, GRAPHS)


def devices(tags: Collection[str]) -> list[str]:
    """Return ``"host"``, and then each kind of device that has a curve among `tags`."""
    tags = [tag.removeprefix(VALIDATION) for tag in tags]
    kinds = {tag.split("/")[1] for tag in tags if tag.startswith("memory/") and tag.endswith("/allocated_mib")}
    return ["host", *sorted(kind for kind in kinds if kind.isalnum() and kind != "host")]


def device_title(device: str) -> str:
    return "Host" if device == "host" else device.upper()
