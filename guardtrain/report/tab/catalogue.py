"""The runs of a TensorBoard, kept up to date between requests."""

from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

from guardtrain.common.text import terminal_text
from guardtrain.log.format.curves import Window
from guardtrain.report.runs import NoRun, Runs
from guardtrain.report.summary import RunSummary
from guardtrain.report.tab import view

_VIEWED_RUNS_KEPT = 16  # this many runs that are over keep their series, each of which takes up to a few MiB
_POINTS = 2000  # a chart is no wider than this in pixels


class _Listed(NamedTuple):
    """A run, with its key on the page and the logdir that it was found in."""

    key: str
    source: Runs
    summary: RunSummary

    @property
    def version(self) -> str:
        """A text that changes whenever the run's view would."""
        lives = [stage.alive for stage in self.summary.stages]
        return terminal_text(f"{self.source.size_of(self.summary)} {lives} {self.summary.decisive.folder}")


class Catalogue:
    """The runs under some paths. Only those that still run, or were viewed of late, keep their series in memory.

    Args:
        paths: The name that each path goes by, which may be empty.
    """

    def __init__(self, paths: Mapping[str, str]) -> None:
        self._sources = {Runs(path): name for path, name in paths.items()}
        self._rows: dict[str, dict[str, Any]] = {}
        self._viewed: list[str] = []
        self._with_series: set[str] = set()

    def table(self) -> dict[str, Any]:
        """Return a row for each run, the newest first. A row's `version` changes whenever the run's view would."""
        self._refresh()
        rows = {}
        for run in self._newest_first():
            run.source.check_life(run.summary)
            row = self._rows.get(run.key)
            if row is None or row["version"] != run.version:
                row = self._read_row(run)
            rows[run.key] = row
            self._forget_if_unused(run)
        self._rows = rows
        listed = [*rows.values(), *self._unreadable()]
        if not listed:
            self._refuse()
        return {"runs": listed}

    def view(self, key: str | None, window: Window | None = None, rank: int | None = None) -> dict[str, Any]:
        """Return the view of the run with that key, or else of the newest. The other runs' curves are not read.

        Raises:
            NoRun: If there is no such run.
        """
        run = self._find(key) if key and self._rows else None  # the newest may have begun since the last table
        if run is None:
            self._refresh()
            run = self._find(key)
        if run is None:
            return next((row for row in self._unreadable() if key in (None, row["id"])), None) or self._refuse()
        others = [viewed for viewed in self._viewed if viewed != run.key]
        self._viewed = [run.key, *others][:_VIEWED_RUNS_KEPT]
        return self._read_row(run) | view.of_run(run.summary, _POINTS, window, rank)

    def _find(self, key: str | None) -> _Listed | None:
        """Return the run that has a stage with that key, or with no key the newest."""
        found = self._newest_first()
        return next((run for run in found if key is None or key in map(view.key_of, run.summary.stages)), None)

    def _refuse(self) -> NoReturn:
        """Say why there is nothing to show."""
        if any(source.found or source.unread for source in self._sources):
            raise NoRun("This run is no longer in the logs. Choose another.")
        for source in self._sources:
            source.check()
        raise NoRun("TensorBoard was given no --logdir.")

    def _unreadable(self) -> list[dict[str, Any]]:
        logs = ((source, log) for source in self._sources for log in source.unread)
        return [view.of_unreadable(log, self._name_of(source, log.folder)) for source, log in logs]

    def _refresh(self) -> None:
        for source in self._sources:
            source.refresh()

    def _newest_first(self) -> list[_Listed]:
        summaries = ((source, summary) for source in self._sources for summary in source.found)
        found = [_Listed(view.key_of(summary.stages[0]), source, summary) for source, summary in summaries]
        return sorted(found, key=lambda run: -run.summary.stages[-1].first_time)

    def _read_row(self, run: _Listed) -> dict[str, Any]:
        run.source.read(run.summary)
        self._with_series.add(run.key)
        name = self._name_of(run.source, run.summary.decisive.folder)
        return view.as_row(run.summary, name) | {"version": run.version}

    def _name_of(self, source: Runs, folder: str) -> str:
        """Name a run's folder as TensorBoard does."""
        logdir = source.folder.rstrip("/")
        inner = f"{folder}/".removeprefix(f"{logdir}/").rstrip("/")
        return "/".join(filter(None, (self._sources[source], inner))) or "."

    def _forget_if_unused(self, run: _Listed) -> None:
        is_over = run.summary.decisive.alive is False
        if is_over and run.key in self._with_series and run.key not in self._viewed:
            run.source.forget(run.summary)
            self._with_series.remove(run.key)
