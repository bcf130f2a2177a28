"""Seeing a limit coming. It needs no diagnosis to do so."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from guardtrain.policy import thresholds
from guardtrain.policy.actions import StopReason
from guardtrain.policy.checkpoint.stop import Demand, must_stop
from guardtrain.policy.checkpoint.validation import ValidationWatch
from guardtrain.policy.history import ResourceHistory
from guardtrain.policy.leaks.growth import Growth
from guardtrain.policy.observations import Observation, Reading
from guardtrain.policy.settings import HOST, Settings
from guardtrain.policy.trend.detector import Rise

STEPS_TO_DIAGNOSE = 24  # what a diagnosis of a fast leak takes
CALM_MARGIN_UNITS = 32  # nearer than this to a limit, every step gets a look
CALM_THRESHOLD_SHARE = 1 / 16  # of the threshold may be gained before the next look
CALM_SPARE_SHARE = 1 / 4  # of the spare room may be lost before the next look
LATEST_TREND_UNITS = 4  # the least climb that may show that a leak has just sped up
SURGE_SHARE_OF_ROOM = 1 / 4  # two gains that take this much of the room leave no time for better evidence


class CalmBand(NamedTuple):
    """While the level is at most the one and the limit at least the other, a step needs no observation."""

    level: float
    limit: float


class Outlook(NamedTuple):
    """Why to stop, if it is time; and a rise that has to be diagnosed now, though it is not yet sure."""

    reason: StopReason | None = None
    urgent_rise: Rise | None = None


class LimitCheck:
    """Compares each resource with its limit."""

    def __init__(self, settings: Settings, histories: Mapping[str, ResourceHistory]) -> None:
        self._lag, self._histories = settings.lag, histories
        self._rooms_checked: dict[str, float] = {}
        self.calm_bands: dict[str, CalmBand] = {}

    def check_anew(self) -> None:
        self._rooms_checked.clear()

    def check(self, history: ResourceHistory, growth: Growth | None, now: Observation, *, is_leak: bool) -> Outlook:
        reading, rules = history.reading, history.rules
        if math.isinf(reading.limit):
            return Outlook()
        self.calm_bands[history.name] = CalmBand(reading.level, reading.limit)
        peak = reading.level + reading.swing if rules.limit_bounds_peak else reading.level
        if peak > reading.explicit:
            is_at_start = history.steps_run <= thresholds.WARM_UP_STEPS
            can_save = self._can_save(now)
            reason = StopReason(history.name, reading.enforced, peak, None, can_save, is_at_start=is_at_start)
            return Outlook(reason if now.schedule.steps_to_go != 0 else None)
        save = self._room_to_stop(history, reading, now, is_leak=is_leak)
        if band := _calm_band(history, save):
            self.calm_bands[history.name] = band
            return Outlook()
        change = abs(reading.room - self._rooms_checked.get(history.name, math.inf))
        if change < thresholds.CHANGED_UNITS * rules.unit and history.may_leap(with_validation=True) < reading.room:
            return Outlook()
        self._rooms_checked[history.name] = reading.room
        if (rise := self._own_rise(history, growth)) is None:
            return Outlook()
        latest = history.detector.trend(LATEST_TREND_UNITS * rules.unit)
        rate, bound = max(rise.rate, latest.rate if latest else 0.0), growth.trusted_bound if growth else math.inf
        steps_left = history.forecast(rate, since=rise.start, save=save, remaining_bound=bound).steps_to_save
        is_sawtooth = history.steps_run - history.heights.risen_at > history.count - rise.start
        is_urgent = growth is None and not is_sawtooth and steps_left <= STEPS_TO_DIAGNOSE * rise.block
        demand = Demand.of(history, rate, bound, is_leak=is_leak)
        reasons = (
            self._reason_to_stop(history, each, demand, rate, now, is_leak=is_leak) for each in _limits_ahead(reading)
        )
        return Outlook(next(filter(None, reasons), None), rise if is_urgent else None)

    def check_passed(self, history: ResourceHistory, now: Observation) -> StopReason | None:
        """Tell of an unenforced limit that the job is beyond, since it may have got there with no sign before."""
        reading = history.reading.unenforced
        if reading is None or reading.room > 0:
            return None
        return StopReason(history.name, reading, reading.level, None, self._can_save(now))

    def check_validation(self, history: ResourceHistory, watch: ValidationWatch, now: Observation) -> StopReason | None:
        assert now.validation is not None
        for reading in _limits_ahead(history.reading):
            if watch.must_stop(reading, now.validation, self._room_to_stop(history, reading, now, is_leak=False)):
                can_save = self._can_save(now)
                return StopReason(history.name, reading, reading.level, watch.rate, can_save, is_in_validation=True)
        return None

    def _own_rise(self, history: ResourceHistory, growth: Growth | None) -> Rise | None:
        detector, threshold = history.detector, history.threshold
        surge = max(threshold, SURGE_SHARE_OF_ROOM * history.reading.room)
        rise = detector.trend(threshold) or detector.surge(surge)
        if rise is None and growth is not None and growth.rate > 0:
            rise = replace(growth.rise, rate=growth.rate)
        if rise is None or history.reading.own is None or (growth is not None and growth.findings):
            return rise
        # Others fill it too, so its growth counts only if this job is seen to grow as well.
        beside = (each for each in self._histories.values() if each.reading.device == history.reading.device)
        own = (each for each in beside if each.reading.own is None)
        return rise if any(each.detector.trend(thresholds.OWN_GROWTH_SHARE * each.threshold) for each in own) else None

    def _reason_to_stop(
        self,
        history: ResourceHistory,
        reading: Reading,
        demand: Demand,
        rate: float,
        now: Observation,
        *,
        is_leak: bool,
    ) -> StopReason | None:
        save = self._room_to_stop(history, reading, now, is_leak=is_leak)
        room, own_save = reading.room / reading.sharers, save / reading.sharers
        if not must_stop(demand, now.schedule, room=room, save=own_save, lag=self._lag):
            return None
        leap = demand.leap(2 + self._lag, math.inf)
        is_for_a_buffer = save > history.rules.save_needs(reading, 0.0) + history.rules.least_growth
        return StopReason(
            *(history.name, reading, reading.level, rate, self._can_save(now)),
            leap=leap if leap > save else None,
            save_bytes=save if is_for_a_buffer and save >= leap else None,
        )

    def _room_to_stop(self, history: ResourceHistory, reading: Reading, now: Observation, *, is_leak: bool) -> float:
        """A writer that needs much room is a reason to stop early only for a sure leak, and only while it fits."""
        needs = now.saving.needs if now.saving else 0.0
        is_kept = needs < reading.room and (is_leak or needs < thresholds.SAVE_SLACK_BYTES)
        return history.rules.save_needs(reading, needs if is_kept else 0.0)

    def _can_save(self, now: Observation) -> bool:
        """The job is over anyway, so a save that may fit is tried."""
        host, saving = self._histories[HOST].reading.enforced, now.saving
        return saving is None or not saving.is_measured or saving.needs < host.detected - host.level


def _limits_ahead(reading: Reading) -> list[Reading]:
    """Return the reading under each limit that is still to come. The enforced one is first: it means a stop."""
    return [reading] if reading.is_enforced else [reading.enforced, reading]


def _calm_band(history: ResourceHistory, save: float) -> CalmBand | None:
    """None if the limit is so near that a diagnosis might not end before it."""
    reading, detector = history.reading, history.detector
    steps = STEPS_TO_DIAGNOSE * reading.sharers
    spare = reading.limit - max(save, reading.swing, history.peaks.largest())
    spare -= max(reading.level, detector.next_high(0))
    spare -= CALM_MARGIN_UNITS * history.rules.unit + steps * detector.largest_jump
    if spare <= 0:
        return None
    may_lose = CALM_SPARE_SHARE * spare
    may_gain = min(CALM_THRESHOLD_SHARE * history.threshold, may_lose / steps)
    return CalmBand(detector.highest + may_gain, reading.limit - may_lose)
