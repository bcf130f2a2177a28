"""Putting the rest down to a graph that was found, since the size of its nodes is an estimate."""

from dataclasses import replace

from guardtrain.diagnosis.context import DiagnosisContext

GRAPH_ERROR_RATIO = 2  # a graph's weight may be short by this factor


def run(context: DiagnosisContext) -> bool:
    at = next((at for at, each in enumerate(context.findings) if each.cause == "autograd_graph"), None)
    if at is None:
        return False
    graph = context.findings[at]
    if context.rest > GRAPH_ERROR_RATIO * graph.rate and not context.interval.census.graphs_are_short:
        return False
    context.findings[at] = replace(graph, rate=graph.rate + context.rest, bytes_per_step=None)
    return True
