"""Finding the seed and the file journal of an interrupted job. docs/reference/formats.md describes their folder."""

import contextlib
import glob
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial

import msgspec

from guardtrain.common.file_tree import replace_file
from guardtrain.resume.attempt.paths import JOURNAL_NAME
from guardtrain.resume.job import Job, Supervised
from guardtrain.resume.ledger import ProcessLedger
from guardtrain.resume.records import records_in
from guardtrain.supervisor import slurm
from guardtrain.supervisor.protocol import Supervision

START_FORMAT = 1
_FILE_NAME = "job.json"
_UNREADABLE = (OSError, ValueError, KeyError, TypeError, msgspec.ValidationError)


@dataclass(frozen=True)
class StoredStart:
    """What is kept beside a job's file journal.

    Attributes:
        job: The job's name.
        seed: The seed from which each attempt's starting random state follows.
        command: A digest of the command that began it.
        home: The folder that this was written for. If it is found elsewhere, the journal's paths are not trusted.
        fit_folders: Where the job's fits have their records.
    """

    job: str
    seed: str
    command: str
    home: str
    fit_folders: tuple[str, ...]

    def write(self, folder: str) -> None:
        """Store this in the journal's folder."""
        text = json.dumps({"format": START_FORMAT, **asdict(self)})
        replace_file(os.path.join(folder, _FILE_NAME), text.encode())


def read_start(folder: str) -> StoredStart | None:
    """Read the start in a journal's folder. Return None if it is missing, malformed, or in an unknown format."""
    with contextlib.suppress(*_UNREADABLE), open(os.path.join(folder, _FILE_NAME)) as file:
        stored = json.load(file)
        if stored["format"] == START_FORMAT:
            return msgspec.convert(stored, StoredStart)
    return None


def places(run: Supervision) -> list[str]:
    """List where the run looks for its job's start. It keeps its own in the first."""
    given = [run.dirpath] if run.dirpath and "://" not in run.dirpath else []
    return list(dict.fromkeys(map(os.path.realpath, [*given, "guardtrain"])))


def starts_in(place: str) -> Iterator[tuple[str, StoredStart]]:
    """Yield the folder and the start of each job that has a journal in that place."""
    for folder in sorted(glob.glob(os.path.join(glob.escape(place), JOURNAL_NAME.format("*")))):
        if start := read_start(folder):
            yield folder, start


def folder_with_its_record(run: Supervision, command: str, start: StoredStart) -> str | None:
    """Return the folder of an unfinished fit of that start, if this run is known to resume its job."""
    own_folder = run.dirpath or os.path.abspath("guardtrain")
    # A name holds for one folder. Only the same command is sure to choose the same one again.
    folders = [own_folder]
    if start.command == command:
        folders += start.fit_folders
    supervised = Supervised(run.run, run.process, slurm=partial(slurm.start_of, run.slurm_job))
    job = Job(own_folder, ProcessLedger(), run.name, supervised=supervised)
    for folder in folders:
        if any(record.job == start.job and record.checkpoints and job.owns(record) for record in records_in(folder)):
            return folder
    return None
