"""The growths that a remedy has ended, and the releases that are repeated to keep them so."""

from collections.abc import Iterator
from typing import NamedTuple

from guardtrain.common.sizes import MIB
from guardtrain.policy.actions import Release
from guardtrain.policy.leaks.growth import Growth
from guardtrain.policy.leaks.states import State, Trigger
from guardtrain.policy.observations import Observation, Released
from guardtrain.policy.reports import Account, ReleaseLapsed

_SLACK_BYTES = 16 * MIB  # what may build up between releases: cheap to hold, and worth a collection
_SLACK_SHARE = 1 / 2  # of the threshold, so that what builds up is never taken for new growth
_SLACK_FACTOR = 1.1  # widens the slack gently, as each release is timed only once
_WIDEST_SLACK_SHARE = 1 / 4  # of the room, so that saving time does not bring the limit near
_REBOUND_STEPS = 4  # a gain of more steps than this, right after a release, is pages that every step needs
_WORKED_SHARE = 1 / 5  # of what had built up must come back; a trim gives back only whole pages
_FAILURES_TO_LAPSE = 3  # in a row, as one release may fall in a busy step
_FREE_SECONDS = 5.0  # of CPU time may go to releases before they are spaced out
_TIME_SHARE = 0.01  # of the run's time may go to releases once they are spaced out


class _ReleaseSchedule:
    """When to repeat one release: whenever its resource has gained some slack, which widens if releasing is slow.

    Args:
        rate: The gain a step that the release gives back.
    """

    def __init__(self, growth: Growth, rate: float) -> None:
        self.growth = growth
        self._rate = rate
        self._slack = min(_SLACK_BYTES, _SLACK_SHARE * growth.history.threshold)
        self._floor = growth.history.reading.level
        self._built_up: float | None = None  # None until the first release has been applied
        self._steps_since = 0
        self._failures = 0
        self._seconds_spent = 0.0

    @property
    def has_lapsed(self) -> bool:
        return self._failures >= _FAILURES_TO_LAPSE

    @property
    def has_begun(self) -> bool:
        return self._built_up is not None

    def end_step(self) -> bool:
        """Count a step, and tell whether the release is due."""
        level = self.growth.history.reading.level
        self._floor = min(self._floor, level)
        self._steps_since += 1
        if self._steps_since == 1 and level - self._floor > _REBOUND_STEPS * self._rate:
            self._floor = level  # the pages that every step needs are back; trimming them again would only be slow
        self._built_up = level - self._floor
        return self._built_up >= self._slack

    def add(self, released: Released) -> None:
        """Take in what a release gave back, and how long it took."""
        reading = released.reading
        if self._built_up is not None:
            given_back = self._floor + self._built_up - reading.level
            has_worked = given_back >= _WORKED_SHARE * self._built_up
            self._failures = 0 if has_worked else self._failures + 1
            self._seconds_spent += released.seconds
        is_slow = released.seconds > _TIME_SHARE * released.seconds_since
        if is_slow and self._seconds_spent > _FREE_SECONDS:
            widest = min(reading.max_growth, _WIDEST_SLACK_SHARE * reading.room)
            self._slack = max(self._slack, min(_SLACK_FACTOR * self._slack, widest))
        self._floor = reading.level
        self._built_up = 0.0
        self._steps_since = 0


class _Cured(NamedTuple):
    """A growth that a remedy has ended, and its last account."""

    growth: Growth
    account: Account


class Cures:
    """The latest cure for each cause and device, and a schedule for each resource and release."""

    def __init__(self) -> None:
        self._cured: dict[tuple[str, str], _Cured] = {}
        self._schedules: dict[tuple[str, str], _ReleaseSchedule] = {}

    @property
    def is_idle(self) -> bool:
        """True if no release is being repeated."""
        return not self._schedules

    def accounts(self) -> list[Account]:
        """Return the account of each cure that still holds."""
        return [cured.account for cured in self._cured.values() if cured.growth.state is not State.ENDED]

    def add(self, growth: Growth, account: Account) -> None:
        """Keep a cure, in place of any earlier one for the same cause and device."""
        key = (account.finding.cause, account.reading.device)
        earlier = self._cured.get(key)
        if earlier is not None and earlier.growth.state is not State.ENDED:
            earlier.growth.move(Trigger.SUPERSEDED)
        self._cured[key] = _Cured(growth, account)

    def start_release(self, growth: Growth, release: str, rate: float) -> Release:
        """Schedule a release that gives back `rate` a step, and return the action that applies it first."""
        self._schedules[growth.resource, release] = _ReleaseSchedule(growth, rate)
        return Release(growth.resource, release, is_first=True)

    def due_releases(self, now: Observation) -> Iterator[Release]:
        """Count a step, and yield the releases that are due."""
        for (resource, release), schedule in list(self._schedules.items()):
            if not now.can_release:
                self._leave_off(resource, release, Trigger.FAULT)
            elif schedule.end_step():
                yield Release(resource, release, is_first=False)

    def is_first(self, released: Released) -> bool:
        """Tell whether this is the first result of its release. Call it before `note`."""
        return not self._schedules[released.resource, released.release].has_begun

    def note(self, released: Released) -> Iterator[ReleaseLapsed]:
        """Take in the result of a release, and leave that release off if it no longer works."""
        schedule = self._schedules[released.resource, released.release]
        schedule.add(released)
        if schedule.has_lapsed:
            self._leave_off(released.resource, released.release, Trigger.RELEASE_LAPSED)
            yield ReleaseLapsed(released.release)

    def _leave_off(self, resource: str, release: str, trigger: Trigger) -> None:
        growth = self._schedules.pop((resource, release)).growth
        if growth.state is State.RELEASING:  # what a rung has cured stays cured
            growth.move(trigger)
