"""Laying out a plot as lines, labels and marks, for the picture under `guard/chart`."""

import bisect
import math
from dataclasses import dataclass, field

from guardtrain.log.format.curves import Curve, device_title, main_tag, size_tag
from guardtrain.log.format.logged_event import LoggedEvent
from guardtrain.report.summary import RunSummary

MARK_RADIUS = 9
INK, FAINT, GRID = "#1f2937", "#6b7280", "#e5e7eb"
BLUE, ORANGE, GREEN, RED, PURPLE = "#0072b2", "#b86e00", "#00805e", "#c62828", "#7b4fa3"
_LEFT, _TOP, _RIGHT_MARGIN, _BOTTOM_MARGIN = 60, 38, 26, 42
_KIND_COLOURS = {"leak": RED, "stop": INK, "oom": INK, "growth": ORANGE, "release": GREEN, "checkpoint": GREEN}
_KIND_COLOURS |= {"fallback": PURPLE, "restore": PURPLE}
_MOST_MARKS = 50

Point = tuple[float, float]
Size = tuple[int, int]


@dataclass
class Plot:
    """Shapes in pixels from the top left.

    Attributes:
        lines: Points, colour and width.
        labels: Position, text, colour, and which of its "start", "middle" and "end" lies there.
        marks: The centre of a disc, its number and its event.
    """

    size: Size
    lines: list[tuple[list[Point], str, float]] = field(default_factory=list)
    labels: list[tuple[Point, str, str, str]] = field(default_factory=list)
    marks: list[tuple[Point, int, LoggedEvent]] = field(default_factory=list)


def kind_colour(kind: str) -> str:
    return _KIND_COLOURS.get(kind, FAINT)


def memory_plots(summary: RunSummary, size: Size) -> list[Plot]:
    """One plot for the host and one for a device. Each event is marked on the one that it is about."""
    plots, devices = [], summary.devices
    events = list(enumerate((event for part in summary.main_parts for event in part.events), start=1))[:_MOST_MARKS]
    for device in devices:
        names = ["used", "used_worst_rank", "workers"] if device == "host" else ["allocated", "reserved", "peak"]
        tags = {name.removeprefix("used_").replace("_", " "): size_tag(device, name) for name in names}
        series = {
            name: summary.curves(tag) for name, tag in tags.items() if name == names[0] or summary.peak(tag)[1] > 0
        }
        title = f"{device_title(device)} (MiB)"
        limits = summary.curves(size_tag(device, "limit"))
        # A limit far above would press the curve flat.
        if near := [each for each in limits if each.peak[1] <= 2 * summary.peak(main_tag(device))[1]]:
            series["limit"] = near
        marked = [(number, event) for number, event in events if event.charted_on(devices) == device]
        plots.append(_lay_out(summary, title, Plot(size), series, marked))
    return plots


def _lay_out(
    summary: RunSummary, title: str, plot: Plot, series: dict[str, list[Curve]], events: list[tuple[int, LoggedEvent]]
) -> Plot:
    right, bottom = plot.size[0] - _RIGHT_MARGIN, plot.size[1] - _BOTTOM_MARGIN
    curves = {name: [curve.points for curve in pieces] for name, pieces in series.items()}
    points = [point for pieces in curves.values() for piece in pieces for point in piece]
    steps = [*(step for step, _ in points), *(event.step for _, event in events), summary.main_parts[-1].last_step]
    first, last = min(steps), max(max(steps), min(steps) + 1)
    low, high = min(value for _, value in points), max(value for _, value in points)
    margin = max(0.06 * (high - low), 0.05 * abs(high), 0.5)  # so that noise on a flat curve looks flat
    low, high = (max(0.0, low - margin) if low >= 0 else low - margin), high + margin

    def place(step: float, value: float) -> Point:
        x = _LEFT + (right - _LEFT) * (step - first) / (last - first)
        return x, bottom - (bottom - _TOP) * (value - low) / (high - low)

    plot.labels += [((12, 16), title, INK, "start"), (((_LEFT + right) / 2, bottom + 31), "step", FAINT, "middle")]
    for value in _ticks(low, high, most=6):
        plot.lines.append(([place(first, value), place(last, value)], GRID, 1))
        plot.labels.append(((_LEFT - 8, place(first, value)[1]), f"{value:,}", FAINT, "end"))
    plot.lines.append(([(_LEFT, bottom), (right, bottom)], FAINT, 1))
    plot.labels += [
        ((place(step, low)[0], bottom + 14), f"{step:,}", FAINT, "middle")
        for step in _ticks(first, last, most=plot.size[0] // 100)
    ]
    legend_end = right
    for (name, pieces), colour in reversed(list(zip(curves.items(), (BLUE, ORANGE, GREEN, RED), strict=False))):
        colour = RED if name == "limit" else colour
        for piece in pieces:
            plot.lines.append(([place(*point) for point in piece], colour, 2))
        plot.labels.append(((legend_end, 16), name, colour, "end"))
        legend_end -= 7 * len(name) + 12
    main = sorted(point for piece in next(iter(curves.values())) for point in piece)
    for number, event in events:
        nearest = main[max(0, bisect.bisect_right(main, (event.step, math.inf)) - 1)]
        _add_mark(plot, place(event.step, nearest[1]), number, event)
    return plot


def _add_mark(plot: Plot, on_curve: Point, number: int, event: LoggedEvent) -> None:
    """Put a disc near its point, clear of the other discs, with a line to the point."""
    x, y = on_curve
    pitch = 2 * MARK_RADIUS + 3
    spots = [(x + pitch * across, y + pitch * down) for across in range(-8, 9) for down in range(-8, 9) if down]
    free = [
        spot
        for spot in spots
        if _LEFT <= spot[0] <= plot.size[0] - MARK_RADIUS
        and 36 <= spot[1] <= plot.size[1] - _BOTTOM_MARGIN - MARK_RADIUS
        if all(math.dist(spot, other) >= pitch - 1 for other, _, _ in plot.marks)
    ]
    spot = min(free or [on_curve], key=lambda each: 1.5 * abs(each[0] - x) + abs(each[1] - y + pitch))
    plot.lines.append(([on_curve, spot], kind_colour(event.kind), 1))
    plot.marks.append((spot, number, event))


def _ticks(low: float, high: float, *, most: int) -> range:
    """Round, whole numbers, with at most `most` gaps."""
    rough = max(1.0, (high - low) / most)
    unit = 10 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    return range(math.ceil(low / gap) * gap, math.floor(high) + 1, gap)
