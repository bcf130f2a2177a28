"""The growths that a remedy has ended, and the releases that keep them so."""

from collections.abc import Iterator
from dataclasses import dataclass

from guardtrain.policy.actions import Action, Release
from guardtrain.policy.leaks.growth import Growth
from guardtrain.policy.leaks.states import State, Trigger
from guardtrain.policy.observations import Observation, Released
from guardtrain.policy.remedies.releasing import ReleaseSchedule
from guardtrain.policy.reports import Account, ReleaseLapsed


@dataclass(frozen=True)
class _Repeated:
    growth: Growth
    schedule: ReleaseSchedule


class Cures:
    """Keeps one account for each cause and device, and one schedule for each release and resource."""

    def __init__(self) -> None:
        self._accounts: dict[tuple[str, str], tuple[Growth, Account]] = {}
        self._repeated: dict[tuple[str, str], _Repeated] = {}

    @property
    def is_idle(self) -> bool:
        return not self._repeated

    def accounts(self) -> list[Account]:
        return [account for growth, account in self._accounts.values() if growth.state is not State.ENDED]

    def add(self, growth: Growth, account: Account) -> None:
        key = (account.finding.cause, account.reading.device)
        if key in self._accounts and (earlier := self._accounts[key][0]).state is not State.ENDED:
            earlier.move(Trigger.SUPERSEDED)
        self._accounts[key] = (growth, account)

    def start_release(self, growth: Growth, release: str, rate: float) -> Release:
        self._repeated[growth.resource, release] = _Repeated(growth, ReleaseSchedule(growth.history, rate))
        return Release(growth.resource, release, is_first=True)

    def due_releases(self, now: Observation) -> Iterator[Release]:
        for key, repeated in list(self._repeated.items()):
            if not now.can_release:
                self._leave_off(key, Trigger.FAULT)
            elif repeated.schedule.end_step():
                yield Release(*key, is_first=False)

    def is_first(self, released: Released) -> bool:
        return not self._repeated[released.resource, released.release].schedule.has_begun

    def note(self, released: Released) -> Iterator[Action]:
        key = (released.resource, released.release)
        self._repeated[key].schedule.add(released)
        if self._repeated[key].schedule.has_lapsed:
            self._leave_off(key, Trigger.RELEASE_LAPSED)
            yield ReleaseLapsed(released.release)

    def _leave_off(self, key: tuple[str, str], trigger: Trigger) -> None:
        growth = self._repeated.pop(key).growth
        if growth.state is State.RELEASING:  # what a rung has cured stays cured
            growth.move(trigger)
