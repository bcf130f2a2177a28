"""Finding out which compiled parts recompile or keep memory, so that only those have to step down."""

import statistics
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from guardtrain import torch_internals as internals
from guardtrain.diagnosis.compile_meter import MeteredStep
from guardtrain.diagnosis.context import DiagnosisContext
from guardtrain.diagnosis.probes.recompiles import read_guard_failures
from guardtrain.policy.findings import GrowingPart

_RECOMPILES_SHARE = 1 / 8  # of those of the part that recompiles most; fewer are the usual late recompiles
_GAIN_SHARE = 1 / 8  # of the gain of the part that grows most; less is within the error of weighing its tensors
_ENOUGH_SHARE = 0.85  # once this much of the growth is explained, a small gain is a sound part's autograd nodes
_ERROR_RATIO = 2  # if the parts' gains are further than this from the growth, they do not explain it


class RecompilingParts:
    """An observer of the compiled parts, which notes within which of them dynamo recompiles."""

    def __init__(self) -> None:
        self._failures: dict[str, list[Any]] = {}  # by part, of its function that was recompiled most
        self._graphs = -1
        self._failure_counts: Counter[int] = Counter()  # by function

    def __call__(self, name: str, arguments: Any) -> Callable[[Any], None]:
        self._take_new_failures()  # those came from outside this part

        def end(result: Any) -> None:
            known = self._failures.get(name, [])
            self._failures[name] = max([known, *self._take_new_failures()], key=len)

        return end

    def found(self) -> tuple[GrowingPart, ...]:
        """Return the parts that keep recompiling, each with the reason."""
        most = max(map(len, self._failures.values()), default=0)
        least = max(1, _RECOMPILES_SHARE * most)
        storms = {name: failures for name, failures in self._failures.items() if len(failures) >= least}
        return tuple(GrowingPart(name, read_guard_failures(failures)) for name, failures in storms.items())

    def _take_new_failures(self) -> list[list[Any]]:
        """List all the guard failures of each function that has had a new one since the last call."""
        graphs = internals.graphs_compiled()
        if graphs == self._graphs:
            return []
        self._graphs = graphs
        by_function = internals.guard_failures()
        before = self._failure_counts
        self._failure_counts = Counter({code: len(failures) for code, failures in by_function.items()})
        return [failures for code, failures in by_function.items() if len(failures) > before[code]]


def name_growing_parts(context: DiagnosisContext, recompiling: RecompilingParts, steps: list[MeteredStep]) -> None:
    """Add the parts that grow to each finding for which compilation may be to blame.

    Args:
        steps: The steps in which every call was metered.
    """
    suspects = [finding for finding in context.findings if finding.may_be_compile]
    if not suspects or context.parts is None:
        return
    if any(finding.recompiles for finding in suspects):
        found = recompiling.found()
    elif steps:
        gains = {name: statistics.median(step.by_part[name] for step in steps) for name in context.parts.names}
        names = parts_that_explain(gains, sum(finding.rate for finding in suspects))
        found = tuple(map(GrowingPart, names))
    else:
        return
    for index, finding in enumerate(context.findings):
        if finding.may_be_compile:
            context.findings[index] = replace(finding, parts=found)


def parts_that_explain(gains: Mapping[str, float], rate: float) -> list[str]:
    """List the fewest parts whose gains add up to about `rate`, in the order given. List none if they do not."""
    least = _GAIN_SHARE * max(gains.values(), default=0.0)
    chosen = []
    total = 0.0
    for name in sorted(gains, key=lambda name: -gains[name]):
        if total < _ENOUGH_SHARE * rate and gains[name] > 0 and gains[name] >= least:
            chosen.append(name)
            total += gains[name]
    if not rate / _ERROR_RATIO <= total <= rate * _ERROR_RATIO:
        return []
    return [name for name in gains if name in chosen]
