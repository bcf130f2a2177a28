"""The program's own containers and attributes that hold more than they did, and the lines that fill them."""

from collections.abc import Generator
from dataclasses import replace
from itertools import takewhile

from guardtrain.diagnosis import thresholds
from guardtrain.diagnosis.census.holders import Holder, find_holders, held_at
from guardtrain.diagnosis.context import DiagnosisContext, Steps
from guardtrain.diagnosis.evidence.recompiles import find_recompiles
from guardtrain.diagnosis.locating import Suspect, watch_stores
from guardtrain.policy.findings import Finding
from guardtrain.policy.trend.still_growing import still_growing

WORTH_NAMING_SHARE = 0.05  # a smaller holder is a bystander
GRAPH_HOLDERS = 3  # only the largest few holders may be credited with a graph that was not weighed in full


def run(context: DiagnosisContext) -> Steps:
    """Ends the diagnosis if the holders leave little unexplained."""
    interval = context.interval
    if suspects := [Suspect(context, each, interval.census.objects, interval.steps) for each in _worth_naming(context)]:
        yield from _confirm(context, suspects)
    if interval.is_free_heap:  # something else that was freed meanwhile may have hidden what the holders took
        context.allocated_rate = max(context.allocated_rate, context.named_rate)
    # A wider search would copy the pages that a worker shares, so there the growth seen from outside is enough.
    if context.program.is_worker and context.named_rate >= context.request.rate:
        return True
    return context.rest < thresholds.WORTH_EXPLAINING_SHARE * interval.rate


def _worth_naming(context: DiagnosisContext) -> list[Holder]:
    interval, resource = context.interval, context.resource
    # A graph that could not be weighed in full may be any size.
    foremost = interval.holders[:GRAPH_HOLDERS] if interval.census.graphs_are_short else []
    unweighed = [each for each in foremost if each.gained.graph(resource) > 0]
    least = WORTH_NAMING_SHARE * interval.gain
    return [each for each in interval.holders if each.gained.of(resource) >= least or each in unweighed]


def _confirm(context: DiagnosisContext, suspects: list[Suspect]) -> Generator[None, None, None]:
    """Watch them, take a third census, and keep those that bear it out."""
    interval, resource, began = context.interval, context.resource, context.step
    yield from watch_stores(context, suspects)
    yield from context.wait(thresholds.WATCHED_STEPS - (context.step - began))
    third = context.program.census(previous=interval.census)
    context.last = (third, False)
    later = {each.path: each.gained.of(resource) for each in find_holders(interval.census, third, resource)}
    for suspect in suspects:
        holder, finding = suspect.holder, suspect.finding(interval.rate)
        if not holder.added and not _keeps_gaining(context, holder, finding, later.get(holder.path, 0), began):
            continue
        held = held_at(third, holder.path, resource)
        if held is not None and held < thresholds.MOST_SHARE * holder.total.of(resource):
            finding = replace(finding, age=0)  # it was emptied meanwhile
        if finding.may_be_compile and interval.keeps_recompiling:  # it may be a backend's own list of its graphs
            finding = replace(finding, recompiles=find_recompiles())
        _add(context.findings, finding)


def _add(findings: list[Finding], new: Finding) -> None:
    """What one line stores in several places within a library's object is one finding, on the path that they share."""
    for at, old in enumerate(findings):
        is_librarys = old.details.get("library_owner") and new.details.get("library_owner")
        if is_librarys and old.path and new.path and (old.cause, old.line) == (new.cause, new.line):
            pairs = zip(old.path.parts, new.path.parts, strict=False)
            shared = [one for one, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
            if len(shared) > 1 and old.path.root_kind != "trainer":
                findings[at] = replace(
                    old,
                    path=replace(old.path, parts=tuple(shared)),
                    rate=old.rate + new.rate,
                    bytes_per_step=None,
                    remaining_bound=old.remaining_bound + new.remaining_bound,
                )
                return
    findings.append(new)


def _keeps_gaining(context: DiagnosisContext, holder: Holder, finding: Finding, later_gain: float, since: int) -> bool:
    """An attribute that is replaced by tensors of varying size is no holder."""
    interval, gain = context.interval, holder.gained.of(context.resource)
    goes_on = still_growing(later_gain, gain / interval.steps * max(1, context.step - since))
    is_large = finding.cause == "autograd_graph" or holder.total.of(context.resource) >= 2 * gain
    return is_large and (goes_on or gain >= thresholds.MOST_SHARE * interval.gain)
