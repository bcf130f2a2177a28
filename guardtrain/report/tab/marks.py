"""The marks on a run's charts: its events, and the deaths of its attempts. Each lies on its own attempt's curve."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from guardtrain.common.text import terminal_text
from guardtrain.log.format.curves import VALIDATION, main_tag
from guardtrain.log.format.logged_event import LoggedEvent
from guardtrain.log.format.stage_log import StageLog

Mark = dict[str, Any]

_DEATHS = ("killed", "silent", "crashed", "terminated")


class ShownEvent(NamedTuple):
    """An event that the page lists.

    Attributes:
        number: Its number in that list.
        stands: Whether it is a leak that stands.
    """

    number: int
    stage: StageLog
    event: LoggedEvent
    stands: bool


class Marks:
    """Places the marks of one run.

    Args:
        stages: The stages on the main x-axis.
        devices: The host and the kinds of device that have a chart.
    """

    def __init__(self, stages: list[StageLog], events: list[ShownEvent], devices: list[str]) -> None:
        self._stages = stages
        self._events = [shown for shown in events if shown.stage in stages]
        self._devices = devices

    def by_step(self, device: str, ranks: Collection[int], *, main_rank: int) -> list[Mark]:
        """Return the marks of a chart of those ranks. Any other rank's event lies on the curve of `main_rank`."""
        marks = []
        for shown in self._of_device(device):
            rank = shown.event.rank if shown.event.rank in ranks else main_rank
            event = shown.event
            level = shown.stage.of_rank(rank).level_at(event, device)
            if level is not None:
                marks.append(_event_mark(shown, event.step, level))
        for stage in self._stages:
            curve = stage.of_rank(main_rank).curve(main_tag(device))
            if curve and stage.state in _DEATHS:
                marks.append(_death_mark(stage, stage.last_step, curve.last.value))
        return marks

    def by_batch(self, device: str, rank: int) -> list[Mark]:
        """Return the marks of the chart of the last attempt's validation."""
        stage = self._stages[-1]
        series = stage.of_rank(rank).series
        curve = series.curves[VALIDATION + main_tag(device)]
        marks = [
            _event_mark(shown, shown.event.batch, curve.at(shown.event.batch))
            for shown in self._of_device(device)
            if shown.stage is stage and shown.event.batch is not None
        ]
        if stage.state in _DEATHS and series.is_validating_after(stage.last_step):
            marks.append(_death_mark(stage, *curve.last))
        return marks

    def _of_device(self, device: str) -> Iterator[ShownEvent]:
        return (shown for shown in self._events if shown.event.charted_on(self._devices) == device)


def _event_mark(shown: ShownEvent, x: int, level: float) -> Mark:
    kind = terminal_text(shown.event.kind)
    rank = f" on rank {shown.event.rank}" if shown.stage.world_size > 1 else ""
    text = f"{kind}{rank}: {terminal_text(shown.event.card.headline)}"
    return {"x": x, "y": round(level, 2), "kind": kind, "number": shown.number, "stands": shown.stands, "text": text}


def _death_mark(stage: StageLog, x: int, level: float) -> Mark:
    text = terminal_text(f"The {stage.kind} {stage.ending}.")
    return {"x": x, "y": round(level, 2), "kind": "death", "number": None, "stands": False, "text": text}
