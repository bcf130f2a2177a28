"""Sorting the records of many event files into stages. Each refresh reads only what is new.

A file may hold several stages, a stage may span several files, and a file may have copies. So each file is cut into
*stretches*, one at each start record. A stretch is known by its first record, which makes its copies count once. A
stretch that begins with a start record is a new stage, and any other joins a stage in its folder.

The few records under `RECORD_TAG` are read for every stage. The curves, and the many records under `SERIES_TAG`, are
read only for a stage that is asked for.
"""

import bisect
import contextlib
import posixpath
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from guardtrain.log.format import event_files, records
from guardtrain.log.format.curves import VALIDATION, is_our_tag, main_tag
from guardtrain.log.format.series import Series
from guardtrain.log.format.stage_log import StageLog
from guardtrain.log.read import old_logs
from guardtrain.log.read.points import Points, read_points


class _FoundRecord(NamedTuple):
    """A record, with the step and the time of its TensorBoard event."""

    fields: dict[str, Any]
    step: int
    time: float

    @property
    def is_start(self) -> bool:
        return bool(self.fields["record"] == "start")


@dataclass(eq=False)
class _Stretch:
    """The bytes of one file that belong to one stage. Its copies in other files begin with the same bytes.

    Attributes:
        path: The one of its `copies` that has most of it, up to `stop`.
        last_record: The offset of the last record that was found in any copy.
        pending: The records that its owner has not been given yet.
    """

    path: str
    start: int
    stop: int = 0
    last_record: int = -1
    series_read_to: int = 0
    pending: list[_FoundRecord] = field(default_factory=list)
    copies: set[str] = field(default_factory=set)
    owner: StageLog | None = None


@dataclass
class _File:
    """How far an event file has been searched for records, and the stretch that it ends in."""

    size: int = 0
    searched_to: int = 0
    is_too_new: bool = False
    stretch: _Stretch | None = None


class Unreadable(NamedTuple):
    """An event file that cannot be read, or that has a run which cannot."""

    path: str
    folder: str
    why: str


class TooNew(NamedTuple):
    """The time of a record of a later format, and what to tell the user of it."""

    time: float
    message: str


