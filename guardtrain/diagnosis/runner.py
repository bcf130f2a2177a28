"""Running one diagnosis, spread over a bounded number of steps.

A *probe* is a function of the `DiagnosisContext`. It may append findings to the context, and returns whether the
diagnosis is complete. A probe that has to see some steps is a generator, and waits with ``yield from context.wait(n)``.
"""

import contextlib
from collections.abc import Callable, Generator

from guardtrain import torch_internals as internals
from guardtrain.diagnosis.compile_meter import CompileMeter
from guardtrain.diagnosis.context import DiagnosisContext, Steps
from guardtrain.diagnosis.probes import (
    ask_worker,
    children,
    compiled_calls,
    containers,
    garbage,
    heap,
    interval,
    native,
    orphans,
    parts,
    recompiles,
    unexplained,
    wide_search,
)
from guardtrain.policy.observations import Diagnosed

# The probes run in this order, cheapest first. A new one goes between the first and the last.
PROBES: tuple[Callable[[DiagnosisContext], Steps | bool], ...] = (
    interval.measure_growth,
    children.blame_child_processes,
    containers.name_holders,
    containers.credit_graph,
    recompiles.blame_recompiles,
    heap.explain_unallocated,
    garbage.find_cycles,
    wide_search.name_hidden_holder,
    orphans.find_orphan_tensors,
    native.find_allocating_line,
    unexplained.call_it_unknown,
)


class DiagnosisRunner:
    """A diagnosis that is under way. Call `advance` after each step, until that returns the outcome."""

    def __init__(self, context: DiagnosisContext) -> None:
        self.context = context
        self._steps = _diagnose(context)
        next(self._steps)

    def advance(self, *, must_finish: bool = False) -> Diagnosed | None:
        """Run the probes until one waits for another step. Return the outcome if none does.

        Args:
            must_finish: Whether no step has passed and none will, so that the probes conclude from what there is.
        """
        context = self.context
        context.must_finish = must_finish
        if not must_finish:
            context.step += 1
            if context.meter is not None:
                context.meter.end_step()
        try:
            next(self._steps)
        except StopIteration:
            return Diagnosed(tuple(context.findings), context.allocated_rate)
        finally:
            context.let_go()
        return None

    def close(self) -> None:
        """Abandon the diagnosis, and take off whatever the waiting probe has installed."""
        self._steps.close()


def _diagnose(context: DiagnosisContext) -> Generator[None, None, None]:
    meter = context.meter
    if meter is None:
        yield from _run_probes(context)
        unexplained.drop_bystanders(context)
    else:
        yield from _diagnose_compiled(context, meter)
    yield from ask_worker.look_inside(context)


def _diagnose_compiled(context: DiagnosisContext, meter: CompileMeter) -> Generator[None, None, None]:
    """Run the probes with the meter on, and then find out what compiled code has to do with their findings."""
    recompiling = parts.RecompilingParts()
    with contextlib.ExitStack() as meanwhile:
        meanwhile.callback(meter.close)
        meter.start()
        meanwhile.enter_context(internals.frames_shown_to(context.wrapped_calls.note))
        if context.parts:
            meanwhile.enter_context(context.parts.observed_by(recompiling))
            meanwhile.enter_context(context.parts.observed_by(meter.enter_part))
        yield from _run_probes(context)
        recompiles.add_what_graphs_pin(context)
        metered_steps = yield from compiled_calls.place_suspects(context, meter)
    if meter.fault is not None:
        raise RuntimeError(f"measuring the compiled code failed. {meter.fault!r}")
    recompiles.drop_small_storm(context)
    unexplained.drop_bystanders(context)
    parts.name_growing_parts(context, recompiling, metered_steps)


def _run_probes(context: DiagnosisContext) -> Generator[None, None, None]:
    for probe in PROBES:
        outcome = probe(context)
        if not isinstance(outcome, bool):
            outcome = yield from outcome
        if outcome:
            return
