"""Sorting the records of many event files into stages. Each refresh reads only what is new."""

import bisect
import contextlib
import posixpath
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from guardtrain.log.format import event_files, records
from guardtrain.log.format.curves import VALIDATION, is_our_tag, main_tag
from guardtrain.log.format.stage_log import Series, StageLog
from guardtrain.log.read.points import read_points


@dataclass(eq=False)
class _Stretch:
    """The bytes of one file that belong to one stage. Its copies in other files begin with the same bytes.

    Attributes:
        path: The one of its `copies` that has most of it, up to `stop`.
        pending: The records that its owner has not been given yet, each with its step and time.
    """

    path: str
    start: int
    stop: int = 0
    last_record: int = -1
    series_read_to: int = 0
    pending: list[tuple[dict[str, Any], int, float]] = field(default_factory=list)
    copies: set[str] = field(default_factory=set)
    owner: StageLog | None = None


@dataclass
class _File:
    size: int = 0
    searched_to: int = 0
    stretch: _Stretch | None = None


class Index:
    """Records are read for every stage, and `Series` for those that `read_series` is asked for.

    Attributes:
        parts: Every stage that was found, with where it is.
        notes: Remarks on the reading, by folder.
        unread: Why a file, or a run in it, could not be read, by path.
        too_new: The time of the last record of a later format, and what to say of it.
    """

    def __init__(self, system: Any, *, as_urls: bool) -> None:
        self.parts: dict[StageLog, list[_Stretch]] = {}
        self.notes: dict[str, dict[str, None]] = defaultdict(dict)
        self.unread: dict[str, str] = {}
        self.too_new: tuple[float, str] | None = None
        self._system, self._as_urls = system, as_urls
        self._files: dict[str, _File] = {}
        self._stretches: dict[tuple[int, float, bytes], _Stretch] = {}
        self._in_folder: dict[str, list[StageLog]] = defaultdict(list)

    def is_outdated_by(self, sizes: dict[str, int]) -> bool:
        """Whether a file that it has records from was deleted or cut."""
        return any(file.stretch and sizes.get(path, -1) < file.size for path, file in self._files.items())

    def add(self, sizes: dict[str, int]) -> None:
        """Read what these files have gained."""
        # Of equal copies, the one with the shortest path is named.
        for path in sorted(sizes, key=lambda path: (path.count("/"), len(path), path)):
            if sizes[path] > (file := self._files.setdefault(path, _File())).size:
                self._search(path, file, sizes[path])
        pending = [each for each in self._stretches.values() if each.pending]
        # Starts first: the clock of another rank's machine may be behind.
        for stretch in sorted(pending, key=lambda each: (each.pending[0][0]["record"] != "start", each.pending[0][2])):
            self._apply(stretch)

    def files_of(self, part: StageLog) -> set[str]:
        return {path for each in self.parts[part] for path in each.copies}

    def size_of(self, part: StageLog) -> int:
        return sum(each.stop - each.start for each in self.parts[part])

    def read_series(self, part: StageLog) -> None:
        for stretch in self.parts[part]:
            if stretch.series_read_to < stretch.stop:
                with contextlib.suppress(FileNotFoundError), self._system.open(stretch.path, "rb") as file:
                    for chunk in event_files.read_chunks(file, stretch.series_read_to, stretch.stop):
                        _add_chunk(part, chunk)
                        stretch.series_read_to = chunk.resume_at

    def forget_series(self, part: StageLog) -> None:
        part.series = Series()
        for stretch in self.parts[part]:
            stretch.series_read_to = stretch.start

    def address_of(self, folder: str) -> str:
        """As `StageLog.folder` has it."""
        return str(self._system.unstrip_protocol(folder)) if self._as_urls else folder

    def _folder_of(self, path: str) -> str:
        return self.address_of(posixpath.dirname(path))

    def _note(self, path: str, text: str) -> None:
        self.notes[self._folder_of(path)][text] = None

    def _search(self, path: str, file: _File, size: int) -> None:
        try:
            with self._system.open(path, "rb") as opened:
                tagged = list(event_files.find_tagged(opened, records.RECORD_TAG, file.searched_to, size))
        except OSError as error:
            self.unread[path] = f"{path} could not be read: {error.strerror or error}."
            self._note(path, self.unread[path])
            return
        file.size, file.searched_to = size, min((offset for offset, event in tagged if event is None), default=size)
        for offset, event in tagged:
            if event is None or (record := self._decode(path, event)) is None:
                continue
            if file.stretch is None or (record["record"] == "start" and offset > file.stretch.start):
                self._extend(file.stretch, path, offset, is_over=True)
                key = (offset, event.wall_time, event_files.text_of(event))
                file.stretch = self._stretches.setdefault(key, _Stretch(path, offset, series_read_to=offset))
                file.stretch.copies.add(path)
            if offset > file.stretch.last_record:
                file.stretch.last_record = offset
                file.stretch.pending.append((record, event.step, event.wall_time))
        self._extend(file.stretch, path, size, is_over=False)

    def _extend(self, stretch: _Stretch | None, path: str, stop: int, *, is_over: bool) -> None:
        if stretch is None:
            return
        if stop > stretch.stop:
            stretch.path, stretch.stop = path, stop
            if stretch.owner is not None and self.parts[stretch.owner][0] is stretch:
                stretch.owner.folder = self._folder_of(path)
        elif is_over:  # a part of the next one's start had been taken for its own
            stretch.stop = stop

    def _decode(self, path: str, event: Any) -> dict[str, Any] | None:
        try:
            return records.decode(event_files.text_of(event))
        except records.LaterFormat as error:
            self.unread[path] = f"{path} has {error}. Upgrade guardtrain."
            self.too_new = max(self.too_new or (0.0, ""), (event.wall_time, self.unread[path]))
        except ValueError as error:
            self._note(path, f"A record in {path} was passed over: {error}.")
        return None

    def _apply(self, stretch: _Stretch) -> None:
        pending, stretch.pending = stretch.pending, []
        if stretch.owner is None:
            stretch.owner = self._owner_of(stretch, pending[0][0], pending[0][2])
            self.parts.setdefault(stretch.owner, []).append(stretch)
        for record in pending:
            try:
                records.apply(stretch.owner, *record)
            except ValueError as error:
                self._note(stretch.path, f"A record in {stretch.path} was passed over: {error}.")
        stretch.owner.events.sort(key=lambda event: event.step)

    def _owner_of(self, stretch: _Stretch, first: dict[str, Any], time: float) -> StageLog:
        """A stretch with no start is another rank's last words, or a file that was opened in mid-run."""
        folders = set(map(self._folder_of, stretch.copies))
        known = [] if first["record"] == "start" else [e for each in sorted(folders) for e in self._in_folder[each]]
        if beside := [each for each in known if first.get("job", each.job) == each.job]:
            return next((each for each in reversed(beside) if each.first_time <= time), beside[0])
        owner = StageLog(self._folder_of(stretch.path), first_time=time)
        for folder in folders:
            bisect.insort(self._in_folder[folder], owner, key=lambda each: each.first_time)
        return owner


def _add_chunk(part: StageLog, chunk: event_files.Chunk) -> None:
    own_prefix = f"{part.stage}/"
    prefixes = ("memory/", "compile/", f"{own_prefix}memory/", f"{own_prefix}compile/", VALIDATION, records.SERIES_TAG)
    for points in read_points(chunk, prefixes):
        if points.tag == records.SERIES_TAG:
            for index in points.records.tolist():
                _add_record(part, chunk.record(index))
        elif is_our_tag(tag := points.tag.removeprefix(own_prefix)):
            part.series.add_points(tag, points.steps, points.values)
            curve = None if tag.startswith(VALIDATION) else part.series.curves.get(tag)
            if tag.removeprefix(VALIDATION) == main_tag("host"):
                part.series.points_time = max(part.series.points_time, points.last_time)
            part.note_write(curve.last[0] if curve else 0, points.last_time)


def _add_record(part: StageLog, data: bytes) -> None:
    if (event := event_files.parse(data)) is not None and event.summary.value:
        with contextlib.suppress(ValueError):  # it has no checksum, and is one of many
            records.apply(part, records.decode(event_files.text_of(event)), event.step, event.wall_time)
