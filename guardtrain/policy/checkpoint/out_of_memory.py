"""What is to blame when an allocation fails, or keeps having to be retried.

On a device the failed request has a size. With it, `_need_of` estimates what the whole step would have taken. The
culprit is then the thing without which the step would have fitted: a leak, the allocator's pieces, or the batch.
"""

import math

from guardtrain.common.sizes import MIB
from guardtrain.policy import thresholds
from guardtrain.policy.actions import Culprit, ExplainOutOfMemory, StepNeed
from guardtrain.policy.checkpoint.risk import sign_of_growth
from guardtrain.policy.findings import Finding
from guardtrain.policy.history import ResourceHistory
from guardtrain.policy.leaks.growth import Growth
from guardtrain.policy.observations import FailedAllocation, Observation
from guardtrain.policy.reports import Account, Fragmented

_FRAGMENTED_SHARE = 0.15  # of the device's cache is free but stranded, for retries to be worth a notice
_FRAGMENTED_RETRIES = 5  # a few retries come with any change of shapes
_FILLED_SHARE = 1 / 4  # of the room that was left; a smaller growth did not use it up
_EXPANDABLE_WASTE_BYTES = 64 * MIB  # expandable segments lose a few pages of 20 MiB too
_BACKWARD_REQUESTS = 2  # backward holds a gradient for a layer's output and one for its input, beside the activations
_USABLE_SHARE = 0.85  # of the room is what an advised batch should take, since the need is an estimate
_UNSEEN_STEP_RATIO = 2  # a first step whose progress is not known is taken to have got half way


def fragmentation(now: Observation) -> Fragmented | None:
    """Report a device on which allocations keep failing at first, though much of its cache is free."""
    allocator = now.allocator
    if allocator is None or allocator.retries < _FRAGMENTED_RETRIES:
        return None
    reading = now.readings[allocator.resource]
    is_filling = reading.steps_that_fit is not None  # then what is kept makes the pieces
    if is_filling or allocator.stranded <= _FRAGMENTED_SHARE * allocator.reserved:
        return None
    account = Account(
        allocator.resource,
        reading,
        Finding("allocator", 0.0, {"stranded": allocator.stranded}),
        grown=0.0,
        first_step=now.step,
        steps_left=math.inf,
        is_bounded=False,
    )
    return Fragmented(account, allocator.retries)


def explain_failure(history: ResourceHistory, growth: Growth | None, now: Observation) -> ExplainOutOfMemory:
    """Blame a failed allocation on a validation run, a leak, fragmentation or one oversized batch."""
    name = history.name
    reading = history.reading
    past = tuple(history.detector.history())
    account = growth.main_account() if growth else None
    rise = growth.rise if growth else history.detector.trend(history.threshold)
    grown = history.resting - rise.base if rise else _climbed(history)
    need = _need_of(now.failure, history, now) if now.failure else None
    could_fit = need is None or need.total - reading.gathered <= need.limit
    if could_fit and reading.gathered >= max(sign_of_growth(history), grown):
        return ExplainOutOfMemory(name, reading, "validation", past, grown=reading.gathered, account=account)

    room_left = reading.limit - history.resting - reading.swing
    culprit: Culprit
    if now.failure is not None and need is not None:
        is_growing = grown >= sign_of_growth(history) or reading.steps_that_fit is not None
        culprit = _culprit_by_size(now.failure, need, grown if is_growing else 0.0)
    else:
        is_large = grown >= max(sign_of_growth(history), _FILLED_SHARE * room_left)
        # The limit that was met may be one that is not known here, so a leak is named whatever room seems left.
        is_standing = rise is not None and not (account and account.is_bounded)
        culprit = "leak" if is_large or is_standing else "oversized"
    rate = rise.rate if rise else grown / max(1, history.steps_run - 1)
    return ExplainOutOfMemory(
        name,
        reading,
        culprit,
        past,
        rate=account.finding.rate if account else rate,  # the card names that finding's holder
        grown=grown,
        has_filled_it=grown >= room_left,
        account=account,
        need=need,
    )


def _climbed(history: ResourceHistory) -> float:
    """Return how far a resource with no trend has come. A leak that ends a job in its first steps gains in each."""
    is_fast = history.steps_run <= thresholds.FIRST_STEPS and history.next_gain >= history.rules.least_growth
    return history.heights.above_lowest(history.resting) if is_fast else history.heights.climbed(history.steps_run)


def _culprit_by_size(failure: FailedAllocation, need: StepNeed, grown: float) -> Culprit:
    would_fit_unbroken = failure.may_expand and need.total + _EXPANDABLE_WASTE_BYTES <= need.limit
    # Kept blocks break segments up too. Expandable ones would then only put the failure off.
    if would_fit_unbroken and grown < _FILLED_SHARE * (need.limit - need.total):
        return "fragmentation"
    return "leak" if grown and need.total - grown <= need.limit else "oversized"


def _need_of(failure: FailedAllocation, history: ResourceHistory, now: Observation) -> StepNeed:
    """Estimate the peak of the step that failed, from the part of it that ran and from the steps before."""
    allocator = now.allocator
    assert allocator is not None
    reading = history.reading
    outside = allocator.other + allocator.pooled
    is_first_step = not history.steps_run
    # Before the first step, the driver may not have been asked.
    resting = max(allocator.resting, outside) + reading.gathered
    fixed = resting + (failure.state_to_come if is_first_step else 0.0)

    reached = max(failure.request, outside + failure.allocated + failure.request - resting)
    as_before = reading.swing
    if allocator.swing_an_element and failure.batch_elements:
        as_before = allocator.swing_an_element * failure.batch_elements
    is_as_before = as_before >= reached
    swing = as_before if is_as_before else reached / (failure.share_run or 1.0)

    batch_size = None
    if failure.is_in_update:
        fixed += reached
        swing = 0.0
    elif failure.batch_size is not None:
        most = swing if is_as_before else _most_swing(failure, swing, is_first_step=is_first_step)
        in_graphs = allocator.pooled if now.ladder.has_cuda_graphs else 0.0  # a smaller batch records smaller graphs
        fitting = _USABLE_SHARE * failure.batch_size * (reading.detected - fixed + in_graphs) / (most + in_graphs)
        batch_size = max(0, min(failure.batch_size - 1, int(fitting)))
    return StepNeed(
        failure,
        resting=resting,
        fixed=fixed,
        swing=swing,
        outside=outside,
        limit=reading.detected,
        batch_size=batch_size,
    )


def _most_swing(failure: FailedAllocation, swing: float, *, is_first_step: bool) -> float:
    """Return what a step may take, if no whole step like it has been seen."""
    if failure.share_run is None and is_first_step:
        swing *= _UNSEEN_STEP_RATIO
    return swing + _BACKWARD_REQUESTS * failure.request
