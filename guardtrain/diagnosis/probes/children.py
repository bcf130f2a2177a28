"""The probe for growth in DataLoader workers, or in another child process."""

import contextlib

import psutil

from guardtrain import torch_internals as internals
from guardtrain.diagnosis.census.holders import largest
from guardtrain.diagnosis.context import DiagnosisContext
from guardtrain.policy.findings import Finding, HolderPath
from guardtrain.sensing.resources.spec import Level
from guardtrain.sensing.workers import child_processes

_PARTY_SHARE = 1 / 4  # of a growth, for a process or a group of processes to be a party to it
_RESIDENT_SHARE = 1 / 2  # of the workers' gain; if their RSS shows less, they only copy pages that they shared
_COPIED_DATA_SHARE = 1 / 4  # of all that has grown; smaller data cannot be what the workers have copied


def blame_child_processes(context: DiagnosisContext) -> bool:
    """Add findings for the child processes that grow. End the diagnosis if little of the growth is this process's."""
    interval = context.interval
    expected = context.request.rate * interval.steps
    if interval.children >= _PARTY_SHARE * max(expected, interval.whole):
        _add_findings(context)
    freed_by_children = max(0.0, -interval.children)
    return interval.own < _PARTY_SHARE * (interval.whole + freed_by_children)


def _add_findings(context: DiagnosisContext) -> None:
    interval = context.interval
    names = _other_children()
    others = interval.after.children.keys() & names.keys()
    gains = {pid: _used(interval.after, pid) - _used(interval.before, pid) for pid in others}
    in_others = sum(gains.values())
    in_workers = interval.children - in_others
    least = _PARTY_SHARE * interval.children
    if in_others >= least:
        details = {"child_process": names[max(gains, key=lambda pid: gains[pid])]}
        context.findings.append(Finding("unknown", in_others / interval.steps, details, is_in_children=True))
    if in_workers >= least:
        resident_gain = _workers_rss(interval.after, names) - _workers_rss(interval.before, names)
        by_copying = resident_gain < _RESIDENT_SHARE * in_workers
        finding = Finding(
            "dataloader_workers",
            in_workers / interval.steps,
            {"by_copying": by_copying},
            path=_copied_data(context) if by_copying else None,
            is_in_children=True,
        )
        context.findings.append(finding)


def _used(level: Level, pid: int) -> float:
    used, _ = level.children.get(pid, (0, 0))
    return used


def _workers_rss(level: Level, others: dict[int, str]) -> float:
    return sum(rss for pid, (_, rss) in level.children.items() if pid not in others)


def _copied_data(context: DiagnosisContext) -> HolderPath | None:
    """Return the path of the largest holder in the data, if it is large enough to be what the workers copy."""
    for path, size in largest(context.interval.census, context.resource):
        if path.root_kind == "data" and size >= _COPIED_DATA_SHARE * context.request.total:
            return path
    return None


def _other_children() -> dict[int, str]:
    """Return the names of the children that are no DataLoader workers, by process id."""
    others = {child.pid: child.name for child in list(child_processes())}
    # The name is there on Linux only, and the search misses what `gc.freeze` has hidden, so either will do.
    for pid in list(others):
        with contextlib.suppress(psutil.Error):
            if psutil.Process(pid).name() == internals.DATALOADER_WORKER_NAME:
                del others[pid]
    workers = internals.dataloader_workers() if others else {}
    return {pid: name for pid, name in others.items() if pid not in workers}
