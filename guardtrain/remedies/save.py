"""Saving and pruning the checkpoints of one job."""

import posixpath
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

from guardtrain import checkpoints
from guardtrain.faults import Faults, Part

_KEPT = 2


class Saved(NamedTuple):
    """The checkpoint, or else the error of the first rank that failed."""

    path: str | None = None
    failure: str | None = None


class Saver:
    """Every rank has one, and all call `save` at the same step.

    Args:
        user_folders: Where the user's own checkpoints are. None on the ranks that leave the files to another.
        gather: Gives every rank's value.

    Attributes:
        saved: The checkpoints that the guard wrote for this job, oldest first. Only these are ever pruned.
    """

    def __init__(
        self,
        folder: str,
        job: str,
        saved: list[str],
        user_folders: tuple[str, ...] | None,
        gather: Callable[[Any], list[Any]],
        faults: Faults,
    ) -> None:
        self.saved = saved
        self._folder, self._job, self._user_folders, self._gather, self._faults = (
            folder,
            job,
            user_folders,
            gather,
            faults,
        )
        if saved:
            self._point_to_user_checkpoints()

    def save(self, write: Callable[[str], object], step: int) -> Saved:
        """Save after `step`."""
        keeps_files = self._user_folders is not None
        path = self._gather(checkpoints.checkpoint_path(self._folder, step + 1, uuid.uuid4().hex[:8]))[0]
        outdated = [each for each in self.saved[: 1 - _KEPT] if posixpath.dirname(each) == posixpath.dirname(path)]
        self.saved = [*self.saved[1 - _KEPT :], path]
        failure = self._on_every_rank(checkpoints.begin_save if keeps_files else None, path)
        failure = failure or self._on_every_rank(write, path)
        failure = failure or self._on_every_rank(checkpoints.end_save if keeps_files else None, path)
        if keeps_files:
            for each in [path] if failure else outdated:
                self._faults.attempt(Part.PRUNING, checkpoints.remove, each)
        if failure:
            return Saved(failure=failure)
        self._point_to_user_checkpoints()
        return Saved(path)

    def _on_every_rank(self, action: Callable[[str], object] | None, path: str) -> str | None:
        """Run this rank's part of a save, and return any rank's failure."""
        failure = None
        try:
            if action is not None:
                action(path)
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
        return next(filter(None, self._gather(failure)), None)

    def _point_to_user_checkpoints(self) -> None:
        if self._user_folders is not None:
            self._faults.attempt(Part.POINTER, checkpoints.point_to, self._folder, self._job, self._user_folders)