class Index:
    """The stages in a set of event files that may still grow.

    Attributes:
        stages: Every stage that was found, with its stretches.
        notes: Remarks on the reading, by folder. Each is a key, so that it is kept once and in order.
        unread: The files that could not be read, by path.
        too_new: The last record of a later format, if there is one.
    """

    def __init__(self, system: Any, *, as_urls: bool) -> None:
        self.stages: dict[StageLog, list[_Stretch]] = {}
        self.notes: dict[str, dict[str, None]] = defaultdict(dict)
        self.unread: dict[str, Unreadable] = {}
        self.too_new: TooNew | None = None
        self._system = system
        self._as_urls = as_urls
        self._files: dict[str, _File] = {}
        self._stretches: dict[tuple[int, float, bytes], _Stretch] = {}
        self._in_folder: dict[str, list[StageLog]] = defaultdict(list)

    def is_outdated_by(self, sizes: dict[str, int]) -> bool:
        """Tell whether a file that records were taken from has been deleted or cut."""
        used = ((path, file) for path, file in self._files.items() if file.stretch or path in self.unread)
        return any(sizes.get(path, -1) < file.size for path, file in used)

    def add(self, sizes: dict[str, int]) -> None:
        """Read the records that these files have gained."""
        # Of equal copies, the one with the shortest path is named.
        for path in sorted(sizes, key=lambda path: (path.count("/"), len(path), path)):
            file = self._files.setdefault(path, _File())
            if sizes[path] > file.size or not sizes[path]:
                self._search(path, file, sizes[path])
        waiting = [stretch for stretch in self._stretches.values() if stretch.pending]
        # Starts come first, since the clock of another rank's machine may be behind.
        waiting.sort(key=lambda stretch: (not stretch.pending[0].is_start, stretch.pending[0].time))
        for stretch in waiting:
            self._apply(stretch)

    def files_of(self, stage: StageLog) -> set[str]:
        """Return the paths of the files that have some of a stage, with their copies."""
        return {path for stretch in self.stages[stage] for path in stretch.copies}

    def size_of(self, stage: StageLog) -> int:
        """Return the bytes that a stage takes in its files."""
        return sum(stretch.stop - stretch.start for stretch in self.stages[stage])

    def read_series(self, stage: StageLog) -> None:
        """Bring a stage's `series` up to date."""
        for stretch in self.stages[stage]:
            if stretch.series_read_to >= stretch.stop:
                continue
            with contextlib.suppress(FileNotFoundError), self._system.open(stretch.path, "rb") as file:
                for chunk in event_files.read_chunks(file, stretch.series_read_to, stretch.stop):
                    _add_chunk(stage, chunk)
                    stretch.series_read_to = chunk.next_offset

    def forget_series(self, stage: StageLog) -> None:
        """Drop a stage's `series`, to give back its memory."""
        stage.series = Series()
        for stretch in self.stages[stage]:
            stretch.series_read_to = stretch.start

    def address_of(self, folder: str) -> str:
        """Return a folder of the file system as `StageLog.folder` has it: as a URL, if the user gave one."""
        return str(self._system.unstrip_protocol(folder)) if self._as_urls else folder

    def _folder_of(self, path: str) -> str:
        return self.address_of(posixpath.dirname(path))

    def _note(self, path: str, text: str) -> None:
        self.notes[self._folder_of(path)][text] = None

    def _search(self, path: str, file: _File, size: int) -> None:
        """Find the new records of a file, and leave each with its stretch."""
        try:
            with self._system.open(path, "rb") as opened:
                tagged = list(event_files.find_tagged(opened, records.RECORD_TAG, file.searched_to, size))
        except OSError as error:
            self._note(path, self._fail(path, f"could not be read: {error.strerror or error}."))
            return
        if not file.is_too_new:
            self.unread.pop(path, None)
        file.size = size
        # A record that is cut is searched for again once the file has grown.
        file.searched_to = min((offset for offset, event in tagged if event is None), default=size)
        for offset, event in tagged:
            if event is not None:
                self._add_record(path, file, offset, event)
        if file.stretch is not None:
            self._extend(file.stretch, path, size)
        elif not file.is_too_new and self._is_damaged_log(path, size):
            self._fail(path, "has no record that can be read. It is damaged, or the job was killed as it began.")

    def _is_damaged_log(self, path: str, size: int) -> bool:
        """Tell whether a file with no record is a log of the guard's, and not one of its files with curves alone."""
        if not event_files.is_named_as_ours(path):
            return False
        with contextlib.suppress(OSError), self._system.open(path, "rb") as file:
            for chunk in event_files.read_chunks(file, 0, size):
                # Such a file is sound from its start, and has something after its version.
                return len(chunk.bounds) <= 2 or records.RECORD_TAG.encode() in chunk.data
        return True

    def _fail(self, path: str, predicate: str) -> str:
        """Note why a file cannot be read, and return that sentence."""
        self.unread[path] = Unreadable(path, self._folder_of(path), f"{path} {predicate}")
        return self.unread[path].why

    def _add_record(self, path: str, file: _File, offset: int, event: Any) -> None:
        record = self._decode(path, event)
        if record is None:
            return
        if file.stretch is not None and record.is_start and offset > file.stretch.start:
            self._extend(file.stretch, path, offset)
            file.stretch.stop = offset  # a cut start record may have been taken for the end of this stretch
            file.stretch = None
        if file.stretch is None:
            key = (offset, event.wall_time, event_files.text_of(event))
            file.stretch = self._stretches.setdefault(key, _Stretch(path, offset, series_read_to=offset))
            file.stretch.copies.add(path)
        if offset > file.stretch.last_record:
            file.stretch.last_record = offset
            file.stretch.pending.append(record)

    def _extend(self, stretch: _Stretch, path: str, stop: int) -> None:
        """Read a stretch from the copy at `path` from now on, if that copy has more of it than any other."""
        if stop <= stretch.stop:
            return
        stretch.path = path
        stretch.stop = stop
        if stretch.owner is not None and self.stages[stretch.owner][0] is stretch:
            stretch.owner.folder = self._folder_of(path)

    def _decode(self, path: str, event: Any) -> _FoundRecord | None:
        try:
            fields = records.decode(event_files.text_of(event))
        except records.LaterFormat as error:
            self._files[path].is_too_new = True
            too_new = TooNew(event.wall_time, self._fail(path, f"has {error}. Upgrade guardtrain."))
            self.too_new = max(self.too_new or too_new, too_new)
            return None
        except ValueError as error:
            self._note(path, f"A record in {path} was skipped: {error}.")
            return None
        return _FoundRecord(old_logs.upgrade(fields), event.step, event.wall_time)

    def _apply(self, stretch: _Stretch) -> None:
        """Give a stretch's pending records to its stage."""
        pending = stretch.pending
        stretch.pending = []
        if stretch.owner is None:
            stretch.owner = self._owner_of(stretch, pending[0])
            self.stages.setdefault(stretch.owner, []).append(stretch)
        for record in pending:
            try:
                records.apply(stretch.owner, record.fields, record.step, record.time)
            except ValueError as error:
                self._note(stretch.path, f"A record in {stretch.path} was skipped: {error}.")
        stretch.owner.events.sort(key=lambda event: event.step)

    def _owner_of(self, stretch: _Stretch, first: _FoundRecord) -> StageLog:
        """Return the stage that a stretch belongs to, which is a new one unless the stretch can join another."""
        folders = sorted({self._folder_of(path) for path in stretch.copies})
        # A stretch with no start has another rank's last events, or is a file that was opened in mid-run.
        owner = None if first.is_start else self._stage_under_way(folders, first)
        if owner is None:
            owner = StageLog(self._folder_of(stretch.path), first_time=first.time)
            for folder in folders:
                bisect.insort(self._in_folder[folder], owner, key=lambda stage: stage.first_time)
        return owner

    def _stage_under_way(self, folders: list[str], record: _FoundRecord) -> StageLog | None:
        """Return the stage of the record's job that had last started in those folders, or else the job's first."""
        stages = [stage for folder in folders for stage in self._in_folder[folder]]
        of_job = [stage for stage in stages if record.fields.get("job", stage.job) == stage.job]
        for stage in reversed(of_job):
            if stage.first_time <= record.time:
                return stage
        return of_job[0] if of_job else None


