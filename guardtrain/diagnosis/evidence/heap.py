"""Growth in what is not allocated: the first touch of older memory, a fragmented heap, or a device's other users."""

from guardtrain import thresholds
from guardtrain.diagnosis.context import DiagnosisContext
from guardtrain.findings import Finding
from guardtrain.remedies import trim
from guardtrain.sensors import heap


def run(context: DiagnosisContext) -> bool:
    interval, resource = context.interval, context.resource
    before, after = interval.before.address_space, interval.after.address_space
    is_new_space = before is None or (after or 0) - before > thresholds.SIGNIFICANT_SHARE * interval.own
    is_first_touch = not is_new_space and (interval.is_free_heap or interval.before.heap_chunks is None)
    if is_first_touch or resource.own is not None:  # or somebody else's files
        return True
    if interval.is_free_heap and resource.on_device:
        context.findings.append(Finding("native", context.rest, {"on_device": True}))
    elif interval.is_free_heap:
        _try_a_trim(context)
    return interval.is_free_heap


def _try_a_trim(context: DiagnosisContext) -> None:
    interval, enough = context.interval, thresholds.TRIMMED_SHARE * context.request.total
    if not context.findings:
        enough = min(enough, thresholds.TRIMMED_SHARE_OF_INTERVAL * context.rest * interval.steps)
    before = context.level().used
    heap.trim()
    if before - context.level().used >= enough:
        small = (
            str(each.path) for each in interval.holders if each.added and each.gained.host_tensors > each.gained.python
        )
        details = {"pinned_by": next(small, None)}
        context.findings.append(Finding("allocator", context.rest, details, release=trim.NAME))
    elif not context.findings:  # beside a holder, it is the heap spreading around that
        context.findings.append(Finding("unknown", context.rest, {"ruled_out": "heap"}))
