"""Holders that only a wider search shows: libraries' globals, and long containers whose entries get heavier."""

import math
from dataclasses import replace

from guardtrain.diagnosis import thresholds
from guardtrain.diagnosis.census.holders import Holder, find_holders
from guardtrain.diagnosis.context import DiagnosisContext, Steps
from guardtrain.diagnosis.locating import Suspect, watch_stores


def run(context: DiagnosisContext) -> Steps:
    """Failing that, it names the holder of objects that may own the memory, if just one stands out."""
    if context.search is None or not (steps := context.search_steps):
        return False
    resource, known = context.resource, {each.path: each.rate for each in context.findings}
    first, second = context.search.census, context.census(context.search.census, wide=True)
    holders = [each for each in find_holders(first, second, resource) if _is_kept(context, each)]
    context.has_searched = True
    new = [
        each for each in holders if thresholds.MOST_SHARE * each.gained.of(resource) / steps > known.get(each.path, 0)
    ]
    is_rough = bool(new) and new[0].node.is_thorough and not new[0].added  # an estimate from a few heavy entries
    share = thresholds.SIGNIFICANT_SHARE if is_rough else thresholds.WORTH_EXPLAINING_SHARE
    if new and new[0].gained.of(resource) >= share * context.rest * steps:
        context.findings[:] = [each for each in context.findings if each.path != new[0].path]
        suspect, context.last = Suspect(context, new[0], second.objects, steps), (second, True)
        yield from watch_stores(context, [suspect])
        finding = suspect.finding(context.rest)
        if is_rough:
            finding = replace(finding, rate=context.rest, bytes_per_step=None)
        context.findings.append(finding)
        return context.rest < thresholds.MOST_SHARE * context.interval.rate
    owners = [each for each in holders if each.added]
    if resource.is_heap:  # entries may each come to own some, as lazy images do when they are decoded
        by_count = find_holders(first, second, replace(resource, amount="opaque"))
        owners += [each for each in by_count if each.node.length and not each.added and each.gained.opaque > 1]
    owners.sort(key=lambda each: -each.gained.opaque)
    opaque = [each.gained.opaque for each in owners]
    if resource.is_heap and opaque and opaque[0] >= max(1, thresholds.STEADY_SHARE * sum(opaque)):
        suspect, context.last = Suspect(context, owners[0], second.objects, steps), (second, True)
        yield from watch_stores(context, [suspect])
        owner = suspect.finding(context.interval.rate)
        # Its bound is in the bytes that Python sees.
        bound = owner.remaining_bound * (1 + context.rest / owner.rate) if owner.rate > 0 else math.inf
        context.owner = replace(owner, remaining_bound=bound)
    return False


def _is_kept(context: DiagnosisContext, holder: Holder) -> bool:
    """An attribute that is replaced by values of varying size is no holder."""
    gain, total = holder.gained.of(context.resource), holder.total.of(context.resource)
    return holder.added > 0 or total >= 2 * gain
