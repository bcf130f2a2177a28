"""The probe for what nothing in Python accounts for: the line that makes it, and the library that this line calls."""

import contextlib
from collections import Counter
from collections.abc import Callable, Generator
from dataclasses import replace

import torch

from guardtrain.diagnosis.advice import native_calls
from guardtrain.diagnosis.context import DiagnosisContext, Steps
from guardtrain.diagnosis.line_tracing.callees import CalleeLookout
from guardtrain.diagnosis.line_tracing.makers import MemberLookout, PoolLookout
from guardtrain.diagnosis.line_tracing.tracer import trace_lines
from guardtrain.diagnosis.probes import allocations
from guardtrain.diagnosis.probes.allocations import AllocationOrigin
from guardtrain.diagnosis.probes.inside_torch import with_torchs_holder
from guardtrain.diagnosis.source.files import Site, is_in_source, package_of, source_line
from guardtrain.diagnosis.source.uses import only_mention
from guardtrain.policy.findings import Finding
from guardtrain.sensing.host import PYTHON_BLOCK_BYTES

_SMALL_OBJECTS_SHARE = 1 / 2  # of the unexplained gain, for Python's small objects to be its cause
_OWNERS_OWN_SHARE = 1 / 2  # of an owner's gain with the memory behind it; if Python sees this much, its cause stays
_MAIN_LINE_SHARE = 1 / 2  # of all that the traced lines make, for one line to stand for the whole

Details = dict[str, str | None]


def find_allocating_line(context: DiagnosisContext) -> Steps:
    """End the diagnosis with a finding on the line that makes the rest of the growth. On the heap, it may have none."""
    if not context.has_searched:
        return False
    resource = context.resource
    finding: Finding | None = None
    if resource.is_heap:
        finding = yield from _on_the_heap(context)
    elif resource.on_device:
        finding = yield from _on_the_device(context)
    elif resource.members is not None:
        finding = yield from _among_members(context, resource.members)
    if finding is None:
        return False
    _add(context, finding)
    return True


def _add(context: DiagnosisContext, finding: Finding) -> None:
    """Add a finding. What is made on the very line that fills a holder is taken to be behind that holder's entries."""
    lines = [other.line for other in context.findings]
    if finding.line is None or finding.line not in lines or finding.may_be_compile:
        context.findings.append(finding)
        return
    index = lines.index(finding.line)
    other = context.findings[index]
    joined = replace(other, rate=other.rate + finding.rate, details={**finding.details, **other.details})
    if finding.rate > other.rate and not context.resource.is_count:
        joined = replace(joined, cause=finding.cause, bytes_per_step=None)
    context.findings[index] = joined


def _on_the_device(context: DiagnosisContext) -> Generator[None, None, Finding | None]:
    origin = yield from allocations.device_origin(context)
    if origin is None:
        return None
    may_be_compile = context.request.is_compiled and origin.may_be_compiled
    finding = Finding("retained_tensors", context.rest, line=source_line(origin.site), may_be_compile=may_be_compile)
    return with_torchs_holder(context, finding)


def _among_members(
    context: DiagnosisContext, list_members: Callable[[], frozenset[str]]
) -> Generator[None, None, Finding | None]:
    """Return a finding on the line that opens most of the descriptors or starts most of the threads that last."""
    lookout = MemberLookout(list_members)
    yield from trace_lines(context, [lookout], context.showing_steps)
    site = _main_site(lookout.sites)
    if site is None:
        return None
    callee = yield from _called_at(context, site)
    return Finding("native", context.rest, {"counted": context.resource.name, **callee}, line=source_line(site))


