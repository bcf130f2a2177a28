"""Whether a resource may reach its limit, on a suspicion. stop.py asks whether it is sure to."""

import math
from dataclasses import dataclass

from guardtrain.policy import thresholds
from guardtrain.policy.history import ResourceHistory
from guardtrain.policy.observations import Observation

LAST_STRETCH_SHARE = 1 / 8  # of what has grown: with less room than this, any surprise ends the job
TRIED_SHARE = 1 / 4  # of what has grown: had an earlier epoch's end joined that much, it would have shown
RECENT_JUMP_STEPS = 100  # a jump may be the first of many, but one that has stayed alone this long was not


@dataclass(frozen=True)
class Risk:
    """A resource that has been growing. A *cycle's end* is a validation run, or the end of an epoch.

    Attributes:
        grown: How far it has come, on all the ranks that share its limit.
        spare: The room beside a peak or a save.
        is_half_gone: Whether it has grown by as much as is spare.
        is_last_stretch: Whether the limit may come in any step.
        may_end_at_cycle: Whether what a cycle's end has taken before, or the user's own save, may not fit.
        has_no_room_to_join: Whether a copy of what has grown may not fit. A cycle's end often makes one.
    """

    history: ResourceHistory
    grown: float
    spare: float
    is_half_gone: bool
    is_last_stretch: bool
    may_end_at_cycle: bool
    has_no_room_to_join: bool

    def may_be_joined(self, *, at_epoch_end: bool) -> bool:
        """Not if such an end has passed with much of it there: then its peak would be known."""
        passed = self.history.reading.sharers * self.history.grown_at_end[at_epoch_end]
        return self.has_no_room_to_join and passed < TRIED_SHARE * self.grown


def assess(history: ResourceHistory, *, save_bytes: float, users_save_bytes: float, lag: int) -> Risk | None:
    """None if it is flat, or has plenty of room."""
    reading, heights, rules = history.reading, history.heights, history.rules
    if math.isinf(reading.limit) or not _has_been_growing(history):
        return None
    room, sharers, save = reading.room, reading.sharers, rules.save_needs(reading, save_bytes)
    grown = sharers * max(heights.above_lowest(reading.level), heights.peaks_climbed(history.steps_run))
    last_room, spare = room - LAST_STRETCH_SHARE * grown, room - max(history.peaks.largest(), save)
    gain = sharers * (2 + lag) * history.next_gain  # until a save that is asked for after the next step
    at_cycle = max(rules.save_needs(reading, users_save_bytes), sharers * history.may_leap(with_validation=True))
    is_at_top = reading.level > heights.top - history.threshold  # below, it has been before
    signs = (
        is_at_top and spare <= grown,
        max(save, gain, sharers * history.may_leap(with_validation=False)) >= last_room,
        at_cycle >= last_room,
        is_at_top and thresholds.COPY_MARGIN * (grown + gain) >= room - gain,
    )
    return Risk(history, grown, spare, *signs) if any(signs) else None


def steps_of_room(history: ResourceHistory, now: Observation, rate: float) -> float:
    """The steps after which a save should still fit, if it gains as fast as it has, or suddenly might."""
    reading, rules = history.reading, history.rules
    if math.isinf(reading.limit):
        return math.inf
    leap = reading.sharers * history.may_leap(with_validation=True)
    spare = reading.room - max(reading.swing, leap, rules.save_needs(reading, now.saving.needs if now.saving else 0))
    jump = history.detector.next_high(history.count - RECENT_JUMP_STEPS) - history.detector.highest
    gain = reading.sharers * max(rate, history.next_gain, jump, rules.sudden_gain)
    return spare / gain if gain else math.inf


def _has_been_growing(history: ResourceHistory) -> bool:
    """The first steps are warm-up, unless they have stairs that come round."""
    heights, step = history.heights, history.steps_run
    stairs = (each for each in history.stairs.recurrences(step) if min(each.gaps) > 1)
    rise = max(heights.climbed(step), heights.peaks_climbed(step), *(each.least_size for each in stairs))
    return rise >= history.sign_of_growth and history.is_party_to(rise)
