"""The runs under a path: which stages make up each, and reading their summaries back."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator

from guardtrain.log.format import event_files
from guardtrain.log.format.stage_log import StageLog
from guardtrain.log.read.index import Index
from guardtrain.report.summary import RunSummary


class NoRun(Exception):
    """There is no run to tell of. The message says why."""


class Runs:
    """Those at a path: a run's folder, a folder of runs, or an event file.

    Attributes:
        found: As of the last `refresh`, the one that started last first. They have no series until they are `read`.

    Raises:
        NoRun: If the path cannot be opened.
    """

    def __init__(self, path: str) -> None:
        try:
            self._system, self._root = event_files.locate(path)
        except (ValueError, ImportError) as error:
            raise NoRun(f"{path} cannot be opened: {error}") from None
        self._path, self._index = path, Index(self._system, as_urls="://" in path)
        self._inside: dict[str, int] = {}
        self._searched_beside: set[str] = set()
        self._begun: set[str] = set()  # the jobs whose first fit was found
        self.found: list[RunSummary] = []

    @property
    def folder(self) -> str:
        return self._index.address_of(self._root)

    @property
    def unread(self) -> list[str]:
        """Why `found` may lack some."""
        return [why for path, why in self._index.unread.items() if path in self._inside]

    def _list_files(self) -> dict[str, int]:
        is_file = self._system.isfile(self._root)
        folder, depth = (posixpath.dirname(self._root), 1) if is_file else (self._root, None)
        return event_files.list_event_files(self._system, folder, depth)

    def refresh(self) -> None:
        self._inside = sizes = self._list_files()
        for folder in self._searched_beside:
            sizes = event_files.list_event_files(self._system, folder, depth=2) | sizes
        if self._index.is_outdated_by(sizes):
            self._index = Index(self._system, as_urls="://" in self._path)
        self._index.add(sizes)
        self._group()
        above = posixpath.dirname(posixpath.dirname(self._root) if self._root in sizes else self._root)
        at_the_top = (each for each in self.found if posixpath.dirname(self._local(each.parts[0])) == above)
        if above not in self._searched_beside and any(self._lacks_its_beginning(each.parts) for each in at_the_top):
            self._searched_beside.add(above)  # a resume by `ckpt_path` logs to a new version
            self.refresh()

    def check(self) -> None:
        """Raises:
        NoRun: If the path is missing, has no guard data, or its newest run is of a later format.
        """
        path, too_new = self._path, self._index.too_new
        if not self._system.exists(self._root):
            raise NoRun(f"{path} does not exist. Give the folder of a run, or a folder of runs such as lightning_logs.")
        if too_new is not None and (not self.found or too_new[0] > self.found[0].parts[-1].first_time):
            raise NoRun(too_new[1])
        if not self.found:
            what = f": its {len(self._inside)} event file(s) have none" if self._inside else ": it has no event file"
            notes = [note for each in self._index.notes.values() for note in each]
            raise NoRun(
                f"no guard data in {path}{what * self._system.isdir(self._root)}. Train with MemoryGuard() or "
                "GUARDTRAIN=1. Then give the TensorBoardLogger's folder, or else the guard's dirpath "
                "(default_root_dir/guardtrain, unless you set it)." + "".join(f" {n}" for n in notes[:1])
            )

    def read(self, summary: RunSummary) -> RunSummary:
        """With its series up to date, and with whether it is `alive`."""
        for part in summary.parts:
            self._index.read_series(part)
        self.check_life(summary)
        return summary

    def newest(self) -> RunSummary:
        """With notes on the others."""
        newest, *others = self.found
        notes, leaking = [], sum(bool(each.leaks) for each in others)
        if leaking or any(each.parts[0].stage == "fit" for each in others):
            notes.append(f"This is the newest of {len(self.found):,} runs in {self._path}.")
        if leaking:
            notes.append(f"{leaking:,} other {'run has' if leaking == 1 else 'runs have'} a leak; --all lists them.")
        return self.read(RunSummary(newest.parts, [*notes, *newest.notes]))

    def each(self) -> Iterator[RunSummary]:
        """Every run, read. Only one has its series at a time."""
        for summary in self.found:
            yield self.read(summary)
            self.forget(summary)

    def check_life(self, summary: RunSummary) -> None:
        """A stage that fell silent before the last one began is over, even if its process is not."""
        last_began = summary.parts[-1].first_time
        for part in summary.parts:
            is_open = part.ended == "unfinished" and (part is summary.parts[-1] or part.last_time > last_began)
            part.alive = is_open and part.author.is_alive(part.last_time)

    def forget(self, summary: RunSummary) -> None:
        """Give back the memory of its series."""
        for part in summary.parts:
            self._index.forget_series(part)

    def size_of(self, summary: RunSummary) -> int:
        return sum(map(self._index.size_of, summary.parts))

    def _local(self, part: StageLog) -> str:
        return event_files.locate(part.folder)[1] if "://" in part.folder else part.folder

    def _group(self) -> None:
        parts = sorted(self._index.parts, key=lambda part: part.first_time)
        files = {self._root} if self._root in self._inside else set(self._inside)
        jobs = []
        for job in _jobs(parts):
            # What came later, beside the path, is not what was asked for.
            while job and files.isdisjoint(self._index.files_of(job[-1])):
                job.pop()
            jobs += [job] * bool(job)
        jobs.sort(key=lambda job: -job[-1].first_time)
        self._begun = {part.job for part in parts if part.stage == "fit" and not part.resumed}
        self.found = [RunSummary(job, self._notes_on(job)) for job in jobs]

    def _lacks_its_beginning(self, job: list[StageLog]) -> bool:
        return job[0].stage == "fit" and job[0].job not in self._begun

    def _notes_on(self, job: list[StageLog]) -> list[str]:
        notes = [note for folder in dict.fromkeys(each.folder for each in job) for note in self._index.notes[folder]]
        if self._lacks_its_beginning(job):
            notes.append("The run was resumed, and its beginning was not found. Give a folder that holds both.")
        return notes


def find_runs(path: str) -> Runs:
    """Raises:
    NoRun: If there is none, or the newest cannot be read.
    """
    runs = Runs(path)
    runs.refresh()
    runs.check()
    return runs


def _jobs(parts: list[StageLog]) -> Iterator[list[StageLog]]:
    """Each job's fits, with the evaluations that follow the last in its folder or process. Others stand alone."""
    chains: dict[object, list[list[StageLog]]] = defaultdict(list)
    followers: dict[StageLog | None, list[StageLog]] = defaultdict(list)
    last_fit: dict[tuple[str, str], StageLog] = {}
    for part in parts:
        places = [("folder", part.folder), *[("process", part.process)] * bool(part.process)]
        if part.stage == "fit":
            own = chains[part.job or part]
            if not own or _branches_off(part, own[-1][-1]):
                own.append([])
            own[-1].append(part)
            last_fit |= dict.fromkeys(places, part)
        else:
            before = (last_fit[each] for each in places if each in last_fit)
            followers[max(before, key=lambda fit: fit.first_time, default=None)].append(part)
    for restarts in (chain for own in chains.values() for chain in own):
        yield [*restarts, *followers.pop(restarts[-1], ())]
    yield from ([part] for left in followers.values() for part in left)


def _branches_off(fit: StageLog, before: StageLog) -> bool:
    """A fit that repeats the steps of a finished one is another trial from the same checkpoint, and no restart."""
    return before.ended == "finished" and fit.first_step < before.last_step
