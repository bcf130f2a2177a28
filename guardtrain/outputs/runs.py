"""Finding a run among event files, and reading its summary back."""

import math
import posixpath
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from guardtrain.outputs import event_files, records
from guardtrain.outputs.summary import RunSummary, StageLog


class NoRun(Exception):
    """There is no run to tell of. The message says why."""


@dataclass
class _Stretch:
    """The bytes of one file that belong to one part, and the records in them, with their step and time."""

    path: str
    start: int
    stop: int
    records: list[tuple[dict[str, Any], int, float]] = field(default_factory=list)


@dataclass
class _Found:
    part: StageLog
    stretches: list[_Stretch]


def read_summary(path: str) -> RunSummary:
    """The newest run at `path`: a run's folder, a folder of runs, or an event file.

    Raises:
        NoRun: If the path is missing, has no guard data, or has data of a later format.
    """
    try:
        system, root = event_files.locate(path)
    except (ValueError, ImportError) as error:
        raise NoRun(f"{path} cannot be opened: {error}") from None
    if not system.exists(root):
        raise NoRun(f"{path} does not exist. Give the folder of a run, or a folder of runs such as lightning_logs.")
    is_file, index = system.isfile(root), _Index(system)
    files = index.add(posixpath.dirname(root), depth=1) if is_file else index.add(root, depth=None)
    candidates = [each for each in index.found if not is_file or each.stretches[0].path == root]
    newest = max(candidates, key=lambda each: each.part.first_time, default=None)
    if index.too_new is not None and (newest is None or index.too_new[0] > newest.part.first_time):
        raise NoRun(f"{index.too_new[1]}. Upgrade guardtrain.")
    if newest is None:
        what = f"its {files} event file(s) have none" if files and not is_file else "it has no event file"
        raise NoRun(
            f"no guard data in {path}{'' if is_file else f': {what}'}. Train with MemoryGuard() or GUARDTRAIN=1, "
            "and give the logger's folder or the guard's dirpath." + "".join(f" {note}" for _, note in index.notes[:1])
        )
    chosen = index.job_of(newest)
    notes = [note for folder, note in index.notes if any(each.part.folder == folder for each in chosen)]
    if others := {each.part.job for each in candidates if each.part.stage == "fit"} - {e.part.job for e in chosen}:
        notes.insert(0, f"This is the newest of {len(others) + 1} runs in {path}.")
    if chosen[0].part.resumed and chosen[0].part.stage == "fit":
        notes.append("The run was resumed, and its beginning was not found. Give a folder that holds both.")
    for each in chosen:
        _read_curves(system, each)
        each.part.folder = system.unstrip_protocol(each.part.folder) if "://" in path else each.part.folder
    return RunSummary([each.part for each in chosen], notes)


