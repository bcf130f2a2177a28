"""A run's charts, as the data that the page draws."""

import math
import re
from collections.abc import Iterator
from typing import Any

from guardtrain.common.cards import USERS_SETTINGS
from guardtrain.common.sizes import MIB, format_size
from guardtrain.common.text import terminal_text
from guardtrain.log.format.curves import (
    GRAPHS,
    SPILLED,
    VALIDATION,
    Curve,
    Window,
    device_title,
    main_tag,
    size_tag,
    worst_rank_tag,
)
from guardtrain.log.read import old_logs
from guardtrain.report.levels import limit_of
from guardtrain.report.present import forecast_of_rank
from guardtrain.report.spills import spilled_between
from guardtrain.report.summary import RunSummary
from guardtrain.report.tab import stacks
from guardtrain.report.tab.lines import Chart, ChartLine, Pieces, as_line, if_few
from guardtrain.report.tab.marks import Marks, ShownEvent

MOST_RANKS_DRAWN = 8  # the other ranks are faint lines, which share as many points as these have
_FEWEST_FAINT_POINTS = 8
_SPILLED_NAME = "on disk, not in memory"
_BY_BATCH = "validation batch"


class Charts:
    """The charts of one run, for one of its ranks. Each curve has about `most_points`, and more within `window`.

    Args:
        ranks: All ranks, the worst first.
    """

    def __init__(
        self,
        summary: RunSummary,
        events: list[ShownEvent],
        *,
        rank: int,
        ranks: list[int],
        most_points: int,
        window: Window | None,
    ) -> None:
        self._summary = summary
        self._own = summary.of_rank(rank)
        self._rank = rank
        self._ranks = ranks
        self._most_points = most_points
        self._window = window
        self._attempts = dict(enumerate(self._own.main_stages, start=1))
        self._latest = self._own.main_stages[-1]
        self._marks = Marks(summary.main_stages, events, summary.devices)
        self._has_ranks = summary.decisive.world_size > 1

    def all(self) -> list[Chart]:
        """Return every chart. Those of the stage, the phase and the device that are in trouble come first."""
        summary = self._summary
        by_step = [self._stack_chart, self._spilled_chart, self._ranks_chart]
        by_batch = [self._validation_chart, self._validation_stack_chart, self._spilled_in_validation_chart]
        if self._latest.series.is_validating:
            makers = [self._memory_chart, *by_batch, *by_step]
        else:
            makers = [self._memory_chart, *by_step, *by_batch]
        leaking = {leak.charted_on(summary.devices) for leak in summary.leaks if summary.devices}
        devices = sorted(self._own.devices, key=lambda device: device not in leaking)
        made = [make(device) for make in makers for device in devices]
        main = [chart for chart in made if chart is not None]
        evaluations = list(self._evaluation_charts())
        charts = evaluations + main if self._is_an_evaluation_in_trouble() else main + evaluations
        if summary.peak(GRAPHS).value:
            graphs = self._line("graphs", "main", _held_to_the_end(summary, GRAPHS), isHeld=True)
            charts.append({"key": "graphs", "title": "Compiled graphs", "isCount": True, "lines": [graphs]})
        return charts

    def background(self) -> dict[str, Any]:
        """Return what every chart over steps has behind its curves."""
        stages = self._summary.main_stages
        epochs = {step for stage in stages for step in stage.series.epochs}
        validations = {step for stage in stages for step, _ in stage.series.validations}
        return {
            "epochs": if_few(sorted(epochs), self._window),
            "validations": if_few(sorted(validations), self._window),
            "restarts": [stage.first_step for stage in stages[1:]],
            "rungs": list(self._rung_bands()),
            "end": max(stage.last_step for stage in stages),
        }

    def _is_an_evaluation_in_trouble(self) -> bool:
        summary = self._summary
        if summary.decisive in summary.main_stages:
            return False
        return summary.decisive.ended != "finished" or any(evaluation.leaks for evaluation in summary.evaluations)

    # Over steps

    def _memory_chart(self, device: str) -> Chart:
        used = {attempt: stage.curve(main_tag(device)) for attempt, stage in self._attempts.items()}
        lines = [self._line(_main_name(device), "main", used, rank=self._rank)]
        others = {"reserved": size_tag(device, "reserved"), "peak": size_tag(device, "peak")}
        if len(self._ranks) == 1:
            others["worst rank"] = worst_rank_tag(device)
        for name, tag in others.items():
            lines.append(self._line(name, "other", _held_to_the_end(self._own, tag), isHeld=True))
        lines.append(self._line("with what is outside the allocator", "other", self._with_outside(device, used)))
        limits = _held_to_the_end(self._own, size_tag(device, "limit"))
        lines.append(self._line("limit", "limit", limits, isHeld=True, label=self._limit_label(device)))
        return {
            "key": device,
            "title": self._on_rank(f"{device_title(device)} memory"),
            "isMain": True,
            "marks": self._marks.by_step(device, [self._rank], main_rank=self._rank),
            "lines": [line for line in lines if line["pieces"]],
            "forecast": self._forecast(device),
        }

    def _with_outside(self, device: str, allocated: Pieces) -> Pieces:
        """Add what lies outside a device's allocator to its curves, since the limit is for both together."""
        pieces = {}
        for attempt, curve in allocated.items():
            if outside := self._attempts[attempt].series.curves.get(size_tag(device, "other")):
                pieces[attempt] = Curve.of(curve.steps, curve.values + outside.held_at(curve.steps))
        return pieces

    def _limit_label(self, device: str) -> str:
        return f"limit: {format_size((limit_of(self._own, device) or 0) * MIB)}"

    def _forecast(self, device: str) -> dict[str, Any] | None:
        """Return the line from the latest point to the limit, while the job runs and is heading there."""
        forecast = forecast_of_rank(self._latest)
        curve = self._latest.curve(main_tag(device))
        limit = limit_of(self._own, device)
        if not (forecast and forecast.device == device and curve and limit):
            return None
        outside = self._latest.series.curves.get(size_tag(device, "other"))
        level = curve.last.value + (outside.last.value if outside else 0)
        return {"x": [curve.last.step, self._latest.last_step + forecast.steps], "y": [level, limit]}

    def _stack_chart(self, device: str) -> Chart:
        by_attempt = {
            attempt: stacks.stack_by_step(
                self._attempts[attempt], device, until=until, most_points=self._most_points // 2, window=self._window
            )
            for attempt, until in self._last_unrepeated_steps().items()
        }
        title = self._on_rank(f"What the {_memory_name(device)} is made of")
        return {"key": f"{device} stack", "title": title, "isStacked": True, "lines": stacks.stack_lines(by_attempt)}

    def _last_unrepeated_steps(self) -> dict[int, float]:
        """Return the step up to which each attempt is stacked. Where a restart repeats steps, the later has them."""
        last_steps: dict[int, float] = {}
        until = math.inf
        for attempt, stage in reversed(self._attempts.items()):
            last_steps[attempt] = until
            if used := stage.curve(main_tag("host")):
                until = min(until, used.first.step - 1)
        return dict(reversed(last_steps.items()))

    def _spilled_chart(self, device: str) -> Chart | None:
        """Return the layer of what is spilled. It has a scale of its own, since it may be many times the limit."""
        if device != "host" or not self._own.peak(SPILLED).value:
            return None
        pieces = {}
        for attempt, until in self._last_unrepeated_steps().items():
            stage = self._attempts[attempt]
            if used := stage.curve(main_tag(device)).between(0, until):
                pieces[attempt] = spilled_between(stage.curve(SPILLED), used.first.step, used.last.step)
        line = self._line(_SPILLED_NAME, "spilled", pieces, isHeld=True)
        return {"key": "host spilled", "title": self._on_rank("Spilled to disk"), "lines": [line]}

    def _ranks_chart(self, device: str) -> Chart | None:
        if len(self._ranks) < 2:
            return None
        coloured = {self._rank, *self._ranks[:MOST_RANKS_DRAWN]}
        faint_points = max(_FEWEST_FAINT_POINTS, self._most_points * MOST_RANKS_DRAWN // len(self._ranks))
        lines = []
        for rank in self._ranks:
            stages = enumerate(self._summary.of_rank(rank).main_stages, start=1)
            pieces = {attempt: stage.curve(main_tag(device)) for attempt, stage in stages}
            if rank in coloured:
                lines.append(self._line(f"rank {rank}", "rank", pieces, rank=rank))
            else:
                outlines = {attempt: curve.outline(faint_points) for attempt, curve in pieces.items()}
                lines.append(as_line(f"rank {rank}", "faint", outlines))
        return {
            "key": f"{device} ranks",
            "title": f"{device_title(device)} memory of each rank, worst first",
            "marks": self._marks.by_step(device, self._ranks, main_rank=self._rank),
            "lines": [line for line in lines if line["pieces"]],
        }

    def _rung_bands(self) -> Iterator[dict[str, Any]]:
        """Yield each stretch of an attempt on one rung."""
        for attempt, stage in enumerate(self._summary.main_stages, start=1):
            changes = stage.series.rungs
            if not changes and old_logs.is_old(stage):
                changes = old_logs.rung_changes(stage, has_graphs=bool(self._summary.peak(GRAPHS).value))
            ends = [step for step, _ in changes[1:]] + [stage.last_step]
            for (step, label), end in zip(changes, ends, strict=False):
                yield {"attempt": attempt, "first": step, "last": end, "label": _band_label(label)}

    # Over the batches of a validation or of a later stage

    def _validation_chart(self, device: str) -> Chart | None:
        series = self._latest.series
        curve = series.curves.get(VALIDATION + main_tag(device))
        if not curve:
            return None
        lines = [as_line(_main_name(device), "main", {1: curve.outline(self._most_points)}, rank=self._rank)]
        if limit := limit_of(self._own, device):
            level = Curve.of([curve.first.step, curve.last.step], [limit, limit])
            lines.append(as_line("limit", "limit", {1: level}, isHeld=True, label=self._limit_label(device)))
        last_batches = [first_batch - 1 for _, first_batch in self._summary.main_stages[-1].series.validations[1:]]
        return {
            "key": f"{device} validation",
            "title": self._on_rank(f"{device_title(device)} memory during validation"),
            "axis": _BY_BATCH,
            "background": {"epochs": if_few(last_batches, window=None), "end": curve.last.step},
            "marks": self._marks.by_batch(device, self._rank),
            "lines": lines,
        }

    def _validation_stack_chart(self, device: str) -> Chart | None:
        stack = stacks.stack_by_batch(self._latest, device, most_points=self._most_points // 2)
        if not stack:
            return None
        return {
            "key": f"{device} validation stack",
            "title": self._on_rank(f"What the {_memory_name(device)} is made of in the last validation"),
            "axis": _BY_BATCH,
            "background": {},
            "isStacked": True,
            "lines": stacks.stack_lines({1: stack}),
        }

    def _spilled_in_validation_chart(self, device: str) -> Chart | None:
        curves = self._latest.series.curves
        spilled = curves.get(VALIDATION + SPILLED)
        used = curves.get(VALIDATION + main_tag(device))
        if device != "host" or not (used and spilled and spilled.peak.value):
            return None
        outline = spilled_between(spilled, used.first.step, used.last.step).outline(self._most_points)
        return {
            "key": "host spilled validation",
            "title": self._on_rank("Spilled to disk during validation"),
            "axis": _BY_BATCH,
            "background": {},
            "lines": [as_line(_SPILLED_NAME, "spilled", {1: outline}, isHeld=True)],
        }

    def _evaluation_charts(self) -> Iterator[Chart]:
        for index, evaluation in enumerate(self._summary.evaluations):
            kind = terminal_text(evaluation.decisive.kind)
            rank = evaluation.rank
            charts = Charts(evaluation, [], rank=rank, ranks=[rank], most_points=self._most_points, window=None)
            makers = (charts._memory_chart, charts._spilled_chart)
            for chart in filter(None, [make(device) for device in evaluation.devices for make in makers]):
                yield chart | {
                    "key": f"{chart['key']} {kind} {index}",
                    "title": f"{chart['title']} in {kind}",
                    "isMain": False,
                    "axis": f"{kind} batch",
                    "background": {},
                }

    def _on_rank(self, title: str) -> str:
        return f"{title} on rank {self._rank}" if self._has_ranks else title

    def _line(self, name: str, role: str, pieces: Pieces, **style: object) -> ChartLine:
        """Return a line through the outlines of the pieces. One that `isHeld` keeps each value until its next point."""
        outlines = {attempt: curve.outline(self._most_points, self._window) for attempt, curve in pieces.items()}
        return as_line(name, role, outlines, **style)


def _held_to_the_end(summary: RunSummary, tag: str) -> Pieces:
    """Return each attempt's curve with that tag, with its last value repeated at the attempt's last step."""
    pieces = {}
    for attempt, stage in enumerate(summary.main_stages, start=1):
        if curve := stage.series.curves.get(tag):
            pieces[attempt] = curve.with_points([stage.last_step], [curve.last.value])
    return pieces


def _main_name(device: str) -> str:
    return "used" if device == "host" else "allocated"


def _band_label(label: str) -> str:
    """Return the text of a rung's band. A log has "user" for what the user has compiled."""
    return terminal_text(re.sub(r"(?:^|(?<= and ))user(?= |$)", USERS_SETTINGS, label))


def _memory_name(device: str) -> str:
    return "host memory" if device == "host" else f"{device_title(device)} memory"
