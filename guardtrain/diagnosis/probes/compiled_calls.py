"""Placing a growth inside compiled code or outside it, before any trial.

A trial changes rounding and dropout masks. So a finding that compilation may be to blame for is measured first, with
the `CompileMeter`. It is then one of three things:

- *Inside.* Its cause is ``compile``, at the rate that was measured. A trial may follow.
- *Outside.* Compilation is cleared, and there is no trial.
- *Not told apart.* It stays a suspect, and only a trial can say. That is so if the graphs' own outputs pile up, if only
  new shapes gain, if the growth is no larger than the meter's error, or if the graphs could not be watched.
"""

import statistics
from collections.abc import Generator
from dataclasses import replace

from guardtrain import torch_internals as internals
from guardtrain.diagnosis.compile_meter import CompileMeter, MeteredStep
from guardtrain.diagnosis.context import DiagnosisContext
from guardtrain.diagnosis.probes.recompiles import NOTABLE_SHARE, WHOLE_SHARE
from guardtrain.policy.findings import Finding

_LEAST_STEPS = 4  # after the one that gets to know the tensors; their median ignores a busy one
_MOST_STEPS = 32  # a growth with no stairs that has not shown within these is not there
_STEPS_TO_DIE = 1  # the last step's outputs may well be alive


def place_suspects(context: DiagnosisContext, meter: CompileMeter) -> Generator[None, None, list[MeteredStep]]:
    """Meter every call for a few steps, and rewrite the suspects by that. Return the steps that were metered."""
    suspects = [finding for finding in context.findings if finding.may_be_compile and finding.recompiles is None]
    if not suspects:
        return []
    rate = sum(suspect.rate for suspect in suspects)
    # Under CUDA graphs, what a new shape takes is a new graph.
    may_be_cache = any(suspect.may_be_kernel_cache for suspect in suspects) and not context.has_cuda_graphs
    steps = yield from _meter_calls(context, meter, rate, needs_known_shapes=may_be_cache)
    if len(meter.steps) <= context.interval.period or not internals.graphs_in_sight():
        return []

    inside = _gain_a_step(steps)
    if _surely_inside(steps) >= NOTABLE_SHARE * rate:
        if may_be_cache and _surely_inside(_with_known_shapes(steps)) < NOTABLE_SHARE * rate:
            return steps  # eager would fill a cache of kernels too
        placed = [part for suspect in suspects for part in _as_inside(context, suspect, inside / rate)]
    elif inside + _outputs_kept_a_step(meter) < NOTABLE_SHARE * rate and not _has_blind_spot(context):
        placed = [suspect.cleared(ruled_out="compiled_code") for suspect in suspects]
    else:
        return steps
    context.findings = [finding for finding in context.findings if finding not in suspects] + placed
    return steps


def _meter_calls(
    context: DiagnosisContext, meter: CompileMeter, rate: float, *, needs_known_shapes: bool
) -> Generator[None, None, list[MeteredStep]]:
    """Wait until the calls show the growth, or would have. Return the steps that tell of it."""
    meter.watch_every_call()
    least = context.whole_periods(_LEAST_STEPS)
    most = context.whole_periods(max(_LEAST_STEPS, min(context.request.interval, _MOST_STEPS)))
    steps: list[MeteredStep] = []
    while len(meter.steps) <= most and not meter.is_spent and (yield from context.wait(1)):
        # A storm has a finding of its own, and a late recompile is no growth.
        steps = [step for step in meter.steps[1:] if not step.has_compiled]
        telling = _with_known_shapes(steps) if needs_known_shapes else steps
        if len(telling) == least and _surely_inside(telling) >= WHOLE_SHARE * rate:
            break
    return steps


def _with_known_shapes(steps: list[MeteredStep]) -> list[MeteredStep]:
    return [step for step in steps if not step.has_new_shapes]


def _gain_a_step(steps: list[MeteredStep]) -> float:
    """Return what the calls gain. The mean sees a rare gain, and the median a steady one beside a collection."""
    gains = [step.gain for step in steps] or [0.0]  # if every step compiled, the storm's finding has all of it
    return max(statistics.mean(gains), statistics.median(gains))


def _surely_inside(steps: list[MeteredStep]) -> float:
    return _gain_a_step(steps) - max((step.error for step in steps), default=0.0)


def _outputs_kept_a_step(meter: CompileMeter) -> float:
    earlier = range(1, len(meter.steps) - _STEPS_TO_DIE)
    return meter.still_held_of(earlier) / max(1, len(earlier))


def _has_blind_spot(context: DiagnosisContext) -> bool:
    """Tell whether only the pools of CUDA graphs were read, so that other gains on the device were not seen."""
    return context.resource.on_device and context.has_cuda_graphs


def _as_inside(context: DiagnosisContext, suspect: Finding, share: float) -> list[Finding]:
    """Return the findings for a suspect of which that share is inside compiled code."""
    if suspect.path is not None:
        return [suspect]  # its holder says more
    inside = replace(
        suspect,
        cause="compile",
        may_be_kernel_cache=False,
        cause_once_cleared=suspect.cause_once_cleared or suspect.cause,
        details={**suspect.details, "has_cuda_graphs": context.has_cuda_graphs},
    )
    if share >= WHOLE_SHARE:
        return [inside]
    outside = replace(suspect.cleared(ruled_out="compiled_code"), rate=(1 - share) * suspect.rate, line=None)
    return [replace(inside, rate=share * suspect.rate), outside]