class _Index:
    """The records of many files, sorted into parts. Curves are read later, for the chosen run alone."""

    def __init__(self, system: Any) -> None:
        self.found: list[_Found] = []
        self.notes: list[tuple[str, str]] = []  # with the folder that each is about
        self.too_new: tuple[float, str] | None = None
        self._system = system
        self._seen: set[str] = set()

    def add(self, folder: str, depth: int | None) -> int:
        """Returns the number of event files."""
        files = event_files.list_event_files(self._system, folder, depth)
        stretches = [each for path in files if path not in self._seen for each in self._split(path)]
        self._seen.update(files)
        # Starts first: the clock of another rank's machine may be behind.
        for stretch in sorted(
            stretches, key=lambda each: (each.records[0][0]["record"] != "start", each.records[0][2])
        ):
            self._assign(stretch)
        return len(files)

    def job_of(self, newest: _Found) -> list[_Found]:
        """The last fit in the folder or process of `newest`, the fits that it resumes, and the evaluations after it."""
        folder, process = newest.part.folder, newest.part.process or None
        beside = _up_to(newest, (e for e in self.found if e.part.folder == folder or e.part.process == process))
        last_fit = max((at for at, each in enumerate(beside) if each.part.stage == "fit"), default=None)
        if last_fit is None:
            return [newest]
        fit = beside[last_fit]
        if self._restarts(fit)[0].part.resumed:
            self.add(posixpath.dirname(fit.part.folder), depth=2)  # a logger gives each restart a new version
        return [*self._restarts(fit), *beside[last_fit + 1 :]]

    def _restarts(self, fit: _Found) -> list[_Found]:
        return _up_to(fit, (each for each in self.found if (each.part.job, each.part.stage) == (fit.part.job, "fit")))

    def _split(self, path: str) -> list[_Stretch]:
        stretches: list[_Stretch] = []
        try:
            size = self._system.size(path)
            with self._system.open(path, "rb") as file:
                tagged = list(event_files.find_tagged(file, records.RECORD_TAG, size))
        except OSError as error:
            self.notes.append((posixpath.dirname(path), f"{path} could not be read: {error.strerror or error}."))
            return []
        for offset, event in tagged:
            try:
                record = records.decode(b"".join(event.summary.value[0].tensor.string_val))
            except records.LaterFormat as error:
                self.too_new = max(self.too_new or (0.0, ""), (event.wall_time, f"{path} has {error}"))
                continue
            except ValueError as error:
                self.notes.append((posixpath.dirname(path), f"A record in {path} was passed over: {error}."))
                continue
            if not stretches or record["record"] == "start":
                if stretches:
                    stretches[-1].stop = offset
                stretches.append(_Stretch(path, offset, size))
            stretches[-1].records.append((record, event.step, event.wall_time))
        return stretches

    def _assign(self, stretch: _Stretch) -> None:
        """A stretch with no start is another rank's last words, or a file that the logger opened in mid-run."""
        (first, _, time), folder = stretch.records[0], posixpath.dirname(stretch.path)
        known = [] if first["record"] == "start" else self.found
        beside = [e for e in known if e.part.folder == folder and first.get("job", e.part.job) == e.part.job]
        if not beside:
            owner = _Found(StageLog(folder, first_time=time), [])
            self.found.append(owner)
        else:
            owner = next((each for each in reversed(beside) if each.part.first_time <= time), beside[0])
        owner.stretches.append(stretch)
        for record in stretch.records:
            try:
                records.apply(owner.part, *record)
            except ValueError as error:
                self.notes.append((folder, f"A record in {stretch.path} was passed over: {error}."))
        owner.part.events.sort(key=lambda event: event.step)


def _up_to(last: _Found, among: Iterable[_Found]) -> list[_Found]:
    earlier = [each for each in among if each is not last and each.part.first_time <= last.part.first_time]
    return [*sorted(earlier, key=lambda each: each.part.first_time), last]


def _read_curves(system: Any, found: _Found) -> None:
    part, parse, isfinite = found.part, event_files.parse, math.isfinite
    curves, prefix, last = part.curves, f"{part.stage}/", None
    for stretch in found.stretches:
        with system.open(stretch.path, "rb") as file:
            for data in event_files.read_records(file, stretch.start, stretch.stop):
                if (b"memory/" in data or b"compile/" in data) and (event := parse(data)) is not None:
                    step = event.step
                    for value in event.summary.value:
                        tag, number = value.tag.removeprefix(prefix), value.simple_value
                        if (tag in curves or _is_ours(tag)) and isfinite(number):
                            curves[tag].add(step, number)
                            last = event
    if last is not None:
        part.last_time = max(part.last_time, last.wall_time)
        part.last_step = max(part.last_step, *(curve.last[0] for curve in curves.values()))


def _is_ours(tag: str) -> bool:
    is_size = tag.startswith("memory/") and tag.endswith("_mib") and tag.count("/") == 2
    return is_size or tag in ("memory/steps_left", "compile/rung", "compile/graphs")
