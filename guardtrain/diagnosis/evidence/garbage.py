"""Reference cycles that a collection frees."""

from guardtrain import torch_internals as internals
from guardtrain.diagnosis import thresholds
from guardtrain.diagnosis.context import DiagnosisContext, Search, Steps
from guardtrain.diagnosis.garbage import GarbageCount
from guardtrain.diagnosis.unheld_tensors import TensorCount
from guardtrain.policy.findings import Finding


def run(context: DiagnosisContext) -> Steps:
    """It also begins the wider search, which needs the same wait, unless most of the growth so far was garbage."""
    if context.must_finish:  # there is no time left to compare, and near a limit no memory to search with
        return False
    if context.interval.pools:
        context.has_searched = True  # no Python object is in those
        return False
    allocated, wanted = context.gauge.allocated, context.whole_periods(context.request.interval)
    with_garbage, count = allocated(), GarbageCount(context.program)
    is_likely = with_garbage - allocated() >= thresholds.MOST_SHARE * context.request.total
    if not is_likely:
        _begin_search(context)
    before = allocated()
    context.search_steps = steps = yield from context.wait(wanted)
    enough = thresholds.WORTH_EXPLAINING_SHARE * steps  # each gain leaves one object at the least
    garbage = count.collect(allocated, enough * context.rest, enough / context.interval.period) if steps else None
    # Many sound programs make garbage beside their leak, and the collector keeps up with it.
    if garbage is None or allocated() - before > thresholds.STEADY_SHARE * context.rest * steps:
        if is_likely and not context.must_finish:
            _begin_search(context)
            context.search_steps = yield from context.wait(wanted)
        return False
    rate = min(garbage.freed / steps, thresholds.HOLDER_ERROR_RATIO * context.rest)
    context.findings.append(Finding("reference_cycles", rate, kind=garbage.kind, release=garbage.release))
    return True


def _begin_search(context: DiagnosisContext) -> None:
    census = context.program.census(wide=True, first_node=internals.next_node_number())
    context.search = Search(census, TensorCount(context.program))
