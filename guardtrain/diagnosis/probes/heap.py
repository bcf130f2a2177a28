"""The probe for growth in memory that nothing has newly asked for.

That is one of four things: the first touch of an older allocation, a library's own pool, holes in the heap, or
a device's memory outside torch's allocator.
"""

from guardtrain.diagnosis.context import DiagnosisContext, Interval
from guardtrain.policy.findings import Finding
from guardtrain.remedies.release import TRIM
from guardtrain.sensing import heap

_NEW_SPACE_SHARE = 1 / 4  # of the gain; with less new address space than this, the pages were mapped before
_BYSTANDERS_SHARE = 1 / 4  # of a first touch's rate; holders that gain less than this together are bystanders
_SPREADING_SHARE = 1 / 3  # of the rate; if holders gain this much, the rest is the heap spreading around them
_TRIMMED_SHARE = 0.4  # of all that has grown: a trim cannot give back the pages that are partly in use
_TRIMMED_SHARE_OF_INTERVAL = 0.8  # of the last interval's gain, where the total includes a holder that has filled up


def explain_unallocated(context: DiagnosisContext) -> bool:
    """Explain a growth that malloc's count does not show, and end the diagnosis unless it is in a library's pool."""
    interval = context.interval
    if context.resource.own is not None:  # somebody else's files
        return True
    is_first_touch = _is_first_touch(interval)
    if not (interval.is_free_heap or is_first_touch):
        return False
    if context.resource.on_device:
        context.findings.append(_outside_the_allocator(context))
        return True
    if not is_first_touch and _try_a_trim(context):
        return True
    if interval.pools:
        return False
    if is_first_touch:
        if context.named_rate < _BYSTANDERS_SHARE * interval.rate:
            context.findings = [finding for finding in context.findings if finding.is_in_children]
    elif context.named_rate < _SPREADING_SHARE * interval.rate:
        context.findings.append(Finding("unknown", context.rest, {"ruled_out": "heap"}))
    return True


def _outside_the_allocator(context: DiagnosisContext) -> Finding:
    """Return the finding on a device's memory outside torch's allocator, where the driver keeps graphs and kernels."""
    return Finding(
        "native",
        context.rest,
        {"on_device": True},
        may_be_compile=context.has_cuda_graphs,
        may_be_kernel_cache=context.has_many_shapes,
    )


def _is_first_touch(interval: Interval) -> bool:
    before = interval.before.address_space
    if before is None or (interval.after.address_space or 0) - before > _NEW_SPACE_SHARE * interval.own:
        return False
    return interval.is_free_heap or not interval.before.asks_malloc


def _try_a_trim(context: DiagnosisContext) -> bool:
    """Trim the heap. If that gives the growth back, add a finding on the allocator and return True."""
    interval = context.interval
    total = context.request.total
    before = context.gauge.exact().used
    heap.trim()
    given_back = before - context.gauge.exact().used
    if given_back >= _TRIMMED_SHARE * total:
        rate = min(context.rest, interval.rate * given_back / total)
    elif not context.findings and given_back >= _TRIMMED_SHARE_OF_INTERVAL * interval.gain:
        rate = context.rest
    else:
        return False
    details = {"pinned_by": _holder_of_small_tensors(interval)}
    context.findings.append(Finding("allocator", rate, details, release=TRIM))
    return True


def _holder_of_small_tensors(interval: Interval) -> str | None:
    for holder in interval.holders:
        if holder.added and holder.gained.host_tensors > holder.gained.python:
            return holder.path.short
    return None
