"""One diagnosis, spread over a bounded number of steps."""

import contextlib
from collections.abc import Callable, Generator

from guardtrain.diagnosis.context import DiagnosisContext, Steps
from guardtrain.diagnosis.evidence import (
    children,
    garbage,
    graphs,
    heap,
    holders,
    interval,
    native,
    orphans,
    parts,
    recompiles,
    unexplained,
    wide,
    workers,
)
from guardtrain.policy.observations import Diagnosed

# Cheapest first. A stage adds its findings to the context, and returns whether the diagnosis is complete.
STAGES: tuple[Callable[[DiagnosisContext], Steps | bool], ...] = (
    interval.run,
    children.run,
    holders.run,
    graphs.run,
    recompiles.run,
    heap.run,
    garbage.run,
    wide.run,
    orphans.run,
    native.run,
    unexplained.run,
)


class DiagnosisRunner:
    """Call `advance` after each step, until it gives the outcome."""

    def __init__(self, context: DiagnosisContext) -> None:
        self.context = context
        self._stages = self._run()
        next(self._stages)

    def advance(self, *, must_finish: bool = False) -> Diagnosed | None:
        """With `must_finish` no step has passed, and it concludes from what there is."""
        context = self.context
        context.must_finish = must_finish
        context.step += not must_finish
        try:
            for _ in self._stages:
                return None
        finally:
            context.let_go()
        return Diagnosed(tuple(context.findings), context.allocated_rate)

    def close(self) -> None:
        self._stages.close()

    def _run(self) -> Generator[None, None, None]:
        context, recompiling = self.context, parts.RecompilingParts()
        with context.parts.observed_by(recompiling) if context.parts else contextlib.nullcontext():
            for stage in STAGES:
                outcome = stage(context)
                if outcome if isinstance(outcome, bool) else (yield from outcome):
                    break
        unexplained.drop_bystanders(context)
        if context.parts:
            yield from parts.name_them(context, context.parts, recompiling)
        yield from workers.look_inside(context)
