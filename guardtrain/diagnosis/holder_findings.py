"""From a holder to a finding: its cause, its line and its bound."""

import math
from dataclasses import replace

from guardtrain import thresholds
from guardtrain.diagnosis.census.bounds import find_bound
from guardtrain.diagnosis.census.holders import Holder
from guardtrain.diagnosis.census.source import find_filling_line
from guardtrain.findings import Finding
from guardtrain.resources.spec import ResourceSpec


def from_holder(holder: Holder, resource: ResourceSpec, steps: int) -> Finding:
    """By the kind of bytes that it gained in `steps`."""
    gained, node, size = holder.gained, holder.node, holder.gained.memory(resource)
    pins_graphs = gained.graph(resource) >= thresholds.GRAPH_SHARE * size
    details: dict[str, str | bool] = {"container": node.kind, "gains_entries": holder.added > 0}
    if node.is_metric:
        cause, details["pins_graphs"] = "metric_state", pins_graphs
    elif pins_graphs:
        cause = "autograd_graph"
    elif gained.tensors(resource) >= thresholds.MOST_SHARE * size:
        cause = "retained_tensors"
        details["from_workers"] = gained.shared >= thresholds.MOST_SHARE * size or not resource.is_memory
    else:
        cause, details["are_files"] = "python_objects", resource.is_count
    is_chain, bound = cause == "autograd_graph" and not holder.added, math.inf
    if node.bound is not None and node.length is not None:
        bound = gained.of(resource) / holder.added * (node.bound - node.length) if holder.added else 0.0
    return Finding(
        cause,
        gained.of(resource) / steps,
        details,
        holder.path,
        kind=holder.kinds.most_common(1)[0][0] if holder.kinds and holder.added and not node.is_metric else None,
        bytes_per_step=size / steps,
        remaining_bound=bound,
        age=node.length / holder.added * steps if holder.added and node.length else math.inf,
        is_never_harmless=is_chain,
        is_recountable=not is_chain,
    )


def located(finding: Finding, holder: Holder, tagged: Holder | None = None) -> Finding:
    """With the line that made its tensors, or else the line that keeps them."""
    if tagged is not None and tagged.lines and finding.cause != "python_objects":
        return replace(finding, location=tagged.lines.most_common(1)[0][0])
    return replace(finding, location=holder.node.defined_at or find_filling_line(holder), is_kept_at=True)


def completed(finding: Finding, holder: Holder, tagged: Holder | None, resource: ResourceSpec, rate: float) -> Finding:
    """With its line, the bound that the source puts on it, and a rate that does not exceed the growth's by much."""
    if finding.rate > thresholds.HOLDER_ERROR_RATIO * rate:
        finding = replace(finding, rate=rate, bytes_per_step=None)
    node = holder.node
    length = node.length if holder.added else node.rows if finding.cause == "retained_tensors" else None
    if length and math.isinf(finding.remaining_bound) and (bound := find_bound(holder)) >= length:
        size, count = (holder.gained, holder.added) if holder.added else (node.total, length)
        finding = replace(finding, remaining_bound=size.of(resource) / count * (bound - length))
    return located(finding, holder, tagged)
