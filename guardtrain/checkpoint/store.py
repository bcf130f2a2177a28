"""Saving and pruning the checkpoints of one job."""

import contextlib
import posixpath
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import PurePosixPath
from typing import NamedTuple

import fsspec

from guardtrain.checkpoint import files, find
from guardtrain.checkpoint.collective import First, Write, failure_of, write_alone, write_together
from guardtrain.common.faults import Faults, Feature
from guardtrain.ranks.store import RanksApart

_KEPT = 2


class SaveResult(NamedTuple):
    """The checkpoint, or else the error of the first rank that failed."""

    path: str | None = None
    failure: str | None = None


class _Party(NamedTuple):
    """Who takes part in a save. `where` begins the text of this rank's failure."""

    first: First
    keeps_files: bool
    where: str
    may_have_collectives: bool


class CheckpointStore:
    """Every rank has one.

    Args:
        pointer: Where the job's other checkpoints are.
        rank: None if it is the only one.
        keeps_files: Whether this rank marks and prunes the checkpoints that all save together.
        first: Gives the lowest rank's value that is not None, on a topic. It may raise `RanksApart`.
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
        first: First,
        note_saved: Callable[[str], None],
    ) -> None:
        self.saved = saved
        self._note_saved = note_saved
        self._saved_alone: list[str | None] = []
        self._folder, self._job, self._pointer, self._faults = folder, job, pointer, faults
        self._rank, self._keeps_files, self._first = rank, keeps_files, first
        if keeps_files and pointer.hpc_folders:
            faults.isolate(Feature.POINTER, self._point_past_user_checkpoints)
        if saved and keeps_files:
            self.point_to_user_checkpoints()
            faults.isolate(Feature.PRUNING, self._clear_unfinished)

    def save(self, write: Write, step: int, *, may_have_collectives: bool = False) -> SaveResult:
        """Save after `step`. Every rank calls it at the same step."""
        where = "" if self._rank is None else f"on rank {self._rank}, "
        return self._save(write, step, _Party(self._first, self._keeps_files, where, may_have_collectives))

    def save_alone(self, write: Write, step: int) -> SaveResult:
        """The same on this rank alone, of several."""
        party = _Party(lambda topic, own: own, True, f"on rank {self._rank}, which had to save alone, ", False)
        saved = self._save(partial(write_alone, write), step, party)
        self._saved_alone.append(saved.path)
        return saved

    def remove(self, paths: list[str]) -> None:
        self.saved = [each for each in self.saved if each not in paths]
        self._prune([each for each in paths if self._keeps_files or each in self._saved_alone])

    def point_to_user_checkpoints(self) -> None:
        if self._keeps_files:
            self._faults.isolate(Feature.POINTER, find.point_to, self._folder, self._job, self._pointer)

    def _save(self, write: Write, step: int, party: _Party) -> SaveResult:
        try:
            path = party.first("path", files.checkpoint_path(self._folder, step + 1, uuid.uuid4().hex[:8]))
        except RanksApart as apart:
            return SaveResult(failure=str(apart))
        before, self.saved = self.saved, [*self.saved[1 - _KEPT :], path]  # the checkpoint lists itself
        failure = self._write(write, path, party)
        outdated = [each for each in before[: 1 - _KEPT] if posixpath.dirname(each) == posixpath.dirname(path)]
        if party.keeps_files:
            self._prune([path] if failure else outdated)
        if failure:
            self.saved = before
            return SaveResult(failure=failure)
        self.point_to_user_checkpoints()
        return SaveResult(path)

    def _write(self, write: Write, path: str, party: _Party) -> str | None:
        """Returns any rank's failure."""
        first, keeps_files, where, may_have_collectives = party
        begin = partial(files.begin_save, job=self._job) if keeps_files else None
        try:
            failure: str | None = first("failure", failure_of(begin, path, where))
            failure = failure or write_together(write, path, where, first, may_have_collectives=may_have_collectives)
        except RanksApart as apart:  # as when a rank is killed, and then this checkpoint is the one that matters
            is_whole = keeps_files and self._faults.isolate(Feature.PRUNING, files.is_whole_archive, path)
            failure = None if is_whole else str(apart)
        if failure:
            return failure
        failure = failure_of(self._end_save if keeps_files else None, path, where)
        with contextlib.suppress(RanksApart):
            failure = first("failure", failure)
        return failure

    def _end_save(self, path: str) -> None:
        files.check_written(path)
        self._note_saved(path)
        files.unmark(path)

    def _clear_unfinished(self) -> None:
        for path in files.left_unfinished(self._folder, self._job):
            if path in self.saved:  # the kill came between the end of its writing and the removal of its mark
                files.unmark(path)
            else:
                files.remove(path)

    def _point_past_user_checkpoints(self) -> None:
        """Or else a search of this folder would find those that lie in it, and miss a later one of Lightning's."""
        if any(_is_within(each, self._folder) for each in self._pointer.folders):
            find.point_to(self._folder, self._job, self._pointer._replace(folders=()))

    def _prune(self, paths: list[str]) -> None:
        for each in paths:
            self._faults.isolate(Feature.PRUNING, files.remove, each)


def _is_within(path: str, folder: str) -> bool:
    inner, outer = (PurePosixPath(posixpath.realpath(fsspec.core.strip_protocol(each))) for each in (path, folder))
    return inner.is_relative_to(outer)
