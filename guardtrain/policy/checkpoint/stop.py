"""Whether the next steps are sure not to fit. A mere suspicion gets a checkpoint instead: see safety.py."""

import math
from dataclasses import dataclass

from guardtrain.policy import thresholds
from guardtrain.policy.history import ResourceHistory
from guardtrain.policy.observations import Schedule, StepsThatFit
from guardtrain.policy.trend.leaps import Recurrence

_SMALL_STAIR_SHARE = 1 / 10  # of what has grown: stairs this small are only an uneven slope
_UNSEEN_RATE_UNITS = 1 / 4  # of the resource's noise: a slope this slow may not show from one step to the next
_SPARE_SHARE = 1 / 25  # of a job's climb is left unused on a device, since its allocator has only been rehearsed
_SURE_STEPS = 4  # a limit this near has been rehearsed step by step; a farther one may be an error of striding


@dataclass(frozen=True)
class Demand:
    """What the coming steps are sure to take of one growing resource.

    Attributes:
        rate: The gain a step.
        bound: The most that the resource can still gain.
        step: The steps that have run, as `peaks` and `stairs` count them.
        noise: How much a leap may differ from the last ones.
        may_be_given_back: Whether the epoch's end may lower the level.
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
        """Return the demand of a resource whose curve rises by `trend_rate` a step."""
        # The trend's rate may be that of stairs, none of which is due.
        unseen_rate = min(trend_rate, _UNSEEN_RATE_UNITS * history.rules.unit)
        return Demand(
            rate=max(history.next_gain, unseen_rate),
            bound=bound,
            step=history.steps_run,
            peaks=_sure_peaks(history, trend_rate),
            stairs=_small_stairs(history) if is_leak else (),
            noise=history.rules.least_growth,
            may_be_given_back=history.may_be_given_back,
        )

    def leap(self, steps: float, *, steps_to_go: float) -> float:
        """Return what the next `steps` are sure to add besides the rate."""

        def largest(kind: tuple[Recurrence, ...]) -> float:
            coming = (recurrence for recurrence in kind if self._comes(recurrence, steps, steps_to_go))
            return max((recurrence.least_size for recurrence in coming), default=0.0)

        return largest(self.peaks) + min(self.bound, largest(self.stairs))

    def fits_for(self, steps: float, room: float) -> bool:
        """Tell whether `steps` fit, with no margin: a job that is wrongly left to run has its safety checkpoint."""
        return self._gain(steps) + self.leap(steps, steps_to_go=steps) < room

    def with_margins(self, steps: int, *, steps_to_go: float, save: float) -> float:
        """Return the room that it takes to run `steps` and then to stop, if the stop itself needs `save`."""
        # It looks a step further, since a leap may be in the validation or the epoch's end that a stop waits for.
        leap = self.leap(steps + 1, steps_to_go=steps_to_go)
        if leap > 0:
            leap += self.noise
        return thresholds.GAIN_MARGIN * self._gain(steps) + max(leap, save)

    def _gain(self, steps: float) -> float:
        return min(self.rate * steps, self.bound) if self.rate else 0.0

    def _comes(self, recurrence: Recurrence, steps: float, steps_to_go: float) -> bool:
        if not recurrence.is_established:
            return False
        if not recurrence.is_regular:
            return steps_to_go > recurrence.longest_wait
        # A peak shows only when it is the highest yet, so some turns may have passed unseen.
        steps_to_next = (recurrence.next_step - self.step - 1) % recurrence.gaps[-1] + 1
        return steps_to_next <= min(steps, steps_to_go)


def must_stop(demand: Demand, schedule: Schedule, *, room: float, save: float, lag: int = 0) -> bool:
    """Tell whether this is the last moment to stop a growing job.

    Args:
        save: The room that the stop itself needs.
        lag: The steps that pass before every rank knows.
    """
    to_go = math.inf if schedule.steps_to_go is None else schedule.steps_to_go
    to_epoch = schedule.steps_to_next_epoch
    if to_go <= 0 or demand.fits_for(to_go - schedule.shortfall, room):
        return False
    if demand.may_be_given_back and to_epoch and demand.fits_for(to_epoch - schedule.shortfall, room):
        return False
    lead = _lead(schedule, lag, may_be_given_back=demand.may_be_given_back)
    return demand.with_margins(lead, steps_to_go=to_go, save=save) >= room


def allocator_runs_out(
    history: ResourceHistory, fit: StepsThatFit, schedule: Schedule, *, bound: float, lag: int
) -> bool:
    """Tell whether this is the last moment to stop a job that its device's allocator is sure to fail.

    Args:
        bound: The most that the resource can still gain.
    """
    reading = history.reading
    steps_to_last = history.steps_to_last(schedule) - math.ceil(schedule.shortfall)
    if bound < (fit.most + 1) * fit.gain:
        return False
    lead = _lead(schedule, lag, may_be_given_back=history.may_be_given_back)
    lacks_bytes = steps_to_last * fit.gain + reading.swing >= reading.room
    is_at_top = reading.level >= history.heights.top  # any lower, it has survived before
    spare_steps = int(_SPARE_SHARE * history.heights.above_lowest(reading.level) / fit.gain)
    if not is_at_top or schedule.steps_to_go is None:
        spare_steps = 0
    elif not lacks_bytes:
        spare_steps = min(spare_steps, _SURE_STEPS)

    # A stop waits for the validation run after its step, so it has to come a step before that.
    is_last_chance = lacks_bytes and 0 < schedule.steps_to_validation <= lead
    if is_last_chance and fit.before_validation_fails is not None and fit.before_validation_fails <= lead + spare_steps:
        return True
    return fit.most < steps_to_last and fit.least < lead + spare_steps


def _lead(schedule: Schedule, lag: int, *, may_be_given_back: bool) -> int:
    """Return the steps that will run before the job can stop, if it does not ask to now."""
    lead = 1 + lag
    if schedule.steps_to_next_epoch == lead and not may_be_given_back:
        return lead + 1  # after an epoch's last step, a stop may wait for one more
    return lead


def _sure_peaks(history: ResourceHistory, trend_rate: float) -> tuple[Recurrence, ...]:
    """Return the peaks to count on. Those at no set time count only while the level is where the last one found it."""
    step = history.steps_run
    fresh_from = step - history.rules.least_growth / trend_rate if trend_rate > 0 else 0.0
    recurrences = history.peaks.recurrences(step)
    return tuple(peaks for peaks in recurrences if peaks.is_regular or peaks.leaps[-1].step >= fresh_from)


def _small_stairs(history: ResourceHistory) -> tuple[Recurrence, ...]:
    """Return the stairs to count on. Large ones may be a cache that fills in chunks, and has just had its last."""
    small = _SMALL_STAIR_SHARE * history.heights.above_lowest(history.reading.level)
    recurrences = history.stairs.recurrences(history.steps_run)
    return tuple(stairs for stairs in recurrences if stairs.least_size < small and max(stairs.gaps) > 1)
