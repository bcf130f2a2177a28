"""Reference cycles that a collection frees."""

from guardtrain import thresholds
from guardtrain import torch_internals as internals
from guardtrain.diagnosis.context import DiagnosisContext, Steps
from guardtrain.diagnosis.garbage import GarbageCount
from guardtrain.findings import Finding


def run(context: DiagnosisContext) -> Steps:
    if context.must_finish:  # there is no time left to compare, and near a limit no memory to search with
        return False
    # The search of libraries needs the same wait, so its first census is taken here.
    context.wide_census = context.program.census(wide=True, first_node=internals.next_node_number()), context.step
    count = GarbageCount()
    steps = yield from context.wait(context.request.interval)
    enough = thresholds.WORTH_EXPLAINING_SHARE * context.rest * steps
    garbage = count.collect(context.allocated, enough) if steps else None
    if garbage is not None:
        rate = garbage.freed / steps
        context.findings.append(Finding("reference_cycles", rate, kind=garbage.kind, release=garbage.release))
    return garbage is not None
