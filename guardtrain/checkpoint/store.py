"""Saving and pruning the checkpoints of one job."""

import contextlib
import posixpath
from collections.abc import Callable
from functools import partial
from pathlib import PurePosixPath
from typing import NamedTuple

import fsspec

from guardtrain.checkpoint import files, find
from guardtrain.checkpoint.collective import FirstNotNone, Write, failure_of, write_alone, write_together
from guardtrain.common.faults import Faults, Feature
from guardtrain.common.job_names import new_name
from guardtrain.ranks.store import AgreementEnded

_OLDER_KEPT = 1  # how many of the guard's earlier checkpoints stay beside a new one


class SaveResult(NamedTuple):
    """The path of a new checkpoint, or else the error of the first rank that failed to save it."""

    path: str | None = None
    failure: str | None = None


class _Role(NamedTuple):
    """What this rank does in one save.

    Attributes:
        first_not_none: The all-reduce among the ranks that save.
        keeps_files: Whether this rank marks, checks and prunes the files.
        where: The words that begin the text of this rank's failure.
        may_have_collectives: Whether the ranks may wait for each other while they write.
    """

    first_not_none: FirstNotNone
    keeps_files: bool
    where: str
    may_have_collectives: bool


class CheckpointStore:
    """One rank's view of the folder in which the guard saves a job's checkpoints, and prunes the older ones.

    Args:
        pointer: Where the job's other checkpoints are.
        rank: This rank's number, or None if it is the only one.
        keeps_files: Whether this rank marks and prunes the checkpoints that all save together.
        first_not_none: The all-reduce among all ranks.
        note_saved: Called with each checkpoint that is whole, on the rank that keeps its files.

    Attributes:
        saved: The checkpoints that the guard wrote for this job, oldest first. Only these are ever pruned.
    """

    def __init__(
        self,
        folder: str,
        job: str,
        saved: list[str],
        pointer: find.Pointer,
        faults: Faults,
        *,
        rank: int | None,
        keeps_files: bool,
        first_not_none: FirstNotNone,
        note_saved: Callable[[str], None],
    ) -> None:
        self.saved = saved
        self._folder = folder
        self._job = job
        self._pointer = pointer
        self._faults = faults
        self._rank = rank
        self._keeps_files = keeps_files
        self._first_not_none = first_not_none
        self._note_saved = note_saved
        self._saved_alone: list[str] = []
        if keeps_files and pointer.hpc_folders:
            faults.isolate(Feature.POINTER, self._point_past_user_checkpoints)
        if keeps_files and saved:
            self.point_to_user_checkpoints()
            faults.isolate(Feature.PRUNING, self._clear_unfinished)

    def save(self, write: Write, step: int, *, may_have_collectives: bool) -> SaveResult:
        """Save after `step`. Every rank has to call it at the same step."""
        role = _Role(
            first_not_none=self._first_not_none,
            keeps_files=self._keeps_files,
            where="" if self._rank is None else f"on rank {self._rank}, ",
            may_have_collectives=may_have_collectives,
        )
        return self._save(write, step, role)

    def save_alone(self, write: Write, step: int) -> SaveResult:
        """Save after `step` on this rank of several, without waiting for any other."""
        role = _Role(
            first_not_none=lambda topic, own: own,
            keeps_files=True,
            where=f"on rank {self._rank}, which had to save alone, ",
            may_have_collectives=False,
        )
        result = self._save(partial(write_alone, write), step, role)
        if result.path is not None:
            self._saved_alone.append(result.path)
        return result

    def remove(self, paths: list[str]) -> None:
        """Forget these checkpoints, and delete those whose files this rank keeps."""
        self.saved = [path for path in self.saved if path not in paths]
        self._prune([path for path in paths if self._keeps_files or path in self._saved_alone])

    def point_to_user_checkpoints(self) -> None:
        """Note in the folder where the job's other checkpoints are."""
        if self._keeps_files:
            self._faults.isolate(Feature.POINTER, find.point_to, self._folder, self._job, self._pointer)

    def _save(self, write: Write, step: int, role: _Role) -> SaveResult:
        proposal = files.checkpoint_path(self._folder, step + 1, new_name())
        try:
            path = role.first_not_none("path", proposal)
        except AgreementEnded as reason:
            return SaveResult(failure=str(reason))
        earlier = self.saved
        self.saved = [*earlier[-_OLDER_KEPT:], path]  # already, since the checkpoint lists itself
        failure = self._write(write, path, role) or self._finish(path, role)
        if failure:
            if role.keeps_files:
                self._prune([path])
            self.saved = earlier
            return SaveResult(failure=failure)
        if role.keeps_files:
            self._prune([old for old in earlier[:-_OLDER_KEPT] if posixpath.dirname(old) == posixpath.dirname(path)])
        self.point_to_user_checkpoints()
        return SaveResult(path)

    def _write(self, write: Write, path: str, role: _Role) -> str | None:
        """Mark the checkpoint as unfinished, and write it. Return any rank's failure."""
        failure = None
        if role.keeps_files:
            failure = failure_of(partial(files.begin_save, job=self._job), path, role.where)
        try:
            failure = role.first_not_none("failure", failure)
            return failure or write_together(
                write, path, role.where, role.first_not_none, may_have_collectives=role.may_have_collectives
            )
        except (
            AgreementEnded
        ) as reason:  # a rank may have been killed, and then this checkpoint is the one that matters
            is_whole = role.keeps_files and self._faults.isolate(Feature.PRUNING, files.is_whole_archive, path)
            return None if is_whole else str(reason)

    def _finish(self, path: str, role: _Role) -> str | None:
        """Check what has been written, and take its mark off. Return any rank's failure."""
        failure = failure_of(self._check_and_unmark, path, role.where) if role.keeps_files else None
        with contextlib.suppress(AgreementEnded):
            failure = role.first_not_none("failure", failure)
        return failure

    def _check_and_unmark(self, path: str) -> None:
        files.check_written(path)
        self._note_saved(path)
        files.unmark(path)

    def _clear_unfinished(self) -> None:
        """Delete what an earlier run of the job was writing when it was killed."""
        for path in files.left_unfinished(self._folder, self._job):
            if path in self.saved:  # the kill came between the end of its writing and the removal of its mark
                files.unmark(path)
            else:
                files.remove(path)

    def _point_past_user_checkpoints(self) -> None:
        """Point to Lightning's checkpoints for Slurm at once, if the user's own lie within the guard's folder.

        Otherwise a search of this folder would find the user's, and miss a later one of Lightning's.
        """
        if any(_is_within(folder, self._folder) for folder in self._pointer.folders):
            find.point_to(self._folder, self._job, self._pointer._replace(folders=()))

    def _prune(self, paths: list[str]) -> None:
        for path in paths:
            self._faults.isolate(Feature.PRUNING, files.remove, path)


def _is_within(path: str, folder: str) -> bool:
    return _resolved(path).is_relative_to(_resolved(folder))


def _resolved(path: str) -> PurePosixPath:
    return PurePosixPath(posixpath.realpath(fsspec.core.strip_protocol(path)))
