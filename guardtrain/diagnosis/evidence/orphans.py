"""Tensors that stay alive, though no holder was found for them."""

from collections import Counter

from guardtrain.diagnosis import thresholds
from guardtrain.diagnosis.census.amounts import Amounts
from guardtrain.diagnosis.census.user_source import Site, source_line
from guardtrain.diagnosis.context import DiagnosisContext, Steps
from guardtrain.diagnosis.evidence.allocations import device_origin, host_origin
from guardtrain.diagnosis.line_tracing.makers import NodeLookout
from guardtrain.diagnosis.line_tracing.watch import watch
from guardtrain.diagnosis.unheld_tensors import NewTensor, TensorCount
from guardtrain.policy.findings import Finding


def run(context: DiagnosisContext) -> Steps:
    resource = context.resource
    if context.search is None or not context.has_searched or not resource.is_memory:
        return False
    orphans = context.search.tensors.new(context.program.training_state().follows_parameters)
    if not _explain_it(context, orphans):
        return False
    count, nodes = TensorCount(context.program), NodeLookout()
    steps = yield from watch(context, [nodes], context.watched_steps)
    yield from context.wait(context.watched_steps - steps)
    orphans = [each for each in orphans if each.storage() is not None]  # not a step's own, or a batch in flight
    if not _explain_it(context, orphans):
        return False
    in_graphs = [each for each in orphans if each.node is not None]
    is_graph = _weight(context, in_graphs) >= thresholds.MOST_SHARE * _weight(context, orphans)
    latest, site = count.new(set()) if is_graph else [], None
    if latest:
        yield from context.wait(2)
        site = _usual_site(nodes, [each for each in latest if each.storage() is not None])
    if site is None and (origin := (yield from (device_origin if resource.on_device else host_origin)(context))):
        site = origin.site
    from_backward = any(each.is_grad_in_graph for each in in_graphs)
    finding = Finding(
        "autograd_graph" if is_graph else "retained_tensors",
        context.rest,
        {"from_backward": from_backward},
        line=source_line(site),
        is_never_harmless=is_graph,
        may_be_compile=context.request.is_compiled and not from_backward,
    )
    context.findings.append(finding)
    return True


def _weight(context: DiagnosisContext, tensors: list[NewTensor]) -> float:
    total = Amounts()
    for each in tensors:
        total.add(each.amounts)
    return total.of(context.resource)


def _explain_it(context: DiagnosisContext, tensors: list[NewTensor]) -> bool:
    named = sum(each.rate for each in context.findings if each.cause != "python_objects" and not each.is_in_children)
    # What a graph pins is underestimated.
    share = thresholds.GRAPH_SHARE if any(each.node is not None for each in tensors) else thresholds.MOST_SHARE
    return _weight(context, tensors) / context.search_steps - named >= share * context.rest


def _usual_site(nodes: NodeLookout, tensors: list[NewTensor]) -> Site | None:
    chosen = [each for each in tensors if each.is_grad_in_graph] or tensors
    sites = Counter(nodes.site_of(each.node) for each in chosen if each.node is not None)
    return next((site for site, _ in sites.most_common() if site is not None), None)
