"""The probes for the program's own containers and attributes that hold more than they did."""

from collections.abc import Generator
from dataclasses import replace

from guardtrain.diagnosis.census.holders import Holder, amounts_at, gains_by_path
from guardtrain.diagnosis.context import TRACED_STEPS, WORTH_EXPLAINING_SHARE, Baseline, DiagnosisContext, Steps
from guardtrain.diagnosis.probes.recompiles import as_part_of_storm
from guardtrain.diagnosis.probes.suspects import Suspect, trace_stores
from guardtrain.policy.findings import Finding
from guardtrain.policy.trend.still_growing import still_growing

_WORTH_NAMING_SHARE = 0.05  # of the gain; a smaller holder is a bystander
_DOMINANT_SHARE = 1 / 2  # of the gain; a holder with this much counts even if it pauses while its lines are traced
_EMPTIED_SHARE = 1 / 2  # of what a holder had; with less left a few steps later, it has been emptied
_GRAPH_HOLDERS = 3  # only the largest few holders may be credited with a graph that was not weighed in full
_GRAPH_ERROR_RATIO = 2  # what a graph's weight misses may be this many times that weight


def name_holders(context: DiagnosisContext) -> Steps:
    """Add a finding for each holder that keeps gaining. End the diagnosis if they leave little unexplained."""
    interval = context.interval
    suspects = [Suspect(context, holder, interval.census, interval.steps) for holder in _worth_naming(context)]
    if suspects:
        yield from _confirm(context, suspects)
    if interval.is_free_heap:  # something else that was freed meanwhile may have hidden what the holders took
        context.allocated_rate = max(context.allocated_rate, context.named_rate)
    is_in_threads = any(finding.details.get("stranded_in") for finding in context.findings)
    if is_in_threads and context.named_rate >= _DOMINANT_SHARE * context.request.rate:
        return True  # the rest is their stacks, which are allocated but hardly touched
    # A wider search would copy the pages that a worker shares, so there the growth seen from outside is enough.
    if context.program.is_worker and context.named_rate >= context.request.rate:
        return True
    return context.rest < WORTH_EXPLAINING_SHARE * interval.rate


def credit_graph(context: DiagnosisContext) -> bool:
    """Put the rest of the growth down to an autograd graph that was found, since a graph's weight is an estimate."""
    for index, finding in enumerate(context.findings):
        if finding.cause != "autograd_graph":
            continue
        if context.rest > _GRAPH_ERROR_RATIO * finding.rate and not context.interval.census.graphs_are_short:
            return False
        context.findings[index] = replace(finding, rate=finding.rate + context.rest, bytes_per_step=None)
        return True
    return False


def _worth_naming(context: DiagnosisContext) -> list[Holder]:
    interval = context.interval
    resource = context.resource
    unweighed = []
    if interval.census.graphs_are_short:  # a graph that could not be weighed in full may be any size
        unweighed = [holder for holder in interval.holders[:_GRAPH_HOLDERS] if holder.gained.graph(resource) > 0]
    least = _WORTH_NAMING_SHARE * interval.gain
    return [holder for holder in interval.holders if holder.gained.of(resource) >= least or holder in unweighed]


def _confirm(context: DiagnosisContext, suspects: list[Suspect]) -> Generator[None, None, None]:
    """Trace the stores into the suspects, take a third census, and add a finding for each that it bears out."""
    interval = context.interval
    resource = context.resource
    began = context.step
    yield from trace_stores(context, suspects)
    yield from context.wait(TRACED_STEPS - (context.step - began))
    third = context.program.census(previous=interval.census)
    context.baseline = Baseline(third, is_wide=False)
    later_gains = gains_by_path(interval.census, third, resource)
    later_steps = max(1, context.step - began)
    for suspect in suspects:
        holder = suspect.holder
        finding = suspect.finding(interval.rate)
        later_gain = later_gains.get(holder.path, 0)
        if not holder.added and not _keeps_gaining(context, holder, finding, later_gain, later_steps):
            continue
        held = amounts_at(third, holder.path)
        if held is not None and held.of(resource) < _EMPTIED_SHARE * holder.total.of(resource):
            finding = replace(finding, age=0)
        if finding.may_be_compile and interval.keeps_recompiling:  # it may be a backend's own list of its graphs
            finding = as_part_of_storm(finding, context)
        _add(context.findings, finding)


def _keeps_gaining(
    context: DiagnosisContext, holder: Holder, finding: Finding, later_gain: float, later_steps: int
) -> bool:
    """Tell a holder that grows with no new entries from an attribute that is replaced by tensors of varying size."""
    if finding.cause != "autograd_graph" and not holder.has_accumulated(context.resource):
        return False
    interval = context.interval
    gain = holder.gained.of(context.resource)
    expected = gain / interval.steps * later_steps
    return still_growing(later_gain, expected) or gain >= _DOMINANT_SHARE * interval.gain


def _add(findings: list[Finding], new: Finding) -> None:
    for index, old in enumerate(findings):
        if joined := _joined(old, new):
            findings[index] = joined
            return
    findings.append(new)


def _joined(old: Finding, new: Finding) -> Finding | None:
    """Return one finding for two places within a library's object that one line fills, on the path that they share."""
    if old.path is None or new.path is None or old.path.root_kind == "trainer":
        return None
    are_a_librarys = old.details.get("library_owner") and new.details.get("library_owner")
    if not are_a_librarys or old.cause != new.cause or old.line != new.line:
        return None
    shared = []
    for old_hop, new_hop in zip(old.path.parts, new.path.parts, strict=False):
        if old_hop != new_hop:
            break
        shared.append(old_hop)
    is_a_variable = old.path.root_kind in ("local", "global")  # any other root is too large to stand for a holder
    if len(shared) < (1 if is_a_variable else 2):
        return None
    route = old.details.get("route") if len(shared) == len(old.path.parts) else "".join(old.path.parts[len(shared) :])
    return replace(
        old,
        path=replace(old.path, parts=tuple(shared)),
        details={**old.details, "route": route, "spelling": None},
        rate=old.rate + new.rate,
        bytes_per_step=None,
        remaining_bound=old.remaining_bound + new.remaining_bound,
    )
