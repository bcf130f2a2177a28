"""How memory stood, and how fast it grew, where a log ends. The guard may have had no time to say."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from guardtrain.log.format.curves import Curve, Steps, Values, devices, main_tag, size_tag
from guardtrain.log.format.stage_log import StageLog

_LEAST_RISE_MIB = 16.0
_BLOCKS = 4
_SLOWEST_SHARE = 0.25  # of the mean rate, between any two blocks: a jump or a warm-up is no slope
_FEW_POINTS = 16  # noise can look steady for so long, so such a rise has to reach a new height
_SUDDEN = 3.0  # a shorter stretch speaks for the end if it is this much steeper
_NOISE_POINTS, _NOISE_TIMES = 256, 6.0  # of the usual move between the last points
_AVERAGED_POINTS = 64  # over more, noise averages out
_STAIR_BLOCKS, _WARM_UP_POINTS = 32, 10
_OVERDUE = 1.5  # times the longest gap between two stairs
_RANKS_LOOKED_AT = 8
_NEAR_LIMIT = 0.9


class Rise(NamedTuple):
    """MiB a step, a batch or a second; or with no `unit`, in one last jump."""

    amount: float
    unit: str | None


@dataclass(frozen=True)
class LastLevel:
    """Sizes are in MiB.

    Attributes:
        limit: Infinite if the log has none.
        rise: None unless it was growing.
    """

    device: str
    rank: int
    level: float
    limit: float
    rise: Rise | None

    @property
    def share(self) -> float:
        return self.level / self.limit if self.limit > 0 else 0.0

    @property
    def is_alarming(self) -> bool:
        return self.rise is not None or self.share >= _NEAR_LIMIT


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
    validation = series.last_validation(device) if series.is_validating else Curve()
    if whole := part.curve(main_tag(device)):
        rise = (
            _since_last_point(part, device, validation or curve)
            or _final_rise(*_from_the_last_step(validation, curve), "batch")
            or _final_rise(curve.steps, curve.values, "step")
        )
        level = whole.last[1] + (outside.last[1] if outside else 0.0)
        yield LastLevel(device, 0, level, limit.last[1] if limit else math.inf, rise)
    last = {rank: getattr(rows[-1], "host" if device == "host" else "device") for rank, rows in series.ranks.items()}
    for rank in sorted((each for each in last if each), key=lambda rank: -last[rank])[:_RANKS_LOOKED_AT]:
        if curve := series.rank_curve(rank, device):
            limit = series.rank_curve(rank, device, of_limit=True)
            rise = _final_rise(curve.steps, curve.values, "step")
            if rise or not series.is_validating:  # or else its level is out of date
                yield LastLevel(device, rank, curve.last[1], limit.last[1] if limit else math.inf, rise)


def _since_last_point(part: StageLog, device: str, before: Curve) -> Rise | None:
    """Only to a new height, since every long step takes memory for a while."""
    if not (recent := part.since_last_point(device)):
        return None
    earlier = [level for _, level in part.series.interim[: -len(recent)]]
    began, base = (part.series.points_time, before.last[1]) if before else recent[0]
    time, level = recent[-1]
    is_new = level - max([base, *earlier]) >= _LEAST_RISE_MIB and time > began
    return Rise((level - base) / (time - began), "second") if is_new else None


def _from_the_last_step(validation: Curve, curve: Curve) -> tuple[Steps, Values]:
    """So that what the first batch took shows."""
    if not (validation and curve):
        return validation.steps, validation.values
    return np.append(validation.first[0] - 1, validation.steps), np.append(curve.last[1], validation.values)


def _final_rise(steps: Steps, values: Values, unit: str) -> Rise | None:
    """Over the longest last stretch that rises steadily; or else over stairs."""
    best: Rise | None = None
    count, noise = len(steps), _noise(values)
    while count >= 2:
        least = max(_LEAST_RISE_MIB, noise * min(1.0, _AVERAGED_POINTS / count) ** 0.5)
        is_credible = count >= _FEW_POINTS or values[-1] - values[: 1 - count].max() >= least
        rate = _steady_rate(steps[-count:], values[-count:], least) if is_credible else None
        if rate is not None and (best is None or rate > _SUDDEN * best.amount):
            best = Rise(rate, unit) if count > 2 else Rise(float(values[-1] - values[-2]), None)
        count = (count + 1) // 2 if count > 2 else 0
    stairs = None if best else _stairs_rate(steps, values, max(_LEAST_RISE_MIB, noise))
    return Rise(stairs, unit) if stairs else best


def _noise(values: Values) -> float:
    """The most that it could add to one point."""
    moves = np.diff(values[-_NOISE_POINTS:])
    return _NOISE_TIMES * float(np.median(np.abs(moves - np.median(moves)))) if len(moves) >= _FEW_POINTS else 0.0


def _middles(steps: Steps, values: Values, count: int) -> list[tuple[float, float]]:
    blocks = zip(*(np.array_split(each, min(count, len(steps))) for each in (steps, values)), strict=True)
    return [(float(np.median(at)), float(np.median(sizes))) for at, sizes in blocks]


def _steady_rate(steps: Steps, values: Values, least: float) -> float | None:
    if values[-1] - values.min() < least:
        return None
    middles = _middles(steps, values, _BLOCKS)
    rates = [(after[1] - before[1]) / max(1.0, after[0] - before[0]) for before, after in pairwise(middles)]
    mean = (middles[-1][1] - middles[0][1]) / max(1.0, middles[-1][0] - middles[0][0])
    is_large = min(after[1] - before[1] for before, after in pairwise(middles)) >= least / len(middles)
    return mean if is_large and min(rates) >= _SLOWEST_SHARE * mean and values[-1] >= middles[-2][1] else None


def _stairs_rate(steps: Steps, values: Values, least: float) -> float | None:
    """Two or more rises to a new height, of which the next is not overdue."""
    if len(steps) < 2 * _FEW_POINTS:
        return None
    at, levels = np.array(_middles(steps[_WARM_UP_POINTS:], values[_WARM_UP_POINTS:], _STAIR_BLOCKS)).T
    rises = levels[1:] - np.maximum.accumulate(levels)[:-1]
    tops = np.flatnonzero(rises >= max(least, _SLOWEST_SHARE * rises.max(initial=0))) + 1
    gaps = np.diff(at[tops])[np.diff(tops) > 1]  # one jump may spread over two blocks
    if not len(gaps) or at[-1] - at[tops[-1]] > _OVERDUE * gaps.max() or levels[-1] < levels[tops[-1]] - least:
        return None
    return float(rises[tops - 1].mean() / gaps.mean())
