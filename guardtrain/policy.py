"""The guard's decisions. Facts in, a decision out; nothing here reads or changes anything."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

from guardtrain.compiling.rungs import EAGER, USER, Rung
from guardtrain.growth.forecast import Forecast
from guardtrain.sizes import MIB

GROWTH = 64 * MIB
_ROOM_TO_COMPILE = 512 * MIB

Verdict = Literal["leak", "unconfirmed"]


def growth_threshold(max_growth: float, room: float) -> float:
    """How large a steady rise must be to count. With little room there is no waiting for the usual size."""
    return min(GROWTH, max_growth, max(4 * MIB, room / 4))


def judge(
    *,
    is_excused: bool,
    is_never_harmless: bool,
    outlived_epoch: bool,
    steps_left: float,
    steps_to_next_epoch: float | None,
    steps_to_go: float | None,
) -> Verdict | None:
    """Whether a growth is a leak: one that nothing will end.

    Args:
        is_excused: It is ignored, or its holder has a bound that fits.
        steps_to_next_epoch: Infinite if no epoch follows; None if one does, at a time that is not known.
        steps_to_go: Infinite if the run has no end; None if its end is not known.
    """
    if is_excused:
        return None
    if is_never_harmless or outlived_epoch:
        return "leak"
    if steps_to_next_epoch is None or steps_to_next_epoch < steps_left:
        return None
    if steps_to_go is not None and steps_left < steps_to_go:
        return "leak"
    return "unconfirmed" if math.isinf(steps_to_next_epoch) else None


def wants_trial(*, grown: float, max_growth: float, steps_left: float, steps_to_go: float | None) -> bool:
    return grown >= max_growth or (steps_to_go is not None and steps_left < steps_to_go)


def next_rung(rungs: Sequence[Rung], index: int, *, host_room: float, eager_fits: bool, is_storm: bool) -> int | None:
    """The rung to try after `index` when memory grows, or None if none is safe."""
    below = [at for at in range(index + 1, len(rungs)) if eager_fits or not rungs[at].is_unfused]
    # Compiling costs host memory; and what makes the user's own code recompile does so on any backend.
    if below and rungs[below[-1]] == EAGER and (host_room < _ROOM_TO_COMPILE or (is_storm and rungs[0] == USER)):
        return below[-1]
    return below[0] if below else None


def eager_fits(*, allocated: float, peak: float, other: float, limit: float, has_flex_attention: bool) -> bool:
    """Whether a device has room for the activations that compiled code saves."""
    return not has_flex_attention and limit - peak - other >= max(0.5 * (peak - allocated), 0.06 * limit)


def growth_stopped(share_left: float) -> bool:
    """Whether a rung has ended the growth, given what is left of the rate that was laid to compilation."""
    return share_left <= 1 / 3


def best_rung(shares_left: Mapping[int, float], *, is_storm: bool) -> int | None:
    """When no rung ends a growth: the highest that slows it about as much as any, or None if none clearly does.

    Two things grow then, as when the shapes that force recompiles also fill a cache of kernels.
    """
    least = min(shares_left.values(), default=1.0)
    if least > (0.75 if is_storm else 0.5):
        return None
    return min(index for index, share in shares_left.items() if share <= least + 0.15)


def must_stop(forecast: Forecast, *, steps_to_go: float | None, lead: int, can_save: bool) -> bool:
    """Whether this is the last moment to stop a growing job.

    Args:
        lead: The steps that may pass before the next chance.
        can_save: Whether a checkpoint still fits. If not, stopping early would gain nothing.
    """
    if steps_to_go is not None and (steps_to_go <= 0 or 1.05 * steps_to_go < forecast.safe_steps):
        return False
    return (forecast.steps_to_save if can_save else forecast.safe_steps) <= lead
