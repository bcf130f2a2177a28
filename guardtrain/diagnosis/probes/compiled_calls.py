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
from guardtrain.common.sizes import MIB
from guardtrain.diagnosis.compile_meter import CompileMeter, MeteredStep
from guardtrain.diagnosis.context import DiagnosisContext
from guardtrain.diagnosis.probes.recompiles import NOTABLE_SHARE, WHOLE_SHARE
from guardtrain.policy.findings import Finding

_LEAST_STEPS = 4  # after the one that gets to know the tensors; their median ignores a busy one
_MOST_STEPS = 32  # a growth with no stairs that has not shown within these is not there
_STEPS_TO_DIE = 1  # the last step's outputs may well be alive
_LEAST_DRIVER_BYTES = 4 * MIB  # the driver takes pages of 2 MiB, so a smaller gain may fall between two of them


def place_suspects(context: DiagnosisContext, meter: CompileMeter) -> Generator[None, None, list[MeteredStep]]:
    """Meter every call for a few steps, and rewrite the suspects by that. Return the steps that were metered."""
    suspects = [finding for finding in context.findings if finding.may_be_compile and finding.recompiles is None]
    rate = sum(suspect.rate for suspect in suspects) or _unplaced_rate(context)
    if not rate:
        return []
    # Under CUDA graphs, what a new shape takes is a new graph.
    may_be_cache = any(finding.may_be_kernel_cache for finding in context.findings) and not context.has_cuda_graphs
    steps = yield from _meter_calls(context, meter, rate, needs_known_shapes=may_be_cache)
    has_measured = len(meter.steps) > context.interval.period and bool(internals.graphs_in_sight())

    inside = _gain_a_step(steps)
    telling = _with_known_shapes(steps) if may_be_cache else steps  # eager would fill a cache of kernels too
    is_inside = has_measured and _surely_inside(telling) >= NOTABLE_SHARE * rate
    is_outside = has_measured and inside + _outputs_kept_a_step(meter) < NOTABLE_SHARE * rate
    context.findings = [finding for finding in context.findings if finding not in suspects]
    unclaimed = inside
    for suspect in sorted(suspects, key=lambda suspect: suspect.needs_proof):  # the likelier ones are served first
        if is_inside and unclaimed >= NOTABLE_SHARE * suspect.rate > 0:
            context.findings += _as_inside(context, suspect, unclaimed / suspect.rate)
            unclaimed -= suspect.rate
        elif suspect.needs_proof or ((is_inside or is_outside) and not _has_blind_spot(context, suspect, steps)):
            context.findings.append(suspect.cleared(ruled_out="compiled_code"))
        else:
            context.findings.append(suspect)
    # If only holders are left, and all of them are cleared, then what the calls gain is a growth of its own.
    unplaced = _unplaced_rate(context)
    if unplaced and is_inside and inside >= NOTABLE_SHARE * context.interval.rate:
        _set_beside_holders(context, min(inside, unplaced))
    return steps


def _unplaced_rate(context: DiagnosisContext) -> float:
    """Return the gain beside the holders that ended the diagnosis, if a compiled call that made it would matter."""
    own = [finding for finding in context.findings if not finding.is_in_children]
    if not own or any(finding.path is None or finding.may_be_compile for finding in own):
        return 0.0
    unplaced = context.interval.rate - sum(map(_seen_in_holder, own))
    return unplaced if unplaced >= NOTABLE_SHARE * context.interval.rate else 0.0


def _seen_in_holder(finding: Finding) -> float:
    return min(finding.rate, finding.bytes_per_step or 0.0)


def _set_beside_holders(context: DiagnosisContext, inside: float) -> None:
    """Add a finding on compiled code, and take its rate from the holders that had been credited with it."""
    excess = inside - context.rest
    for index, finding in enumerate(context.findings):
        if excess > 0 and not finding.is_in_children:
            credit = min(excess, finding.rate - _seen_in_holder(finding))
            context.findings[index] = replace(finding, rate=finding.rate - credit)
            excess -= credit
    context.findings = [finding for finding in context.findings if finding.rate > 0]
    suspect = Finding("unknown", inside, may_be_compile=True)
    context.findings += _as_inside(context, suspect, share=1.0)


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


def _has_blind_spot(context: DiagnosisContext, suspect: Finding, steps: list[MeteredStep]) -> bool:
    """Tell whether the meter may have missed a gain on the device.

    Under CUDA graphs it reads only their pools, and what lies outside the allocator. That moves by whole pages.
    """
    if suspect.details.get("on_device"):
        return suspect.rate * len(steps) < _LEAST_DRIVER_BYTES
    return context.resource.on_device and context.has_cuda_graphs


def _as_inside(context: DiagnosisContext, suspect: Finding, share: float) -> list[Finding]:
    """Return the findings for a suspect of which that share is inside compiled code."""
    details = {**suspect.details, "may_record_graphs": context.has_cuda_graphs and len(context.shapes) > 1}
    inside = replace(suspect.inside_compiled_code(), details=details)
    if share >= WHOLE_SHARE:
        return [inside]
    if suspect.path is not None:  # a holder is filled in one place, and the other suspects have the rest
        return [suspect.cleared(ruled_out="compiled_code") if suspect.needs_proof else suspect]
    outside = replace(suspect.cleared(ruled_out="compiled_code"), rate=(1 - share) * suspect.rate, line=None)
    return [replace(inside, rate=share * suspect.rate), outside]
