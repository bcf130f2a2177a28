"""What the processes of an attempt tell the `guardtrain run` that started them. Neither side needs torch.

Each guarded stage of each process has a file in the attempt's folder: a first line that is rewritten as steps pass,
and then a line of JSON for each thing that is to be known.
"""

import contextlib
import json
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from guardtrain.events import Diagnosis, diagnosis_from
from guardtrain.sizes import Size, parse_size

VARIABLE = "GUARDTRAIN_RUN"
_FIRST_LINE = "{:20d} {:d}\n"


class Supervision(NamedTuple):
    """The run's name, this attempt's folder, the flags that it was given, and where earlier attempts have saved."""

    name: str
    folder: str
    dirpath: str | None = None
    config: str | None = None
    earlier_folders: Sequence[str] = ()
    host_limit: str | None = None

    def limit_or(self, own: Size | None) -> Size | None:
        return own if self.host_limit is None else parse_size(self.host_limit, "--host-limit")

    def as_variable(self) -> str:
        return json.dumps(self)


def supervision() -> Supervision | None:
    """That of this process."""
    with contextlib.suppress(KeyError, ValueError, TypeError):
        return Supervision(*json.loads(os.environ[VARIABLE]))
    return None


@dataclass
class StageReport:
    """One stage on one rank.

    Attributes:
        fit: Its record, if it is a Trainer's fit.
        is_growing: Whether something grew at its last step, or it had needed a safety checkpoint.
        checkpoint: The last that the guard saved.
        is_hopeless: Whether its first step had passed a limit already.
        ending: ``"finished"``, ``"stop"``, ``"oom"``, ``"error"``, ``"lost a process"``, or None if it was killed.
    """

    pid: int = 0
    stage: str = ""
    folder: str = ""
    first_step: int = 0
    first_global_step: int = 0
    next_step: int = 0
    fit: dict[str, Any] | None = None
    is_growing: bool = False
    checkpoint: str | None = None
    is_hopeless: bool = False
    has_leaked: bool = False
    ending: str | None = None
    diagnoses: list[Diagnosis] = field(default_factory=list)


class StageReporter:
    def __init__(self, folder: str, /, **fields: object) -> None:
        path = os.path.join(folder, f"{time.time_ns():020d}-{os.getpid()}")
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        os.write(self._file, _FIRST_LINE.format(0, False).encode())
        self.tell(pid=os.getpid(), **fields)

    def tell(self, **fields: object) -> None:
        """Those of a `StageReport`."""
        os.write(self._file, json.dumps(fields).encode() + b"\n")

    def note_step(self, next_step: int, *, is_growing: bool) -> None:
        os.pwrite(self._file, _FIRST_LINE.format(next_step, is_growing).encode(), 0)

    def close(self) -> None:
        os.close(self._file)


def read_reports(folder: str) -> list[StageReport]:
    """In the order in which they began."""
    reports = []
    for path in sorted(Path(folder).glob("*")):
        first, *lines = path.read_bytes().split(b"\n")
        told = {key: value for line in lines[:-1] for key, value in json.loads(line).items()}  # the last may be cut
        if told:
            next_step, is_growing = map(int, first.split())
            report = StageReport(**{**told, "diagnoses": list(map(diagnosis_from, told.get("diagnoses", ())))})
            report.next_step = max(next_step, report.first_step)
            report.is_growing = bool(is_growing or report.checkpoint)
            reports.append(report)
    return reports
