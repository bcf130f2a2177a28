"""Curves of any length in bounded memory, with no peak lost."""

import math
from collections.abc import Collection

_MOST_POINTS = 1024


class Curve:
    """Keeps the highest point of each stretch of steps. Stretches double in length as the curve grows."""

    def __init__(self) -> None:
        self._highest: dict[int, tuple[int, float]] = {}
        self._shift = 0
        self._first: tuple[int, float] | None = None
        self.last = (0, math.nan)

    def add(self, step: int, value: float) -> None:
        """Add a point, whose value must be finite."""
        self.last = point = (step, value)
        stretch = step >> self._shift
        held = self._highest.get(stretch)
        if held is None:
            self._first = self._first or point
            self._highest[stretch] = point
            while len(self._highest) > _MOST_POINTS:
                self._shift += 1
                by_height = sorted(self._highest.values(), key=lambda each: each[1])
                self._highest = {each[0] >> self._shift: each for each in by_height}
        elif value > held[1]:
            self._highest[stretch] = point

    @property
    def points(self) -> list[tuple[int, float]]:
        return sorted({self._first, *self._highest.values(), self.last}) if self._first else []

    @property
    def peak(self) -> tuple[int, float]:
        return max(self.points, key=lambda point: point[1])


def worst_rank_tag(device: str) -> str:
    return main_tag(device).removesuffix("_mib") + "_worst_rank_mib"


def main_tag(device: str) -> str:
    """The curve of the host or a device that has a point for every step."""
    return "memory/host/used_mib" if device == "host" else f"memory/{device}/allocated_mib"


def devices(tags: Collection[str]) -> list[str]:
    """``"host"``, then each kind of device that has a curve."""
    kinds = {tag.split("/")[1] for tag in tags if tag.startswith("memory/") and tag.endswith("/allocated_mib")}
    return ["host", *sorted(kind for kind in kinds if kind.isalnum() and kind != "host")]
