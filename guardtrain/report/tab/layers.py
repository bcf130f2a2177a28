"""What the memory consists of: layers that add up to a curve, as far as the weighings along that curve tell.

The curve has a point for each step, and a weighing comes only now and then. In between, each layer has `bounds`. The
layers add up to the curve, so a layer has at least what is left when all others have their most. That much is drawn,
and what then remains of the curve is the layer "not known". A remainder that is too small to matter is shared out.

What is spilled is in no layer here, since it is no part of the curve.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from guardtrain.log.format.curves import Curve, Floats
from guardtrain.log.format.series import Weighing
from guardtrain.report.tab.bounds import Bounds, Gaps, HolderBounds, bound_holder

_TOLERANCE_SHARE = 0.025  # of the peak; a smaller difference is taken for noise
_SHARED_OUT_SHARE = 0.05  # of the peak; a larger remainder is drawn as not known
_LEAP_SHARE = 0.01  # of the peak; a larger move in one step is no steady growth
_PEAK_STEPS = 2  # a leap that is given back within so many steps is a peak


class Layer(NamedTuple):
    """One band of the stack."""

    name: str
    role: Literal["part", "holder", "unknown"] = "part"  # as the page's script calls them

    @property
    def height(self) -> int:
        """The layer's place in the stack, in which what grows lies on what does not."""
        if self.role == "part":
            return _BOTTOM_UP.index(self)
        return len(_BOTTOM_UP) + 1 if self == UNKNOWN else len(_BOTTOM_UP)


REST = Layer("the rest")
FREE = Layer("allocator's free space")
OUTSIDE = Layer("outside the allocator")
WORKERS = Layer("workers")
UNKNOWN = Layer("not known", "unknown")
_TRAINING_STATE = {  # by each layer's name in a weighing
    "parameters": Layer("parameters"),
    "buffers": Layer("buffers"),
    "gradients": Layer("gradients"),
    "optimizer": Layer("optimizer state"),
}
_BOTTOM_UP = [*_TRAINING_STATE.values(), REST, FREE, OUTSIDE, WORKERS]


class PlacedWeighing(NamedTuple):
    """A weighing, with its place on the x-axis of a curve."""

    place: float
    weighing: Weighing


def layers_of(
    total: Curve, drawn: Curve, weighings: Sequence[PlacedWeighing], *, has_free_space: bool
) -> dict[Layer, Floats]:
    """Return each layer's size at the points of `drawn`.

    Args:
        total: The curve of what the weighings are of, with all its points.
        drawn: Some of those points.
        has_free_space: Whether what is freed may stay in the curve, as it does with malloc.
    """
    if not weighings:
        return {UNKNOWN: drawn.values}
    bounds = _Weighed(total, drawn, weighings, has_free_space=has_free_space).bounds()
    slack = np.maximum(sum(high for _, high in bounds.values()) - _lasting(total, drawn, weighings[-1]), 0)
    layers = {layer: np.maximum(low, high - slack) for layer, (low, high) in bounds.items() if layer != UNKNOWN}
    layers = _fitted(layers, drawn.values)
    unknown = np.maximum(drawn.values - sum(layers.values()), 0)
    small = np.where(unknown <= _SHARED_OUT_SHARE * total.peak.value, unknown, 0)
    return _with_shares(layers, small, bounds) | {UNKNOWN: unknown - small}


