"""The program's own containers and attributes that hold more than they did, and the lines that fill them."""

from collections.abc import Generator
from dataclasses import replace

from guardtrain import thresholds
from guardtrain.diagnosis.census.holders import Holder, find_holders, held_at
from guardtrain.diagnosis.context import DiagnosisContext, Steps
from guardtrain.diagnosis.evidence.recompiles import find_recompiles
from guardtrain.diagnosis.holder_findings import completed, from_holder
from guardtrain.findings import Finding
from guardtrain.policy.trend import still_growing

_NEVER_FILLED_BY_A_COMPILER = ("model", "trainer", "data")


def run(context: DiagnosisContext) -> Steps:
    """Ends the diagnosis if the holders leave little unexplained."""
    interval = context.interval
    holders, may_look_closer = _worth_naming(context), not (interval.is_free_heap or interval.keeps_recompiling)
    if holders or may_look_closer:
        yield from _confirm(context, holders, may_look_closer=may_look_closer)
    if interval.is_free_heap:  # something else that was freed meanwhile may have hidden what the holders took
        context.allocated_rate = max(context.allocated_rate, context.named_rate)
    return context.rest < thresholds.WORTH_EXPLAINING_SHARE * interval.rate


def _worth_naming(context: DiagnosisContext) -> list[Holder]:
    interval, resource = context.interval, context.resource
    # A graph that could not be weighed in full may be any size.
    foremost = interval.holders[: thresholds.GRAPH_HOLDERS] if interval.census.graphs_are_short else []
    unweighed = [each for each in foremost if each.gained.graph(resource) > 0]
    least = thresholds.WORTH_NAMING_SHARE * interval.gain
    return [each for each in interval.holders if each.gained.of(resource) >= least or each in unweighed]


def _confirm(context: DiagnosisContext, holders: list[Holder], *, may_look_closer: bool) -> Generator[None, None, None]:
    """Take a third census, after tagged steps if those can tell anything, and keep the holders that bear it out."""
    interval, resource, request, tagging = context.interval, context.resource, context.request, context.tagging
    named = sum(each.gained.of(resource) for each in holders)
    is_short = may_look_closer and named <= (1 - thresholds.WORTH_EXPLAINING_SHARE) * interval.gain
    has_tensors = any(each.gained.python < thresholds.MOST_SHARE * each.gained.host for each in holders)
    began = context.step
    if request.may_run_eager and (is_short or request.is_compiled or has_tensors):
        phases_by = (context.allocated, interval.after.heap_chunks or 0) if is_short and resource.is_heap else None
        yield from tagging.run(context.program, lambda: context.must_finish, phases_by)
    elif not all(each.added for each in holders):
        yield from context.wait(thresholds.TAGGED_STEPS)
    line_of = tagging.tagger.line_of if tagging.tagger else None
    third = context.program.census(previous=interval.census, line_of=line_of)
    context.last = (third, False)
    later = {each.path: each for each in find_holders(interval.census, third, resource)}
    for holder in holders:
        if finding := _judge(context, holder, later.get(holder.path), max(1, tagging.steps or context.step - began)):
            held = held_at(third, holder.path, resource)
            if held is not None and held < thresholds.MOST_SHARE * holder.node.total.of(resource):
                finding = replace(finding, age=0)  # it was emptied meanwhile
            context.findings.append(completed(finding, holder, later.get(holder.path), resource, interval.rate))


def _judge(context: DiagnosisContext, holder: Holder, later: Holder | None, steps_later: int) -> Finding | None:
    interval, resource, was_in_eager = context.interval, context.resource, context.tagging.steps > 0
    finding, gain = from_holder(holder, resource, interval.steps), holder.gained.of(resource)
    goes_on = still_growing(later.gained.of(resource) if later else 0.0, finding.rate * steps_later)
    # An attribute that is replaced by tensors of varying size is no holder.
    is_large = finding.cause == "autograd_graph" or holder.node.total.of(resource) >= 2 * gain
    if not holder.added and not (is_large and (goes_on or gain >= thresholds.MOST_SHARE * interval.gain)):
        return None
    # What grew on every compiled step, and not in eager, is filled by the compiled code.
    is_cleared = (goes_on and was_in_eager) or 0 < holder.added < interval.steps
    is_own = not was_in_eager and holder.path.root_kind in _NEVER_FILLED_BY_A_COMPILER
    if not context.request.is_compiled or is_cleared or is_own:
        return finding
    # In a storm, such a holder may be a backend's own list of its graphs.
    return replace(finding, may_be_compile=True, recompiles=find_recompiles() if interval.keeps_recompiling else None)
