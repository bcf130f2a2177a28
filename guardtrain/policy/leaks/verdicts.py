"""Calling a finding a leak, once, and withdrawing that."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from guardtrain.policy import thresholds
from guardtrain.policy.findings import Finding
from guardtrain.policy.leaks.epochs import Epochs
from guardtrain.policy.leaks.growth import Growth, Key
from guardtrain.policy.observations import Observation
from guardtrain.policy.reports import Growing, Leaking, Verdict, WithdrawalReason, Withdrawn
from guardtrain.policy.trend.still_growing import Trend, still_growing, trend

KERNEL_CACHE_BLOCKS = 18  # with the nine that showed it, three times as long: a cache of kernels has slowed by then


def judge(
    *,
    is_excused: bool,
    is_never_harmless: bool,
    has_holder: bool,
    outlived_epoch: bool,
    steps_left: float,
    steps_to_next_epoch: float | None,
    steps_to_go: float | None,
) -> Verdict | None:
    """Whether a growth is a leak: one that nothing will end.

    Args:
        is_excused: It is ignored, or its holder has a bound that fits.
        has_holder: Without one, it may be a cache whose bound cannot be seen.
        steps_to_next_epoch, steps_to_go: As in `Schedule`.
    """
    if is_excused:
        return None
    if is_never_harmless or (outlived_epoch and has_holder):
        return "leak"
    if not outlived_epoch and (steps_to_next_epoch is None or steps_to_next_epoch < steps_left):
        return None
    if steps_to_go is not None and steps_left < steps_to_go:
        return "leak"
    return "unconfirmed" if outlived_epoch or steps_to_next_epoch == math.inf else None


class _Declared(NamedTuple):
    resource: str
    finding: Finding
    verdict: Verdict


class Verdicts:
    """What has been said of each finding. It outlasts a growth, since the same holder may be diagnosed again."""

    def __init__(self, ignore: tuple[str, ...], epochs: Epochs) -> None:
        self._ignore, self._epochs = ignore, epochs
        self._logged: set[Key] = set()
        self._declared: dict[Key, _Declared] = {}
        self._proven: set[Key] = set()

    def log(self, growth: Growth) -> Iterator[Growing]:
        for finding in growth.findings:
            if growth.key(finding) not in self._logged:
                self._logged.add(growth.key(finding))
                yield Growing(growth.account(finding))

    def is_sure_of(self, growth: Growth) -> bool:
        said = (self._declared.get(growth.key(each)) for each in growth.findings)
        return any(each is not None and each.verdict == "leak" for each in said)

    def undecided(self, growth: Growth) -> list[Finding]:
        """The findings that are ready to be judged. None is while the curve pauses."""
        has_rate = growth.history.count >= growth.blocks(thresholds.SHORTEST_RATE_BLOCKS)
        if has_rate and not still_growing(growth.rate_over(thresholds.RECENT_BLOCKS), growth.proven_rate):
            return []
        is_old = growth.age >= growth.blocks(KERNEL_CACHE_BLOCKS)
        is_no_cache = is_old and trend(growth.rate, growth.rise.rate) is Trend.STEADY
        sure = {key for key, declared in self._declared.items() if declared.verdict == "leak"}
        undeclared = (each for each in growth.findings if growth.key(each) not in sure)
        return [each for each in undeclared if is_no_cache or not each.may_be_kernel_cache]

    def declare(self, growth: Growth, finding: Finding, now: Observation) -> Iterator[Leaking]:
        room, steps_left = growth.history.reading.room, growth.forecast().steps_left
        next_epoch = now.schedule.steps_to_next_epoch
        if next_epoch is None and growth.grown >= room:
            next_epoch = steps_left  # half the room is gone, and the epoch has not ended yet
        # A cache of samples pays only if they are read again.
        is_wasted = finding.is_sample_cache and next_epoch == math.inf and not self._epochs.has_any_ended
        verdict = judge(
            is_excused=(finding.remaining_bound < room and not is_wasted) or finding.is_ignored(self._ignore),
            is_never_harmless=finding.is_never_harmless,
            has_holder=finding.path is not None and not finding.is_sample_cache,
            outlived_epoch=self._epochs.outlived(growth, finding, now),
            steps_left=steps_left,
            steps_to_next_epoch=None if self._epochs.awaits_proof(growth, finding, now) else next_epoch,
            steps_to_go=now.schedule.steps_to_go,
        )
        before = self._declared.get(growth.key(finding))
        if verdict is not None and (before is None or before.verdict != verdict):
            self._declared[growth.key(finding)] = _Declared(growth.resource, finding, verdict)
            yield Leaking(growth.account(finding), verdict, was_unconfirmed=before is not None)

    def withdraw(self, growth: Growth, findings: Iterable[Finding], reason: WithdrawalReason) -> Iterator[Withdrawn]:
        for finding in findings:
            if declared := self._declared.pop(growth.key(finding), None):
                yield Withdrawn(growth.account(declared.finding, is_over=True), reason)

    def prove(self, growth: Growth, findings: Iterable[Finding]) -> Iterator[Leaking]:
        """They have come near the limit, and a remedy has given their memory back. No later look corrects that."""
        for finding in (each for each in findings if not each.is_ignored(self._ignore)):
            self._proven.add(key := growth.key(finding))
            if (before := self._declared.get(key)) is None or before.verdict != "leak":
                self._declared[key] = _Declared(growth.resource, finding, "leak")
                yield Leaking(growth.account(finding, is_over=True), "leak", was_unconfirmed=before is not None)

    def correct(self, growth: Growth) -> Iterator[Withdrawn]:
        """Withdraw what was said of this growth, and is no longer among its findings."""
        current = {*map(growth.key, growth.findings), *self._proven}
        said = [each.finding for each in self._declared.values() if each.resource == growth.resource]
        yield from self.withdraw(growth, [each for each in said if growth.key(each) not in current], "corrected")

    def hand_over(self, ended: Growth, others: Iterable[Growth]) -> None:
        """What was said of a growth that has ended stands for another that has the same finding."""
        for other in others:
            for key in self._declared.keys() & set(map(other.key, other.findings)):
                if self._declared[key].resource == ended.resource:
                    self._declared[key] = self._declared[key]._replace(resource=other.resource)
