"""What is to blame when an allocation fails, or keeps having to be retried."""

import math

from guardtrain.policy.actions import ExplainOutOfMemory
from guardtrain.policy.findings import Finding
from guardtrain.policy.history import ResourceHistory
from guardtrain.policy.leaks.growth import Growth
from guardtrain.policy.observations import AllocatorReading, Observation
from guardtrain.policy.reports import Account, Fragmented

FRAGMENTED_SHARE = 0.15  # of the device's cache, free but stranded, explains a failed allocation
FRAGMENTED_RETRIES = 5  # a few retries come with any change of shapes
FILLED_SHARE = 1 / 4  # of the room that was left; a smaller growth did not use it up


def _is_fragmented(allocator: AllocatorReading) -> bool:
    return allocator.stranded > FRAGMENTED_SHARE * allocator.reserved


def fragmentation(now: Observation) -> Fragmented | None:
    """A device on which allocations keep failing at first, though much of its cache is free."""
    allocator = now.allocator
    if allocator is None or allocator.retries < FRAGMENTED_RETRIES or not _is_fragmented(allocator):
        return None
    finding, reading = Finding("allocator", 0.0, {"stranded": allocator.stranded}), now.readings[allocator.resource]
    return Fragmented(Account(allocator.resource, reading, finding, 0.0, now.step, math.inf, False), allocator.retries)


def explain_failure(history: ResourceHistory, growth: Growth | None, now: Observation) -> ExplainOutOfMemory:
    name, reading, past = history.name, history.reading, tuple(history.detector.history())
    account = growth.account(growth.findings[0]) if growth and growth.findings else None
    rise = growth.rise if growth else history.detector.trend(history.threshold)
    # The limit that an allocation met may be one that is not known here, so a leak is named whatever room seems left.
    is_standing = rise is not None and not (account and account.is_bounded)
    grown = history.resting - rise.base if rise else history.heights.climbed(history.steps_run)
    room_left = reading.limit - history.resting - reading.swing
    is_large = grown >= max(history.sign_of_growth, FILLED_SHARE * room_left)
    is_fragmented = now.allocator is not None and now.allocator.resource == name and _is_fragmented(now.allocator)
    if reading.gathered >= max(history.sign_of_growth, grown):
        return ExplainOutOfMemory(name, reading, "validation", past, grown=reading.gathered, account=account)
    if is_large or (is_standing and not is_fragmented):
        rate = rise.rate if rise else grown / history.steps_run
        return ExplainOutOfMemory(name, reading, "leak", past, rate, grown, grown >= room_left, account=account)
    if is_fragmented and now.allocator is not None:
        stranded = now.allocator.stranded
        return ExplainOutOfMemory(name, reading, "fragmentation", past, stranded=stranded, account=account)
    return ExplainOutOfMemory(name, reading, "oversized", past)
