"""Removing what the guard has kept for a fit, once that fit has finished."""

from collections.abc import Iterable

from guardtrain.checkpoint import files, find
from guardtrain.common.file_tree import absolute
from guardtrain.resume import records, state_files
from guardtrain.resume.records import FitRecord


def remove_leftovers(record: FitRecord, folders: Iterable[str], *, keep: str | None = None) -> None:
    """Remove the fit's record, its pointer and the guard's checkpoints of it, from any attempt. The user's stay.

    Args:
        keep: A checkpoint that stays too.
    """
    folders = list(map(absolute, folders))
    # First, so that a kill leaves no record whose newest checkpoints have gone.
    for folder in folders:
        records.remove(folder, record.name)
    remove_checkpoints(record, folders, keep=keep)
    for folder in folders:
        state_files.remove_all(folder, record.name)


def remove_checkpoints(record: FitRecord, folders: Iterable[str], *, keep: str | None = None) -> None:
    """Remove only the pointer, and the checkpoints from before the fit's end."""
    for saved in record.checkpoints:
        if saved.path != keep:
            files.remove(saved.path)
    for folder in folders:
        _clear(absolute(folder), record, keep)


def _clear(folder: str, record: FitRecord, keep: str | None) -> None:
    """Remove the fit's checkpoints that the record does not list, as when a kill came just after a save."""
    is_pointer_needed = False
    for path in files.guards_checkpoints(folder):
        state = find.guard_state_of(path)
        if state.get("fit") == record.name and path != keep:
            files.remove(path)
        elif state.get("job") == record.log_job:
            is_pointer_needed = True
    if record.log_job is None:
        return
    for path in files.left_unfinished(folder, record.log_job):
        files.remove(path)
    if not is_pointer_needed:
        find.remove_pointer(folder, record.log_job)
