"""Recording allocations for a few steps, to find the line whose own make up the rest of the growth."""

import contextlib
from collections import Counter
from collections.abc import Generator

import torch

from guardtrain import torch_internals as internals
from guardtrain.diagnosis import thresholds
from guardtrain.diagnosis.allocation_lines import DeviceAllocations, HostAllocations, Origin, can_use_memray
from guardtrain.diagnosis.census.user_source import Site
from guardtrain.diagnosis.context import DiagnosisContext

MEMRAY_MOST_STEPS = 200  # for stairs it has to run until the next jump, and this is too far off


def host_origin(context: DiagnosisContext, *, python_objects: bool = False) -> Generator[None, None, Origin | None]:
    wanted = context.whole_periods(min(context.request.interval, thresholds.MEMRAY_STEPS // (1 + python_objects)))
    if context.must_finish or wanted > MEMRAY_MOST_STEPS or not can_use_memray():
        return None
    with contextlib.closing(HostAllocations(context.program, python_objects=python_objects)) as allocations:
        steps = yield from context.wait(wanted)
        return _likeliest(allocations.finish(), context.rest * steps) if steps else None


def device_origin(context: DiagnosisContext) -> Generator[None, None, Origin | None]:
    is_native = torch.cuda.is_initialized() and torch.cuda.get_allocator_backend() == "native"
    if context.must_finish or not is_native or internals.is_recording_allocations():
        return None
    with contextlib.closing(DeviceAllocations(context.program)) as allocations:
        yield from context.wait(2)  # what each step replaces is in both readings then
        before = allocations.held()
        steps = yield from context.wait(context.watched_steps)
        return _likeliest(allocations.held() - before, context.rest * steps) if steps else None


def _likeliest(origins: Counter[Origin], expected: float) -> Origin | None:
    """The line that is nearest to the gain. A far larger one is what the last step still holds."""
    by_line: Counter[Site | str | None] = Counter()
    for origin, size in origins.items():
        by_line[origin.site or origin.library_file] += size
    share = thresholds.MOST_SHARE
    lines = [line for line, size in by_line.items() if line and share * expected <= size <= expected / share**2]
    line = min(lines, key=lambda each: abs(by_line[each] - expected), default="")
    return next((origin for origin, _ in origins.most_common() if (origin.site or origin.library_file) == line), None)
