"""The series of a rank other than 0, which it sends to rank 0's log in small parcels."""

from collections import defaultdict
from typing import Any

from guardtrain.log.format.curves import simplify
from guardtrain.log.write.series_buffer import SeriesBuffer


class RelayedLog(SeriesBuffer):
    """Keeps a rank's points and records until they are taken as the fields of a `rank` record."""

    def __init__(self, rank: int) -> None:
        super().__init__()
        self._rank = rank
        self._records: list[dict[str, Any]] = []

    @property
    def has_records(self) -> bool:
        """Whether a weighing or a change of the forecast waits."""
        return bool(self._records)

    def add_to_series(self, step: int, kind: str, **fields: Any) -> None:
        """Keep a record for the next parcel."""
        self._records.append({"record": kind, "step": step, **fields})

    def take_parcel(self, step: int) -> dict[str, Any]:
        """Return what has come since the last parcel, and forget it."""
        by_tag: dict[str, list[tuple[int, float]]] = defaultdict(list)
        for _, at, scalars in self._points.take():
            for tag, value in scalars.items():
                by_tag[tag].append((at, round(value, 2)))
        if progress := self._progress.take(writes_anyway=True, used=None):
            # Rank 0 logs the job's epochs and validation runs, so only the place of the latest run is needed.
            progress |= {"epochs": [], "validations": progress["validations"][-1:]}
            self.add_to_series(step, "progress", **progress)
        records = self._records
        self._records = []
        curves = {tag: simplify(points) for tag, points in by_tag.items()}
        return {"rank": self._rank, "curves": curves, "records": records}

    def _hurry(self) -> None:
        """Do nothing, since the engine decides when a parcel is sent."""

    def _check(self) -> None:
        """Do nothing, since the engine sees what goes wrong in sending."""
