"""The check that sees a limit coming. It needs no diagnosis to do so.

Far from its limit, a resource gets a *calm band*, within which steps go unobserved. Nearer, each step looks for a rise
on weaker evidence than opens a growth, and asks stop.py whether the next steps are sure not to fit. Where a device's
allocator has been rehearsed, the steps that fit there are checked first.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from guardtrain.policy import thresholds
from guardtrain.policy.actions import StopReason
from guardtrain.policy.checkpoint.risk import possible_leap
from guardtrain.policy.checkpoint.stop import Demand, allocator_runs_out, must_stop
from guardtrain.policy.checkpoint.validation import ValidationWatch
from guardtrain.policy.history import ResourceHistory
from guardtrain.policy.leaks.growth import Growth
from guardtrain.policy.observations import Observation, Reading
from guardtrain.policy.settings import HOST, Settings
from guardtrain.policy.trend.detector import Rise

# A unit is a resource's own noise: a MiB, or half a descriptor.
_STEPS_TO_DIAGNOSE = 24  # what a diagnosis of a fast leak takes
_CALM_MARGIN_UNITS = 32  # nearer than this to a limit, every step is observed
_CALM_THRESHOLD_SHARE = 1 / 16  # of the threshold may be gained before the next observation
_CALM_SPARE_SHARE = 1 / 4  # of the spare room may be lost before the next observation
_RECHECK_UNITS = 1 / 4  # a run that sits near its limit pays for a forecast only when its room changes by this
_LATEST_TREND_UNITS = 4  # the least climb that may show that a leak has just sped up
_SURGE_SHARE_OF_ROOM = 1 / 4  # two gains that take this much of the room leave no time for better evidence
_OWN_CLIMB_SHARE = 1 / 8  # of its threshold: a job's own memory climbs this much if it fills a machine-wide resource


class CalmBand(NamedTuple):
    """The band in which a step needs no observation: the level is at most `level`, and the limit at least `limit`."""

    level: float
    limit: float


class Outlook(NamedTuple):
    """The outcome of checking one resource.

    Attributes:
        reason: Why to stop, if it is time.
        urgent_rise: A rise that has to be diagnosed now, though it is not yet sure.
        rate: The gain a step, if the limit is near and the resource rises.
    """

    reason: StopReason | None = None
    urgent_rise: Rise | None = None
    rate: float = 0.0


class LimitCheck:
    """The comparison of each resource with its limit."""

    def __init__(self, settings: Settings, histories: Mapping[str, ResourceHistory]) -> None:
        self.calm_bands: dict[str, CalmBand] = {}
        self._lag = settings.lag
        self._histories = histories
        self._rooms_checked: dict[str, float] = {}

    def check_anew(self) -> None:
        """Make the next check a full one, even if no room has changed."""
        self._rooms_checked.clear()

    def check(self, history: ResourceHistory, growth: Growth | None, now: Observation, *, is_leak: bool) -> Outlook:
        """Check a resource after a step, and set its calm band."""
        reading = history.reading
        if math.isinf(reading.limit):
            return Outlook()
        self.calm_bands[history.name] = CalmBand(reading.level, reading.limit)
        peak = reading.resident + reading.swing if history.rules.limit_bounds_peak else reading.resident
        if peak > reading.explicit:
            return Outlook(self._past_users_limit(history, peak, now), rate=history.next_gain)
        if reason := self._at_end_of_allocator(history, growth, now):
            return Outlook(reason, rate=reason.rate or 0.0)
        save = _room_to_stop(history, reading, now, is_leak=is_leak)
        if band := _calm_band(history, save):
            self.calm_bands[history.name] = band
            return Outlook()
        if self._is_as_last_checked(history):
            return Outlook()
        self._rooms_checked[history.name] = reading.room
        return self._look_ahead(history, growth, now, save=save, is_leak=is_leak)

    def check_passed(self, history: ResourceHistory, now: Observation) -> StopReason | None:
        """Tell of an unenforced limit that the job is beyond, since it may have got there with no sign before."""
        reading = history.reading.unenforced
        if reading is None or reading.room > 0:
            return None
        return StopReason(history.name, reading, reading.resident, rate=None, can_save=self._can_save(now))

    def check_validation(self, history: ResourceHistory, watch: ValidationWatch, now: Observation) -> StopReason | None:
        """Return why to stop after a validation batch, if it is time."""
        assert now.validation is not None
        for reading in _limits_ahead(history.reading):
            if watch.must_stop(reading, now.validation, _room_to_stop(history, reading, now, is_leak=False)):
                can_save = self._can_save(now)
                return StopReason(history.name, reading, reading.resident, watch.rate, can_save, is_in_validation=True)
        return None

    def _past_users_limit(self, history: ResourceHistory, peak: float, now: Observation) -> StopReason | None:
        if now.schedule.steps_to_go == 0:
            return None
        return StopReason(
            history.name,
            history.reading.enforced,
            level=peak,
            rate=None,
            can_save=self._can_save(now),
            is_at_start=history.steps_run <= thresholds.WARM_UP_STEPS,
        )

    def _at_end_of_allocator(
        self, history: ResourceHistory, growth: Growth | None, now: Observation
    ) -> StopReason | None:
        reading = history.reading
        fit = reading.steps_that_fit
        bound = growth.trusted_bound if growth else math.inf
        if fit is None or not allocator_runs_out(history, fit, now.schedule, bound=bound, lag=self._lag):
            return None
        unusable = max(0.0, reading.room - reading.usable_room)
        return StopReason(history.name, reading, reading.resident, fit.gain, self._can_save(now), unusable=unusable)

    def _is_as_last_checked(self, history: ResourceHistory) -> bool:
        """Tell whether the room has hardly changed since the last full check, and no leap could take it all."""
        room = history.reading.room
        change = abs(room - self._rooms_checked.get(history.name, math.inf))
        return change < _RECHECK_UNITS * history.rules.unit and possible_leap(history, with_validation=True) < room

    def _look_ahead(
        self, history: ResourceHistory, growth: Growth | None, now: Observation, *, save: float, is_leak: bool
    ) -> Outlook:
        """Make the full check of a resource that is near its limit."""
        rise = self._own_rise(history, growth)
        if rise is None:
            return Outlook()
        latest = history.detector.trend(_LATEST_TREND_UNITS * history.rules.unit)
        rate = max(rise.rate, latest.rate if latest else 0.0)
        bound = growth.trusted_bound if growth else math.inf

        steps_left = history.forecast(rate, since=rise.start, save=save, remaining_bound=bound).steps_to_save
        is_sawtooth = history.steps_run - history.heights.risen_at > history.count - rise.start
        is_urgent = growth is None and not is_sawtooth and steps_left <= _STEPS_TO_DIAGNOSE * rise.block
        urgent_rise = rise if is_urgent else None

        demand = Demand.of(history, rate, bound, is_leak=is_leak)
        for reading in _limits_ahead(history.reading):
            if reason := self._reason_to_stop(history, reading, demand, now, rate=rate, is_leak=is_leak):
                return Outlook(reason, urgent_rise, rate)
        return Outlook(urgent_rise=urgent_rise, rate=rate)

    def _own_rise(self, history: ResourceHistory, growth: Growth | None) -> Rise | None:
        """Return the rise that this job makes in a resource, on whatever evidence there is."""
        surge_threshold = max(history.threshold, _SURGE_SHARE_OF_ROOM * history.reading.room)
        rise = history.detector.trend(history.threshold) or history.detector.surge(surge_threshold)
        if rise is None and growth is not None and growth.rate > 0:
            rise = replace(growth.rise, rate=growth.rate)
        if rise is None and history.rate_beside_spills > 0:
            rise = Rise(start=history.count, base=history.reading.level, rate=history.rate_beside_spills, block=1)
        is_machine_wide = history.reading.own is not None
        is_explained = growth is not None and bool(growth.findings)
        if rise is None or not is_machine_wide or is_explained:
            return rise
        # Other jobs fill it too, so its rise counts only if this job is seen to grow as well.
        return rise if self._is_job_climbing(history.reading.device) else None

    def _is_job_climbing(self, device: str) -> bool:
        for history in self._histories.values():
            is_own = history.reading.device == device and history.reading.own is None
            if is_own and history.detector.trend(_OWN_CLIMB_SHARE * history.threshold):
                return True
        return False

    def _reason_to_stop(
        self,
        history: ResourceHistory,
        reading: Reading,
        demand: Demand,
        now: Observation,
        *,
        rate: float,
        is_leak: bool,
    ) -> StopReason | None:
        save = _room_to_stop(history, reading, now, is_leak=is_leak)
        own_room = reading.room / reading.sharers
        if not must_stop(demand, now.schedule, room=own_room, save=save / reading.sharers, lag=self._lag):
            return None
        leap = demand.leap(2 + self._lag, steps_to_go=math.inf)
        is_for_a_buffer = save > history.rules.save_needs(reading, 0.0) + history.rules.least_growth
        return StopReason(
            history.name,
            reading,
            level=reading.resident,
            rate=rate,
            can_save=self._can_save(now),
            leap=leap if leap > save else None,
            save_bytes=save if is_for_a_buffer and save >= leap else None,
        )

    def _can_save(self, now: Observation) -> bool:
        """Tell whether a stop should try to save. The job is over anyway, so any save that may fit is tried."""
        host = self._histories[HOST].reading.enforced
        saving = now.saving
        return saving is None or not saving.is_measured or saving.needs < host.detected - host.resident


def _room_to_stop(history: ResourceHistory, reading: Reading, now: Observation, *, is_leak: bool) -> float:
    """Return the room to keep for a stop. A writer that needs much gets it only for a sure leak, and while it fits."""
    needs = now.saving.needs if now.saving else 0.0
    is_kept = needs < reading.room and (is_leak or needs < thresholds.SAVE_SLACK_BYTES)
    return history.rules.save_needs(reading, needs if is_kept else 0.0)


def _limits_ahead(reading: Reading) -> list[Reading]:
    """Return the reading under each limit that is still to come. The enforced one is first: it means a stop."""
    return [reading] if reading.is_enforced else [reading.enforced, reading]


def _calm_band(history: ResourceHistory, save: float) -> CalmBand | None:
    """Return a resource's calm band, or None if the limit is so near that a diagnosis might not end before it."""
    reading = history.reading
    detector = history.detector
    steps = _STEPS_TO_DIAGNOSE * reading.sharers
    spare = reading.level + reading.usable_room - max(save, reading.swing, history.peaks.largest())
    spare -= max(reading.level, detector.next_high(0))
    spare -= _CALM_MARGIN_UNITS * history.rules.unit + steps * detector.largest_jump
    if spare <= 0:
        return None
    limit_slack = _CALM_SPARE_SHARE * spare
    level_slack = min(_CALM_THRESHOLD_SHARE * history.threshold, limit_slack / steps)
    return CalmBand(level=detector.highest + level_slack, limit=reading.limit - limit_slack)
