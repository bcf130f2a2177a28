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
from guardtrain.policy.actions import ExplainOutOfMemory
from guardtrain.policy.settings import HOST
from guardtrain.sensing.resources import BY_NAME

_HOST_SIGNS = ("DefaultCPUAllocator", "Cannot allocate memory", "bad_alloc")
_DEVICE_SIGNS = ("out of memory", "_ALLOC_FAILED")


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
    sizes["the rest"] = max(0.0, reading.resident - sum(sizes.values()))
    history = (f"{format_size(level)} ({format_count(ago, 'step')} ago)" for ago, level in action.history)
    blame, rows = _culprit(action)
    rows += [
        ("History", ", ".join(history)),
        ("In use", ", ".join(f"{name} {format_size(size)}" for name, size in sizes.items())),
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
    if action.culprit == "fragmentation":
        blame = f"fragmentation. {format_size(action.stranded)} is free, but in pieces that are too small"
        return blame, [*(row for row in rows if row[0] != "Fix"), ("Fix", SEGMENTS_ADVICE)]
    advice = "lower the batch size or the longest input, or use activation checkpointing"
    return "one oversized batch or allocation asked for more than there was", [("Fix", advice)]


def _save_snapshot(loop: TrainingLoop, step: int) -> str | None:
    if not torch.cuda.is_initialized() or torch.cuda.get_allocator_backend() != "native":
        return None
    return loop.write_for_step(step, "oom.pickle", pickle.dumps(internals.allocator_snapshot()))
