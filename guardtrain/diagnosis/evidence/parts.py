"""Which compiled parts recompile or keep memory, so that only those have to step down."""

import contextlib
import statistics
from collections import Counter
from collections.abc import Callable, Generator, Mapping
from dataclasses import replace
from typing import Any

from guardtrain import torch_internals as internals
from guardtrain.compiling.parts import Parts
from guardtrain.diagnosis.context import DiagnosisContext
from guardtrain.diagnosis.evidence.recompiles import read_guard_failures
from guardtrain.diagnosis.part_meter import PartMeter
from guardtrain.policy.findings import GrowingPart

PART_STEPS = 5  # the first gets to know the tensors, and the median of the rest ignores a busy one
PART_SHARE = 1 / 8  # of the part that grows most; less is within the error of weighing its tensors
PARTS_ENOUGH_SHARE = 0.85  # once this much is explained, a small gain is a sound part's autograd nodes
PARTS_ERROR_RATIO = 2  # if the parts' gains are further than this from the growth, they do not explain it


class RecompilingParts:
    """Notes within which part dynamo recompiles."""

    def __init__(self) -> None:
        self._reasons: dict[str, list[Any]] = {}
        self._graphs, self._lengths = -1, Counter[int]()

    def __call__(self, name: str, arguments: Any) -> Callable[[Any], None]:
        self._take_new_reasons()

        def end(result: Any) -> None:
            self._reasons[name] = max([self._reasons.get(name, []), *self._take_new_reasons()], key=len)

        return end

    def found(self) -> tuple[GrowingPart, ...]:
        """A part with far fewer graphs than another has had only the usual late recompiles."""
        least = max(1, PART_SHARE * max(map(len, self._reasons.values()), default=0))
        storms = {name: each for name, each in self._reasons.items() if len(each) >= least}
        return tuple(GrowingPart(name, read_guard_failures(each)) for name, each in storms.items())

    def _take_new_reasons(self) -> list[list[Any]]:
        if self._graphs == (graphs := internals.graphs_compiled()):
            return []
        failures, before = internals.guard_failures(), self._lengths
        self._graphs, self._lengths = graphs, Counter({code: len(each) for code, each in failures.items()})
        return [each for code, each in failures.items() if len(each) > before[code]]


def name_them(context: DiagnosisContext, parts: Parts, recompiling: RecompilingParts) -> Generator[None, None, None]:
    suspects = [each for each in context.findings if each.may_be_compile]
    if any(each.recompiles for each in suspects):
        found = recompiling.found()
    else:
        found = (yield from _keeping(context, parts, sum(each.rate for each in suspects))) if suspects else ()
    context.findings[:] = [replace(each, parts=found) if each in suspects else each for each in context.findings]


def _keeping(context: DiagnosisContext, parts: Parts, rate: float) -> Generator[None, None, tuple[GrowingPart, ...]]:
    resource, steps = context.resource, list[Mapping[str, float]]()
    if not resource.is_memory or (resource.on_device and context.has_cuda_graphs):  # they replay unseen
        return ()
    meter = PartMeter(context.program.model, context.gauge.requested, on_device=resource.on_device)
    with contextlib.closing(meter), parts.observed_by(meter):
        meter.end_step()
        while len(steps) < PART_STEPS and (yield from context.wait(1)) and not meter.is_spent:
            steps.append(meter.end_step())
    if meter.fault is not None:
        raise RuntimeError(f"measuring the compiled parts failed. {meter.fault!r}")
    gains = {name: statistics.median(each[name] for each in steps[1:]) for name in parts.names if steps[1:]}
    return tuple(map(GrowingPart, parts_that_explain(gains, rate)))


def parts_that_explain(gains: Mapping[str, float], rate: float) -> list[str]:
    """The fewest whose gains add up to about `rate`, in the order given; none if they do not."""
    chosen, total, least = [], 0.0, PART_SHARE * max(gains.values(), default=0.0)
    for name in sorted(gains, key=lambda each: -gains[each]):
        if total < PARTS_ENOUGH_SHARE * rate and gains[name] > 0 and gains[name] >= least:
            chosen.append(name)
            total += gains[name]
    is_explained = rate / PARTS_ERROR_RATIO <= total <= rate * PARTS_ERROR_RATIO
    return [name for name in gains if name in chosen] if is_explained else []
