"""Calling a finding a leak, once, and withdrawing that."""

import math
from collections.abc import Iterable, Iterator

from guardtrain import thresholds
from guardtrain.findings import Finding, is_ignored
from guardtrain.policy.epochs import Epochs
from guardtrain.policy.growth import Growth, Key
from guardtrain.policy.observations import Observation
from guardtrain.policy.reports import Growing, Leaking, Verdict, WithdrawalReason, Withdrawn
from guardtrain.policy.trend import Trend, still_growing, trend


def judge(
    *,
    is_excused: bool,
    is_never_harmless: bool,
    outlived_epoch: bool,
    steps_left: float,
    steps_to_next_epoch: float | None,
    steps_to_go: float | None,
) -> Verdict | None:
    """Whether a growth is a leak: one that nothing will end.

    Args:
        is_excused: It is ignored, or its holder has a bound that fits.
        steps_to_next_epoch, steps_to_go: As in `Schedule`.
    """
    if is_excused:
        return None
    if is_never_harmless or outlived_epoch:
        return "leak"
    if steps_to_next_epoch is None or steps_to_next_epoch < steps_left:
        return None
    if steps_to_go is not None and steps_left < steps_to_go:
        return "leak"
    return "unconfirmed" if math.isinf(steps_to_next_epoch) else None


class Verdicts:
    """What has been said of each finding. It outlasts a growth, since the same holder may be diagnosed again."""

    def __init__(self, ignore: tuple[str, ...], epochs: Epochs) -> None:
        self._ignore, self._epochs = ignore, epochs
        self._logged: set[Key] = set()
        self._declared: set[Key] = set()

    def log(self, growth: Growth) -> Iterator[Growing]:
        for finding in growth.findings:
            if growth.key(finding) not in self._logged:
                self._logged.add(growth.key(finding))
                yield Growing(growth.account(finding))

    def undecided(self, growth: Growth) -> list[Finding]:
        """The findings that are ready to be judged. None is while the curve pauses."""
        has_rate = growth.history.count >= growth.blocks(thresholds.SHORTEST_RATE_BLOCKS)
        if has_rate and not still_growing(growth.rate_over(thresholds.RECENT_BLOCKS), growth.proven_rate):
            return []
        is_old = growth.age >= growth.blocks(thresholds.KERNEL_CACHE_BLOCKS)
        is_no_cache = is_old and trend(growth.rate, growth.rise.rate) is Trend.STEADY
        undeclared = (each for each in growth.findings if growth.key(each) not in self._declared)
        return [each for each in undeclared if is_no_cache or not each.may_be_kernel_cache]

    def declare(self, growth: Growth, finding: Finding, now: Observation) -> Iterator[Leaking]:
        room, steps_left = growth.history.reading.room, growth.forecast().steps_left
        next_epoch = now.schedule.steps_to_next_epoch
        if next_epoch is None and growth.grown >= room:
            next_epoch = steps_left  # half the room is gone, and the epoch has not ended yet
        verdict = judge(
            is_excused=finding.remaining_bound < room or is_ignored(finding.holder, self._ignore),
            is_never_harmless=finding.is_never_harmless,
            outlived_epoch=self._epochs.outlived(growth, finding, now),
            steps_left=steps_left,
            steps_to_next_epoch=None if self._epochs.awaits_proof(growth, finding, now) else next_epoch,
            steps_to_go=now.schedule.steps_to_go,
        )
        if verdict is not None:
            self._declared.add(growth.key(finding))
            yield Leaking(growth.account(finding), verdict)

    def withdraw(self, growth: Growth, findings: Iterable[Finding], reason: WithdrawalReason) -> Iterator[Withdrawn]:
        for finding in findings:
            if growth.key(finding) in self._declared:
                self._declared.remove(growth.key(finding))
                yield Withdrawn(growth.account(finding, is_over=True), reason)

    def forget(self, growth: Growth, cured: Iterable[Finding]) -> None:
        self._declared -= set(map(growth.key, cured))
