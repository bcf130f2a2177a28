"""How memory stood, and how fast it grew, where a log ends. The guard may have had no time to say.

The stored curve is fed to the guard's own detector and its finder of recurring stairs, so that the report and the guard
agree on what grows. Two cases are the report's own: a last jump, after which the guard never had another step, and a
long climb that has not passed an early height yet.
"""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from guardtrain.log.format.curves import SPILLED, VALIDATION, Curve, Floats, Steps, devices, main_tag, size_tag
from guardtrain.log.format.stage_log import StageLog
from guardtrain.policy.trend.detector import Detector
from guardtrain.policy.trend.leaps import Leap, Leaps
from guardtrain.report.spills import with_spilled

LEAST_RISE_MIB = 16.0  # a smaller rise is not worth naming as a possible cause of a death

_SUDDEN_FACTOR = 3.0  # a last jump that is this many times the usual gain says more than the slope before it
_ONE_JUMP_SHARE = 0.9  # a rise that came this much between two readings has no rate
_WARM_UP_POINTS = 10  # a job takes its memory in stairs as it starts
_FEWEST_NOISE_POINTS = 16  # in a shorter curve, the moves are the warm-up or the growth itself
_MOST_NOISE_POINTS = 256  # only the noise near the curve's end matters
_EVEN_POINTS = 2000  # a curve that has been thinned out is judged by at least so many
_LONG_CLIMB_FACTOR = 1.5  # no tooth of a sawtooth lasts this many times as long as all that came before it
_NOISE_FACTOR = 6.0  # noise seldom moves a point by more than this many times its median move
_CLEAR_RISE_FACTOR = 4.0  # a rise of this many times the noise is looked for first, since its rate is truer
_RANKS_LOOKED_AT = 8  # only the ranks with the most memory can be near a limit
_NEAR_LIMIT_SHARE = 0.9  # past this share of the limit, one step's peak may have ended the job


class LastRise(NamedTuple):
    """How memory grew at the end of a curve.

    Attributes:
        amount: The MiB gained in one `unit`.
        unit: ``"step"``, ``"batch"`` or ``"second"``; or None for one last jump.
    """

    amount: float
    unit: str | None


@dataclass(frozen=True)
class LastLevel:
    """How the host's or a device's memory stood on one rank where the log ends, in MiB.

    Attributes:
        limit: The limit, which is infinite if the log has none.
        rise: How the memory grew, with what was spilled, or None if it did not.
        spilled: What was on disk, which is no part of `level`.
    """

    device: str
    rank: int
    level: float
    limit: float
    rise: LastRise | None
    spilled: float = 0.0

    @property
    def share(self) -> float:
        """The share of the limit that was in use."""
        return self.level / self.limit if self.limit > 0 else 0.0

    @property
    def is_near_limit(self) -> bool:
        return self.share >= _NEAR_LIMIT_SHARE

    @property
    def is_alarming(self) -> bool:
        return self.rise is not None or self.is_near_limit


def last_level(stage: StageLog) -> LastLevel | None:
    """Return the level that most likely ended a stage: an alarming one first, and then the nearest to its limit."""
    levels: list[LastLevel] = []
    ranks = [stage.of_rank(rank) for rank in sorted(stage.ranks)]
    for device in devices(stage.series.curves):
        fullest = sorted(ranks, key=lambda rank: -_last_value(rank.curve(main_tag(device)), default=0.0))
        levels += filter(None, (_level_of(rank, device) for rank in fullest[:_RANKS_LOOKED_AT]))
    return max(levels, key=lambda level: (level.is_alarming, level.share), default=None)


def _level_of(stage: StageLog, device: str) -> LastLevel | None:
    series = stage.series
    whole = stage.curve(main_tag(device))
    if not whole:
        return None
    by_step = series.curves.get(main_tag(device), Curve())
    by_batch = series.last_validation(device) if series.is_validating_after(stage.last_step) else Curve()
    rise = _rise_since_last_point(stage, device, by_batch or by_step)
    spilled = 0.0
    if device == "host":
        spilled_by_step = series.curves.get(SPILLED)
        spilled_by_batch = series.curves.get(VALIDATION + SPILLED) if by_batch else None
        by_step = with_spilled(by_step, spilled_by_step)
        by_batch = with_spilled(by_batch, spilled_by_batch)
        spilled = _last_value(spilled_by_batch or spilled_by_step, default=0.0)
    rise = rise or _rise_in_validation(by_batch, by_step) or last_rise(by_step.steps, by_step.values, "step")
    if rise is None and series.is_validating and stage.rank and not by_batch:
        return None  # its validation has not reached the log, so its level is out of date
    outside_allocator = _last_value(series.curves.get(size_tag(device, "other")), default=0.0)
    limit = _last_value(series.curves.get(size_tag(device, "limit")), default=math.inf)
    level = whole.last.value + outside_allocator
    return LastLevel(device, rank=stage.rank, level=level, limit=limit, rise=rise, spilled=spilled)


def _last_value(curve: Curve | None, *, default: float) -> float:
    return curve.last.value if curve else default


