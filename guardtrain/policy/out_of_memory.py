"""What is to blame when an allocation fails, or keeps having to be retried."""

import math

from guardtrain import thresholds
from guardtrain.findings import Finding
from guardtrain.policy.actions import ExplainOutOfMemory
from guardtrain.policy.growth import Growth
from guardtrain.policy.history import ResourceHistory
from guardtrain.policy.observations import AllocatorReading, Observation
from guardtrain.policy.reports import Account, Fragmented


def _is_fragmented(allocator: AllocatorReading) -> bool:
    return allocator.stranded > thresholds.FRAGMENTED_SHARE * allocator.reserved


def fragmentation(now: Observation) -> Fragmented | None:
    """A device on which allocations keep failing at first, though much of its cache is free."""
    allocator = now.allocator
    if allocator is None or allocator.retries < thresholds.FRAGMENTED_RETRIES or not _is_fragmented(allocator):
        return None
    finding, reading = Finding("allocator", 0.0, {"stranded": allocator.stranded}), now.readings[allocator.resource]
    return Fragmented(Account(allocator.resource, reading, finding, 0.0, now.step, math.inf, False), allocator.retries)


def explain_failure(history: ResourceHistory, growth: Growth | None, now: Observation) -> ExplainOutOfMemory:
    name, reading, past = history.name, history.reading, tuple(history.detector.history())
    rise = growth.rise if growth else history.detector.trend(history.threshold)
    room_left = reading.limit - history.resting - reading.swing
    if rise is not None and history.resting - rise.base >= thresholds.FILLED_SHARE * room_left:
        account = growth.account(growth.findings[0]) if growth and growth.findings else None
        return ExplainOutOfMemory(name, reading, "leak", past, rate=rise.rate, account=account)
    if now.allocator is not None and now.allocator.resource == name and _is_fragmented(now.allocator):
        return ExplainOutOfMemory(name, reading, "fragmentation", past, stranded=now.allocator.stranded)
    return ExplainOutOfMemory(name, reading, "oversized", past)