class _Weighed:
    """Works out the bounds of each layer from the weighings, and from what the curve does between them."""

    def __init__(
        self, total: Curve, drawn: Curve, weighings: Sequence[PlacedWeighing], *, has_free_space: bool
    ) -> None:
        self._total = total
        self._drawn = drawn
        self._has_free_space = has_free_space
        self._tolerance = _TOLERANCE_SHARE * total.peak.value
        self._places = np.array([place for place, _ in weighings], float)
        self._weighings = [weighing for _, weighing in weighings]
        self._gaps = self._gaps_of(self._places)
        self._names = list(dict.fromkeys(name for weighing in self._weighings for name in weighing.holders))

    def bounds(self) -> dict[Layer, Bounds]:
        """Return the bounds of every layer. Those of `UNKNOWN` are for what may be there that no weighing has seen."""
        by_name = {name: self._holder(name) for name in self._names}
        holders = list(by_name.values())
        bounds = {layer: self._gaps.between(self._sizes(name)) for name, layer in _TRAINING_STATE.items()}
        bounds |= {Layer(name, "holder"): holder.bounds for name, holder in by_name.items()}
        nothing = np.zeros(len(self._drawn))
        free = self._gaps.between(self._sizes("free"))
        if not holders:  # with no holder to tell it from, the rest may be anything
            return bounds | {FREE: free, REST: Bounds(nothing, self._drawn.values)}
        has_dropped = sum(holder.dropped for holder in holders) > 0
        may_have_been_used = self._gaps.is_before | self._gaps.is_after | has_dropped
        bounds[FREE] = Bounds(np.where(may_have_been_used, 0, free.low), free.high)
        bounds[REST], unnamed = self._rest_and_unnamed(holders)
        freed = self._freed_unseen(holders) if self._has_free_space else nothing
        return bounds | {UNKNOWN: Bounds(nothing, unnamed + freed)}

    def _gaps_of(self, places: Floats) -> Gaps:
        return Gaps(places, self._drawn.steps.astype(float), self._total.last.step)

    def _sizes(self, name: str) -> Floats:
        return np.array([weighing.sizes.get(name, 0.0) for weighing in self._weighings])

    def _holder(self, name: str) -> HolderBounds:
        own = [index for index, weighing in enumerate(self._weighings) if name in weighing.holders]
        holdings = [self._weighings[index].holders[name] for index in own]
        sizes = np.array([holding.size for holding in holdings])
        rates = np.array([max(0.0, holding.rate) for holding in holdings])
        return bound_holder(self._gaps_of(self._places[own]), sizes, rates, self._tolerance)

    def _rest_and_unnamed(self, holders: list[HolderBounds]) -> tuple[Bounds, Floats]:
        """Bound what no other layer has, and return the most that holders had before they were named, on top.

        Until a holder is named, it is weighed as part of the rest, and worked back from its rate. If those weighings
        leave room for more than that, it may have been emptied in between.
        """
        counts = np.array([len(weighing.holders) for weighing in self._weighings])
        is_complete = counts == counts.max()
        held = np.array([sum(holding.size for holding in weighing.holders.values()) for weighing in self._weighings])
        sizes = self._sizes("process") - sum(map(self._sizes, [*_TRAINING_STATE, "free"])) - held
        complete = self._gaps_of(self._places[is_complete])
        low, high = complete.between(np.maximum(sizes[is_complete], 0))

        gaps = self._gaps
        worked_back = sum(np.where(holder.is_worked_back, holder.bounds.high, 0) for holder in holders)
        rate = sum(np.where(holder.is_worked_back, holder.rate, 0) for holder in holders)
        most_unnamed = np.maximum(sizes[gaps.left] - high, 0) + rate * np.maximum(gaps.points - gaps.start, 0)
        most_unnamed += sum(holder.undated for holder in holders)
        surplus = np.where(complete.is_before, most_unnamed - worked_back, 0)
        surplus = np.where(surplus > self._tolerance, surplus, 0)
        least = np.clip(gaps.between(sizes).low - worked_back - surplus, 0, low)
        return Bounds(np.where(complete.is_before, least, low), high), surplus

    def _freed_unseen(self, holders: list[HolderBounds]) -> Floats:
        """Return the most that holders may have dropped with no fall of the curve, into malloc's free space."""
        gaps = self._gaps
        rate = np.sum([holder.rate for holder in holders], axis=0)
        dropped = sum(holder.dropped for holder in holders)
        fallen, risen = self._moves_in_gaps(rate)
        unseen = np.maximum(dropped - np.maximum(fallen, 0), 0)
        # After the last weighing, a curve that lags the holders' rates may hide that any of them was emptied.
        lag = rate * (gaps.end - gaps.start) - risen - fallen
        may_hide_all = gaps.is_after & (lag > self._tolerance)
        unseen = np.where(may_hide_all, sum(holder.bounds.high for holder in holders), unseen)
        return np.where(unseen > self._tolerance, unseen, 0)

    def _moves_in_gaps(self, rate: Floats) -> tuple[Floats, Floats]:
        """Return how far the curve has fallen in leaps within each point's gap, and how far it has risen in all."""
        total = self._total
        gaps = self._gaps
        moves = np.diff(total.values, prepend=total.values[0])
        steady = rate.max() * np.diff(total.steps, prepend=total.steps[0])
        least_leap = _LEAP_SHARE * total.peak.value
        is_leap = (moves < -least_leap) | (moves > least_leap + 2 * steady)
        start = np.maximum(np.searchsorted(total.steps, gaps.start, side="right") - 1, 0)
        end = np.maximum(np.searchsorted(total.steps, gaps.end, side="right") - 1, 0)
        leaps = np.cumsum(is_leap)
        leapt = np.cumsum(np.where(is_leap, moves, 0))
        fallen = rate * (leaps[end] - leaps[start]) - (leapt[end] - leapt[start])
        # A weighing between two steps may have come after a fall that no point has yet.
        process = self._sizes("process")
        at_start = process[gaps.left]
        at_end = np.where(gaps.is_after, total.values[end], process[gaps.right])
        fallen += (total.values[end] - at_end) - (total.values[start] - at_start)
        return fallen, at_end - at_start


