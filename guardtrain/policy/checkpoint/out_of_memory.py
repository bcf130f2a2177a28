"""What is to blame when an allocation fails, or keeps having to be retried."""

import math

from guardtrain.policy.actions import ExplainOutOfMemory
from guardtrain.policy.checkpoint.risk import sign_of_growth
from guardtrain.policy.findings import Finding
from guardtrain.policy.history import ResourceHistory
from guardtrain.policy.leaks.growth import Growth
from guardtrain.policy.observations import AllocatorReading, Observation
from guardtrain.policy.reports import Account, Fragmented

_FRAGMENTED_SHARE = 0.15  # of the device's cache, free but stranded, explains a failed allocation
_FRAGMENTED_RETRIES = 5  # a few retries come with any change of shapes
_FILLED_SHARE = 1 / 4  # of the room that was left; a smaller growth did not use it up


def fragmentation(now: Observation) -> Fragmented | None:
    """Report a device on which allocations keep failing at first, though much of its cache is free."""
    allocator = now.allocator
    if allocator is None or allocator.retries < _FRAGMENTED_RETRIES or not _is_fragmented(allocator):
        return None
    account = Account(
        allocator.resource,
        now.readings[allocator.resource],
        Finding("allocator", 0.0, {"stranded": allocator.stranded}),
        grown=0.0,
        first_step=now.step,
        steps_left=math.inf,
        is_bounded=False,
    )
    return Fragmented(account, allocator.retries)


def explain_failure(history: ResourceHistory, growth: Growth | None, now: Observation) -> ExplainOutOfMemory:
    """Blame a failed allocation on a validation run, a leak, fragmentation or one oversized batch, in that order."""
    name = history.name
    reading = history.reading
    past = tuple(history.detector.history())
    account = growth.main_account() if growth else None
    rise = growth.rise if growth else history.detector.trend(history.threshold)
    grown = history.resting - rise.base if rise else history.heights.climbed(history.steps_run)
    if reading.gathered >= max(sign_of_growth(history), grown):
        return ExplainOutOfMemory(name, reading, "validation", past, grown=reading.gathered, account=account)

    stranded = _stranded(name, now.allocator)
    room_left = reading.limit - history.resting - reading.swing
    is_large = grown >= max(sign_of_growth(history), _FILLED_SHARE * room_left)
    # The limit that an allocation met may be one that is not known here, so a leak is named whatever room seems left.
    is_standing = rise is not None and not (account and account.is_bounded)
    if is_large or (is_standing and not stranded):
        rate = rise.rate if rise else grown / history.steps_run
        return ExplainOutOfMemory(
            name, reading, "leak", past, rate=rate, grown=grown, has_filled_it=grown >= room_left, account=account
        )
    if stranded:
        return ExplainOutOfMemory(name, reading, "fragmentation", past, stranded=stranded, account=account)
    return ExplainOutOfMemory(name, reading, "oversized", past)


def _stranded(resource: str, allocator: AllocatorReading | None) -> float:
    """Return what is stranded in a resource's allocator, or 0 if that is too little to explain a failure."""
    if allocator is None or allocator.resource != resource or not _is_fragmented(allocator):
        return 0.0
    return allocator.stranded


def _is_fragmented(allocator: AllocatorReading) -> bool:
    return allocator.stranded > _FRAGMENTED_SHARE * allocator.reserved
