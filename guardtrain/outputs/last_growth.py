"""How memory stood, and how fast it grew, where a log ends. The guard may have had no time to say."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from guardtrain.outputs.curves import Curve, Steps, Values, devices, main_tag, size_tag
from guardtrain.outputs.stage_log import TRAINING, StageLog

_LEAST_RISE_MIB = 16.0
_BLOCKS = 4
_SLOWEST_SHARE = 0.25  # of the mean rate, between any two blocks: a jump or a warm-up is no slope
_FEW_POINTS = 16  # noise can look steady for so long, so such a rise has to reach a new height
_SUDDEN = 3.0  # a shorter stretch speaks for the end if it is this much steeper
_RANKS_LOOKED_AT = 8
_NEAR_LIMIT = 0.9


@dataclass(frozen=True)
class LastLevel:
    """Sizes are in MiB.

    Attributes:
        limit: Infinite if the log has none.
        rate: None unless it was growing.
    """

    device: str
    rank: int
    level: float
    limit: float
    rate: float | None
    unit: str = "step"

    @property
    def share(self) -> float:
        return self.level / self.limit if self.limit > 0 else 0.0

    @property
    def is_alarming(self) -> bool:
        return self.rate is not None or self.share >= _NEAR_LIMIT


def last_level(part: StageLog) -> LastLevel | None:
    """Of all devices and ranks, the one that was growing, and nearest to its limit."""
    levels = (each for device in devices(part.series.curves) for each in _levels(part, device))
    return max(levels, key=lambda each: (each.is_alarming, each.share), default=None)


def net_growth(curve: Curve) -> float:
    """From the second tenth of the steps, which is past the warm-up, to the last."""
    first, last = curve.first[0], curve.last[0]
    early, late = np.searchsorted(curve.steps, [first + (last - first) * share for share in (0.1, 0.9)])
    second_tenth = curve.values[early : max(early + 1, np.searchsorted(curve.steps, first + (last - first) * 0.2))]
    return float(curve.values[late:].min() - second_tenth.min())


def _levels(part: StageLog, device: str) -> Iterator[LastLevel]:
    series = part.series
    outside, limit = (series.curves.get(size_tag(device, name)) for name in ("other", "limit"))
    curve = series.curves.get(main_tag(device), Curve())
    validation = series.last_validation(device) if part.phase != TRAINING else Curve()
    if validation or curve:
        level = (validation or curve).last[1] + (outside.last[1] if outside else 0.0)
        in_validation = _final_rate(*_from_the_last_step(validation, curve))
        rate, unit = (in_validation, "batch") if in_validation else (_final_rate(curve.steps, curve.values), "step")
        yield LastLevel(device, 0, level, limit.last[1] if limit else math.inf, rate, unit)
    last = {rank: getattr(rows[-1], "host" if device == "host" else "device") for rank, rows in series.ranks.items()}
    for rank in sorted((each for each in last if each), key=lambda rank: -last[rank])[:_RANKS_LOOKED_AT]:
        if curve := series.rank_curve(rank, device):
            limit = series.rank_curve(rank, device, of_limit=True)
            rate = _final_rate(curve.steps, curve.values)
            yield LastLevel(device, rank, curve.last[1], limit.last[1] if limit else math.inf, rate)


def _from_the_last_step(validation: Curve, curve: Curve) -> tuple[Steps, Values]:
    """So that what the first batch took shows."""
    if not (validation and curve):
        return validation.steps, validation.values
    return np.append(validation.first[0] - 1, validation.steps), np.append(curve.last[1], validation.values)


def _final_rate(steps: Steps, values: Values) -> float | None:
    """Over the longest last stretch that rises steadily."""
    best, count = None, len(steps)
    while count >= 2:
        is_credible = count >= _FEW_POINTS or values[-1] - values[: 1 - count].max() >= _LEAST_RISE_MIB
        rate = _steady_rate(steps[-count:], values[-count:]) if is_credible else None
        if rate is not None and (best is None or rate > _SUDDEN * best):
            best = rate
        count = (count + 1) // 2 if count > 2 else 0
    return best


def _steady_rate(steps: Steps, values: Values) -> float | None:
    if values[-1] - values.min() < _LEAST_RISE_MIB:
        return None
    blocks = zip(*(np.array_split(each, min(_BLOCKS, len(steps))) for each in (steps, values)), strict=True)
    middles = [(float(np.median(at)), float(np.median(sizes))) for at, sizes in blocks]
    rates = [(after[1] - before[1]) / max(1.0, after[0] - before[0]) for before, after in pairwise(middles)]
    mean = (middles[-1][1] - middles[0][1]) / max(1.0, middles[-1][0] - middles[0][0])
    is_large = mean * (steps[-1] - steps[0]) >= _LEAST_RISE_MIB
    return mean if is_large and min(rates) >= _SLOWEST_SHARE * mean and values[-1] >= middles[-2][1] else None
