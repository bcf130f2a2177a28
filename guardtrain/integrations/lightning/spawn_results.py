"""Carrying results from spawned ranks back to the parent's callback, which runs no hook itself."""

import contextlib
import json
import os
import tempfile
import uuid
import weakref
from dataclasses import asdict
from pathlib import Path

from guardtrain.events import Results, diagnosis_from, event_from


class SpawnResults:
    """A private temporary folder that exists only between a rank's `write` and the parent's `read`."""

    def __init__(self) -> None:
        self._folder = Path(tempfile.gettempdir(), f"guardtrain-{uuid.uuid4().hex}")
        self._parent = os.getpid()
        weakref.finalize(self, _empty, self._folder, self._parent)

    def write(self, results: Results, rank: int) -> None:
        """Leave a rank's results for the parent. In the parent itself, do nothing."""
        if os.getpid() != self._parent:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            draft = self._folder / f"{rank}.draft"
            draft.write_text(json.dumps(asdict(results)))
            draft.replace(draft.with_suffix(".json"))

    def read(self) -> Results | None:
        """Take the results that the ranks have left, or return None if there are none."""
        if os.getpid() != self._parent or not self._folder.is_dir():
            return None
        paths = sorted(self._folder.glob("*.json"), key=lambda path: int(path.stem))
        ranks = [json.loads(path.read_text()) for path in paths]
        _empty(self._folder, self._parent)
        if not ranks:
            return None
        events = [event_from(event) for event in ranks[0]["events"]]
        # A rank that failed had no time to tell the others.
        told = {(event.kind, event.step, event.message) for event in events}
        later = (event_from(event) for rank in ranks[1:] for event in rank["events"])
        events += dict.fromkeys(event for event in later if (event.kind, event.step, event.message) not in told)
        diagnoses = [diagnosis_from(diagnosis) for diagnosis in ranks[0]["diagnoses"]]
        rungs = tuple(map(tuple, ranks[0]["rungs"]))
        return Results(sorted(events, key=lambda event: event.step), diagnoses, ranks[0]["rung"], rungs)


def _empty(folder: Path, parent: int) -> None:
    if os.getpid() == parent:
        with contextlib.suppress(OSError):
            for path in folder.iterdir():
                path.unlink()
            folder.rmdir()