def _add_chunk(stage: StageLog, chunk: event_files.Chunk) -> None:
    own_prefix = f"{stage.kind}/"
    prefixes = ("memory/", "compile/", f"{own_prefix}memory/", f"{own_prefix}compile/", VALIDATION, records.SERIES_TAG)
    for points in read_points(chunk, prefixes):
        tag = points.tag.removeprefix(own_prefix)
        if points.tag == records.SERIES_TAG:
            for index in points.records.tolist():
                _add_series_record(stage, chunk.record(index))
        elif is_our_tag(tag):
            _add_points(stage, tag, points)


def _add_points(stage: StageLog, tag: str, points: Points) -> None:
    series = stage.series
    series.add_points(tag, points.steps, points.values)
    if tag.removeprefix(VALIDATION) == main_tag("host"):
        series.points_time = max(series.points_time, points.last_time)
    is_by_step = tag in series.curves and not tag.startswith(VALIDATION)
    last_step = series.curves[tag].last.step if is_by_step else 0
    stage.note_write(last_step, points.last_time)


def _add_series_record(stage: StageLog, data: bytes) -> None:
    event = event_files.parse(data)
    if event is None or not event.summary.value:
        return
    with contextlib.suppress(ValueError):  # its checksum was not verified, and it is one of many
        records.apply(stage, records.decode(event_files.text_of(event)), event.step, event.wall_time)
