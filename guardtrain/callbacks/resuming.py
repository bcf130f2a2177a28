"""Seeing to it that a fit resumes from the right checkpoint, and from the same one on every rank."""

import contextlib
import os
from functools import partial
from typing import TYPE_CHECKING, Any

from guardtrain import checkpoints
from guardtrain.agreement.meetings import Meetings, wait_for
from guardtrain.agreement.store import JobStore, RanksApart
from guardtrain.callbacks import lightning_loading, lightning_saving
from guardtrain.faults import Faults, Part

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class ResumeCheck:
    """One fit's, from its `setup` until it loads its checkpoint.

    Attributes:
        notices: For the session to give, once there is one.
    """

    def __init__(self, trainer: "Trainer", folder: str) -> None:
        self._trainer, self._folder, self._store = trainer, folder, JobStore()
        self.notices: list[str] = []
        self._faults = Faults(partial(_tell_of_fault, self.notices))
        self._meetings: Meetings | None = None
        if trainer.world_size > 1:
            self._faults.attempt(Part.RESUMING, self._join)
        lightning_loading.before_loading(trainer, self._choose)

    def close(self) -> None:
        lightning_loading.cancel_before_loading(self._trainer)
        self._store.close()

    def _join(self) -> None:
        """Already, since building a large model may take one rank much longer than another."""
        with contextlib.suppress(RanksApart):
            self._meetings = Meetings(self._store, self._trainer.global_rank, self._trainer.world_size)
            self._store.sign_of_life = self._meetings.sign_of_life

    def _choose(self, path: Any) -> Any:
        """Gives `path`, unless Lightning has picked it and the guard has a later one.

        Raises:
            ValueError: On every rank, if they would begin at different steps.
        """
        with contextlib.closing(self):
            path = self._faults.attempt(Part.CHOOSING_CHECKPOINT, self._later_than_lightnings, path) or path
            difference = self._faults.attempt(Part.RESUMING, self._compare_ranks, path)
        if difference:
            raise ValueError(
                f"The ranks would resume from different steps: {difference}. Keep the checkpoints on storage that all "
                "nodes share, or copy the latest to each node, and start again. No checkpoint has been changed."
            )
        return path

    def _later_than_lightnings(self, path: Any) -> str | None:
        is_hpc = path and checkpoints.HPC_NAME.fullmatch(os.path.basename(path))
        if not is_hpc or lightning_loading.was_given_a_checkpoint(self._trainer):
            return None
        if later := checkpoints.later_of_the_same_job(str(path), self._folder):
            self.notices.append(f"resuming from {later}, which has come further than Lightning's {path}.")
        return later

    def _compare_ranks(self, path: Any) -> str | None:
        if self._meetings is None:
            return None
        step = None
        if path and not lightning_saving.loads_rank_zeros_path(self._trainer):
            with contextlib.suppress(Exception):  # Lightning is about to say what is wrong with it
                step = checkpoints.step_of(str(path))
        own = [self._trainer.global_rank, str(path) if path else None, step]
        try:
            difference = wait_for(self._meetings.hold_round("resume", own, _first_difference))
        except RanksApart as apart:
            self.notices += [f"it is not known that all ranks resume from this step, since {apart}."] if path else []
            return None
        self._store.sign_of_life = None
        with contextlib.suppress(RanksApart):
            wait_for(self._meetings.leave())
        return difference  # type: ignore[no-any-return]


def _tell_of_fault(notices: list[str], part: Part, error: Exception) -> None:
    notices.append(f"{part.value} failed; training goes on. {type(error).__name__}: {error}")


def _first_difference(starts: list[Any]) -> str | None:
    def words(rank: int, path: str | None, step: int | None) -> str:
        where = "no checkpoint" if path is None else path if step is None else f"step {step:,} ({path})"
        return f"rank {rank} from {where}"

    known = [each for each in starts if each[2] is not None]
    for alike, key in ((starts, lambda each: each[1] is None), (known, lambda each: each[2])):
        if other := next((each for each in alike if key(each) != key(alike[0])), None):
            return f"{words(*alike[0])}, and {words(*other)}"
    return None
