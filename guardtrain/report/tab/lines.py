"""The lines of a chart, as the data that the page draws. Sizes are in MiB."""

from collections.abc import Mapping
from typing import Any

from guardtrain.log.format.curves import Curve, Window

Chart = dict[str, Any]
ChartLine = dict[str, Any]
Pieces = Mapping[int, Curve]  # the curve of each attempt that has one, by the attempt's number

_MOST_MARKS = 250  # more marks of epochs or of validation runs would only tint the chart


def as_line(name: str, role: str, pieces: Pieces, **style: object) -> ChartLine:
    """Return a line with a piece for each attempt. Its `style` may name the `rank` whose colour it has."""
    drawn = [
        {"attempt": attempt, "x": curve.steps.tolist(), "y": curve.values.round(2).tolist()}
        for attempt, curve in pieces.items()
        if curve
    ]
    return {"name": name, "role": role, "pieces": drawn, **style}


def if_few(steps: list[int], window: Window | None) -> list[int]:
    """Return the steps to mark: all if they are few, or else those within `window` if they are few, or else none."""
    if len(steps) <= _MOST_MARKS:
        return steps
    first, last = window or (0, float("inf"))
    inside = [step for step in steps if first - 1 <= step <= last]
    return inside if len(inside) <= _MOST_MARKS else []
