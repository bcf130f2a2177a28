"""Accounts of a failed allocation, and of a device whose cache is in pieces."""

import pickle
import posixpath

import fsspec
import torch

from guardtrain import torch_internals as internals
from guardtrain.diagnosis.holders import largest
from guardtrain.events import Diagnosis
from guardtrain.outputs.cards import card
from guardtrain.sensors.device import DeviceSensor
from guardtrain.sizes import format_size
from guardtrain.watching.case import Case, finding_rows
from guardtrain.watching.gauge import Gauge
from guardtrain.watching.gauges import Gauges
from guardtrain.watching.journal import Journal
from guardtrain.watching.run import Run

_SEGMENTS_ADVICE = "set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or pad batches to a few fixed shapes"
_HOST_SIGNS = ("DefaultCPUAllocator", "Cannot allocate memory", "bad_alloc")
_DEVICE_SIGNS = ("out of memory", "_ALLOC_FAILED")
_RETRIES_TO_TELL = 5


def exhausted_gauge(error: BaseException, gauges: Gauges) -> Gauge | None:
    """The gauge that ran out, if `error` is a failed allocation."""
    text = str(error) if isinstance(error, (RuntimeError, OSError)) else ""
    if isinstance(error, MemoryError) or any(sign in text for sign in _HOST_SIGNS):
        return gauges.host
    if isinstance(error, torch.OutOfMemoryError) or any(sign in text for sign in _DEVICE_SIGNS):
        return gauges.device or gauges.host
    return None


def is_fragmented(sensor: DeviceSensor) -> bool:
    return sensor.stranded > 0.15 * sensor.reserved


def fragmentation(sensor: DeviceSensor, retries: int) -> tuple[str, Diagnosis] | None:
    """An account of a device on which allocations keep failing at first, though much of its cache is free."""
    if retries < _RETRIES_TO_TELL or not is_fragmented(sensor):
        return None
    message = card(
        f"{sensor.device} memory is fragmented, not leaking: {retries} allocations had to free the cache and retry.",
        [
            ("Cause", f"{format_size(sensor.stranded)} is free inside blocks that are partly in use"),
            ("Fix", _SEGMENTS_ADVICE),
        ],
    )
    return message, Diagnosis("allocator", str(sensor.device), None, None, 0.0, None, _SEGMENTS_ADVICE)


def record_oom(run: Run, gauges: Gauges, gauge: Gauge, case: Case | None, journal: Journal) -> None:
    sensor = gauges.device_sensor if gauge.resource == "device" else None
    # The snapshot comes first, while the allocator is as it was.
    snapshot = journal.attempt("the allocator snapshot", _save_snapshot, run, journal.step) if sensor else None
    gauges.read()
    state = run.subject.training_state()
    parts = {"parameters": state.parameters, "gradients": state.gradients, "optimizer state": state.optimizer}
    sizes = {name: amounts.of(gauge.resource) for name, amounts in parts.items()}
    sizes["the rest"] = max(0.0, gauge.level - sum(sizes.values()))
    holders = largest(run.subject.census(), gauge.resource)
    rise = case.rise if case else gauge.detector.trend(gauge.threshold)
    diagnosis = None
    rows: list[tuple[str, str | None]]
    # Growth that is small beside the room that was left did not use it up.
    if rise is not None and gauge.resting - rise.base >= (gauge.limit - gauge.resting - gauge.swing.size) / 4:
        verdict = f"a leak of {format_size(rise.rate)} a step filled it"
        rows = finding_rows(case.findings[0]) if case and case.findings else []
        diagnosis = case.diagnosis(case.findings[0]) if case and case.findings else None
    elif sensor is not None and is_fragmented(sensor):
        verdict = f"fragmentation: {format_size(sensor.stranded)} is free, but in pieces too small"
        rows = [("Fix", _SEGMENTS_ADVICE)]
    else:
        verdict = "one oversized batch or allocation asked for more than there was"
        rows = [("Fix", "lower the batch size or the longest input, or use activation checkpointing")]
    rows += [
        (
            "History",
            ", ".join(
                f"{format_size(level)} ({ago:,} step{'s' * (ago > 1)} ago)" for ago, level in gauge.detector.history()
            ),
        ),
        ("In use", ", ".join(f"{name} {format_size(size)}" for name, size in sizes.items())),
        ("Largest", ", ".join(f"{path} {format_size(size)}" for path, size in holders)),
        ("Snapshot", snapshot),
    ]
    journal.emit("oom", card(f"{gauge.name} ran out: {verdict}.", rows), diagnosis)


def _save_snapshot(run: Run, step: int) -> str | None:
    if not torch.cuda.is_initialized() or torch.cuda.get_allocator_backend() != "native":
        return None
    path = posixpath.join(run.folder, f"oom-step={step:08d}-rank={run.rank}.pickle")
    system, inner = fsspec.core.url_to_fs(path)
    system.makedirs(posixpath.dirname(inner), exist_ok=True)
    system.pipe_file(inner, pickle.dumps(internals.allocator_snapshot()))
    return path
