"""Growth in what malloc has not handed out: a first touch, a library's pool, holes, or a device's other users."""

from dataclasses import replace

from guardtrain.diagnosis import thresholds
from guardtrain.diagnosis.context import DiagnosisContext
from guardtrain.policy.findings import Finding
from guardtrain.remedies import trim
from guardtrain.sensing import heap

GROWING_SHARE = 1 / 3  # leaves room for a heap that spread while the expected rate was measured
TRIMMED_SHARE = 0.4  # of all that has grown: a trim cannot give back the pages that are partly in use
TRIMMED_SHARE_OF_INTERVAL = 0.8  # of the last interval's gain, where the total includes a holder that has filled up


def run(context: DiagnosisContext) -> bool:
    interval, resource = context.interval, context.resource
    before, after = interval.before.address_space, interval.after.address_space
    is_new_space = before is None or (after or 0) - before > thresholds.SIGNIFICANT_SHARE * interval.own
    is_first_touch = not is_new_space and (interval.is_free_heap or not interval.before.asks_malloc)
    if resource.own is not None:  # somebody else's files
        return True
    if not (interval.is_free_heap or is_first_touch):
        return False
    if resource.on_device:
        context.findings.append(Finding("native", context.rest, {"on_device": True}))
    elif is_first_touch or not _try_a_trim(context):
        if interval.pools:
            return False
        if is_first_touch and context.named_rate < thresholds.SIGNIFICANT_SHARE * interval.rate:
            context.findings[:] = [each for each in context.findings if each.is_in_children]
        elif not is_first_touch and context.named_rate < GROWING_SHARE * interval.rate:
            # Beside a larger holder, it is the heap spreading around that.
            context.findings.append(Finding("unknown", context.rest, {"ruled_out": "heap"}))
    return True


def _try_a_trim(context: DiagnosisContext) -> bool:
    interval, due = context.interval, context.request.total
    before = context.gauge.exact().used
    heap.trim()
    given_back = before - context.gauge.exact().used
    # The total may include a holder that has filled up.
    is_all_lately = not context.findings and given_back >= TRIMMED_SHARE_OF_INTERVAL * interval.gain
    if given_back < TRIMMED_SHARE * due and not is_all_lately:
        return False
    small = (
        each.path.short for each in interval.holders if each.added and each.gained.host_tensors > each.gained.python
    )
    finding = Finding("allocator", context.rest, {"pinned_by": next(small, None)}, release=trim.NAME)
    if given_back >= TRIMMED_SHARE * due:
        finding = replace(finding, rate=min(context.rest, interval.rate * given_back / due))
    context.findings.append(finding)
    return True
