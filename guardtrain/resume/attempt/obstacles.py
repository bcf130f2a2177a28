"""Why a job cannot be started again from its top.

Each message has two sentences, the reason and then what to change, and lacks the last full stop.
"""

import os

from guardtrain.resume.attempt.entries import FileChange, JournalSummary, Note, Topic
from guardtrain.resume.attempt.paths import shown

# A writer of these keeps state of its own, which a restart does not have.
ENCODED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip", ".tar", ".npz", ".h5", ".hdf5", ".nc", ".parquet")


class FilesDiffer(RuntimeError):
    """The script's files cannot be made what an uninterrupted run would have."""


def lasting_obstacle(summary: JournalSummary) -> str | None:
    """Say why no start of the job can resume it, if the journal shows a reason."""
    for note in summary.notes(Topic.OBSTACLE, Topic.DATABASE):
        if note.topic is Topic.OBSTACLE:
            return note.text
        if fingerprint(note.path) != note.text:
            return _changed_database(note)
    return None


def first_obstacle(summary: JournalSummary) -> str | None:
    """Say why a restart within this run cannot resume the job, if the journal shows a reason."""
    return lasting_obstacle(summary) or next((note.text for note in summary.notes(Topic.INPUT)), None)


def fingerprint(database: str) -> str:
    """Return what changes with each commit to a SQLite database, and not with a read."""
    log = f"{database}-wal"
    written = [os.stat(path) for path in (database, log) if os.path.isfile(path)]
    return " ".join(f"{status.st_size}:{status.st_mtime_ns}" for status in written if status.st_size)


def used_up_input(line: str | None) -> str:
    return (
        f"the script has read from a pipe or a terminal{_at(line)}, and that input is used up. "
        "Put it in a file, and pass the file by name or with <"
    )


def written_between_fits(change: FileChange) -> str:
    return (
        f"the script has written {shown(change.path)} between two fits{_at(change.line)}, "
        "and the guard cannot resume a job after such a write. "
        "Write that file after the last fit, save each fit's model with a ModelCheckpoint instead, "
        "or give each fit a command of its own"
    )


def written_as_fit_starts(change: FileChange) -> str:
    return (
        f"the script has written {shown(change.path)} before the first epoch of a fit that follows another"
        f"{_at(change.line)}, and the guard cannot resume a job after such a write. "
        "Open the file in on_train_epoch_start or a later hook, and not while trainer.sanity_checking is true"
    )


def open_encoded_file(path: str) -> str:
    return (
        f"the script keeps {shown(path)} open while it trains, and a file of that format cannot be appended to. "
        "Close it after each write, or write a plain file"
    )


def overwritten_since(path: str, line: str | None) -> str:
    return (
        f"the script reads {shown(path)} after a fit that had finished{_at(line)}, but a later fit has changed it. "
        "Give each fit a folder of its own"
    )


def cannot_go_back(change: FileChange) -> str:
    return (
        f"{shown(change.path)} was changed after the checkpoint{_at(change.line)}, and its earlier content is gone. "
        "Write a new file each time, and leave the old one"
    )


def cannot_keep_track(error: Exception) -> str:
    return f"the guard could not keep track of the script's files ({error}). Check that dirpath is writable"


def _changed_database(note: Note) -> str:
    return (
        f"the job has changed the database {shown(note.path)}, which it opened{_at(note.line)}, "
        "and a restart would find it changed. Only read it in this command, or give each fit a command of its own"
    )


def _at(line: str | None) -> str:
    return f" at {line}" if line else ""
