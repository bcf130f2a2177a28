"""Laying out a plot as lines, labels and marks, which `picture` then draws. Positions are pixels from the top left."""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from guardtrain.log.format.curves import Curve, device_title, main_tag, size_tag
from guardtrain.log.format.logged_event import LoggedEvent
from guardtrain.report.summary import RunSummary

INK = "#1f2937"
FAINT = "#6b7280"
GRID = "#e5e7eb"
BLUE = "#0072b2"
ORANGE = "#b86e00"
GREEN = "#00805e"
RED = "#c62828"
PURPLE = "#7b4fa3"
TEAL = "#0e7c8c"
_CURVE_COLOURS = (BLUE, ORANGE, GREEN)
_KIND_COLOURS = {
    "leak": RED,
    "stop": INK,
    "oom": INK,
    "growth": ORANGE,
    "release": GREEN,
    "checkpoint": GREEN,
    "fallback": PURPLE,
    "restore": PURPLE,
    "spill": TEAL,
}

# The name in the legend and the name in the tag of each curve. The main curve comes first.
_HOST_CURVES = {"used": "used", "worst rank": "used_worst_rank", "workers": "workers"}
_DEVICE_CURVES = {"allocated": "allocated", "reserved": "reserved", "peak": "peak"}

MARK_RADIUS = 9
_LEFT_MARGIN = 60
_RIGHT_MARGIN = 26
_TOP_MARGIN = 38
_BOTTOM_MARGIN = 42
_TITLE_Y = 16
_HIGHEST_MARK_Y = 36  # a higher mark would cover the title
_MOST_MARKS = 50

Point = tuple[float, float]
Size = tuple[int, int]
Anchor = Literal["start", "middle", "end"]


class PlotLine(NamedTuple):
    """A line through some points."""

    points: list[Point]
    colour: str
    width: float


class PlotLabel(NamedTuple):
    """A text whose start, middle or end lies at a point."""

    point: Point
    text: str
    colour: str
    anchor: Anchor


class EventMark(NamedTuple):
    """A numbered disc that stands for an event."""

    centre: Point
    number: int
    event: LoggedEvent


@dataclass
class Plot:
    """The shapes of one plot."""

    size: Size
    lines: list[PlotLine] = field(default_factory=list)
    labels: list[PlotLabel] = field(default_factory=list)
    marks: list[EventMark] = field(default_factory=list)

    @property
    def right(self) -> int:
        """The x at which the curves end."""
        return self.size[0] - _RIGHT_MARGIN

    @property
    def bottom(self) -> int:
        """The y of the axis of steps."""
        return self.size[1] - _BOTTOM_MARGIN


class _Axes:
    """The range of steps and of values that a plot shows."""

    def __init__(self, plot: Plot, steps: list[int], values: list[float]) -> None:
        self._plot = plot
        self.first = min(steps)
        self.last = max(max(steps), self.first + 1)
        lowest = min(values)
        highest = max(values)
        margin = max(0.06 * (highest - lowest), 0.05 * abs(highest), 0.5)  # so that noise on a flat curve looks flat
        self.low = max(0.0, lowest - margin) if lowest >= 0 else lowest - margin
        self.high = highest + margin

    def x(self, step: float) -> float:
        return _LEFT_MARGIN + (self._plot.right - _LEFT_MARGIN) * (step - self.first) / (self.last - self.first)

    def y(self, value: float) -> float:
        bottom = self._plot.bottom
        return bottom - (bottom - _TOP_MARGIN) * (value - self.low) / (self.high - self.low)


def kind_colour(kind: str) -> str:
    """Return the colour of the marks of one kind of event."""
    return _KIND_COLOURS.get(kind, FAINT)


def memory_plots(summary: RunSummary, size: Size) -> list[Plot]:
    """Lay out a plot for the host and one for each device. An event is marked on the plot that it is about."""
    devices = summary.devices
    events = [event for stage in summary.main_stages for event in stage.events]
    numbered = list(enumerate(events[:_MOST_MARKS], start=1))
    plots = []
    for device in devices:
        own_events = {number: event for number, event in numbered if event.charted_on(devices) == device}
        plots.append(_lay_out(summary, device, size, own_events))
    return plots


