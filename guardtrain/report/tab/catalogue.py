"""The runs of a TensorBoard, kept up to date between requests."""

from collections.abc import Iterator, Mapping
from typing import Any

from guardtrain.report.runs import NoRun, Runs
from guardtrain.report.summary import RunSummary
from guardtrain.report.tab import view

_RUNS_KEPT = 16  # of those that are over; a series takes up to a few MiB
_POINTS = 2000


class Catalogue:
    """`paths` gives the name that each goes by, which may be empty."""

    def __init__(self, paths: Mapping[str, str]) -> None:
        self._sources = {Runs(path): name for path, name in paths.items()}
        self._rows: dict[str, dict[str, Any]] = {}
        self._viewed: list[str] = []
        self._with_series: set[str] = set()

    def table(self) -> dict[str, Any]:
        """A row for each run, the newest first. Its `version` changes whenever its view would."""
        self._refresh()
        rows = {}
        for key, runs, summary in self._all():
            runs.check_life(summary)
            if (row := self._rows.get(key)) is None or row["version"] != _version(runs, summary):
                row = self._row(runs, runs.read(summary))
                self._with_series.add(key)
            if key in self._with_series and key not in self._viewed and summary.decisive.alive is False:
                runs.forget(summary)
                self._with_series.remove(key)
            rows[key] = row
        self._rows = rows
        return {"runs": list(rows.values())}

    def view(self, key: str | None, window: tuple[float, float] | None) -> dict[str, Any]:
        """Of the newest run, if `key` is that of none. It does not wait for the other runs' curves."""
        if not self._rows:
            self._refresh()
        found = list(self._all())
        key, runs, summary = next((each for each in found if each[0] == key), found[0])
        self._viewed = [key, *(each for each in self._viewed if each != key)][:_RUNS_KEPT]
        self._with_series.add(key)
        return self._row(runs, runs.read(summary)) | view.of_run(summary, _POINTS, window)

    def _refresh(self) -> None:
        for runs in self._sources:
            runs.refresh()

    def _all(self) -> Iterator[tuple[str, Runs, RunSummary]]:
        found = [(view.key_of(summary), runs, summary) for runs in self._sources for summary in runs.found]
        if not found:
            for runs in self._sources:
                runs.check()
            raise NoRun("TensorBoard was given no --logdir.")
        return iter(sorted(found, key=lambda each: -each[2].parts[-1].first_time))

    def _row(self, runs: Runs, summary: RunSummary) -> dict[str, Any]:
        inner = f"{summary.decisive.folder}/".removeprefix(f"{runs.folder.rstrip('/')}/").rstrip("/")
        name = "/".join(filter(None, (self._sources[runs], inner))) or "."
        return view.as_row(summary, name) | {"version": _version(runs, summary)}


def _version(runs: Runs, summary: RunSummary) -> str:
    return f"{runs.size_of(summary)} {[part.alive for part in summary.parts]}"
