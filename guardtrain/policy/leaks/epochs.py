"""What the ends of epochs say of a holder: a holder that each epoch empties is no leak."""

import math
from collections import deque

from guardtrain.policy import thresholds
from guardtrain.policy.findings import Finding
from guardtrain.policy.leaks.growth import Growth
from guardtrain.policy.observations import Observation
from guardtrain.policy.trend.still_growing import still_growing

_ENDS_KEPT = 256  # bounds the state; a holder is judged within a few epochs
_AGE_RATIO = 1.15  # a holder's age is an estimate, so it has to be clearly older than its epoch
_AGE_MARGIN_STEPS = 2  # the error of a holder's age in epochs of a few steps
_UNDER_WAY_BLOCKS = 4  # a rise's first blocks may predate it, but by then it was surely under way


class Epochs:
    """The steps at which the latest epochs ended."""

    def __init__(self) -> None:
        self._ends: deque[int] = deque(maxlen=_ENDS_KEPT)

    def end(self, step: int) -> None:
        self._ends.append(step)

    @property
    def has_any_ended(self) -> bool:
        return bool(self._ends)

    def due_for_recount(self, growth: Growth, now: Observation) -> list[Finding]:
        """Return the findings whose holders an epoch's end may have emptied since they were last counted."""
        if growth.survivors is None:
            end = self._first_end_from(_diagnosed_at(growth, now))
        elif growth.retry_after is not None:
            end = self._first_end_from(growth.retry_after)
        else:
            return []
        if end is None or now.step - end < growth.blocks(thresholds.LOOK_BLOCKS):
            return []
        return [finding for finding in growth.findings if self._may_be_emptied(growth, finding, now)]

    def outlived(self, growth: Growth, finding: Finding, now: Observation) -> bool:
        """Tell whether a finding has kept growing past the end of an epoch."""
        first_end = self._first_end_from(growth.first_step + growth.rise.block + 1)
        if first_end is None or now.step - first_end < growth.blocks(thresholds.SHORTEST_RATE_BLOCKS):
            return False
        span = min(now.step - first_end, growth.blocks(thresholds.RATE_BLOCKS))
        if not still_growing(growth.history.detector.rate(span), growth.proven_rate):
            return False
        # Something grew past the boundary. Was it this holder, or was this one cleared there?
        return not self._may_be_emptied(growth, finding, now) or finding.path in (growth.survivors or ())

    def awaits_proof(self, growth: Growth, finding: Finding, now: Observation) -> bool:
        """Tell whether an epoch's end may have emptied the holder, so that being in the last epoch proves nothing."""
        if growth.survivors is not None or not self._may_be_emptied(growth, finding, now):
            return False
        diagnosed_at = _diagnosed_at(growth, now)
        if self._first_end_from(diagnosed_at) is not None and not now.is_last:
            return True
        end = self._last_end_before(diagnosed_at)
        if end is None:
            return False
        grew_before_oldest_entry = growth.first_step + growth.blocks(_UNDER_WAY_BLOCKS) < end
        return grew_before_oldest_entry or len(growth.findings) > 1

    def awaits_recount(self, growth: Growth, now: Observation) -> bool:
        """Tell whether an epoch has ended since a growth's diagnosis, and its holders have not been counted again."""
        return growth.survivors is None and self._first_end_from(_diagnosed_at(growth, now)) is not None

    def has_older_entries(self, growth: Growth, finding: Finding, now: Observation) -> bool:
        """Tell whether a finding's holder, when diagnosed, was seen to have entries from an earlier epoch."""
        return math.isfinite(finding.age) and not self._may_be_emptied(growth, finding, now)

    def steps_of_filling(self, growth: Growth, finding: Finding, now: Observation) -> float:
        """Return for how many steps of this epoch a finding's holder has been filling."""
        has_age = math.isfinite(finding.age)
        steps = finding.age + growth.since_diagnosis if has_age else now.step + 1 - growth.first_step
        end = self._last_end_before(now.step)
        return steps if end is None else min(steps, now.step - end)

    def _may_be_emptied(self, growth: Growth, finding: Finding, now: Observation) -> bool:
        """Tell whether a finding has a holder that, when diagnosed, had no entries from an earlier epoch."""
        if not finding.is_recountable:
            return False
        diagnosed_at = _diagnosed_at(growth, now)
        end = self._last_end_before(diagnosed_at)
        return end is None or finding.age <= _AGE_RATIO * (diagnosed_at - end) + _AGE_MARGIN_STEPS

    def _last_end_before(self, step: int) -> int | None:
        return next((end for end in reversed(self._ends) if end < step), None)

    def _first_end_from(self, step: int) -> int | None:
        return next((end for end in self._ends if end >= step), None)


def _diagnosed_at(growth: Growth, now: Observation) -> int:
    """Return the job's step at which a growth was last diagnosed."""
    return now.step - growth.since_diagnosis
