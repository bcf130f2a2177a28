"""What the memory is: layers that add up to a curve, from the weighings along it."""

from collections.abc import Iterator

import numpy as np

from guardtrain.log.format.curves import Curve, Steps, Values, size_tag
from guardtrain.log.format.stage_log import Series, Snapshot

REST, FREE, OUTSIDE, WORKERS = "the rest", "allocator's free space", "outside the allocator", "workers"
TRAINING_STATE = {
    "parameters": "parameters",
    "buffers": "buffers",
    "gradients": "gradients",
    "optimizer": "optimizer state",
}

_DIP_SHARE = 0.05  # less may be noise

Layer = tuple[str, str]  # "holder" or "part", and its name


def layers_of(series: Series, device: str, total: Curve) -> dict[Layer, Values]:
    """At each point of `total`. On a device, what is not allocated comes on top of it."""
    snapshots, steps, left = series.snapshots.get(device, []), total.steps, total.values.copy()
    layers: dict[Layer, Values] = {}

    def logged(name: str) -> Values:
        curve = series.curves.get(size_tag(device, name))
        return curve.held_at(steps) if curve else np.zeros(len(steps))

    def take(layer: Layer, sizes: Values) -> None:
        """Between two weighings a size is an estimate, so the least certain layers get what is left."""
        layers[layer] = np.clip(sizes, 0, np.maximum(left, 0))
        left[:] -= layers[layer]

    for name, title in TRAINING_STATE.items():
        take(("part", title), _part(snapshots, name).held_at(steps))
    take(("part", WORKERS), logged("workers"))
    free = _part(snapshots, "free")
    moving: dict[Layer, Values] = {("holder", name): sizes for name, sizes in _holders(snapshots, total)}
    moving["part", FREE] = _between(free, steps)
    # Where the curve dips between two weighings, it is these that were emptied.
    weighed = _part(snapshots, "process")
    dip = _between(weighed, steps) - (total.values - logged("workers"))
    kept = 1 - np.where(dip > _DIP_SHARE * total.values, dip, 0) / np.maximum(sum(moving.values()), 1)
    for layer, sizes in moving.items():
        take(layer, sizes * kept)
    layers["part", REST] = left
    if device != "host":
        layers["part", FREE] = np.maximum(logged("reserved") - total.values, 0)
        layers["part", OUTSIDE] = logged("other")
    return layers


def _part(snapshots: list[Snapshot], name: str) -> Curve:
    sizes = Curve.of([each.step for each in snapshots], [each.parts.get(name, 0.0) for each in snapshots])
    return sizes or Curve.of([0], [0.0])


def _between(weighed: Curve, steps: Steps) -> Values:
    """Memory fills gradually and is emptied at once, so a fall is not spread over the steps before it."""
    return np.maximum(np.interp(steps, weighed.steps, weighed.values), weighed.held_at(steps))


def _holders(snapshots: list[Snapshot], total: Curve) -> Iterator[tuple[str, Values]]:
    """Before its first weighing a holder goes by its rate. So it does after its last, as far as `total` has risen."""
    steps: Steps = total.steps
    for name in dict.fromkeys(name for each in snapshots for name in each.holders):
        weighed = [(each.step, each.holders[name]) for each in snapshots if name in each.holders]
        (first, earliest), (last, latest) = weighed[0], weighed[-1]
        sizes = _between(Curve.of([step for step, _ in weighed], [each.size for _, each in weighed]), steps)
        risen = np.maximum(total.values - np.interp(last, steps, total.values), 0)
        before = earliest.rate * np.maximum(first - steps, 0)
        yield name, np.maximum(sizes - before, 0) + np.minimum(latest.rate * np.maximum(steps - last, 0), risen)
