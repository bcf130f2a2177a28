"""Growth in DataLoader workers, or in another child process."""

import contextlib

import psutil

from guardtrain import torch_internals as internals
from guardtrain.diagnosis import thresholds
from guardtrain.diagnosis.census.holders import largest
from guardtrain.diagnosis.context import DiagnosisContext
from guardtrain.policy.findings import Finding
from guardtrain.sensing.workers import child_processes


def run(context: DiagnosisContext) -> bool:
    """Ends the diagnosis if little of the growth is this process's own."""
    interval = context.interval
    least = thresholds.SIGNIFICANT_SHARE * max(context.request.rate * interval.steps, interval.whole)
    if interval.children >= least:
        _blame_children(context)
    return interval.own < thresholds.SIGNIFICANT_SHARE * (interval.whole + max(0.0, -interval.children))


def _blame_children(context: DiagnosisContext) -> None:
    interval = context.interval
    before, after, names = interval.before.children, interval.after.children, _other_children()
    others = {pid: after[pid][0] - before.get(pid, (0, 0))[0] for pid in after.keys() & names.keys()}
    in_others, least = sum(others.values()), thresholds.SIGNIFICANT_SHARE * interval.children
    if in_others >= least:
        details = {"child_process": names[max(others, key=lambda pid: others[pid])]}
        context.findings.append(Finding("unknown", in_others / interval.steps, details, is_in_children=True))
    if (in_workers := interval.children - in_others) >= least:
        resident = [sum(rss for pid, (_, rss) in each.items() if pid not in names) for each in (before, after)]
        by_copying = resident[1] - resident[0] < thresholds.MOST_SHARE * in_workers
        large = largest(interval.census, context.resource) if by_copying else []
        enough = thresholds.SIGNIFICANT_SHARE * context.request.total
        data = next((path for path, size in large if path.root_kind == "data" and size >= enough), None)
        rate, how = in_workers / interval.steps, {"by_copying": by_copying}
        context.findings.append(Finding("dataloader_workers", rate, how, data, is_in_children=True))


def _other_children() -> dict[int, str]:
    """The names of the children that are no DataLoader workers, by process id."""
    others = {child.pid: child.name for child in list(child_processes())}
    # The name is there on Linux only, and the search misses what `gc.freeze` has hidden, so either will do.
    for pid in list(others):
        with contextlib.suppress(psutil.Error):
            if psutil.Process(pid).name() == internals.DATALOADER_WORKER_NAME:
                del others[pid]
    workers = internals.dataloader_workers() if others else {}
    return {pid: name for pid, name in others.items() if pid not in workers}
