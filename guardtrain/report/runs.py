"""The runs under a path: which stages make up each run, and reading their summaries back."""

import posixpath
from collections.abc import Iterator

from guardtrain.common.cards import format_count
from guardtrain.log.format import event_files
from guardtrain.log.format.stage_log import StageLog
from guardtrain.log.read.index import Index, Unreadable
from guardtrain.report import lone_ranks
from guardtrain.report.jobs import jobs_of
from guardtrain.report.summary import RunSummary


class NoRun(Exception):
    """There is no run to tell of. The message says why."""


def find_runs(path: str, *, of_all: bool = False) -> "Runs":
    """Find the runs at a path.

    Raises:
        NoRun: If there is none, or the newest cannot be read and not all are asked for.
    """
    runs = Runs(path)
    runs.refresh()
    if not (of_all and runs.found):
        runs.check()
    return runs


class Runs:
    """The runs at a path, which is a run's folder, a folder of runs, or an event file.

    Attributes:
        found: The runs as of the last `refresh`, the newest first. A run has no series until it is `read`.

    Raises:
        NoRun: If the path cannot be opened.
    """

    def __init__(self, path: str) -> None:
        try:
            self._system, self._root = event_files.locate(path)
        except (ValueError, ImportError) as error:
            raise NoRun(f"{path} cannot be opened: {error}") from None
        self._path = path
        self._index = Index(self._system, as_urls="://" in path)
        self._inside: dict[str, int] = {}  # the size of each event file at the path
        self._searched_beside: set[str] = set()  # the folders above the path that are searched for earlier fits
        self._begun: set[str] = set()  # the jobs whose first fit was found
        self._timed: dict[StageLog, int] = {}  # the size of each stage when its last time was looked up
        self.found: list[RunSummary] = []

    @property
    def folder(self) -> str:
        return self._index.address_of(self._root)

    @property
    def unread(self) -> list[Unreadable]:
        """The logs at the path that cannot be read, and whose runs `found` thus lacks."""
        return [log for path, log in self._index.unread.items() if path in self._inside]

    def refresh(self) -> None:
        """Bring `found` up to date with the files."""
        self._read_records()
        self._group()
        own_folder = posixpath.dirname(self._root) if self._root in self._inside else self._root
        above = posixpath.dirname(own_folder)
        if above not in self._searched_beside and self._has_resumed_run_in(above):
            self._searched_beside.add(above)  # a resume by `ckpt_path` logs to a new version
            self.refresh()

    def check(self) -> None:
        """Make sure that there is a run to tell of.

        Raises:
            NoRun: If the path is missing, has no guard data, or its newest run is of a later format.
        """
        if not self._system.exists(self._root):
            raise NoRun(
                f"{self._path} does not exist. Give the folder of a run, or a folder of runs such as lightning_logs."
            )
        too_new = self._index.too_new
        if too_new is not None and (not self.found or too_new.time > self.found[0].stages[-1].first_time):
            raise NoRun(too_new.message)
        if not self.found:
            raise NoRun(self._describe_no_data())

    def read(self, summary: RunSummary) -> RunSummary:
        """Bring a run's series and its stages' `alive` up to date, and return the run."""
        for stage in summary.stages_of_all_ranks:
            self._index.read_series(stage)
        self.check_life(summary)
        return summary

    def newest(self) -> RunSummary:
        """Read the newest run, and add notes on the others."""
        newest, *others = self.found
        leaking = len([other for other in others if other.leaks])
        notes = []
        if leaking or any(other.stages[0].is_fit for other in others):
            notes.append(f"This is the newest of {len(self.found):,} runs in {self._path}.")
        if leaking:
            notes.append(f"{leaking:,} other {'run has' if leaking == 1 else 'runs have'} a leak; --all lists them.")
        if self.unread:
            notes.append(f"{format_count(len(self.unread), 'log')} in {self._path} cannot be read; --all says why.")
        return self.read(RunSummary(newest.stages, notes + newest.notes))

    def read_all(self) -> Iterator[RunSummary]:
        """Read every run in turn. Only one has its series at a time."""
        for summary in self.found:
            yield self.read(summary)
            self.forget(summary)

    def check_life(self, summary: RunSummary) -> None:
        """Set each stage's `alive`. One that fell silent before the last began is over, even if its process is not."""
        last = summary.stages[-1]
        for stage in summary.stages:
            is_current = stage is last or stage.last_time > last.first_time
            if stage.ended == "unfinished" and is_current:
                stage.alive = stage.author.is_alive(stage.last_time)
            else:
                stage.alive = False
            for other in stage.other_ranks:
                other.alive = stage.alive and other.ended == "unfinished"

    def forget(self, summary: RunSummary) -> None:
        """Give back the memory of a run's series."""
        for stage in summary.stages_of_all_ranks:
            self._index.forget_series(stage)

    def size_of(self, summary: RunSummary) -> int:
        """Return the bytes that a run takes in its files."""
        return sum(map(self._index.size_of, summary.stages_of_all_ranks))

    def _read_records(self) -> None:
        if self._system.isfile(self._root):
            self._inside = event_files.list_event_files(self._system, posixpath.dirname(self._root), depth=1)
        else:
            self._inside = event_files.list_event_files(self._system, self._root, depth=None)
        sizes = self._inside
        for folder in self._searched_beside:
            sizes = event_files.list_event_files(self._system, folder, depth=2) | sizes
        if self._index.is_outdated_by(sizes):
            self._index = Index(self._system, as_urls="://" in self._path)
        self._index.add(sizes)

    def _group(self) -> None:
        stages = lone_ranks.join(sorted(self._index.stages, key=lambda stage: stage.first_time))
        asked_for = {self._root} if self._root in self._inside else set(self._inside)
        jobs = []
        for job in jobs_of(stages, self._last_time):
            # What came later, beside the path, is not what was asked for.
            while job and asked_for.isdisjoint(self._index.files_of(job[-1])):
                job.pop()
            if job:
                jobs.append(job)
        jobs.sort(key=lambda job: -job[-1].first_time)
        self._begun = {stage.job for stage in stages if stage.is_fit and not stage.resumed}
        self.found = [RunSummary(job, self._notes_on(job)) for job in jobs]

    def _last_time(self, stage: StageLog) -> float:
        """Return when a stage last wrote. Only its curves tell that of one that has no end."""
        size = self._index.size_of(stage)
        if stage.ended == "unfinished" and self._timed.get(stage) != size:
            self._timed[stage] = size
            had_series = bool(stage.series.curves)
            self._index.read_series(stage)
            if not had_series:
                self._index.forget_series(stage)
        return stage.last_time

    def _has_resumed_run_in(self, parent: str) -> bool:
        """Tell whether a run whose beginning was not found starts in a folder directly under `parent`."""
        firsts = [summary.stages[0] for summary in self.found]
        folders = [_without_protocol(first.folder) for first in firsts if self._lacks_its_beginning(first)]
        return any(posixpath.dirname(folder) == parent for folder in folders)

    def _lacks_its_beginning(self, first: StageLog) -> bool:
        return first.is_fit and first.job not in self._begun

    def _notes_on(self, job: list[StageLog]) -> list[str]:
        folders = dict.fromkeys(stage.folder for stage in job)
        notes = [note for folder in folders for note in self._index.notes[folder]]
        if self._lacks_its_beginning(job[0]):
            notes.append("The run was resumed, and its beginning was not found. Give a folder that holds both.")
        return notes

    def _describe_no_data(self) -> str:
        if not self._system.isdir(self._root):
            why = ""
        elif self._inside:
            why = f": its {len(self._inside)} event file(s) have none"
        else:
            why = ": it has no event file"
        message = (
            f"no guard data in {self._path}{why}. The guard's log is in the TensorBoardLogger's folder. With any "
            "other logger, it is in ./guardtrain, unless you set dirpath or default_root_dir: try `guardtrain report "
            "guardtrain`. If the run had no guard, train with MemoryGuard() or GUARDTRAIN=1."
        )
        notes = [note for in_folder in self._index.notes.values() for note in in_folder]
        notes = [log.why for log in self.unread] + notes
        return f"{message} {notes[0]}" if notes else message


def _without_protocol(folder: str) -> str:
    return event_files.locate(folder)[1] if "://" in folder else folder
