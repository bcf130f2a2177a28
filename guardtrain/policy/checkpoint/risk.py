"""The dangers that a growing resource may be in. They are suspicions, which safety.py answers with a checkpoint."""

import math
from dataclasses import dataclass

from guardtrain.policy.history import CycleEnd, ResourceHistory
from guardtrain.policy.observations import Observation

COPY_MARGIN = 1.25  # joining what was gathered takes as much again, and using the result takes some more
STEPS_TO_NEXT_SAVE = 2  # a save that is not asked for now may come only after this many steps, and the ranks' lag
_SIGN_FACTOR = 4  # times the least growth: a flat run's heap settles by less
_STAIR_MARGIN = 1.4  # stairs differ more than a step's peaks do
_LAST_STRETCH_SHARE = 1 / 8  # of what has grown: with less room than this, any surprise ends the job
_TRIED_SHARE = 1 / 4  # of what has grown: had an earlier cycle's end joined that much, it would have shown
_RECENT_JUMP_STEPS = 100  # a jump may be the first of many, but one that has stayed alone this long was not


@dataclass(frozen=True)
class Risk:
    """A resource that has been growing, and the dangers that it is in.

    Attributes:
        grown: How far it has come, on all the ranks that share its limit.
        spare: The room beside a peak or a save.
        is_half_gone: Whether it has grown by as much as is spare.
        is_last_stretch: Whether the limit may come in any step.
        may_end_at_cycle: Whether what a `CycleEnd` has taken before, or the user's own save, may not fit.
        has_no_room_to_join: Whether a copy of what has grown may not fit. A `CycleEnd` often makes one.
    """

    history: ResourceHistory
    grown: float
    spare: float
    is_half_gone: bool
    is_last_stretch: bool
    may_end_at_cycle: bool
    has_no_room_to_join: bool

    def may_be_joined_at(self, kind: CycleEnd) -> bool:
        """Tell whether such an end may make a copy that does not fit.

        If one has passed with much of the growth there, then its peak is known, and no copy needs to be feared.
        """
        passed = self.history.reading.sharers * self.history.grown_at_end[kind]
        return self.has_no_room_to_join and passed < _TRIED_SHARE * self.grown


def assess(history: ResourceHistory, *, save_bytes: float, users_save_bytes: float, lag: int) -> Risk | None:
    """Return the dangers that a resource is in, or None if it is flat or has plenty of room.

    Args:
        save_bytes: The host memory that the guard's save takes.
        users_save_bytes: The host memory that the user's own saves take.
        lag: The steps that pass before every rank knows.
    """
    reading = history.reading
    if math.isinf(reading.limit) or not _has_been_growing(history):
        return None
    heights = history.heights
    grown = reading.sharers * max(heights.above_lowest(reading.level), heights.peaks_climbed(history.steps_run))
    gain = reading.sharers * (STEPS_TO_NEXT_SAVE + lag) * history.next_gain
    save = history.rules.save_needs(reading, save_bytes)
    users_save = history.rules.save_needs(reading, users_save_bytes)
    step_needs = max(save, gain, reading.sharers * possible_leap(history, with_validation=False))
    cycle_end_needs = max(users_save, reading.sharers * possible_leap(history, with_validation=True))
    spare = reading.usable_room - max(history.peaks.largest(), save)
    safe_room = reading.usable_room - _LAST_STRETCH_SHARE * max(0.0, grown - reading.sharers * reading.spilled)
    is_at_top = reading.level > heights.top - history.threshold  # any lower, it has survived before
    risk = Risk(
        history,
        grown=grown,
        spare=spare,
        is_half_gone=is_at_top and spare <= grown,
        is_last_stretch=step_needs >= safe_room,
        may_end_at_cycle=cycle_end_needs >= safe_room,
        has_no_room_to_join=is_at_top and COPY_MARGIN * (grown + gain) >= reading.usable_room - gain,
    )
    is_in_danger = risk.is_half_gone or risk.is_last_stretch or risk.may_end_at_cycle or risk.has_no_room_to_join
    return risk if is_in_danger else None


def sign_of_growth(history: ResourceHistory) -> float:
    """Return the least rise, of any shape, after which a run no longer counts as flat."""
    rules = history.rules
    return max(history.threshold, min(rules.growth, _SIGN_FACTOR * rules.least_growth))


def possible_leap(history: ResourceHistory, *, with_validation: bool) -> float:
    """Return the most that the next step might add. An old peak may come again, but an old stair was a one-off."""
    recent_peak = history.peaks.may_take(history.steps_run, with_validation=with_validation)
    any_peak = history.peaks.largest(with_validation=with_validation)
    recent_stair = history.stairs.may_take(history.steps_run, with_validation=with_validation)
    return max(recent_peak, any_peak) + _STAIR_MARGIN * recent_stair


def steps_of_room(history: ResourceHistory, now: Observation, rate: float) -> float:
    """Return the steps after which a save should still fit, if the resource gains as it has, or suddenly might."""
    reading = history.reading
    if math.isinf(reading.limit):
        return math.inf
    leap = reading.sharers * possible_leap(history, with_validation=True)
    save = history.rules.save_needs(reading, now.saving.needs if now.saving else 0.0)
    spare = reading.usable_room - max(reading.swing, leap, save)
    jump = history.detector.next_high(history.count - _RECENT_JUMP_STEPS) - history.detector.highest
    gain = reading.sharers * max(rate, history.next_gain, jump, history.rules.sudden_gain)
    return spare / gain if gain else math.inf


def _has_been_growing(history: ResourceHistory) -> bool:
    """Tell whether a resource has risen since its first steps. Those count only if their stairs come round."""
    step = history.steps_run
    stairs = (recurrence.least_size for recurrence in history.stairs.recurrences(step) if min(recurrence.gaps) > 1)
    rise = max(history.heights.climbed(step), history.heights.peaks_climbed(step), *stairs)
    return rise >= sign_of_growth(history) and history.is_party_to(rise)