def _on_the_heap(context: DiagnosisContext) -> Generator[None, None, Finding]:
    interval = context.interval
    in_small_objects = interval.python_blocks * PYTHON_BLOCK_BYTES / interval.steps - context.named_rate
    are_objects = in_small_objects >= _SMALL_OBJECTS_SHARE * context.rest
    if interval.pools:
        origin = yield from _pool_origin(context)
    else:
        origin = yield from allocations.host_origin(context, python_objects=are_objects)
    callee = yield from _callee_of(context, origin)
    library = callee["library"]
    finding = Finding(
        "python_objects" if are_objects else "native",
        context.rest,
        {**callee, "has_memray": allocations.has_memray() or bool(interval.pools)},
        line=source_line(_site_of(origin)),
    )

    owner = context.owner
    if owner is not None and _may_own_memory_of(owner, library):
        return _with_owner(context, finding, owner)
    may_be_torch = library in (None, "torch")
    if may_be_torch and (held := with_torchs_holder(context, finding)) is not finding:
        return held
    if may_be_torch and context.has_many_shapes and owner is None and not interval.pools:  # only torch caches kernels
        details = {**finding.details, "uses_cuda": torch.cuda.is_initialized()}
        finding = replace(finding, details=details, may_be_kernel_cache=True)
    is_kernel_cache = finding.may_be_kernel_cache and origin is not None and origin.is_in_operator
    if context.request.is_compiled and (origin is None or origin.may_be_compiled) and not is_kernel_cache:
        details = {**finding.details, "ruled_out": "objects", "in_compiled_code": True}
        return replace(finding, cause="unknown", details=details, may_be_compile=True, cause_once_cleared=finding.cause)
    if interval.census.root.is_short and library is None:  # a holder may lie where the census did not get to
        return replace(finding, cause="unknown", details={**finding.details, "ruled_out": "some_containers"})
    return finding


def _site_of(origin: AllocationOrigin | None) -> Site | None:
    if origin is None:
        return None
    return only_mention(origin.thread_target) if origin.thread_target else origin.site


def _may_own_memory_of(owner: Finding, library: str | None) -> bool:
    if owner.path is None:
        return False
    # Libraries' globals gain entries for many reasons, so there the allocations have to be that library's too.
    return owner.path.root_kind != "library" or owner.path.names[0] == library


def _with_owner(context: DiagnosisContext, native: Finding, owner: Finding) -> Finding:
    """Return one finding for the owner's objects and the memory behind them, with the cause of whichever is more."""
    named = [finding for finding in context.findings if finding.path == owner.path]
    context.findings = [finding for finding in context.findings if finding.path != owner.path]
    rate = native.rate + sum(finding.rate for finding in named)
    is_mostly_visible = bool(named) and owner.rate >= _OWNERS_OWN_SHARE * rate
    return replace(
        owner,
        cause=owner.cause if is_mostly_visible else native.cause,
        rate=rate,
        bytes_per_step=None,
        details={**owner.details, **native.details},
        line=owner.line or native.line,
    )


def _pool_origin(context: DiagnosisContext) -> Generator[None, None, AllocationOrigin | None]:
    """Find the line that fills a library's own pool, into which memray does not see."""
    enough = _MAIN_LINE_SHARE * context.rest * context.traced_steps

    def is_done() -> bool:
        return max(lookout.sites.values(), default=0) >= enough

    with contextlib.closing(PoolLookout(context.interval.pools)) as lookout:
        yield from trace_lines(context, [lookout], context.showing_steps, is_done)
    site = _main_site(+lookout.sites)  # without the lines that gave pages back
    return AllocationOrigin(site) if site else None


def _main_site(sites: Counter[Site | None]) -> Site | None:
    if not sites:
        return None
    site, count = sites.most_common(1)[0]
    return site if count >= _MAIN_LINE_SHARE * sites.total() else None


def _callee_of(context: DiagnosisContext, origin: AllocationOrigin | None) -> Generator[None, None, Details]:
    """Return the details that `advice.native_calls` needs, on the library that allocates."""
    details: Details = {"library": None}
    if origin is not None and origin.site is not None:
        details = yield from _called_at(context, origin.site)
    if origin is not None and origin.library_file is not None:
        details["library"] = package_of(origin.entry_file or origin.library_file)
    if origin is not None and (line := source_line(origin.library_site)):
        details["library_line"] = line.with_text
    details["calls"] = " ".join(filter(is_in_source, native_calls.calls_blamed_for(details["library"])))
    return details


def _called_at(context: DiagnosisContext, site: Site) -> Generator[None, None, Details]:
    lookout = CalleeLookout(site)
    yield from trace_lines(context, [lookout], context.showing_steps, is_done=lambda: lookout.libraries is not None)
    return {"library": " or ".join(lookout.libraries or ()) or None, "receiver": lookout.receiver}
