"""What the memory consists of: layers that add up to a curve, estimated from the weighings along that curve.

The curve has a point for each step, and a weighing comes only now and then. So the layers are taken out of the curve in
turn, the most certain first, and none gets more than is left. What remains is the layer "the rest".
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from guardtrain.log.format.curves import Curve, Floats, Steps, size_tag
from guardtrain.log.format.stage_log import Series, Weighing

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
