"""A CSV file of the guard's own."""

import csv
import io
import time
from collections.abc import Iterable, Sequence

from guardtrain.log.write.growing_file import UPLOAD_SECONDS, GrowingFile


class CsvTable:
    """Adds rows with fixed columns to a file, after those of an earlier stage. The first row makes the file."""

    def __init__(self, path: str, columns: Sequence[str]) -> None:
        self._path = path
        self._columns = columns
        self._file: GrowingFile | None = None
        self._waiting: list[Sequence[object]] = []
        self._wait_until = 0.0

    def add(self, rows: Iterable[Sequence[object]]) -> None:
        """Write rows. At a URL, they wait if the last upload was a short while ago."""
        self._waiting.extend(rows)
        if time.monotonic() >= self._wait_until:
            self.flush()

    def flush(self) -> None:
        """Write the rows that wait."""
        rows = self._waiting
        self._waiting = []
        if not rows:
            return
        if self._file is None:
            self._file = GrowingFile(self._path, may_exist=True)
        text = io.StringIO()
        writer = csv.writer(text)
        if not self._file.size:
            writer.writerow(self._columns)
        writer.writerows(rows)
        self._file.append(text.getvalue().encode())
        if self._file.is_remote:
            self._wait_until = time.monotonic() + UPLOAD_SECONDS
