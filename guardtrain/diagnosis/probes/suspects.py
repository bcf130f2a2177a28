"""Completing the finding on a holder: reading the source, and then tracing lines for the one that stores into it."""

import contextlib
import math
import types
from collections.abc import Generator
from dataclasses import replace
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from guardtrain import torch_internals as internals
from guardtrain.common.user_code import is_user_file
from guardtrain.diagnosis.census.holders import Holder
from guardtrain.diagnosis.context import TRACED_STEPS, DiagnosisContext
from guardtrain.diagnosis.line_tracing.stores import StoreLookout
from guardtrain.diagnosis.line_tracing.tracer import trace_lines
from guardtrain.diagnosis.probes.holder_findings import from_holder, room_until, with_bound, with_gathering, with_owners
from guardtrain.diagnosis.source.files import Site, source_line
from guardtrain.diagnosis.source.uses import filling_sites, only_site, uses_of
from guardtrain.policy.findings import Finding

_UNTOUCHED_RATIO = 1.5  # a holder that gains more than this times the growth has pages that are never touched
_UNPLACED_SHARE = 1 / 2  # of the stores; if more have no line of the user's, the lines of the rest are chance

_NEVER_FILLED_BY_A_COMPILER = ("model", "trainer", "data")
_MAPPINGS = ("dict", "OrderedDict", "defaultdict", "_lru_cache_wrapper")


class Suspect:
    """A holder, and what is known of it so far.

    Args:
        live: The program's objects by id, from the holder's census. They are needed only while the suspect is made.
        steps: The steps in which the holder made its gain.

    Attributes:
        site_in_source: The line that fills the holder, if the source leaves no doubt.
        lookout: The counter of stores into the holder, for `trace_stores`.
    """

    def __init__(self, context: DiagnosisContext, holder: Holder, live: dict[int, Any], steps: int) -> None:
        self.holder = holder
        self._context = context
        self._steps = steps
        uses = uses_of(holder)
        finding = from_holder(holder, context.resource, steps)
        finding = with_bound(finding, holder, uses, live, context.resource)
        finding = with_owners(finding, holder, uses, live)
        self._finding = with_gathering(finding, holder, uses, context.program.framework)
        self._filling_sites = filling_sites(holder, uses)
        self.site_in_source = _site_of_cached_function(holder, live) or only_site(holder, uses)
        self._own_datasets_length = 0
        if self._may_be_cache():
            self._own_datasets_length = _dataset_length([live.get(node.identity) for node in holder.trail])
        self.lookout = StoreLookout(holder, live)

    def finding(self, growth_rate: float) -> Finding:
        """Return the finding on the holder, with a rate that does not exceed the growth's by much."""
        may_be_compile = self._context.request.is_compiled and not self.lookout.is_outside_compiled_code
        finding = replace(
            self._finding,
            line=source_line(self._site()),
            may_be_compile=may_be_compile,
            needs_proof=may_be_compile and not self._looks_like_a_compilers(),
        )
        if self._may_be_cache():
            samples = self._own_datasets_length or self._longest_datasets_length()
            if samples >= (self.holder.node.length or 0):
                room = room_until(self.holder, self._context.resource, samples)
                finding = replace(finding, remaining_bound=room, is_sample_cache=True, is_gathered=False)
        if finding.rate > _UNTOUCHED_RATIO * growth_rate:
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

    def _site(self) -> Site | None:
        """Choose the holder's line.

        A store that another thread or compiled code makes is seen on a wrong line, so the source has its say.
        """
        stores = self.lookout.sites
        traced = [site for site, _ in stores.most_common() if site is not None]
        for site in traced:
            if site in self._filling_sites:
                return site
        if self.site_in_source is not None:
            return self.site_in_source
        if traced and stores[None] <= _UNPLACED_SHARE * stores.total():
            return traced[0]
        return None


def trace_stores(context: DiagnosisContext, suspects: list[Suspect]) -> Generator[None, None, None]:
    """Trace lines for a few steps. Where only a rare store can tell a suspect's line, trace until that has come."""
    began = context.step

    def is_done() -> bool:
        has_lines = all(suspect.site_in_source or suspect.lookout.sites for suspect in suspects)
        return has_lines and context.step - began >= TRACED_STEPS

    steps = context.traced_steps
    for suspect in suspects:
        if suspect.holder.added:
            steps = max(steps, math.ceil(context.interval.steps / suspect.holder.added))
    yield from trace_lines(context, [suspect.lookout for suspect in suspects], steps, is_done)


def _site_of_cached_function(holder: Holder, live: dict[int, Any]) -> Site | None:
    """Return the first line of the user's function, if the holder is its `lru_cache`."""
    cache = live.get(holder.node.identity)
    if cache is None or holder.node.kind != "_lru_cache_wrapper":
        return None
    function = vars(cache).get("__wrapped__")
    if type(function) is not types.FunctionType:
        return None
    code = function.__code__
    return Site(code.co_filename, code.co_firstlineno, code.co_name) if is_user_file(code.co_filename) else None


def _dataset_length(candidates: list[Any]) -> int:
    """Return the length of the last candidate that is a dataset with a length, or 0."""
    for candidate in reversed(candidates):
        if issubclass(type(candidate), Dataset) and not issubclass(type(candidate), IterableDataset):
            with contextlib.suppress(Exception):  # it need not have one
                return len(candidate)
    return 0
