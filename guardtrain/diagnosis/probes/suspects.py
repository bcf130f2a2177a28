"""Completing the finding on a holder: reading the source, and then tracing lines for the one that stores into it."""

import contextlib
import math
from collections.abc import Generator
from dataclasses import replace
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from guardtrain import torch_internals as internals
from guardtrain.diagnosis.census.contents import contents_of
from guardtrain.diagnosis.census.holders import Holder
from guardtrain.diagnosis.census.walk import Census
from guardtrain.diagnosis.context import TRACED_STEPS, UNTOUCHED_RATIO, DiagnosisContext
from guardtrain.diagnosis.line_tracing.stores import StoreLookout
from guardtrain.diagnosis.line_tracing.tracer import trace_lines
from guardtrain.diagnosis.probes import holder_findings
from guardtrain.diagnosis.probes.entrance import entrance_to
from guardtrain.diagnosis.probes.line_choice import LineChoice
from guardtrain.diagnosis.probes.owners import with_owners
from guardtrain.diagnosis.probes.partials import with_bound_argument
from guardtrain.diagnosis.source.bounds import is_evicted_from
from guardtrain.diagnosis.source.endless import is_endless
from guardtrain.diagnosis.source.files import source_line
from guardtrain.diagnosis.source.uses import uses_of
from guardtrain.policy.findings import Finding

_NEVER_FILLED_BY_A_COMPILER = ("model", "trainer", "data")
_MAPPINGS = ("dict", "OrderedDict", "defaultdict", "_lru_cache_wrapper")


class Suspect:
    """A holder, and what is known of it so far.

    Args:
        census: The holder's census. The program's objects in it are needed only while the suspect is made.
        steps: The steps in which the holder made its gain.

    Attributes:
        lines: The lines that may be the holder's.
        lookout: The counter of stores into the holder, for `trace_stores`.
    """

    def __init__(self, context: DiagnosisContext, holder: Holder, census: Census, steps: int) -> None:
        self.holder = holder
        self._context = context
        self._steps = steps
        program = context.program
        live = census.objects
        uses = uses_of(holder)
        entrance = entrance_to(holder, live)
        _, barred = program.root_objects()
        finding = holder_findings.from_holder(holder, context.resource, steps)
        finding = holder_findings.with_bound(finding, holder, uses, live, context.resource)
        finding = with_owners(finding, holder, uses, live)
        finding = with_bound_argument(finding, holder, live)
        finding = holder_findings.with_gathering(finding, holder, uses, program.framework)
        finding = holder_findings.with_contents(
            finding, contents_of(holder, census, barred, context.resource), entrance
        )
        if holder.node.is_metric:
            finding = holder_findings.with_metric_settings(finding, live.get(holder.node.identity), uses)
        self._finding = replace(
            finding,
            is_endless=is_endless(holder, uses),
            is_trained=holder_findings.is_trained(holder, live, program.find_optimizers(is_routine=False)),
        )
        self._is_evicted_from = is_evicted_from(uses)
        self._own_datasets_length = 0
        if self._may_be_cache():
            self._own_datasets_length = _dataset_length([live.get(node.identity) for node in holder.trail])
        self.lines = LineChoice(holder, uses, entrance, live)
        self.lookout = StoreLookout(holder, live)

    def finding(self, growth_rate: float) -> Finding:
        """Return the finding on the holder, with a rate that does not exceed the growth's by much."""
        may_be_compile = self._context.request.is_compiled and not self.lookout.is_outside_compiled_code
        finding = replace(
            self._finding,
            line=source_line(self.lines.choose(self.lookout)),
            may_be_compile=may_be_compile,
            needs_proof=may_be_compile and not self._looks_like_a_compilers(),
        )
        if self._may_be_cache():
            samples = self._own_datasets_length or self._longest_datasets_length()
            if samples >= (self.holder.node.length or 0):
                room = holder_findings.room_until(self.holder, self._context.resource, samples)
                is_cache = not self._is_evicted_from
                finding = replace(finding, remaining_bound=room, is_sample_cache=is_cache, is_gathered=False)
        if self.holder.is_in_more_calls:
            finding = holder_findings.as_stranded_threads(finding)
        if finding.rate > UNTOUCHED_RATIO * growth_rate:
            finding = replace(finding, rate=growth_rate, bytes_per_step=None)
        return finding

    def _looks_like_a_compilers(self) -> bool:
        if 0 < self.holder.added < self._steps:  # compiled code runs on every step
            return False
        path = self.holder.path
        is_a_backends = any(hop in internals.BACKEND_ATTRIBUTES for hop in path.parts)
        return is_a_backends or path.root_kind not in _NEVER_FILLED_BY_A_COMPILER

    def _may_be_cache(self) -> bool:
        """Tell whether the holder may be a cache of samples, which is bounded by the length of a dataset."""
        holder = self.holder
        gains_keys = holder.added > 0 and holder.node.kind in _MAPPINGS
        return gains_keys and holder.path.root_kind != "library" and math.isinf(self._finding.remaining_bound)

    def _longest_datasets_length(self) -> int:
        """Return the length of the program's longest dataset, or 0 if no ``__getitem__`` fills the holder."""
        if not self.lookout.in_getitem:
            return 0
        data = [root.value for root in self._context.program.roots() if root.kind == "data"]
        return max((_dataset_length([value]) for value in data), default=0)


def trace_stores(context: DiagnosisContext, suspects: list[Suspect]) -> Generator[None, None, None]:
    """Trace lines for a few steps. Where a suspect's stores are rare, trace until one has come."""
    began = context.step

    def is_done() -> bool:
        has_lines = all(suspect.lines.is_settled(suspect.lookout) for suspect in suspects)
        return has_lines and context.step - began >= TRACED_STEPS

    steps = context.traced_steps
    if any(suspect.holder.added for suspect in suspects):  # new entries may come many at a time
        steps = max(steps, context.interval.steps)
    yield from trace_lines(context, [suspect.lookout for suspect in suspects], steps, is_done)


def _dataset_length(candidates: list[Any]) -> int:
    """Return the length of the last candidate that is a dataset with a length, or 0."""
    for candidate in reversed(candidates):
        if issubclass(type(candidate), Dataset) and not issubclass(type(candidate), IterableDataset):
            with contextlib.suppress(Exception):  # it need not have one
                return len(candidate)
    return 0
