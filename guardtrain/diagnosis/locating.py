"""Completing the findings on holders: reading the source, then watching for the line that stores into each."""

import contextlib
import math
from collections.abc import Generator
from dataclasses import replace
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from guardtrain import torch_internals as internals
from guardtrain.diagnosis import thresholds
from guardtrain.diagnosis.census.holders import Holder
from guardtrain.diagnosis.census.source import filling_sites, uses_of
from guardtrain.diagnosis.census.user_source import Site, source_line
from guardtrain.diagnosis.context import DiagnosisContext
from guardtrain.diagnosis.holder_findings import from_holder, site_in_source, with_bound, with_owners
from guardtrain.diagnosis.line_tracing.stores import StoreLookout
from guardtrain.diagnosis.line_tracing.watch import watch
from guardtrain.policy.findings import Finding

_NEVER_FILLED_BY_A_COMPILER = ("model", "trainer", "data")
_MAPPINGS = ("dict", "OrderedDict", "defaultdict", "_lru_cache_wrapper")


class Suspect:
    """A holder, and what is known of it. Make it while its census has its objects, which are `live`."""

    def __init__(self, context: DiagnosisContext, holder: Holder, live: dict[int, Any], steps: int) -> None:
        self.holder, self._context, self._steps = holder, context, steps
        uses, resource = uses_of(holder), context.resource
        finding = with_bound(from_holder(holder, resource, steps), holder, uses, live, resource)
        self._finding = with_owners(finding, holder, uses, live)
        self._sites, self.site_in_source = filling_sites(holder, uses), site_in_source(holder, uses, live)
        self._samples = _samples_in([live.get(each.identity) for each in holder.trail]) if self._may_be_cache else 0
        self.lookout = StoreLookout(holder, live)

    def finding(self, growth_rate: float) -> Finding:
        """With a rate that does not exceed the growth's by much."""
        finding, holder = replace(self._finding, line=source_line(self._site())), self.holder
        if self._may_be_cache and (samples := self._samples or self._samples_of_any_dataset()) >= (
            length := holder.node.length or 0
        ):
            entry = holder.gained.of(self._context.resource) / holder.added
            finding = replace(finding, remaining_bound=entry * (samples - length), is_sample_cache=True)
        if finding.rate > thresholds.HOLDER_ERROR_RATIO * growth_rate:
            finding = replace(finding, rate=growth_rate, bytes_per_step=None)
        # Compiled code runs on every step, so it does not fill what gains less often.
        is_cleared = self.lookout.is_outside_compiled_code or 0 < holder.added < self._steps
        is_backends = any(each in internals.BACKEND_ATTRIBUTES for each in holder.path.parts)
        is_cleared |= holder.path.root_kind in _NEVER_FILLED_BY_A_COMPILER and not is_backends
        return replace(finding, may_be_compile=self._context.request.is_compiled and not is_cleared)

    @property
    def _may_be_cache(self) -> bool:
        holder, is_unbounded = self.holder, math.isinf(self._finding.remaining_bound)
        return (
            is_unbounded and holder.added > 0 and holder.node.kind in _MAPPINGS and holder.path.root_kind != "library"
        )

    def _samples_of_any_dataset(self) -> int:
        roots = self._context.program.roots() if self.lookout.in_getitem else []
        return max((_samples_in([each.value]) for each in roots if each.kind == "data"), default=0)

    def _site(self) -> Site | None:
        """A store that another thread or compiled code makes is seen on a wrong line, so the source has its say."""
        seen = self.lookout.sites
        by_user = [site for site, _ in seen.most_common() if site is not None]
        if confirmed := [site for site in by_user if site in self._sites]:
            return confirmed[0]
        is_mostly_users = by_user and seen[None] <= thresholds.MOST_SHARE * seen.total()
        return self.site_in_source or (by_user[0] if is_mostly_users else None)


def watch_stores(context: DiagnosisContext, suspects: list[Suspect]) -> Generator[None, None, None]:
    """For a few steps; or, where only a rare store can tell the line, until that has come."""
    began = context.step

    def is_done() -> bool:
        has_lines = all(each.site_in_source or each.lookout.sites for each in suspects)
        return has_lines and context.step - began >= thresholds.WATCHED_STEPS

    steps = max(
        context.watched_steps,
        *(math.ceil(context.interval.steps / each.holder.added) for each in suspects if each.holder.added),
        0,
    )
    yield from watch(context, [each.lookout for each in suspects], steps, is_done)


def _samples_in(candidates: list[Any]) -> int:
    """The length of the last of them that is a dataset with one, or 0."""
    for each in reversed(candidates):
        if issubclass(type(each), Dataset) and not issubclass(type(each), IterableDataset):
            with contextlib.suppress(Exception):  # it need not have one
                return len(each)
    return 0
