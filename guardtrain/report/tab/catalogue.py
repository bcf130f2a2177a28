"""The runs of a TensorBoard, kept up to date between requests."""

from collections.abc import Mapping
from typing import Any, NamedTuple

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
        return f"{self.source.size_of(self.summary)} {[stage.alive for stage in self.summary.stages]}"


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
        return {"runs": list(rows.values())}

    def view(self, key: str | None, window: Window | None) -> dict[str, Any]:
        """Return the view of the run with that key, or else of the newest. The other runs' curves are not read."""
        if not self._rows:
            self._refresh()
        found = self._newest_first()
        run = next((candidate for candidate in found if candidate.key == key), found[0])
        others = [viewed for viewed in self._viewed if viewed != run.key]
        self._viewed = [run.key, *others][:_VIEWED_RUNS_KEPT]
        return self._read_row(run) | view.of_run(run.summary, _POINTS, window)

    def _refresh(self) -> None:
        for source in self._sources:
            source.refresh()

    def _newest_first(self) -> list[_Listed]:
        found = [_Listed(view.key_of(summary), source, summary) for source in self._sources for summary in source.found]
        if not found:
            for source in self._sources:
                source.check()
            raise NoRun("TensorBoard was given no --logdir.")
        return sorted(found, key=lambda run: -run.summary.stages[-1].first_time)

    def _read_row(self, run: _Listed) -> dict[str, Any]:
        run.source.read(run.summary)
        self._with_series.add(run.key)
        logdir = run.source.folder.rstrip("/")
        inner = f"{run.summary.decisive.folder}/".removeprefix(f"{logdir}/").rstrip("/")
        name = "/".join(filter(None, (self._sources[run.source], inner))) or "."
        return view.as_row(run.summary, name) | {"version": run.version}

    def _forget_if_unused(self, run: _Listed) -> None:
        is_over = run.summary.decisive.alive is False
        if is_over and run.key in self._with_series and run.key not in self._viewed:
            run.source.forget(run.summary)
            self._with_series.remove(run.key)
