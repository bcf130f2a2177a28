"""Recognising a failed allocation, and explaining it."""

import pickle

import torch

from guardtrain import torch_internals as internals
from guardtrain.checkpoint.coordinator import ResumePoint
from guardtrain.common.cards import Card, Rows, format_count
from guardtrain.common.faults import Feature
from guardtrain.common.message import Message
from guardtrain.common.sizes import format_size
from guardtrain.diagnosis.advice.cards import diagnosis_of, finding_rows
from guardtrain.diagnosis.advice.causes import SEGMENTS_ADVICE
from guardtrain.diagnosis.census.holders import largest
from guardtrain.engine.event_log import EventLog
from guardtrain.engine.observe.observer import Observer
from guardtrain.engine.training_loop import TrainingLoop
from guardtrain.events import MemoryLimitReached
from guardtrain.policy.actions import ExplainOutOfMemory, StepNeed
from guardtrain.policy.settings import HOST
from guardtrain.sensing.resources import BY_NAME

_HOST_SIGNS = ("DefaultCPUAllocator", "Cannot allocate memory", "bad_alloc", "_HOST_ALLOCATION_FAILED")
# Torch, the driver, NCCL and Triton use the first; cuBLAS and cuDNN 8 the second; cuDNN 9 the third.
_DEVICE_SIGNS = ("out of memory", "_ALLOC_FAILED", "_DEVICE_ALLOCATION_FAILED")
_LESS_A_STEP = "lower the batch size or the longest input, or use activation checkpointing"


def exhausted(error: BaseException, observer: Observer) -> str | None:
    """Return the resource that ran out, or None if the error is no failed allocation."""
    is_foreign = isinstance(error, (RuntimeError, OSError)) and not isinstance(error, MemoryLimitReached)
    text = str(error) if is_foreign else ""
    if isinstance(error, MemoryError) or any(sign in text for sign in _HOST_SIGNS):
        return HOST
    if isinstance(error, torch.OutOfMemoryError) or any(sign in text for sign in _DEVICE_SIGNS):
        return observer.device_memory.name if observer.device_memory else HOST
    return None


def record(action: ExplainOutOfMemory, loop: TrainingLoop, events: EventLog, saved: ResumePoint) -> None:
    """Record the `oom` event, whose card says what filled the memory and what has been saved."""
    spec = BY_NAME[action.resource]
    reading = action.reading
    snapshot = events.faults.isolate(Feature.SNAPSHOT, _save_snapshot, loop, events.step) if spec.on_device else None
    state = loop.program.training_state()
    kept = {"parameters": state.parameters, "gradients": state.gradients, "optimizer state": state.optimizer}
    sizes = {name: amounts.of(spec) for name, amounts in kept.items()}
    if action.need is None:
        sizes["the rest"] = max(0.0, reading.resident - sum(sizes.values()))
    else:
        sizes |= _rest_of_peak(action.need, named=sum(sizes.values()))
    history = (f"{format_size(level)} ({format_count(ago, 'step')} ago)" for ago, level in action.history)
    blame, rows = _culprit(action)
    rows += [
        ("History", ", ".join(history)),
        ("In use", ", ".join(f"{name} {format_size(size)}" for name, size in sizes.items())),
        ("Request", _describe_request(action.need) if action.need else None),
        ("Largest", ", ".join(f"{path} {format_size(size)}" for path, size in largest(loop.program.census(), spec))),
        ("Snapshot", snapshot),
        *saved.rows,
    ]
    card = Card.of(f"{spec.describe(reading)} ran out: {blame}.", rows)
    diagnosis = diagnosis_of(action.account) if action.account else None
    events.emit(Message("oom", card, diagnosis, device=reading.device, checkpoint=saved.path))


def _culprit(action: ExplainOutOfMemory) -> tuple[str, Rows]:
    """Return the words for what is to blame, and the card's rows on it."""
    rows = finding_rows(action.account.finding) if action.account else []
    if action.culprit == "leak":
        effect = "filled it" if action.has_filled_it else f"had taken {format_size(action.grown)} of it"
        what = "outputs" if action.account and action.account.finding.is_gathered else "a leak"
        return f"{what} of {format_size(action.rate)} a step {effect}", rows
    if action.culprit == "validation":
        advice = "keep less from each validation batch, or update a metric instead"
        return f"the validation run had kept {format_size(action.grown)}", rows or [("Fix", advice)]
    need = action.need
    if action.culprit == "fragmentation" and need is not None:
        blame = f"fragmentation. {format_size(need.failure.unallocated)} is free, but in pieces that are too small"
        return blame, [*(row for row in rows if row[0] != "Fix"), ("Fix", SEGMENTS_ADVICE)]
    if need is not None and (need.fixed >= need.limit or need.failure.is_in_update):
        blame = f"the model is too large for this memory. With its optimizer, it needs {format_size(need.fixed)}"
        return blame, [("Fix", "shard the model, or use lower precision or an optimizer with less state")]
    return "one oversized batch or allocation asked for more than was free", [("Fix", _advise_batch_size(need))]


def _advise_batch_size(need: StepNeed | None) -> str:
    if need is None or need.batch_size is None:
        return _LESS_A_STEP
    if not need.batch_size:
        return "even one sample may not fit. Shorten the longest input, or use activation checkpointing"
    return (
        f"lower this loader's batch size from {need.failure.batch_size:,} to about {need.batch_size:,}. "
        "Or shorten the longest input, or use activation checkpointing"
    )


def _rest_of_peak(need: StepNeed, *, named: float) -> dict[str, float]:
    """Return what the device held as the allocation failed, beside the `named` bytes of the training state."""
    allocated = need.failure.allocated
    made_in_step = max(0.0, min(allocated - named, allocated + need.outside - need.resting))
    return {
        "activations": made_in_step,
        "other tensors": max(0.0, allocated - named - made_in_step),
        "the CUDA context, libraries and CUDA graphs": need.outside,
    }


def _describe_request(need: StepNeed) -> str:
    request = format_size(need.failure.request)
    return f"{request} more. The whole step needs about {format_size(need.total)}, of {format_size(need.limit)}"


def _save_snapshot(loop: TrainingLoop, step: int) -> str | None:
    if not torch.cuda.is_initialized() or torch.cuda.get_allocator_backend() != "native":
        return None
    return loop.write_for_step(step, "oom.pickle", pickle.dumps(internals.allocator_snapshot()))
