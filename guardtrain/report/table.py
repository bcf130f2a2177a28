"""The table of runs, for `guardtrain report --all` and for the Memory tab."""

from collections.abc import Iterable
from typing import NamedTuple

from guardtrain.common.sizes import MIB, format_size
from guardtrain.common.text import terminal_text
from guardtrain.log.read.index import Unreadable
from guardtrain.report.headline import Tone, headline_of
from guardtrain.report.levels import PeakAndGrowth, peak_and_growth
from guardtrain.report.printout import clock_time, short_path
from guardtrain.report.summary import RunSummary

COLUMNS = ("Run", "Started", "State", "Step", "Peak", "Growth", "Verdict")
UNREADABLE = "unreadable"
_GRAVITY = {"fine": 0, "doubtful": 1, "bad": 2}
_GRAVITY_OF_A_LEAK = 3


class Row(NamedTuple):
    """One line of the table.

    Attributes:
        cells: The text of each column.
        figures: The number by which a column is sorted, where that is not its text.
    """

    cells: dict[str, str]
    figures: dict[str, float]
    tone: Tone
    has_leak: bool


def row_of(summary: RunSummary, name: str | None = None) -> Row:
    """Return a run's line. `name` replaces the path of the run's folder."""
    decisive = summary.decisive
    headline = headline_of(summary)
    name = name or short_path(decisive.folder)
    if decisive.name:
        name += f" ({decisive.name})"
    started = summary.stages[0].first_time
    step = summary.main_stages[-1].last_step
    worst = {device: peak_and_growth(summary, device) for device in summary.devices}
    cells = {
        "Run": name,
        "Started": clock_time(started),
        "State": decisive.state,
        "Step": f"{step:,}",
        "Peak": ", ".join(_peak(device, worst[device], decisive.world_size) for device in worst),
        "Growth": ", ".join(_growth(device, worst[device]) for device in worst),
        "Verdict": headline.text,
    }
    figures = {
        "Started": started,
        "Step": step,
        "Peak": sum(figure.peak for figure in worst.values()),
        "Growth": sum(max(0.0, figure.growth) for figure in worst.values()),
        "Verdict": _GRAVITY_OF_A_LEAK if summary.leaks else _GRAVITY[headline.tone],
    }
    return Row(cells, figures, headline.tone, has_leak=bool(summary.leaks))


def row_of_unreadable(log: Unreadable, name: str | None = None) -> Row:
    """Return the line of a log that cannot be read, which says why."""
    cells = dict.fromkeys(COLUMNS, "") | {
        "Run": name or short_path(log.folder),
        "State": UNREADABLE,
        "Verdict": log.why,
    }
    figures = {"Started": 0.0, "Step": 0.0, "Peak": 0.0, "Growth": 0.0, "Verdict": _GRAVITY["doubtful"]}
    return Row(cells, figures, "doubtful", has_leak=False)


def as_text(rows: Iterable[Row]) -> str:
    """Return the table as `--all` prints it."""
    lines = [list(COLUMNS)]
    lines += [[terminal_text(cell).replace("\n", "\\n") for cell in row.cells.values()] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _peak(device: str, worst: PeakAndGrowth, world_size: int) -> str:
    on_rank = f" (rank {worst.rank})" if world_size > 1 else ""
    return _named(device, format_size(worst.peak * MIB) + on_rank)


def _growth(device: str, worst: PeakAndGrowth) -> str:
    return _named(device, f"+{format_size(worst.growth * MIB)}" if worst.growth >= 1 else "none")


def _named(device: str, figure: str) -> str:
    return figure if device == "host" else f"{device} {figure}"