def _lasting(total: Curve, drawn: Curve, last: PlacedWeighing) -> Floats:
    """Return the drawn values, less what the curve has just leapt to and soon loses. Nobody knows whose that is."""

    def shifted(steps: int) -> Floats:
        return np.interp(drawn.steps + steps, total.steps, total.values)

    before = np.array([shifted(-steps) for steps in range(_PEAK_STEPS + 1)])
    has_leapt = np.abs(np.diff(before, axis=0)).max(axis=0) > _LEAP_SHARE * total.peak.value
    after = np.min([shifted(steps) for steps in range(_PEAK_STEPS + 1)], axis=0)
    # At the curve's end nothing follows, so only a weighing can show that a leap has lasted.
    is_at_the_end = drawn.steps + _PEAK_STEPS > total.last.step
    is_just_weighed = (last.place <= drawn.steps) & (drawn.steps <= last.place + 1)
    weighed = np.where(is_just_weighed, last.weighing.sizes.get("process", 0.0), 0)
    lasting = np.where(is_at_the_end, np.minimum(after, np.maximum(before.min(axis=0), weighed)), after)
    return np.where(has_leapt, lasting, drawn.values)


def _with_shares(layers: dict[Layer, Floats], remainder: Floats, bounds: dict[Layer, Bounds]) -> dict[Layer, Floats]:
    """Share a remainder out by the room that each layer has under its bound. What is then left goes to the rest."""
    rooms = {layer: np.maximum(bounds[layer].high - sizes, 0) for layer, sizes in layers.items()}
    all_room = sum(rooms.values())
    share = np.minimum(remainder / np.maximum(all_room, np.finfo(float).eps), 1)
    shared = {layer: sizes + share * rooms[layer] for layer, sizes in layers.items()}
    shared[REST] += np.maximum(remainder - share * all_room, 0)
    return shared


def _fitted(layers: dict[Layer, Floats], total: Floats) -> dict[Layer, Floats]:
    """Lower the layers where the curve is under their sum. Any that may move could be the one that was lower."""
    excess = np.maximum(sum(layers.values()) - total, 0)
    fitted = {}
    left = total
    for layer, sizes in layers.items():
        lowered = sizes if layer in _TRAINING_STATE.values() else sizes - excess
        fitted[layer] = np.clip(lowered, 0, np.maximum(left, 0))
        left = left - fitted[layer]
    return fitted
