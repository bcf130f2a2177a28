"""The layers of one rank's memory over its steps, and over the batches of its last validation run."""

import numpy as np

from guardtrain.common.text import terminal_text
from guardtrain.log.format.curves import Curve, Floats, Steps, Window, main_tag, size_tag
from guardtrain.log.format.series import Holding, Series, Weighing
from guardtrain.log.format.stage_log import StageLog
from guardtrain.report.tab.layers import FREE, OUTSIDE, WORKERS, Layer, PlacedWeighing, layers_of
from guardtrain.report.tab.lines import ChartLine, as_line

Stack = dict[Layer, Curve]

_LEAST_LAYER_MIB = 0.01  # a thinner layer is rounded to nothing
_BETWEEN_STEPS = 0.5  # the place of a weighing that came after its step's point


def stack_by_step(stage: StageLog, device: str, *, until: float, most_points: int, window: Window | None) -> Stack:
    """Return a stage's layers up to step `until`. As any step's point does, the last covers what came before it."""
    series = stage.series
    total = series.curves.get(main_tag(device), Curve())
    if later := stage.after_last_step(device):
        total = total.with_points([stage.last_step + 1], later[-1:])
    if not total or total.first.step > until:
        return {}
    weighings = [
        PlacedWeighing(weighing.step if weighing.batches is None else weighing.step + _BETWEEN_STEPS, weighing)
        for weighing in series.weighings.get(device, [])
    ]
    weighings.sort(key=lambda placed: placed.place)
    drawn = _points_to_draw(total, weighings, min(until, total.last.step), most_points, window)
    return _stack(series, device, total, drawn, weighings, at_step=None)


def stack_by_batch(stage: StageLog, device: str, *, most_points: int) -> Stack:
    """Return the layers of the last validation run, if it was weighed. That is so only where memory moved."""
    series = stage.series
    total = series.last_validation(device)
    if not total:
        return {}
    step, first_batch = series.validations[-1]
    weighings = [
        PlacedWeighing(weighing.batches - 1, _without_rates(weighing))
        for weighing in series.weighings.get(device, [])
        if weighing.step == step and weighing.batches is not None and weighing.batches >= first_batch
    ]
    if not any(place >= first_batch for place, _ in weighings):
        return {}
    drawn = _points_to_draw(total, weighings, total.last.step, most_points, window=None)
    return _stack(series, device, total, drawn, weighings, at_step=step)


def stack_lines(stacks: dict[int, Stack]) -> list[ChartLine]:
    """Return a line for each layer that shows in any attempt's stack, from the bottom up."""
    stacks = {attempt: stack for attempt, stack in stacks.items() if stack}
    layers = [layer for stack in stacks.values() for layer in stack if stack[layer].peak.value >= _LEAST_LAYER_MIB]
    lines = []
    for layer in sorted(dict.fromkeys(layers), key=lambda layer: layer.height):
        pieces = {attempt: stack.get(layer) or _zeros_like(stack) for attempt, stack in stacks.items()}
        lines.append(as_line(terminal_text(layer.name), layer.role, pieces))
    return lines


def _points_to_draw(
    total: Curve, weighings: list[PlacedWeighing], until: float, most_points: int, window: Window | None
) -> Curve:
    """Return the curve's outline, and further points on it, since its layers may change where it is straight."""
    steps = [total.outline(most_points, window).steps.astype(float)]
    places = np.array([place for place, _ in weighings])
    for first, last in filter(None, [(total.first.step, until), window]):
        if len(places):
            steps.append(np.linspace(first, last, most_points // 2).round())
        inside = places[(first <= places) & (places <= last)]
        if len(inside) <= most_points // 2:  # with more, a gap between two is too narrow to see
            steps += [np.ceil(inside) - 1, np.floor(inside), np.floor(inside) + 1]
    chosen = np.unique(np.concatenate([*steps, [until]]))
    chosen = chosen[(total.first.step <= chosen) & (chosen <= until)]
    return Curve.of(chosen, np.interp(chosen, total.steps, total.values))


def _stack(
    series: Series, device: str, total: Curve, drawn: Curve, weighings: list[PlacedWeighing], *, at_step: int | None
) -> Stack:
    """Return the layers at the points of `drawn`. The points of a validation run all lie `at_step`."""

    def logged(name: str, curve: Curve) -> Floats:
        steps: Steps = curve.steps if at_step is None else np.full(len(curve), at_step)
        sparse = series.curves.get(size_tag(device, name))
        return sparse.held_at(steps) if sparse else np.zeros(len(curve))

    def without_workers(curve: Curve) -> Curve:
        return Curve.of(curve.steps, np.maximum(curve.values - logged("workers", curve), 0))

    own = without_workers(drawn)
    layers = layers_of(without_workers(total), own, weighings, has_free_space=device == "host")
    layers[WORKERS] = drawn.values - own.values
    if device != "host":  # what is not allocated comes on top of the curve
        layers[FREE] = np.maximum(logged("reserved", drawn) - drawn.values, 0)
        layers[OUTSIDE] = logged("other", drawn)
    return {layer: Curve.of(drawn.steps, sizes) for layer, sizes in layers.items()}


def _without_rates(weighing: Weighing) -> Weighing:
    """Return a weighing for the axis of batches, on which a gain a step means nothing."""
    return weighing._replace(holders={name: Holding(held.size, 0.0) for name, held in weighing.holders.items()})


def _zeros_like(stack: Stack) -> Curve:
    steps = next(iter(stack.values())).steps
    return Curve.of(steps, np.zeros(len(steps)))
