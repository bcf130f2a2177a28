"""Whether the next stretch is sure not to fit. A mere suspicion gets a checkpoint: see safety.py."""

import math
from dataclasses import dataclass

from guardtrain.policy import thresholds
from guardtrain.policy.history import ResourceHistory
from guardtrain.policy.observations import Schedule
from guardtrain.policy.trend.leaps import Recurrence

SMALL_STAIR_SHARE = 1 / 10  # of what has grown: stairs this small are only an uneven slope


@dataclass(frozen=True)
class Demand:
    """What the coming steps are sure to take of one growing resource.

    Attributes:
        rate: The gain a step.
        bound: The most that it can still gain.
        step: The steps that have run, as `peaks` and `stairs` count them.
        noise: How much a leap may differ from the last ones.
        may_be_given_back: Whether the epoch's end may lower it.
    """

    rate: float
    bound: float = math.inf
    step: int = 0
    peaks: tuple[Recurrence, ...] = ()
    stairs: tuple[Recurrence, ...] = ()
    noise: float = 0.0
    may_be_given_back: bool = False

    @staticmethod
    def of(history: ResourceHistory, trend_rate: float, bound: float, *, is_leak: bool) -> "Demand":
        """Large stairs never count: they may be a cache that fills in chunks, and has just had its last."""
        step, rules = history.steps_run, history.rules
        small = SMALL_STAIR_SHARE * history.heights.above_lowest(history.reading.level) if is_leak else 0.0
        stairs = (each for each in history.stairs.recurrences(step) if each.least_size < small and max(each.gaps) > 1)
        # The trend's rate may be that of stairs, none of which is due.
        rate = max(history.next_gain, min(trend_rate, thresholds.CHANGED_UNITS * rules.unit))
        # Peaks at no set time count only while the level is where the last one found it.
        fresh_from = step - rules.least_growth / trend_rate if trend_rate > 0 else 0.0
        peaks = tuple(
            each for each in history.peaks.recurrences(step) if each.is_regular or each.leaps[-1].step >= fresh_from
        )
        return Demand(rate, bound, step, peaks, tuple(stairs), rules.least_growth, history.may_be_given_back)

    def leap(self, steps: float, steps_to_go: float) -> float:
        """What those steps are sure to add besides the rate."""
        peak, stair = (
            max((each.least_size for each in kind if self._comes(each, steps, steps_to_go)), default=0.0)
            for kind in (self.peaks, self.stairs)
        )
        return peak + min(self.bound, stair)

    def fits_for(self, steps: float, room: float) -> bool:
        """With the benefit of the doubt, since a job that is wrongly left to run has its safety checkpoint."""
        return self._gain(steps) + self.leap(steps, steps) < room

    def with_margins(self, steps: int, steps_to_go: float, save: float) -> float:
        # A step more, since a leap may be in the validation or the epoch's end that a stop waits for.
        leap = self.leap(steps + 1, steps_to_go)
        return thresholds.GAIN_MARGIN * self._gain(steps) + max(leap + self.noise * (leap > 0), save)

    def _gain(self, steps: float) -> float:
        return min(self.rate * steps, self.bound) if self.rate else 0.0

    def _comes(self, recurrence: Recurrence, steps: float, steps_to_go: float) -> bool:
        if len(recurrence.leaps) < thresholds.LEAPS_TO_RECUR:
            return False
        if not recurrence.is_regular:
            return steps_to_go > thresholds.LAPSE_FACTOR * max(recurrence.gaps)
        # A peak shows only when it is the highest yet, so some turns may have passed unseen.
        steps_to_next = (recurrence.next_step - self.step - 1) % recurrence.gaps[-1] + 1
        return steps_to_next <= min(steps, steps_to_go)


def must_stop(demand: Demand, schedule: Schedule, *, room: float, save: float, lag: int = 0) -> bool:
    """Whether this is the last moment to stop a growing job.

    Args:
        save: The room that the stop itself needs.
        lag: The steps that pass before every rank knows.
    """
    to_go = math.inf if schedule.steps_to_go is None else schedule.steps_to_go
    to_epoch, lead = schedule.steps_to_next_epoch, 1 + lag
    if to_go <= 0 or demand.fits_for(to_go, room):
        return False
    if demand.may_be_given_back and to_epoch and demand.fits_for(to_epoch, room):
        return False
    if to_epoch == lead and not demand.may_be_given_back:  # after an epoch's last step, a stop may wait for one more
        lead += 1
    return demand.with_margins(lead, to_go, save) >= room
