"""Saving and pruning the checkpoints of one job."""

import posixpath
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from guardtrain import checkpoints
from guardtrain import torch_internals as internals
from guardtrain.faults import Faults, Part

_KEPT = 2

Gather = Callable[[Any], list[Any]]
Write = Callable[[str], object]


class Saved(NamedTuple):
    """The checkpoint, or else the error of the first rank that failed."""

    path: str | None = None
    failure: str | None = None


class Saver:
    """Every rank has one.

    Args:
        user_folders: Where the user's own checkpoints are.
        keeps_files: Whether this rank marks and prunes the checkpoints that all save together.
        gather: Gives every rank's value.

    Attributes:
        saved: The checkpoints that the guard wrote for this job, oldest first. Only these are ever pruned.
    """

    def __init__(
        self,
        folder: str,
        job: str,
        saved: list[str],
        user_folders: tuple[str, ...],
        faults: Faults,
        *,
        keeps_files: bool,
        gather: Gather,
    ) -> None:
        self.saved = saved
        self._folder, self._job, self._user_folders, self._faults = folder, job, user_folders, faults
        self._keeps_files, self._gather = keeps_files, gather
        if saved and keeps_files:
            self.point_to_user_checkpoints()
            self._prune(faults.attempt(Part.PRUNING, checkpoints.left_unfinished, folder, job) or [])

    def save(self, write: Write, step: int) -> Saved:
        """Save after `step`. Every rank calls it at the same step."""
        return self._save(write, step, self._gather, self._keeps_files)

    def save_alone(self, write: Write, step: int) -> Saved:
        """The same on this rank alone. If `write` would wait for another, it fails."""

        def write_alone(path: str) -> None:
            with internals.CollectivesRefused():
                write(path)

        return self._save(write_alone, step, lambda value: [value], keeps_files=True)

    def remove(self, paths: list[str]) -> None:
        self.saved = [each for each in self.saved if each not in paths]
        if self._keeps_files:
            self._prune(paths)

    def point_to_user_checkpoints(self) -> None:
        if self._keeps_files:
            self._faults.attempt(Part.POINTER, checkpoints.point_to, self._folder, self._job, self._user_folders)

    def _save(self, write: Write, step: int, gather: Gather, keeps_files: bool) -> Saved:
        path = gather(checkpoints.checkpoint_path(self._folder, step + 1, uuid.uuid4().hex[:8]))[0]
        before, self.saved = self.saved, [*self.saved[1 - _KEPT :], path]  # the checkpoint lists itself
        begin = partial(checkpoints.begin_save, job=self._job) if keeps_files else None
        failure = _on_every_rank(begin, path, gather) or _on_every_rank(write, path, gather)
        failure = failure or _on_every_rank(checkpoints.end_save if keeps_files else None, path, gather)
        outdated = [each for each in before[: 1 - _KEPT] if posixpath.dirname(each) == posixpath.dirname(path)]
        if keeps_files:
            self._prune([path] if failure else outdated)
        if failure:
            self.saved = before
            return Saved(failure=failure)
        self.point_to_user_checkpoints()
        return Saved(path)

    def _prune(self, paths: list[str]) -> None:
        for each in paths:
            self._faults.attempt(Part.PRUNING, checkpoints.remove, each)


def _on_every_rank(action: Write | None, path: str, gather: Gather) -> str | None:
    """Run this rank's part of a save, and return any rank's failure."""
    failure = None
    try:
        if action is not None:
            action(path)
    except (Exception, internals.sharded_save_error()) as error:
        failure = f"{type(error).__name__}: {error}"
    return next(filter(None, gather(failure)), None)
