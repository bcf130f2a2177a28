"""From a holder to a finding: its cause, its bound, and what the source says of its line."""

import math
import types
from dataclasses import replace
from typing import Any

import torch

from guardtrain.common.user_code import is_user_file
from guardtrain.diagnosis import thresholds
from guardtrain.diagnosis.census.bounds import filled_share, find_bound
from guardtrain.diagnosis.census.classes import class_mentions
from guardtrain.diagnosis.census.holders import Holder
from guardtrain.diagnosis.census.source import Use, is_filled_by_user, only_site
from guardtrain.diagnosis.census.user_source import Site, package_of
from guardtrain.policy.findings import Finding
from guardtrain.sensing.resources.spec import ResourceSpec

_PLAIN_HOMES = ("builtins", "collections", "types", "argparse")


def from_holder(holder: Holder, resource: ResourceSpec, steps: int) -> Finding:
    """By the kind of bytes that it gained in `steps`."""
    gained, node, size = holder.gained, holder.node, holder.gained.memory(resource)
    pins_graphs = gained.graph(resource) >= thresholds.GRAPH_SHARE * size > 0
    details: dict[str, str | bool] = {"container": node.kind, "gains_entries": holder.added > 0}
    if node.is_metric:
        cause, details["pins_graphs"] = "metric_state", pins_graphs
    elif pins_graphs:
        cause = "autograd_graph"
    elif gained.tensors(resource) >= thresholds.MOST_SHARE * size > 0:
        cause = "retained_tensors"
        details["from_workers"] = gained.shared >= thresholds.MOST_SHARE * gained.tensors(resource)
    else:
        cause, details["counted"] = "python_objects", resource.name if resource.is_count else False
        details["entries_get_heavier"] = bool(node.length) and not holder.added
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


def with_bound(
    finding: Finding, holder: Holder, uses: list[Use], live: dict[int, Any], resource: ResourceSpec
) -> Finding:
    node = holder.node
    if math.isfinite(finding.remaining_bound) or finding.is_never_harmless:
        return finding
    length = node.length if holder.added else node.rows if finding.cause == "retained_tensors" else None
    if length and (bound := find_bound(holder, uses, live, length, finding.age)):
        size, count = (holder.gained, holder.added) if holder.added else (node.total, length)
        return replace(finding, remaining_bound=size.of(resource) / count * (bound - length))
    if not holder.added and (share := filled_share(live.get(node.identity))):
        is_cache = holder.path.root_kind == "data"
        return replace(finding, remaining_bound=node.total.of(resource) * (1 / share - 1), is_sample_cache=is_cache)
    return finding


def with_owners(finding: Finding, holder: Holder, uses: list[Use], live: dict[int, Any]) -> Finding:
    """With the libraries' classes on the way to it, and the last of them if the holder is that one's to fill."""
    nodes = [each for each in (*holder.trail, holder.node) if not each.own_name and each.home not in _PLAIN_HOMES]
    names = {each.identity: f"{each.home.partition('.')[0].lstrip('_')}.{each.kind}" for each in nodes}
    owner = names.get(holder.owner.identity) or (holder.path.names[0] if holder.path.root_kind == "library" else None)
    if holder.owner.variables is not None:
        owner = package_of(holder.owner.variables.filename)
    is_a_librarys = not (is_filled_by_user(uses) or holder.node.is_metric or holder.owner.own_name)
    details: dict[str, str | bool | None] = {
        "classes": " ".join(names.values()),
        "library_owner": owner if is_a_librarys else None,
        "is_attached": _is_attached_to_a_module(holder, live),
    }
    return replace(finding, details={**finding.details, **details})


def _is_attached_to_a_module(holder: Holder, live: dict[int, Any]) -> bool:
    """As by ``self.linear.kept = []``, of which the module's class knows nothing."""
    kind = type(live.get(holder.owner.identity))
    return issubclass(kind, torch.nn.Module) and not class_mentions(kind, holder.path.names[-1])


def site_in_source(holder: Holder, uses: list[Use], live: dict[int, Any]) -> Site | None:
    """The line that fills it, or that of a cached function, if the source leaves no doubt."""
    value = live.get(holder.node.identity)
    cached = vars(value).get("__wrapped__") if value is not None and holder.node.kind == "_lru_cache_wrapper" else None
    if type(cached) is types.FunctionType and is_user_file((code := cached.__code__).co_filename):
        return Site(code.co_filename, code.co_firstlineno, code.co_name)
    return only_site(holder, uses)
