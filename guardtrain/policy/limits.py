"""Seeing a limit coming. It needs no diagnosis to do so."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from guardtrain import thresholds
from guardtrain.growth.detector import Rise
from guardtrain.growth.forecast import Forecast
from guardtrain.policy.actions import StopReason
from guardtrain.policy.growth import Growth
from guardtrain.policy.history import ResourceHistory
from guardtrain.policy.observations import Observation
from guardtrain.policy.settings import HOST, Settings


class CalmBand(NamedTuple):
    """While the level is at most the one and the limit at least the other, a step needs no observation."""

    level: float
    limit: float


class Outlook(NamedTuple):
    """Why to stop, if it is time; and a rise that has to be diagnosed now, though it is not yet sure."""

    reason: StopReason | None = None
    urgent_rise: Rise | None = None


def must_stop(forecast: Forecast, *, steps_to_go: float | None, lead: int, can_save: bool) -> bool:
    """Whether this is the last moment to stop a growing job.

    Args:
        lead: The steps that may pass before the next chance.
        can_save: Whether a checkpoint still fits. If not, stopping early would gain nothing.
    """
    if steps_to_go is not None and (steps_to_go <= 0 or thresholds.FINISH_MARGIN * steps_to_go < forecast.safe_steps):
        return False
    return (forecast.steps_to_save if can_save else forecast.safe_steps) <= lead


class LimitCheck:
    """Compares each resource with its limit."""

    def __init__(self, settings: Settings, histories: Mapping[str, ResourceHistory]) -> None:
        self._lead, self._histories = thresholds.STOP_LEAD_STEPS + settings.lag, histories
        self._saves_anyway = settings.saves_anyway
        self._rooms_checked: dict[str, float] = {}
        self.calm_bands: dict[str, CalmBand] = {}

    def check_anew(self) -> None:
        self._rooms_checked.clear()

    def check(self, history: ResourceHistory, growth: Growth | None, now: Observation) -> Outlook:
        reading, rules = history.reading, history.rules
        if math.isinf(reading.limit):
            return Outlook()
        self.calm_bands[history.name] = CalmBand(reading.level, reading.limit)
        peak = reading.level + reading.swing if rules.limit_bounds_peak else reading.level
        if peak > reading.explicit:
            is_at_start = history.count <= thresholds.WARM_UP_STEPS
            reason = StopReason(history.name, reading, peak, None, None, self._can_save(now), is_at_start)
            return Outlook(reason if now.schedule.steps_to_go != 0 else None)
        save = rules.save_needs(reading, now.checkpoint_bytes)
        if band := _calm_band(history, save):
            self.calm_bands[history.name] = band
            return Outlook()
        if abs(reading.room - self._rooms_checked.get(history.name, math.inf)) < thresholds.CHANGED_UNITS * rules.unit:
            return Outlook()
        self._rooms_checked[history.name] = reading.room
        rise = self._own_rise(history, growth)
        return self._forecast(history, growth, rise, save, now) if rise else Outlook()

    def _own_rise(self, history: ResourceHistory, growth: Growth | None) -> Rise | None:
        detector, threshold = history.detector, history.threshold
        surge = max(threshold, thresholds.SURGE_SHARE_OF_ROOM * history.reading.room)
        rise = detector.trend(threshold) or detector.surge(surge)
        if rise is None and growth is not None and growth.rate > 0:
            rise = replace(growth.rise, rate=growth.rate)
        if rise is None or history.reading.own is None or (growth is not None and growth.findings):
            return rise
        # Others fill it too, so its growth counts only if this job is seen to grow as well.
        beside = (each for each in self._histories.values() if each.reading.device == history.reading.device)
        own = (each for each in beside if each.reading.own is None)
        return rise if any(each.detector.trend(thresholds.OWN_GROWTH_SHARE * each.threshold) for each in own) else None

    def _forecast(
        self, history: ResourceHistory, growth: Growth | None, rise: Rise, save: float, now: Observation
    ) -> Outlook:
        reading, is_host = history.reading, history.name == HOST
        latest = history.detector.trend(thresholds.LATEST_TREND_UNITS * history.rules.unit)
        rate = max(rise.rate, latest.rate if latest else 0.0)
        bound = growth.trusted_bound if growth else math.inf
        forecast = history.forecast(rate, since=rise.start, save=save, remaining_bound=bound)
        if self._saves_anyway:
            forecast = replace(forecast, swing=max(forecast.swing, save))
        is_urgent = growth is None and forecast.steps_to_save <= thresholds.STEPS_TO_DIAGNOSE * rise.block
        can_save = now.can_save and (not is_host or now.checkpoint_bytes < reading.room)
        reason = None
        lead = self._lead * reading.sharers
        if must_stop(forecast, steps_to_go=now.schedule.steps_to_go, lead=lead, can_save=can_save):
            save_bytes = save if is_host and save > reading.swing else None
            reason = StopReason(history.name, reading, reading.level, rate, save_bytes, self._can_save(now))
        return Outlook(reason, rise if is_urgent else None)

    def _can_save(self, now: Observation) -> bool:
        host = self._histories[HOST].reading
        return now.checkpoint_bytes < host.detected - host.level


def _calm_band(history: ResourceHistory, save: float) -> CalmBand | None:
    """None if the limit is so near that a diagnosis might not end before it."""
    reading, detector = history.reading, history.detector
    steps = thresholds.STEPS_TO_DIAGNOSE * reading.sharers
    spare = reading.limit - max(save, reading.swing) - max(reading.level, detector.next_high(0))
    spare -= thresholds.CALM_MARGIN_UNITS * history.rules.unit + steps * detector.largest_jump
    if spare <= 0:
        return None
    may_lose = thresholds.CALM_SPARE_SHARE * spare
    may_gain = min(thresholds.CALM_THRESHOLD_SHARE * history.threshold, may_lose / steps)
    return CalmBand(detector.highest + may_gain, reading.limit - may_lose)
