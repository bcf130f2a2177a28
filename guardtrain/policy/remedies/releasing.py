"""Repeating a release for as long as it works."""

from guardtrain.common.sizes import MIB
from guardtrain.policy import thresholds
from guardtrain.policy.history import ResourceHistory
from guardtrain.policy.observations import Released

RELEASE_SLACK_BYTES = 16 * MIB  # what may build up between releases: cheap to hold, and worth a collection
RELEASE_SLACK_SHARE = 1 / 2  # of the threshold, so that what builds up is never taken for new growth
RELEASE_REBOUND_STEPS = 4  # a gain of more steps than this, right after a release, is pages that every step needs
RELEASE_FAILURES = 3  # in a row, as one may fall in a busy step
RELEASE_FREE_SECONDS = 5.0  # of CPU time, before releases are spaced out
RELEASE_TIME_SHARE = 0.01  # of the run's time, which releases are then held to
RELEASE_SLACK_FACTOR = 1.1  # widens the slack gently, as each release is timed only once


class ReleaseSchedule:
    """A release is due whenever its resource has gained some slack, which widens if releasing takes much time."""

    def __init__(self, history: ResourceHistory, rate: float) -> None:
        self._history, self._rate = history, rate
        self._slack = min(RELEASE_SLACK_BYTES, RELEASE_SLACK_SHARE * history.threshold)
        self._floor = history.reading.level
        self._built_up: float | None = None  # None until the first release has been applied
        self._failures = self._steps_since = 0
        self._seconds_spent = 0.0

    @property
    def has_lapsed(self) -> bool:
        return self._failures >= RELEASE_FAILURES

    @property
    def has_begun(self) -> bool:
        return self._built_up is not None

    def end_step(self) -> bool:
        """Returns whether the release is due."""
        level = self._history.reading.level
        self._floor = min(self._floor, level)
        self._steps_since += 1
        if self._steps_since == 1 and level - self._floor > RELEASE_REBOUND_STEPS * self._rate:
            self._floor = level  # the pages that every step needs are back; trimming them again would only be slow
        self._built_up = level - self._floor
        return self._built_up >= self._slack

    def add(self, released: Released) -> None:
        reading = released.reading
        if self._built_up is not None:
            given_back = self._floor + self._built_up - reading.level
            has_worked = given_back >= thresholds.RELEASE_WORKED_SHARE * self._built_up
            self._failures = 0 if has_worked else self._failures + 1
            self._seconds_spent += released.seconds
        is_dear = released.seconds > RELEASE_TIME_SHARE * released.seconds_since
        if is_dear and self._seconds_spent > RELEASE_FREE_SECONDS:
            widest = min(reading.max_growth, thresholds.GROWTH_SHARE_OF_ROOM * reading.room)
            self._slack = max(self._slack, min(RELEASE_SLACK_FACTOR * self._slack, widest))
        self._floor, self._built_up, self._steps_since = reading.level, 0.0, 0
