"""What nothing in Python accounts for: the line that makes it, and the library that this line calls."""

import contextlib
from collections import Counter
from collections.abc import Generator
from dataclasses import replace

from guardtrain import torch_internals as internals
from guardtrain.diagnosis import allocation_lines, thresholds
from guardtrain.diagnosis.allocation_lines import Origin
from guardtrain.diagnosis.census.source import only_mention
from guardtrain.diagnosis.census.user_source import Site, package_of, source_line
from guardtrain.diagnosis.context import DiagnosisContext, Steps
from guardtrain.diagnosis.evidence.allocations import device_origin, host_origin
from guardtrain.diagnosis.line_tracing.callees import CalleeLookout
from guardtrain.diagnosis.line_tracing.makers import MemberLookout, PoolLookout
from guardtrain.diagnosis.line_tracing.watch import watch
from guardtrain.policy.findings import Finding
from guardtrain.sensing.host import PYTHON_BLOCK_BYTES

KERNEL_CACHE_SHAPES = 4  # more batch shapes than this, and a cache of kernels may be filling


def run(context: DiagnosisContext) -> Steps:
    resource, finding = context.resource, None
    if not context.has_searched:
        return False
    if resource.is_heap:
        finding = yield from _on_the_heap(context)
    elif resource.on_device and (origin := (yield from device_origin(context))):
        may_be_compile = context.request.is_compiled and origin.may_be_compiled
        finding = Finding(
            "retained_tensors", context.rest, line=source_line(origin.site), may_be_compile=may_be_compile
        )
    elif resource.members is not None:
        members = MemberLookout(resource.members)
        yield from watch(context, [members], context.whole_periods(context.request.interval))
        if site := _main_site(members.sites):
            details = {"counted": resource.name, "library": (yield from _library(context, Origin(site, None, False)))}
            finding = Finding("native", context.rest, details, line=source_line(site))
    if finding is not None:
        _add(context, finding)
    return finding is not None


def _add(context: DiagnosisContext, finding: Finding) -> None:
    """What is made on the very line that fills a holder is taken to be behind that holder's entries."""
    for at, other in enumerate(context.findings):
        if finding.line is not None and other.line == finding.line and not finding.may_be_compile:
            main = (
                other
                if other.rate >= finding.rate or context.resource.is_count
                else replace(other, cause=finding.cause, bytes_per_step=None)
            )
            context.findings[at] = replace(
                main, rate=other.rate + finding.rate, details={**finding.details, **other.details}
            )
            return
    context.findings.append(finding)


def _on_the_heap(context: DiagnosisContext) -> Generator[None, None, Finding]:
    interval, owner, rate = context.interval, context.owner, context.rest
    in_blocks = interval.python_blocks * PYTHON_BLOCK_BYTES / interval.steps
    are_objects = in_blocks - context.named_rate >= thresholds.MOST_SHARE * rate
    may_be_cache = owner is None and not context.interval.pools and len(context.shapes) > KERNEL_CACHE_SHAPES
    if context.interval.pools:
        origin = yield from _pool_origin(context)
    else:
        origin = yield from host_origin(context, python_objects=are_objects)
    library = (yield from _library(context, origin)) if origin else None
    details = {"library": library, "has_memray": allocation_lines.has_memray() or bool(context.interval.pools)}
    finding = Finding("python_objects" if are_objects else "native", rate, details)
    if origin is not None:
        site = only_mention(origin.thread_target) if origin.thread_target else origin.site
        finding = replace(finding, line=source_line(site))
    # Libraries' globals gain entries for many reasons, so there the allocations have to be that library's too.
    if owner is not None and owner.path and (owner.path.root_kind != "library" or owner.path.names[0] == library):
        return _with_owner(context, finding, owner)
    if library in (None, "torch") and internals.is_profiler_recording():
        return Finding("native", rate, {"is_profiling": True}, line=source_line(only_mention("profile")))
    # Only torch caches kernels.
    finding = replace(finding, may_be_kernel_cache=may_be_cache and library in (None, "torch"))
    if context.request.is_compiled and (origin is None or origin.may_be_compiled):
        details |= {"ruled_out": "objects", "in_compiled_code": True}
        return replace(finding, cause="unknown", details=details, may_be_compile=True, cause_once_cleared=finding.cause)
    if interval.census.root.is_short and library is None:  # a holder may lie where the census did not get to
        return replace(finding, cause="unknown", details=details | {"ruled_out": "some_containers"})
    return finding


def _with_owner(context: DiagnosisContext, finding: Finding, owner: Finding) -> Finding:
    """One finding for the objects and the memory behind them, by whichever is more."""
    named = [each for each in context.findings if each.path == owner.path]
    context.findings[:] = [each for each in context.findings if each.path != owner.path]
    details, rate = {**owner.details, **finding.details}, finding.rate + sum(each.rate for each in named)
    cause = owner.cause if named and owner.rate >= thresholds.MOST_SHARE * rate else finding.cause
    return replace(owner, cause=cause, rate=rate, bytes_per_step=None, details=details, line=owner.line or finding.line)


def _pool_origin(context: DiagnosisContext) -> Generator[None, None, Origin | None]:
    with contextlib.closing(PoolLookout(context.interval.pools)) as lookout:
        enough = thresholds.MOST_SHARE * context.rest * context.watched_steps
        steps = context.whole_periods(context.request.interval)
        yield from watch(context, [lookout], steps, lambda: max(lookout.sites.values(), default=0) >= enough)
    site = _main_site(+lookout.sites)
    return Origin(site, None, may_be_compiled=False) if site else None


def _main_site(sites: Counter[Site | None]) -> Site | None:
    return next((site for site, count in sites.most_common(1) if count >= thresholds.MOST_SHARE * sites.total()), None)


def _library(context: DiagnosisContext, origin: Origin) -> Generator[None, None, str | None]:
    if origin.library_file is not None or origin.site is None:
        return package_of(origin.library_file or "")
    callees = CalleeLookout(origin.site)
    yield from watch(
        context, [callees], context.whole_periods(context.request.interval), lambda: callees.libraries is not None
    )
    return " or ".join(callees.libraries or ()) or None
