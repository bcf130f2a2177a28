"""A run's charts, as the data that the page draws. Sizes are in MiB, and a null parts two restarts."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from guardtrain.common.cards import about
from guardtrain.common.text import terminal_text
from guardtrain.log.format.curves import (
    GRAPHS,
    RUNG,
    STEPS_LEFT,
    VALIDATION,
    Curve,
    device_title,
    main_tag,
    size_tag,
    worst_rank_tag,
)
from guardtrain.report.summary import RunSummary
from guardtrain.report.tab.layers import FREE, OUTSIDE, REST, TRAINING_STATE, WORKERS, Layer, layers_of

Window = tuple[float, float] | None
Chart = dict[str, Any]

_MOST_RANKS_DRAWN = 8
_MOST_MARKS = 250  # of epochs, and of validation runs
_ORDER = [*TRAINING_STATE.values(), REST, FREE, OUTSIDE, WORKERS]  # what grows lies on what does not


class Charts:
    """Each curve has about `most_points`, and as many more within `window`."""

    def __init__(self, summary: RunSummary, most_points: int, window: Window) -> None:
        self._summary, self._most_points, self._window = summary, most_points, window

    def all(self) -> Iterator[Chart]:
        """Where the trouble is comes first."""
        evaluations = list(self._evaluations())
        is_in_an_evaluation = self._summary.decisive not in self._summary.main_parts and (
            self._summary.decisive.ended != "finished" or any(each.leaks for each in self._summary.evaluations)
        )
        yield from evaluations * is_in_an_evaluation
        makers = [self._curves, self._stack, self._ranks]
        makers.insert(1 if self._summary.main_parts[-1].series.is_validating else len(makers), self._validation)
        for make in makers:
            yield from filter(None, map(make, self._summary.devices))
        yield from evaluations * (not is_in_an_evaluation)
        if self._summary.peak(GRAPHS)[1]:
            graphs = self._line("graphs", "main", self._held(GRAPHS), is_held=True)
            yield {"key": "graphs", "title": "Compiled graphs", "unit": "", "lines": [graphs]}

    def background(self) -> dict[str, Any]:
        """What every chart over steps has behind its curves."""
        parts = self._summary.main_parts
        return {
            "epochs": self._few([step for part in parts for step in part.series.epochs], self._window),
            "validations": self._few([step for part in parts for step, _ in part.series.validations], self._window),
            "restarts": [part.first_step for part in parts[1:]],
            "rungs": self._rungs(),
            "end": max(part.last_step for part in parts),
        }

    def _curves(self, device: str) -> Chart:
        summary = self._summary
        lines = [self._line("used" if device == "host" else "allocated", "main", summary.curves(main_tag(device)))]
        others = {name: size_tag(device, name) for name in ("reserved", "peak")}
        others["worst rank"] = worst_rank_tag(device)
        lines += [self._line(name, "other", self._held(tag), is_held=True) for name, tag in others.items()]
        lines.append(self._line("limit", "limit", self._limits(device), is_held=True))
        chart = {"key": device, "title": f"{device_title(device)} memory", "marks": device}
        lines[0]["name"] += " on rank 0" * (summary.decisive.world_size > 1)
        return chart | {"lines": [each for each in lines if each["x"]], "forecast": self._forecast(device)}

    def _held(self, tag: str) -> list[Curve]:
        """Its last value holds to the end."""
        found = ((part.series.curves.get(tag), part.last_step) for part in self._summary.main_parts)
        return [each.with_points([end], [each.last[1]]) for each, end in found if each]

    def _limits(self, device: str) -> list[Curve]:
        """A device's limit bounds what lies outside the allocator too, so less is left for its curves."""
        limits = []
        for part in self._summary.main_parts:
            limit, outside = (part.series.curves.get(size_tag(device, name)) for name in ("limit", "other"))
            if limit:
                steps = np.unique([*limit.steps, *(outside.steps if outside else ()), part.last_step])
                limits.append(Curve.of(steps, limit.held_at(steps) - (outside.held_at(steps) if outside else 0)))
        return limits

    def _forecast(self, device: str) -> dict[str, Any] | None:
        """The guard's own, if it was still making one at the end."""
        part, limits = self._summary.main_parts[-1], self._limits(device)
        left, curve, forecast_on = part.series.curves.get(STEPS_LEFT), part.curve(main_tag(device)), ""
        if part.author.machine:
            forecast_on = part.series.forecast_on
        elif diagnosed := [each for each in part.events if each.diagnosis]:  # all that a log of 0.1.0 has to go by
            is_growing = part.diagnoses and diagnosed[-1].diagnosis and diagnosed[-1].diagnosis.steps_left is not None
            forecast_on = diagnosed[-1].charted_on(self._summary.devices) if is_growing else ""
        if not (left and curve and limits and forecast_on == device):
            return None
        steps = max(0.0, left.last[0] + left.last[1] - curve.last[0])
        ends = {"x": [curve.last[0], curve.last[0] + steps], "y": [curve.last[1], limits[-1].last[1]]}
        unless = ", had the run gone on" if part.ended == "finished" else ""
        return ends | {"text": f"forecast: the limit in about {about(steps)} steps{unless}"}

    def _validation(self, device: str) -> Chart | None:
        part = self._summary.main_parts[-1]
        if not (curve := part.series.curves.get(VALIDATION + main_tag(device))):
            return None
        lines = [_as_line("used" if device == "host" else "allocated", "main", [curve.outline(self._most_points)])]
        for limit in self._limits(device)[-1:]:
            lines.append(_as_line("limit", "limit", [Curve.of([curve.first[0], curve.last[0]], [limit.last[1]] * 2)]))
        starts = [batches for _, batches in part.series.validations]
        return {
            "key": f"{device} validation",
            "title": f"{device_title(device)} memory during validation",
            "axis": "validation batch",
            "background": {"epochs": self._few([each - 1 for each in starts[1:]], None), "end": curve.last[0]},
            "lines": lines,
        }

    def _evaluations(self) -> Iterator[Chart]:
        for at, evaluation in enumerate(self._summary.evaluations):
            stage, charts = terminal_text(evaluation.decisive.stage), Charts(evaluation, self._most_points, None)
            for chart in map(charts._curves, evaluation.devices):
                own = {"key": f"{chart['key']} {stage} {at}", "title": f"{chart['title']} in {stage}", "marks": None}
                yield chart | own | {"axis": f"{stage} batch", "background": {}}

    def _stack(self, device: str) -> Chart:
        """Where a restart repeats steps, the later attempt is shown."""
        pieces: list[tuple[Curve, dict[Layer, Any]]] = []
        before = np.inf
        for part in reversed(self._summary.main_parts):
            if total := part.curve(main_tag(device)).between(0, before):
                total, before = total.outline(self._most_points // 2, self._window), total.first[0] - 1
                pieces.insert(0, (total, layers_of(part.series, device, total)))
        shown = {layer: None for _, layers in pieces for layer, sizes in layers.items() if sizes.max() >= 0.01}
        lines = []
        for layer in sorted(shown, key=lambda layer: _ORDER.index(layer[1]) if layer[0] == "part" else len(_ORDER)):
            curves = [Curve.of(total.steps, layers.get(layer, 0 * total.values)) for total, layers in pieces]
            lines.append(_as_line(terminal_text(layer[1]), layer[0], curves))
        title = f"What the {'host' if device == 'host' else device.upper()} memory is"
        on_rank = " on rank 0" * (self._summary.decisive.world_size > 1)
        return {"key": f"{device} stack", "title": title + on_rank, "isStacked": True, "lines": lines}

    def _ranks(self, device: str) -> Chart | None:
        if len(curves := self._summary.by_rank(device)) < 2:
            return None
        worst = list(curves)
        lines = [self._line(f"rank {rank}", "rank", curves[rank]) for rank in worst[:_MOST_RANKS_DRAWN]]
        faint = max(8, self._most_points * _MOST_RANKS_DRAWN // len(worst))
        for rank in worst[_MOST_RANKS_DRAWN:]:
            lines.append(_as_line(f"rank {rank}", "faint", [each.outline(faint) for each in curves[rank]]))
        return {
            "key": f"{device} ranks",
            "marks": device,
            "title": f"{device_title(device)} memory of each rank, worst first",
            "lines": lines,
        }

    def _rungs(self) -> list[tuple[int, int, str]]:
        """From which step to which each was in force. A log of 0.1.0 has only their places in the ladder."""
        bands = []
        for part in self._summary.main_parts:
            changes, places = part.series.rungs, part.series.curves.get(RUNG)
            if not changes and places and not part.author.machine and self._summary.peak(GRAPHS)[1] + places.peak[1]:
                is_change = np.diff(places.values, prepend=-1) != 0
                changes = [(step, f"rung {place:.0f}") for step, place in np.array(places.points)[is_change].tolist()]
            ends = [*(step for step, _ in changes[1:]), part.last_step]
            bands += [(step, end, terminal_text(label)) for (step, label), end in zip(changes, ends, strict=False)]
        return bands

    def _few(self, steps: list[int], window: Window) -> list[int]:
        """None where there are so many that they would only tint the chart."""
        first, last = window or (0, np.inf)
        inside = [step for step in steps if first - 1 <= step <= last]
        return next((each for each in (steps, inside) if len(each) <= _MOST_MARKS), [])

    def _line(self, name: str, role: str, curves: Iterable[Curve], *, is_held: bool = False) -> Chart:
        outlines = [each.outline(self._most_points, self._window) for each in curves]
        return _as_line(name, role, outlines) | {"isHeld": is_held}


def _as_line(name: str, role: str, curves: list[Curve]) -> Chart:
    steps = [step for each in curves for step in (each.first[0], *each.steps.tolist())]
    sizes = [size for each in curves for size in (None, *each.values.round(2).tolist())]
    return {"name": name, "role": role, "x": steps[1:], "y": sizes[1:]}
