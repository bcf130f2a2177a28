"""What `guardtrain run` and the processes of its attempts tell each other. Neither side needs torch.

The run gives each attempt a `Supervision` in an environment variable, and a folder. Each guarded stage of each process
has a file there: a first line that is rewritten as steps pass, and then a line of JSON for each thing that is to be
known. The fits have one `SharedLedger` beside those files.
"""

import contextlib
import json
import os
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

from guardtrain.common.endings import Ending
from guardtrain.common.liveness import ProcessIdentity
from guardtrain.events import Diagnosis, diagnosis_from
from guardtrain.resume.ledger import FitReport, SharedLedger, json_lines

VARIABLE = "GUARDTRAIN_RUN"
_FIRST_LINE = "{:20d} {:d}\n"
_STAGE_SUFFIX = ".stage"


@dataclass(frozen=True)
class Supervision:
    """What an attempt knows of the `guardtrain run` that started it.

    Attributes:
        run: A name for this one run of the command.
        root: The run's temporary folder, which has a folder for each attempt.
        attempt: Counts from 0.
        name, dirpath, config, host_limit: The run's flags.
        slurm_job: A digest of the Slurm job and the command, if it runs in one.
    """

    run: str
    root: str
    attempt: int = 0
    name: str | None = None
    dirpath: str | None = None
    config: str | None = None
    host_limit: str | None = None
    slurm_job: str | None = None
    process: ProcessIdentity = field(default_factory=lambda: ProcessIdentity.this_process(pulses=True))

    @property
    def folder(self) -> Path:
        return Path(self.root, str(self.attempt))

    def ledger_path(self, attempt: int) -> Path:
        return Path(self.root, str(attempt), "fits")

    def fits_of(self, attempt: int) -> list[FitReport]:
        return SharedLedger(self.ledger_path(attempt)).reports()

    def earlier_fits(self) -> list[FitReport]:
        return [fit for attempt in range(self.attempt) for fit in self.fits_of(attempt)]

    def as_variable(self) -> str:
        return json.dumps(asdict(self))


def supervision() -> Supervision | None:
    """Return this process's, unless it is under no `guardtrain run`, or has outlived that."""
    with contextlib.suppress(KeyError, ValueError, TypeError):
        fields = json.loads(os.environ[VARIABLE])
        found = Supervision(**{**fields, "process": ProcessIdentity(**fields["process"])})
        return found if found.folder.is_dir() else None
    return None


@dataclass
class StageReport:
    """What is known of one stage on one rank.

    Attributes:
        fit: The name of its `FitReport`, if it is a fit.
        is_growing: Whether something grew at its last step, or it had needed a safety checkpoint.
        checkpoint: The last that the guard saved. Only rank 0 of a plain loop has a `fit`, which lists its own.
        is_hopeless: Whether its first step had passed a limit already.
        ending: None if it still runs, or was killed.
        signal: The number of the signal that ended it, or that came too late to keep it from finishing.
    """

    pid: int = 0
    stage: str = ""
    fit: str | None = None
    first_step: int = 0
    next_step: int = 0
    is_growing: bool = False
    has_saved_for_safety: bool = False
    checkpoint: str | None = None
    is_hopeless: bool = False
    has_leaked: bool = False
    ending: Ending | None = None
    signal: int | None = None
    diagnoses: list[Diagnosis] = field(default_factory=list)


class StageReporter:
    """Writes the file from which a `StageReport` is read, such that a kill at any time leaves it readable."""

    def __init__(self, folder: Path, /, **fields: object) -> None:
        path = folder / f"{time.time_ns():020d}-{os.getpid()}{_STAGE_SUFFIX}"
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        os.write(self._file, _FIRST_LINE.format(0, False).encode())
        self.tell(pid=os.getpid(), **fields)

    def tell(self, **fields: object) -> None:
        """Set fields of the `StageReport`."""
        os.write(self._file, json.dumps(fields).encode() + b"\n")

    def note_step(self, next_step: int, *, is_growing: bool) -> None:
        os.pwrite(self._file, _FIRST_LINE.format(next_step, is_growing).encode(), 0)

    def close(self) -> None:
        os.close(self._file)


def read_stages(folder: Path) -> list[StageReport]:
    """List the stages in the order in which they began."""
    reports = []
    for path in sorted(folder.glob(f"*{_STAGE_SUFFIX}")):
        told = {key: value for line in json_lines(path, skip=1) for key, value in line.items()}
        if not told:
            continue
        report = StageReport(**told)
        report.diagnoses = list(map(diagnosis_from, told.get("diagnoses", ())))
        report.ending = report.ending and Ending(report.ending)
        next_step, is_growing = map(int, path.read_bytes().partition(b"\n")[0].split())
        report.next_step = max(next_step, report.first_step)
        report.is_growing = bool(is_growing) or report.has_saved_for_safety
        reports.append(report)
    return reports
