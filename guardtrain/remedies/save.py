"""Saving and pruning the checkpoints of one job."""

import contextlib
import posixpath
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import fsspec

from guardtrain import checkpoints
from guardtrain import torch_internals as internals
from guardtrain.agreement.store import RanksApart
from guardtrain.faults import Faults, Part

_KEPT = 2

First = Callable[[str, Any], Any]
Write = Callable[[str], object]


class Saved(NamedTuple):
    """The checkpoint, or else the error of the first rank that failed."""

    path: str | None = None
    failure: str | None = None


class Saver:
    """Every rank has one.

    Args:
        pointer: Where the job's other checkpoints are.
        keeps_files: Whether this rank marks and prunes the checkpoints that all save together.
        first: Gives the lowest rank's value that is not None, on a topic. It may raise `RanksApart`.

    Attributes:
        saved: The checkpoints that the guard wrote for this job, oldest first. Only these are ever pruned.
    """

    def __init__(
        self,
        folder: str,
        job: str,
        saved: list[str],
        pointer: checkpoints.Pointer,
        faults: Faults,
        *,
        keeps_files: bool,
        first: First,
    ) -> None:
        self.saved = saved
        self._saved_alone: list[str | None] = []
        self._folder, self._job, self._pointer, self._faults = folder, job, pointer, faults
        self._keeps_files, self._first = keeps_files, first
        if keeps_files and pointer.hpc_folders:
            faults.attempt(Part.POINTER, self._point_past_user_checkpoints)
        if saved and keeps_files:
            self.point_to_user_checkpoints()
            self._prune(faults.attempt(Part.PRUNING, checkpoints.left_unfinished, folder, job) or [])

    def save(self, write: Write, step: int, *, may_have_barriers: bool = False) -> Saved:
        """Save after `step`. Every rank calls it at the same step."""
        return self._save(write, step, self._first, self._keeps_files, may_have_barriers)

    def save_alone(self, write: Write, step: int) -> Saved:
        """The same on this rank alone. If `write` would wait for another before its file is whole, it fails."""

        def write_alone(path: str) -> None:
            refusal = internals.CollectivesRefused()
            try:
                with refusal:
                    write(path)
            except RuntimeError:
                if not (refusal.was_a_barrier and checkpoints.is_whole_archive(path)):
                    raise

        saved = self._save(write_alone, step, lambda topic, own: own, keeps_files=True)
        self._saved_alone.append(saved.path)
        return saved

    def remove(self, paths: list[str]) -> None:
        self.saved = [each for each in self.saved if each not in paths]
        self._prune([each for each in paths if self._keeps_files or each in self._saved_alone])

    def point_to_user_checkpoints(self) -> None:
        if self._keeps_files:
            self._faults.attempt(Part.POINTER, checkpoints.point_to, self._folder, self._job, self._pointer)

    def _save(self, write: Write, step: int, first: First, keeps_files: bool, may_have_barriers: bool = False) -> Saved:
        try:
            path = first("path", checkpoints.checkpoint_path(self._folder, step + 1, uuid.uuid4().hex[:8]))
        except RanksApart as apart:
            return Saved(failure=str(apart))
        before, self.saved = self.saved, [*self.saved[1 - _KEPT :], path]  # the checkpoint lists itself
        failure = self._write(write, path, first, keeps_files, may_have_barriers)
        outdated = [each for each in before[: 1 - _KEPT] if posixpath.dirname(each) == posixpath.dirname(path)]
        if keeps_files:
            self._prune([path] if failure else outdated)
        if failure:
            self.saved = before
            return Saved(failure=failure)
        self.point_to_user_checkpoints()
        return Saved(path)

    def _write(self, write: Write, path: str, first: First, keeps_files: bool, may_have_barriers: bool) -> str | None:
        """Returns any rank's failure."""
        begin = partial(checkpoints.begin_save, job=self._job) if keeps_files else None
        try:
            failure: str | None = first("failure", _failure_of(begin, path))
            failure = failure or _write_on_every_rank(write, path, first, may_have_barriers)
        except RanksApart as apart:  # as when a rank is killed, and then this checkpoint is the one that matters
            is_whole = keeps_files and self._faults.attempt(Part.PRUNING, checkpoints.is_whole_archive, path)
            failure = None if is_whole else str(apart)
        if failure:
            return failure
        failure = _failure_of(checkpoints.end_save if keeps_files else None, path)
        with contextlib.suppress(RanksApart):
            failure = first("failure", failure)
        return failure

    def _point_past_user_checkpoints(self) -> None:
        """Or else a search of this folder would find those that lie in it, and miss a later one of Lightning's."""
        if any(_is_within(each, self._folder) for each in self._pointer.folders):
            checkpoints.point_to(self._folder, self._job, self._pointer._replace(folders=()))

    def _prune(self, paths: list[str]) -> None:
        for each in paths:
            self._faults.attempt(Part.PRUNING, checkpoints.remove, each)


def _is_within(path: str, folder: str) -> bool:
    inner, outer = (PurePosixPath(posixpath.realpath(fsspec.core.strip_protocol(each))) for each in (path, folder))
    return inner.is_relative_to(outer)


def _failure_of(action: Write | None, path: str) -> str | None:
    try:
        if action is not None:
            action(path)
    except (Exception, internals.sharded_save_error()) as error:
        return f"{type(error).__name__}: {error}"
    return None


def _write_on_every_rank(write: Write, path: str, first: First, may_have_barriers: bool) -> str | None:
    """A rank whose `write` has failed will not come to a barrier in it, so the others have to hear of that first."""
    heard: list[str] = []

    def before_barrier() -> None:
        if not heard and (failure := first("failure", None)):
            heard.append(failure)
        if heard:
            raise RuntimeError(heard[0])

    with internals.BeforeBarriers(before_barrier) if may_have_barriers else contextlib.nullcontext():
        own = _failure_of(write, path)
    return heard[0] if heard else first("failure", own)
