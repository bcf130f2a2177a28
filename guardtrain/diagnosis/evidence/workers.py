"""The holder and the line inside a DataLoader worker, from a diagnosis that the worker runs on itself."""

import contextlib
import math
from collections.abc import Generator
from dataclasses import replace

from guardtrain import torch_internals as internals
from guardtrain.diagnosis import thresholds
from guardtrain.diagnosis.context import DiagnosisContext
from guardtrain.diagnosis.worker_request import WorkerRequest
from guardtrain.policy.findings import Finding
from guardtrain.sensing.workers import child_processes

LOOK_STEPS = 3  # and the least in steps, since one step's gain is uneven
WORKER_ATTEMPTS = 3  # a worker ends with its epoch
WORKER_INTERVALS = 12  # what a worker's whole diagnosis can take
WORKER_RATE_RATIO = 2  # a worker is asked for less than a step's gain, since a step may be several batches


def look_inside(context: DiagnosisContext) -> Generator[None, None, None]:
    """Complete the finding on workers, if they hold more and do not just copy pages."""
    for at, finding in enumerate(context.findings):
        if finding.cause == "dataloader_workers" and not finding.details["by_copying"]:
            for _ in range(WORKER_ATTEMPTS):
                if not context.must_finish and (complete := (yield from _ask_a_worker(context, finding))):
                    context.findings[at] = complete
                    break


def _ask_a_worker(context: DiagnosisContext, finding: Finding) -> Generator[None, None, Finding | None]:
    """None if the worker ended first."""
    queues, before, after = internals.dataloader_workers(), context.interval.before, context.interval.after
    gains = {pid: after.children.get(pid, (0, 0))[1] - before.children.get(pid, (0, 0))[1] for pid in queues}
    growing = [
        pid for pid in gains if _is_alive(pid) and gains[pid] >= thresholds.SIGNIFICANT_SHARE * max(gains.values())
    ]
    if not growing:
        yield from context.wait(1)
        return None
    # The workers take turns, so each gains as much with a batch of its own as all do with a step.
    pid, interval = max(growing, key=lambda each: gains[each]), context.request.interval
    batches = max(LOOK_STEPS, math.ceil(interval / len(growing)))
    asked = replace(
        context.request,
        rate=finding.rate / WORKER_RATE_RATIO,
        total=context.request.total / len(growing),
        interval=batches,
        is_compiled=False,
        has_whole_cycles=False,
    )
    with contextlib.closing(WorkerRequest(queues[pid], asked)) as request:
        del queues
        for _ in range(WORKER_INTERVALS * max(interval, len(growing) * thresholds.MEMRAY_STEPS)):
            if (answer := request.answer()) is not None:
                return _completed(finding, answer, len(growing))
            if not _is_alive(pid):
                return None
            if not (yield from context.wait(1)):
                break
    return finding


def _is_alive(pid: int) -> bool:
    return any(child.pid == pid for child in list(child_processes()))


def _completed(finding: Finding, inside: tuple[Finding, ...], workers: int) -> Finding:
    whole = sum(each.rate for each in inside)
    named = [each for each in inside if each.path and each.rate >= thresholds.SIGNIFICANT_SHARE * whole]
    main = max(named or inside, key=lambda each: each.rate, default=None)
    if main is None or main.cause == "unknown":
        return finding
    return replace(
        finding,
        details={**main.details, "inside": main.cause},
        path=main.path,
        kind=main.kind,
        line=main.line,
        remaining_bound=sum(each.remaining_bound for each in inside) * workers,
        is_sample_cache=main.is_sample_cache,
    )
