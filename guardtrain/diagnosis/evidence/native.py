"""Host memory that is allocated, and that nothing in Python accounts for."""

import contextlib
from collections.abc import Generator
from dataclasses import replace

from guardtrain import thresholds
from guardtrain.diagnosis import native_tracking
from guardtrain.diagnosis.context import DiagnosisContext, Steps
from guardtrain.diagnosis.holder_findings import located
from guardtrain.findings import Finding


def run(context: DiagnosisContext) -> Steps:
    if context.library_holders is None or not context.resource.is_heap:
        return False
    rate, is_compiled, phases = context.rest, context.request.is_compiled, context.tagging.phases
    gains = phases.gains() if phases else {}
    if is_compiled and sum(gains.values()) < thresholds.MOST_SHARE * rate:
        finding = Finding("unknown", rate, {"ruled_out": "objects", "in_compiled_code": True})
    else:
        finding = _with_owner(context, _in_phase(rate, gains))
    may_be_cache = finding.path is None and len(context.shapes) > thresholds.KERNEL_CACHE_SHAPES
    finding = replace(finding, may_be_compile=is_compiled, may_be_kernel_cache=may_be_cache)
    may_track = finding.details.get("has_memray") and not may_be_cache and not context.must_finish
    if may_track and (line := (yield from _allocating_line(context))):
        finding = replace(finding, location=line, is_kept_at=False)
    context.findings.append(finding)
    return True


def _in_phase(rate: float, gains: dict[str, float]) -> Finding:
    share = thresholds.MOST_SHARE
    phases = [name for name, gain in gains.items() if share * rate <= gain <= rate / share]
    phase = phases[0] if len(phases) == 1 and len(gains) > 1 else None
    return Finding("native", rate, {"phase": phase, "has_memray": native_tracking.has_memray()})


def _with_owner(context: DiagnosisContext, finding: Finding) -> Finding:
    """With the holder of objects that may own the memory, if just one gains any."""
    holders = [*context.interval.holders, *(context.library_holders or ())]
    owners = [each for each in holders if each.added and each.gained.opaque >= 1]
    if len({each.path for each in owners}) != 1:
        return finding
    return located(replace(finding, path=owners[0].path, kind=next(iter(owners[0].kinds), None)), owners[0])


def _allocating_line(context: DiagnosisContext) -> Generator[None, None, str | None]:
    waiting = {(frame.f_code.co_filename, frame.f_lineno) for frame in context.program.waiting_frames()}
    with contextlib.closing(native_tracking.AllocationTracker(waiting)) as tracker:
        steps = yield from context.wait(min(context.request.interval, thresholds.MEMRAY_STEPS))
        return tracker.finish(thresholds.MOST_SHARE * context.rest * steps) if steps else None
