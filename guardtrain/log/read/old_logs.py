"""Everything that serves only to read the logs of releases 0.1.0 and 0.2.0.

Those logs have the same format number as later ones, but they lack several fields and kinds of record. What is missing
is worked out here from what they do have. Nothing else in the package reads the words of a message back.
"""

import contextlib
import re
import threading
from collections.abc import Collection
from dataclasses import asdict
from typing import Any

import msgspec
import numpy as np

from guardtrain.common.cards import Card
from guardtrain.common.endings import PRUNED
from guardtrain.common.message import LoggedVerdict
from guardtrain.log.format import event_files, records
from guardtrain.log.format.curves import RUNG
from guardtrain.log.format.stage_log import StageLog

CODE_ROWS = ("Kept at",)  # the rows of a card that hold code, and that no later release writes

_ROW = re.compile(r"  ([A-Z][A-Za-z ]{1,11}): +(.*)")
_STOP_LEAD = re.compile(r"^stopped after step [\d,]+: ")
_SEARCHED_BYTES = 2**20  # a start record comes early, and other people's logs may be huge
_PATIENCE_SECONDS = 1.0  # the whole of TensorBoard's page waits for the search


def upgrade(record: dict[str, Any]) -> dict[str, Any]:
    """Return a record as this release would have written it. A later record, or a malformed one, stays as it is."""
    if record["record"] == "end" and record.get("error") == PRUNED:
        return record | {"ended": "finished"}  # 0.1.0 took a tuner's pruning for a crash
    if record["record"] != "event" or "card" in record:
        return record
    try:
        event = msgspec.convert(record.get("event"), records.StoredEvent)
    except msgspec.ValidationError:
        return record
    device = event.diagnosis.device if event.diagnosis else event.message.partition(" ")[0]
    return record | {"card": asdict(_card_of(event.message)), "verdict": _verdict_of(event), "device": device}


def _card_of(message: str) -> Card:
    rows = [("", "")]  # the first stands for the headline
    for line in _STOP_LEAD.sub("", message).split("\n"):
        has_headline = bool(rows[0][1])
        match = _ROW.fullmatch(line)
        if has_headline and match:
            rows.append((match[1], match[2]))
        else:  # a line that is no row continues the one before
            name, text = rows[-1]
            rows[-1] = (name, f"{text} {line.strip()}".strip())
    return Card(rows[0][1], tuple(rows[1:]))


def _verdict_of(event: records.StoredEvent) -> LoggedVerdict | None:
    if event.kind == "leak":
        first_line = event.message.partition("\n")[0]
        return "unconfirmed" if "(unconfirmed)" in first_line else "leak"
    # The warning that a limit is near is a notice with the leak's diagnosis too.
    is_over = event.diagnosis is not None and event.diagnosis.steps_left is None
    if event.kind == "notice" and is_over and "withdrawn" in event.message:
        return "withdrawn"
    return None


def is_old(stage: StageLog) -> bool:
    """Tell whether a stage is from 0.1.0, which did not name the process that wrote it."""
    return not stage.author.machine


def identity_of(fit: StageLog) -> tuple[str, str, str] | None:
    """Return what tells the restarts of a fit that names no attempt: its job, within one logger's run."""
    return (fit.job, fit.folder, fit.name) if fit.job else None


def parent_of(fit: StageLog, of_its_job: list[StageLog]) -> StageLog | None:
    """Return the likely writer of a checkpoint that names no attempt: the job's last fit to begin before its step."""
    earlier = [other for other in of_its_job if other.first_time < fit.first_time and not other.attempt]
    return next((other for other in reversed(earlier) if other.first_step < fit.first_step), None)


def rung_changes(stage: StageLog, *, has_graphs: bool) -> list[tuple[int, str]]:
    """Return each change of rung with its step, from the curve of the rung's place in the ladder."""
    places = stage.series.curves.get(RUNG)
    if not places or not (has_graphs or places.peak.value):
        return []
    is_change = np.diff(places.values, prepend=-1) != 0
    changes = zip(places.steps[is_change].tolist(), places.values[is_change].tolist(), strict=True)
    return [(step, f"backend {place + 1:.0f} of the fallback list") for step, place in changes]


class RecordSearch:
    """A search of some folders for any record of the guard's, since TensorBoard does not notice those of 0.1.0."""

    def __init__(self, paths: Collection[str]) -> None:
        self._paths = paths
        self._has_found = False
        self._searched_to: dict[str, int] = {}
        self._thread: threading.Thread | None = None

    def has_found(self) -> bool:
        """Search what is new, and tell whether a record has been found. A slow search is left to run in a thread."""
        is_searching = self._thread is not None and self._thread.is_alive()
        if not self._has_found and not is_searching:
            self._thread = threading.Thread(target=self._search, name="guardtrain-tab", daemon=True)
            self._thread.start()
            self._thread.join(_PATIENCE_SECONDS)
        return self._has_found

    def _search(self) -> None:
        for folder in self._paths:
            with contextlib.suppress(OSError, ValueError, ImportError):  # TensorBoard itself tells of a bad logdir
                system, root = event_files.locate(folder)
                sizes = event_files.list_event_files(system, root, depth=None)
                if any(self._has_record(system, path, size) for path, size in sizes.items()):
                    self._has_found = True
                    return

    def _has_record(self, system: Any, path: str, size: int) -> bool:
        start = self._searched_to.get(path, 0)
        stop = min(size, _SEARCHED_BYTES)
        if start >= stop:
            return False
        self._searched_to[path] = stop
        with contextlib.suppress(OSError), system.open(path, "rb") as file:
            return next(event_files.find_tagged(file, records.RECORD_TAG, start, stop), None) is not None
        return False
