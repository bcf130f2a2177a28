"""What the ends of epochs say of a holder: one that each epoch empties is no leak."""

from collections import deque

from guardtrain.policy import thresholds
from guardtrain.policy.findings import Finding
from guardtrain.policy.leaks.growth import Growth
from guardtrain.policy.observations import Observation
from guardtrain.policy.trend.still_growing import still_growing

EPOCH_ENDS_KEPT = 256  # bounds the state; a holder is judged within a few epochs
EPOCH_AGE_RATIO = 1.15  # a holder's age is an estimate, so it has to be clearly older than its epoch
EPOCH_AGE_STEPS = 2  # the same, for epochs of a few steps


class Epochs:
    """The steps at which the latest epochs ended."""

    def __init__(self) -> None:
        self._ends: deque[int] = deque(maxlen=EPOCH_ENDS_KEPT)

    def end(self, step: int) -> None:
        self._ends.append(step)

    @property
    def has_any_ended(self) -> bool:
        return bool(self._ends)

    def due_for_recount(self, growth: Growth, now: Observation) -> list[Finding]:
        """The holders that an epoch's end since their diagnosis may have emptied."""
        end = self._end_since_diagnosis(growth, now)
        if growth.survivors is not None:
            retry_after = growth.retry_after
            end = None if retry_after is None else next((each for each in self._ends if each >= retry_after), None)
        if end is None or now.step - end < growth.blocks(thresholds.LOOK_BLOCKS):
            return []
        return [each for each in growth.findings if self._may_be_emptied(growth, each, now)]

    def outlived(self, growth: Growth, finding: Finding, now: Observation) -> bool:
        first_end = next((end for end in self._ends if end > growth.first_step + growth.rise.block), None)
        if first_end is None or now.step - first_end < growth.blocks(thresholds.SHORTEST_RATE_BLOCKS):
            return False
        span = min(now.step - first_end, growth.blocks(thresholds.RATE_BLOCKS))
        if not still_growing(growth.history.detector.rate(span), growth.proven_rate):
            return False
        # Something grew past the boundary. Was it this holder, or was this one cleared there?
        return not self._may_be_emptied(growth, finding, now) or finding.path in (growth.survivors or ())

    def awaits_proof(self, growth: Growth, finding: Finding, now: Observation) -> bool:
        """Whether an epoch's end may have emptied the holder, so that being in the last epoch proves nothing."""
        if growth.survivors is not None or not self._may_be_emptied(growth, finding, now):
            return False
        if self._end_since_diagnosis(growth, now) is not None and not now.is_last:
            return True
        # Memory was growing before this holder's oldest entry, or grows in another holder too.
        end, under_way = self._end_before_diagnosis(growth, now), growth.blocks(thresholds.RECENT_BLOCKS)
        return end is not None and (len(growth.findings) > 1 or growth.first_step + under_way < end)

    def _may_be_emptied(self, growth: Growth, finding: Finding, now: Observation) -> bool:
        """Whether it is a holder that, when diagnosed, had no entries from an earlier epoch."""
        end = self._end_before_diagnosis(growth, now)
        if not finding.is_recountable or end is None:
            return finding.is_recountable
        into_epoch = now.step - growth.since_diagnosis - end
        return finding.age <= EPOCH_AGE_RATIO * into_epoch + EPOCH_AGE_STEPS

    def _end_before_diagnosis(self, growth: Growth, now: Observation) -> int | None:
        diagnosed = now.step - growth.since_diagnosis
        return next((end for end in reversed(self._ends) if end < diagnosed), None)

    def _end_since_diagnosis(self, growth: Growth, now: Observation) -> int | None:
        diagnosed = now.step - growth.since_diagnosis
        return next((end for end in self._ends if end >= diagnosed), None)