def _rise_since_last_point(stage: StageLog, device: str, before: Curve) -> LastRise | None:
    """Return the rise within a long step or a hook. It must reach a new height, since any long step takes memory."""
    recent = stage.since_last_point(device)
    if not recent:
        return None
    if before:
        began = stage.series.points_time
        base = before.last.value
    else:
        began, base = recent[0]
    earlier = [reading.used for reading in stage.series.interim[: -len(recent)]]
    last = recent[-1]
    if last.used - max([base, *earlier]) < LEAST_RISE_MIB or last.time <= began:
        return None
    jump = float(np.diff([base, *(reading.used for reading in recent)]).max())
    if jump > _ONE_JUMP_SHARE * (last.used - base):
        return LastRise(last.used - base, None)
    return LastRise((last.used - base) / (last.time - began), "second")


def _rise_in_validation(by_batch: Curve, by_step: Curve) -> LastRise | None:
    """Return the rise over a validation run, counted from the step before it so that its first batch shows too."""
    steps = by_batch.steps
    values = by_batch.values
    if by_batch and by_step:
        steps = np.append(by_batch.first.step - 1, steps)
        values = np.append(by_step.last.value, values)
    return last_rise(steps, values, "batch")


def last_rise(steps: Steps, values: Floats, unit: str) -> LastRise | None:
    """Return how a curve in MiB grows at its end, or None if it does not. `unit` is what `steps` counts."""
    if len(values) < 2:
        return None
    steps, values = _evenly_spaced(steps, values)
    start = _start_of_long_climb(steps, values)
    steps = steps[start:]
    values = values[start:]
    least_leap = max(LEAST_RISE_MIB, _noise(values))
    rate = _slope_rate(steps, values, least_leap) or _stairs_rate(steps, values, least_leap)
    jump = float(values[-1] - values[-2])
    is_new_height = values[-1] - values[:-1].max() >= least_leap
    usual_gain = rate * max(1, steps[-1] - steps[-2])
    if is_new_height and jump > _SUDDEN_FACTOR * usual_gain:
        return LastRise(jump, None)
    return LastRise(rate, unit) if rate else None


def _evenly_spaced(steps: Steps, values: Floats) -> tuple[Steps, Floats]:
    """Return the curve with equal gaps, as the detector needs. The log keeps few points where a curve is straight."""
    span = int(steps[-1] - steps[0])
    if span < len(steps):
        return steps, values
    gap = math.ceil(span / max(len(steps), _EVEN_POINTS))
    even = np.arange(steps[-1], steps[0] - 1, -gap)[::-1]
    return even, np.interp(even, steps, values)


def _start_of_long_climb(steps: Steps, values: Floats) -> int:
    """Return the point after the curve's last fall, if what follows is too long to be one more tooth; or else 0."""
    falls = np.flatnonzero(np.diff(values) <= -max(LEAST_RISE_MIB, _noise(values))) + 1
    if not len(falls):
        return 0
    start = int(falls[-1])
    is_long = steps[-1] - steps[start] > _LONG_CLIMB_FACTOR * (steps[start] - steps[0])
    return start if is_long else 0


def _noise(values: Floats) -> float:
    """Return the most that noise is likely to add to one point."""
    moves = np.diff(values[-_MOST_NOISE_POINTS:])
    if len(moves) < _FEWEST_NOISE_POINTS:
        return 0.0
    return _NOISE_FACTOR * float(np.median(np.abs(moves - np.median(moves))))


def _slope_rate(steps: Steps, values: Floats, least_leap: float) -> float:
    """Return the gain a step of the rise that the guard's detector sees at the curve's end, or 0."""
    detector = Detector()
    detector.add(values.tolist())
    rise = (
        detector.steady_rise(_CLEAR_RISE_FACTOR * least_leap)
        or detector.steady_rise(LEAST_RISE_MIB)
        or detector.trend(least_leap)
        or detector.surge(least_leap)
    )
    if rise is None:
        return 0.0
    # The detector counts points, and a long log has fewer points than steps.
    steps_a_point = float(np.diff(steps[rise.start :]).mean())
    return rise.rate / max(1.0, steps_a_point)


def _stairs_rate(steps: Steps, values: Floats, least_leap: float) -> float:
    """Return the gain a step of stairs that the guard would expect again, or 0. The detector needs more of them."""
    stairs = Leaps()
    for stair in _stairs(steps[_WARM_UP_POINTS:], values[_WARM_UP_POINTS:], least_leap):
        stairs.add(stair)
    recurrences = stairs.recurrences(int(steps[-1]))
    return max((found.least_size / max(1, statistics.mean(found.gaps)) for found in recurrences), default=0.0)


def _stairs(steps: Steps, values: Floats, least_leap: float) -> Iterator[Leap]:
    """Yield each gain of at least `least_leap` that was never given back. Such gains in a row are one stair."""
    lasting = np.minimum.accumulate(values[::-1])[::-1]
    is_gain = np.diff(lasting) >= least_leap
    edges = np.flatnonzero(np.diff(is_gain, prepend=False, append=False))
    for foot, top in edges.reshape(-1, 2):
        yield Leap(step=int(steps[top]), size=float(lasting[top] - lasting[foot]))
