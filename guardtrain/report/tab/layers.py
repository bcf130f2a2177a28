"""What the memory consists of: layers that add up to a curve, estimated from the weighings along that curve.

The curve has a point for each step, and a weighing comes only now and then. So the layers are taken out of the curve in
turn, the most certain first, and none gets more than is left. What remains is the layer "the rest".

What is spilled is in no layer here, since it is no part of the curve.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from guardtrain.log.format.curves import SPILLED, Curve, Floats, Steps, size_tag
from guardtrain.log.format.stage_log import Series, Weighing
from guardtrain.report.spills import with_spilled

_REST = "the rest"
_FREE = "allocator's free space"
_OUTSIDE = "outside the allocator"
_WORKERS = "workers"
_TRAINING_STATE = {  # the title of each layer, by its name in a weighing
    "parameters": "parameters",
    "buffers": "buffers",
    "gradients": "gradients",
    "optimizer": "optimizer state",
}
_BOTTOM_UP = [*_TRAINING_STATE.values(), _REST, _FREE, _OUTSIDE, _WORKERS]

_DIP_SHARE = 0.05  # a smaller dip of the curve may be noise
_KEPT_SHARE = 0.5  # a holder that has less than this of what its rate would have added is taken to be spilled


class Layer(NamedTuple):
    """One band of the stack: a holder that grows, or else one of the fixed set."""

    name: str
    role: Literal["part", "holder"] = "part"  # as the page's script calls them

    @property
    def height(self) -> int:
        """The layer's place in the stack, in which what grows lies on what does not."""
        return len(_BOTTOM_UP) if self.role == "holder" else _BOTTOM_UP.index(self.name)


def layers_of(series: Series, device: str, total: Curve) -> dict[Layer, Floats]:
    """Return each layer's size at each point of `total`. On a device, what is not allocated comes on top of `total`."""
    weighings = series.weighings.get(device, [])
    steps = total.steps
    workers = _logged(series, size_tag(device, "workers"), steps)
    estimates = {Layer(title): _weighed(weighings, name).held_at(steps) for name, title in _TRAINING_STATE.items()}
    estimates[Layer(_WORKERS)] = workers
    if device == "host" and SPILLED in series.curves:
        estimates |= _layers_between_spills(weighings, total, workers, series.curves[SPILLED])
    else:
        estimates |= _moving_layers(weighings, total, workers)

    layers = {}
    left = total.values
    for layer, sizes in estimates.items():
        layers[layer] = np.clip(sizes, 0, np.maximum(left, 0))
        left = left - layers[layer]
    layers[Layer(_REST)] = left
    if device != "host":
        reserved = _logged(series, size_tag(device, "reserved"), steps)
        layers[Layer(_FREE)] = np.maximum(reserved - total.values, 0)
        layers[Layer(_OUTSIDE)] = _logged(series, size_tag(device, "other"), steps)
    return layers


def _moving_layers(weighings: list[Weighing], total: Curve, workers: Floats) -> dict[Layer, Floats]:
    """Estimate the holders and the free space. Where the curve dips between two weighings, these were emptied."""
    layers = {Layer(name, "holder"): sizes for name, sizes in _holders(weighings, total)}
    layers[Layer(_FREE)] = _interpolated(_weighed(weighings, "free"), total.steps)
    expected = _interpolated(_weighed(weighings, "process"), total.steps)
    dip = expected - (total.values - workers)
    emptied = np.where(dip > _DIP_SHARE * total.values, dip, 0)
    kept_share = 1 - emptied / np.maximum(sum(layers.values()), 1)
    return {layer: sizes * kept_share for layer, sizes in layers.items()}


def _layers_between_spills(
    weighings: list[Weighing], total: Curve, workers: Floats, spilled: Curve
) -> dict[Layer, Floats]:
    """Estimate the holders and the free space of a stage that spills.

    A holder may be spilled many times between two weighings, so neither they nor its rate tell its size. But all else
    in the process changes slowly. So the holders that are spilled share what the curve has on top of all else.
    """
    steps = total.steps
    sizes = dict(_holders(weighings, with_spilled(total, spilled)))
    names = [name for name in sizes if _lags_its_rate(weighings, name)] or list(sizes)
    complete = [weighing for weighing in weighings if all(name in weighing.holders for name in names)]
    if names and complete:
        at = [weighing.step for weighing in complete]
        all_else = [
            each.sizes.get("process", 0.0) - sum(held.size for held in each.holders.values()) for each in complete
        ]
        unspilled = sum(size for name, size in sizes.items() if name not in names)
        shared = total.values - workers - np.interp(steps, at, all_else) - unspilled
        # One step's gain is added, so that holders that were weighed just after a spill have shares too.
        weights = {
            name: np.interp(steps, at, [each.holders[name].size + each.holders[name].rate for each in complete])
            for name in names
        }
        in_all = np.maximum(sum(weights.values()), np.finfo(float).tiny)
        sizes |= {name: shared * (weight / in_all) for name, weight in weights.items()}
    layers = {Layer(name, "holder"): size for name, size in sizes.items()}
    layers[Layer(_FREE)] = _interpolated(_weighed(weighings, "free"), steps)
    return layers


def _lags_its_rate(weighings: list[Weighing], name: str) -> bool:
    """Tell whether a holder has gained far less from its first weighing to its last than its rate would have it."""
    own = [weighing for weighing in weighings if name in weighing.holders]
    first = own[0]
    last = own[-1]
    gained = last.holders[name].size - first.holders[name].size
    return gained < _KEPT_SHARE * last.holders[name].rate * (last.step - first.step)


def _holders(weighings: list[Weighing], total: Curve) -> Iterator[tuple[str, Floats]]:
    """Yield each holder's name, and its size at each point of `total`.

    Before its first weighing a holder goes by its rate. So it does after its last, as far as `total` has risen.
    """
    steps = total.steps
    for name in dict.fromkeys(name for weighing in weighings for name in weighing.holders):
        own = [weighing for weighing in weighings if name in weighing.holders]
        weighed = Curve.of([weighing.step for weighing in own], [weighing.holders[name].size for weighing in own])
        first = own[0]
        last = own[-1]
        yet_to_gain = first.holders[name].rate * np.maximum(first.step - steps, 0)
        gained_since = last.holders[name].rate * np.maximum(steps - last.step, 0)
        risen_since = np.maximum(total.values - np.interp(last.step, steps, total.values), 0)
        sizes = np.maximum(_interpolated(weighed, steps) - yet_to_gain, 0)
        yield name, sizes + np.minimum(gained_since, risen_since)


def _logged(series: Series, tag: str, steps: Steps) -> Floats:
    """Return a logged curve's value at each step, or zeros if the log has no such curve."""
    curve = series.curves.get(tag)
    return curve.held_at(steps) if curve else np.zeros(len(steps))


def _weighed(weighings: list[Weighing], name: str) -> Curve:
    """Return the curve of one size through the weighings, which is flat at 0 if there are none."""
    steps = [weighing.step for weighing in weighings]
    sizes = [weighing.sizes.get(name, 0.0) for weighing in weighings]
    return Curve.of(steps, sizes) or Curve.of([0], [0.0])


def _interpolated(weighed: Curve, steps: Steps) -> Floats:
    """Estimate a size at each step. Memory fills gradually and is emptied at once, so a fall is not spread out."""
    return np.maximum(np.interp(steps, weighed.steps, weighed.values), weighed.held_at(steps))