def _lay_out(summary: RunSummary, device: str, size: Size, events: dict[int, LoggedEvent]) -> Plot:
    plot = Plot(size)
    curves = _curves_to_draw(summary, device)
    points = [point for pieces in curves.values() for piece in pieces for point in piece.points]
    steps = [step for step, _ in points]
    steps += [event.step for event in events.values()]
    steps.append(summary.main_stages[-1].last_step)
    axes = _Axes(plot, steps, [value for _, value in points])
    plot.labels.append(PlotLabel((12, _TITLE_Y), f"{device_title(device)} (MiB)", INK, "start"))
    _add_grid(plot, axes)
    _add_curves(plot, axes, curves)
    for number, event in events.items():
        stage = next(stage for stage in summary.main_stages if event in stage.events)
        level = stage.level_at(event, device) or axes.low
        _add_mark(plot, (axes.x(event.step), axes.y(level)), number, event)
    return plot


def _curves_to_draw(summary: RunSummary, device: str) -> dict[str, list[Curve]]:
    """Return the pieces of each curve, one for each restart, by the curve's name in the legend."""
    names = _HOST_CURVES if device == "host" else _DEVICE_CURVES
    curves = {}
    for legend, name in names.items():
        tag = size_tag(device, name)
        if tag == main_tag(device) or summary.peak(tag).value > 0:
            curves[legend] = summary.curves(tag)
    highest_limit = 2 * summary.peak(main_tag(device)).value  # a limit far above would press the curve flat
    near_limits = [limit for limit in summary.curves(size_tag(device, "limit")) if limit.peak.value <= highest_limit]
    if near_limits:
        curves["limit"] = near_limits
    return curves


def _add_grid(plot: Plot, axes: _Axes) -> None:
    plot.labels.append(PlotLabel(((_LEFT_MARGIN + plot.right) / 2, plot.bottom + 31), "step", FAINT, "middle"))
    for value in _ticks(axes.low, axes.high, most=6):
        y = axes.y(value)
        plot.lines.append(PlotLine([(_LEFT_MARGIN, y), (plot.right, y)], GRID, width=1))
        plot.labels.append(PlotLabel((_LEFT_MARGIN - 8, y), f"{value:,}", FAINT, "end"))
    plot.lines.append(PlotLine([(_LEFT_MARGIN, plot.bottom), (plot.right, plot.bottom)], FAINT, width=1))
    for step in _ticks(axes.first, axes.last, most=plot.size[0] // 100):
        plot.labels.append(PlotLabel((axes.x(step), plot.bottom + 14), f"{step:,}", FAINT, "middle"))


def _ticks(low: float, high: float, *, most: int) -> range:
    """Return round, whole numbers from `low` to `high`, with at most `most` gaps."""
    rough = max(1.0, (high - low) / most)
    unit = 10 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    return range(math.ceil(low / gap) * gap, math.floor(high) + 1, gap)


def _add_curves(plot: Plot, axes: _Axes, curves: dict[str, list[Curve]]) -> None:
    """Add the curves and their legend, from the last to the first, so that the main curve lies on top."""
    legend_end = plot.right
    for index, name in reversed(list(enumerate(curves))):
        colour = RED if name == "limit" else _CURVE_COLOURS[index]
        for piece in curves[name]:
            points = [(axes.x(step), axes.y(value)) for step, value in piece.points]
            plot.lines.append(PlotLine(points, colour, width=2))
        plot.labels.append(PlotLabel((legend_end, _TITLE_Y), name, colour, "end"))
        legend_end -= 7 * len(name) + 12  # about the name's width, and a gap


def _add_mark(plot: Plot, on_curve: Point, number: int, event: LoggedEvent) -> None:
    """Put a disc near its point, clear of the other discs, with a line to the point."""
    x, y = on_curve
    pitch = 2 * MARK_RADIUS + 3

    def is_free(spot: Point) -> bool:
        fits_across = _LEFT_MARGIN <= spot[0] <= plot.size[0] - MARK_RADIUS
        fits_down = _HIGHEST_MARK_Y <= spot[1] <= plot.bottom - MARK_RADIUS
        return fits_across and fits_down and all(math.dist(spot, mark.centre) >= pitch - 1 for mark in plot.marks)

    def distance_from_just_above(spot: Point) -> float:
        return 1.5 * abs(spot[0] - x) + abs(spot[1] - y + pitch)

    spots = [(x + pitch * across, y + pitch * down) for across in range(-8, 9) for down in range(-8, 9) if down]
    centre = min(filter(is_free, spots), key=distance_from_just_above, default=on_curve)
    plot.lines.append(PlotLine([on_curve, centre], kind_colour(event.kind), width=1))
    plot.marks.append(EventMark(centre, number, event))
